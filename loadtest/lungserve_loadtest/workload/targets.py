"""The three kinds of target: tensors over gRPC, files through the client, and files over HTTP."""

import itertools
import os
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import urllib3

from lungserve import Client, errors
from lungserve.engines.base import RequestContext
from lungserve.engines.triton.connection import split_urls
from lungserve.engines.triton.credentials import Credentials
from lungserve.engines.triton.replica import Replica
from lungserve.utils.env import read_secret
from lungserve_loadtest.errors import ConfigError

# Larger than the effect of FP16 or of the batch size on an output.
TOLERANCE = 0.01
# Per worker. Further requests wait, which counts as latency.
MAX_IN_FLIGHT = 512
OUTPUT_NAMES = ("probabilities", "novelty")

_CONNECT_TIMEOUT_S = 10
_ERRORS_BY_STATUS = {
    401: errors.UnauthorizedError,
    403: errors.UnauthorizedError,
    413: errors.TooLargeError,
    429: errors.OverloadedError,
    504: errors.DeadlineError,
}
_OTHER_ERRORS = (errors.NotApplicableError, errors.UnavailableError, errors.UnreadableError)
_ERRORS_BY_KIND = {error.kind: error for error in (*_ERRORS_BY_STATUS.values(), *_OTHER_ERRORS)}


class Response(NamedTuple):
    model: str
    version: str
    probabilities: list[float]
    novelty: list[float]
    label: str | None = None

    def matches(self, other: Response) -> bool:
        actual, expected = self.probabilities + self.novelty, other.probabilities + other.novelty
        if self.model != other.model or len(actual) != len(expected):
            return False
        # Any change of a score can cross a threshold, so labels count only for equal scores.
        if actual == expected:
            return self.label == other.label
        pairs = zip(actual, expected, strict=True)
        return all(abs(left - right) <= TOLERANCE * max(1, abs(right)) for left, right in pairs)


def parse_prediction(prediction: Mapping[str, Any]) -> Response:
    """Convert the JSON object of the HTTP API and of `Prediction.to_dict`."""
    model, probabilities = prediction["model"], list(prediction["probabilities"].values())
    return Response(
        model["name"], model["version"], probabilities, [prediction["novelty"]], prediction["label"]
    )


class Sender(Protocol):
    def send(self, payload: Any, model: str, timeout_s: float) -> Response:
        """Raise `LungserveError` on failure. Thread-safe."""

    def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class Target:
    """A private server was started for this run, so it does not get the user's credentials."""

    kind: str
    url: str
    is_private: bool = False

    @property
    def urls(self) -> list[str]:
        return split_urls(self.url)

    def validate(self) -> None:
        """Raise `ConfigError` for an invalid address or credential, and wait for Triton."""
        try:
            self.open_sender().close()
        except ValueError as error:
            raise ConfigError(str(error)) from error
        if self.kind != "http":
            with closing(self.create_client()) as client:
                client.wait_until_ready(_CONNECT_TIMEOUT_S)

    def load_credentials(self) -> Credentials:
        if self.is_private:
            return Credentials()
        return Credentials.load(read_secret("LUNGSERVE_API_TOKEN") if self.kind == "http" else None)

    def create_client(self) -> Client:
        value = "" if self.is_private else None
        # The client's own limit must never apply, even to bulk calls, which get half of it.
        # Otherwise a hung server would be reported as `overloaded`, which a run may allow.
        limit = 2 * MAX_IN_FLIGHT
        return Client(self.url, max_in_flight=limit, token=value, ca=value, cert=value, key=value)

    def open_sender(self) -> Sender:
        if self.kind == "tensor":
            return _TensorSender(self)
        return _ClientSender(self) if self.kind == "client" else _HttpSender(self)


class _TensorSender:
    """Round-robin without retries, which would hide the server's errors."""

    def __init__(self, target: Target) -> None:
        if not target.urls:
            raise ValueError(f"--url {target.url!r} contains no address")
        self._replicas = [Replica(url, target.load_credentials()) for url in target.urls]
        self._rotation = itertools.cycle(self._replicas)

    def send(self, payload: Any, model: str, timeout_s: float) -> Response:
        context = RequestContext(time.monotonic() + timeout_s)
        version, outputs = next(self._rotation).infer(model, "", payload, OUTPUT_NAMES, context)
        probabilities, novelty = (outputs[name].ravel().tolist() for name in OUTPUT_NAMES)
        return Response(model, version, probabilities, novelty)

    def close(self) -> None:
        for replica in self._replicas:
            replica.close()


class _ClientSender:
    def __init__(self, target: Target) -> None:
        self._client = target.create_client()

    def send(self, payload: Any, model: str, timeout_s: float) -> Response:
        return parse_prediction(self._client.predict(payload, timeout_s=timeout_s).to_dict())

    def close(self) -> None:
        self._client.close()


class _HttpSender:
    def __init__(self, target: Target) -> None:
        credentials = target.load_credentials()
        self._rotation = itertools.cycle([_build_endpoint(url, credentials) for url in target.urls])
        variables = {"ca_certs": "CA", "cert_file": "CERT", "key_file": "KEY"}
        tls_paths: dict[str, Any] = {
            option: str(Path(path).expanduser())
            for option, name in variables.items()
            if not target.is_private and (path := os.environ.get(f"LUNGSERVE_{name}"))
        }
        self._pool = urllib3.PoolManager(
            headers=credentials.headers, maxsize=MAX_IN_FLIGHT, retries=False, **tls_paths
        )

    def send(self, payload: Any, model: str, timeout_s: float) -> Response:
        url = next(self._rotation)
        try:
            data = payload.read_bytes() if isinstance(payload, Path) else payload
            # The real file name may identify a patient.
            response = self._pool.request(
                "POST", url, fields={"file": ("image", data)}, timeout=urllib3.Timeout(timeout_s)
            )
        except urllib3.exceptions.SSLError as error:
            raise errors.UnauthorizedError(f"TLS with {url} failed: {error}") from error
        except urllib3.exceptions.ReadTimeoutError as error:
            raise errors.DeadlineError(f"{url} did not answer in {timeout_s:g} s.") from error
        except urllib3.exceptions.HTTPError as error:
            raise errors.UnavailableError(f"{url} cannot be reached: {error}") from error
        except OSError as error:
            raise errors.UnreadableError(f"An input cannot be read: {error.strerror}") from error
        try:
            body = response.json()
            if response.status == 200:
                return parse_prediction(body)
            raise _ERRORS_BY_KIND[body["error"]["kind"]](body["error"]["message"])
        except (ValueError, KeyError, TypeError) as error:
            # The body is not the API's, so a proxy or another server responded.
            error_type = _ERRORS_BY_STATUS.get(response.status, errors.UnavailableError)
            raise error_type(f"{url} returned status {response.status}, no prediction.") from error

    def close(self) -> None:
        self._pool.clear()


def _build_endpoint(url: str, credentials: Credentials) -> str:
    # Credentials are sent unencrypted only if the URL explicitly says http.
    if "://" not in url and not (credentials.token or credentials.ca or credentials.cert):
        url = f"http://{url}"
    if not url.startswith(("http://", "https://")):
        raise ValueError("the HTTP API's --url must start with https:// or http://")
    return f"{url.rstrip('/').removesuffix('/v1')}/v1/predict"
