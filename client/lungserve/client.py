"""The synchronous client."""

import copy
import math
import os
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Literal, Self

from lungserve.engines.base import Engine, ModelNotFoundError, RequestContext, RetryableError
from lungserve.engines.triton.credentials import Credentials
from lungserve.errors import LungserveError
from lungserve.imaging.decoding import Source
from lungserve.imaging.preprocessing import build_input_batch
from lungserve.inference.model_runner import ModelRunner
from lungserve.inference.thresholds import DEFAULT_OPERATING_POINT, Thresholds
from lungserve.model_card import MODALITIES, ROUTER, Card, Modality
from lungserve.pipeline import Pipeline, PredictionOptions
from lungserve.repository.model_repository import ModelRepository
from lungserve.results import Failure, ModelVersion, Prediction
from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array, StrPath

DEFAULT_TIMEOUT_S = 30.0
DEFAULT_MAX_IN_FLIGHT = 64
# Outlasts a burst. Under sustained overload, more retries only add load and delay the caller.
_OVERLOAD_RETRY_TIMEOUT_S = 1.0


class Client:
    """Classifies images on Triton servers, or in this process (see `embedded`). Thread-safe.

    Args:
        url: `HOST:PORT`, or several in a list or separated by commas. Default: `LUNGSERVE_URL`.
        timeout_s: The deadline of a prediction, retries included, from the end of decoding.
        retry_s: How long one RPC is retried; 0 tries each replica once. By default until the
            deadline, but only for one second if an interactive call meets overload.
        model_versions: Versions to use instead of the live ones, such as `{"xray": 2}`.
        max_in_flight: The number of inference RPCs in flight at once. Bulk calls may use half.
        token: A bearer token. Default: `LUNGSERVE_TOKEN` or `LUNGSERVE_TOKEN_FILE`.
        ca: The PEM file of the certificates to trust. Default: `LUNGSERVE_CA`.
        cert: The PEM file of the certificate for mutual TLS. Default: `LUNGSERVE_CERT`.
        key: The PEM file of its key. Default: `LUNGSERVE_KEY`. For these four, "" means none.

    Raises:
        ValueError: An argument or a credentials file is invalid.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        retry_s: float | None = None,
        model_versions: Mapping[str, int | str] | None = None,
        max_in_flight: int = DEFAULT_MAX_IN_FLIGHT,
        token: str | None = None,
        ca: StrPath | None = None,
        cert: StrPath | None = None,
        key: StrPath | None = None,
    ) -> None:
        # Importing gRPC takes longer than an embedded prediction.
        from lungserve.engines.triton.engine import TritonEngine

        if max_in_flight < 1:
            raise ValueError(f"max_in_flight must be 1 or more, not {max_in_flight}")
        url = url or os.environ.get("LUNGSERVE_URL", "")
        engine = TritonEngine(url, Credentials.load(token, ca, cert, key), max_in_flight)
        self._configure(engine, timeout_s, retry_s, model_versions)

    @classmethod
    def embedded(
        cls,
        model_repository: StrPath | None = None,
        *,
        timeout_s: float = DEFAULT_TIMEOUT_S,
        model_versions: Mapping[str, int | str] | None = None,
    ) -> Self:
        """Return a client that runs the models in this process, on ONNX Runtime's CPU provider.

        Args:
            model_repository: The directory of the models. Default: the shipped models.
            timeout_s: The deadline of a prediction, from the end of decoding.
            model_versions: Versions to use instead of the live ones, such as `{"xray": 2}`.

        Raises:
            ModuleNotFoundError: The `embedded` extra is not installed.
            UnavailableError: `model_repository` holds no model.
            ValueError: An argument is invalid.
        """
        try:
            from lungserve.engines.embedded.engine import EmbeddedEngine
        except ModuleNotFoundError as error:
            error.add_note("Client.embedded() needs Python 3.14 and: pip install '.[embedded]'")
            raise
        client = cls.__new__(cls)
        engine = EmbeddedEngine(ModelRepository(model_repository))
        client._configure(engine, timeout_s, None, model_versions)
        return client

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Release the connections or the loaded models."""
        self._pipeline.engine.close()

    def wait_until_ready(self, timeout_s: float | None = None) -> None:
        """Return once the models are loaded.

        Raises:
            ServerError: They were not loaded within `timeout_s`, by default the client's.
        """
        context = replace(self._bind_context(timeout_s)(), retry_timeout_s=math.inf)
        self._pipeline.engine.wait_until_ready(context)

    def card(self, model: str) -> Card:
        """Return the card of the version of `model` that predictions use.

        Raises:
            ServerError: The model is not served, or the server did not answer.
        """
        return self._create_runner().get_metadata(model, refresh=True).card

    def cards(self, timeout_s: float | None = None) -> dict[ModelVersion, Card]:
        """Return the version and the card of each served modality's model.

        Raises:
            ServerError: The server did not answer within `timeout_s`, by default the client's.
        """
        runner, cards = self._create_runner(timeout_s), {}
        for modality in MODALITIES:
            with suppress(ModelNotFoundError):
                model = runner.get_metadata(modality, refresh=True)
                cards[ModelVersion(model.name, model.version)] = model.card
        return cards

    def pinned(self, model: str, version: int | str) -> Self:
        """Return a view of this client, on the same engine, that uses `version` of `model`.

        Raises:
            ValueError: `model` is not a model name, or `version` is not a number.
        """
        versions = {**self._pipeline.pinned_versions, **_validate_versions({model: version})}
        view = copy.copy(self)
        view._pipeline = replace(self._pipeline, pinned_versions=versions)
        return view

    def raw_probabilities(self, model: str, frames: Sequence[Array]) -> Array:
        """Run `model` without input validation or the out-of-distribution filter, for audits.

        Args:
            model: The model's name.
            frames: Decoded and downscaled uint8 frames, each of shape `[height, width]`.

        Returns:
            float32 probabilities of shape `[frames, classes]`.

        Raises:
            ServerError: The model is not served, or the server did not answer.
        """
        runner, preprocess = self._create_runner().as_bulk(), partial(build_input_batch, frames)
        _, result = runner.infer(runner.get_metadata(model), preprocess, ["probabilities"])
        return result.outputs["probabilities"]

    def predict(
        self,
        source: Source,
        *,
        modality: Modality | Literal["auto"] = "auto",
        operating_point: str = DEFAULT_OPERATING_POINT,
        thresholds: Thresholds | None = None,
        heatmap: bool = False,
        timeout_s: float | None = None,
    ) -> Prediction:
        """Classify one image, clip or volume.

        Args:
            source: A path, a directory with one CT series, a `Series`, bytes, a binary file, or an
                array of shape `[H, W]`, `[H, W, C]`, `[frames, H, W]` or `[frames, H, W, C]`, in
                any value range.
            modality: `xray`, `ct` or `ultrasound`; `auto` takes it from the file or the router.
            operating_point: `cautious` abstains on uncertain cases; `screening` always decides.
            thresholds: By stage, a threshold or a `(low, high)` abstention band, in 0..1.
            heatmap: Whether to fill `image`, `heatmap`, `original` and `box` of each frame score.
            timeout_s: The deadline, from the end of decoding. Default: the client's.

        Raises:
            InputError: The input is unreadable, too large, or not applicable to the models.
            ServerError: The engine gave no result.
            ValueError: An option is invalid.
        """
        options = PredictionOptions(modality, operating_point, thresholds or {}, heatmap)
        return self._pipeline.predict(source, options, self._bind_context(timeout_s))

    def predict_many(
        self,
        sources: Iterable[Source],
        *,
        modality: Modality | Literal["auto"] = "auto",
        operating_point: str = DEFAULT_OPERATING_POINT,
        thresholds: Thresholds | None = None,
        heatmap: bool = False,
        timeout_s: float | None = None,
    ) -> Generator[Prediction | Failure]:
        """Classify several inputs concurrently, as bulk calls. The options are those of `predict`.

        Args:
            sources: Any number of inputs. At most 64 are read ahead of the consumer.

        Yields:
            For each source, in order, a `Prediction`, or a `Failure` where `predict` would raise
            a `LungserveError`.

        Raises:
            TypeError: `sources` is a single path or bytes.
            ValueError: An option is invalid.
        """
        options = PredictionOptions(modality, operating_point, thresholds or {}, heatmap)
        create_context = self._bind_context(timeout_s)
        if isinstance(sources, str | bytes | os.PathLike):
            raise TypeError(
                "expected a list of inputs; for a directory, pass find_inputs([directory]).inputs"
            )
        # Once an outage has outlasted one deadline, the remaining inputs fail without retries.
        outage = threading.Event()

        def create_bulk_context() -> RequestContext:
            context = replace(create_context(), is_bulk=True)
            return replace(context, retry_timeout_s=0) if outage.is_set() else context

        def predict_one(source: Source) -> Prediction | Failure:
            try:
                prediction = self._pipeline.predict(source, options, create_bulk_context)
            except LungserveError as error:
                if isinstance(error, RetryableError):
                    outage.set()
                return Failure.from_error(source, error)
            outage.clear()
            return prediction

        return map_in_order(predict_one, sources)

    def _configure(
        self,
        engine: Engine,
        timeout_s: float,
        retry_s: float | None,
        model_versions: Mapping[str, int | str] | None,
    ) -> None:
        if retry_s is not None and not retry_s >= 0:
            raise ValueError(f"retry_s must be zero or more, not {retry_s}")
        self._pipeline = Pipeline(engine, _validate_versions(model_versions or {}))
        self._timeout_s, self._retry_s = _validate_timeout(timeout_s), retry_s

    def _bind_context(self, timeout_s: float | None) -> Callable[[], RequestContext]:
        """Validate `timeout_s` now, and return a function that starts a deadline with it."""
        timeout_s = self._timeout_s if timeout_s is None else _validate_timeout(timeout_s)
        retry_s = self._retry_s
        return lambda: RequestContext(
            deadline=time.monotonic() + timeout_s,
            retry_timeout_s=math.inf if retry_s is None else retry_s,
            overload_retry_timeout_s=_OVERLOAD_RETRY_TIMEOUT_S if retry_s is None else retry_s,
        )

    def _create_runner(self, timeout_s: float | None = None) -> ModelRunner:
        context = self._bind_context(timeout_s)()
        return ModelRunner(self._pipeline.engine, self._pipeline.pinned_versions, context)


def _validate_timeout(timeout_s: float) -> float:
    if not 0 < timeout_s < math.inf:
        raise ValueError(f"timeout_s must be a positive, finite number, not {timeout_s}")
    return timeout_s


def _validate_versions(model_versions: Mapping[str, int | str]) -> dict[str, str]:
    for name, version in model_versions.items():
        if name not in (*MODALITIES, ROUTER):
            raise ValueError(f"model must be {', '.join(MODALITIES)} or {ROUTER}, not {name!r}")
        if not str(version).isdecimal():
            raise ValueError(f"the version of {name} must be a whole number, not {version!r}")
    return {name: str(int(version)) for name, version in model_versions.items()}
