"""RPCs to one Triton server."""

import time
from collections.abc import Callable, Sequence
from typing import Any

from pydantic import ValidationError
from tritonclient.grpc import InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException

from lungserve.engines.base import ModelMetadata, ModelNotFoundError, RequestContext, RetryableError
from lungserve.engines.triton.connection import open_connection
from lungserve.engines.triton.credentials import Credentials
from lungserve.engines.triton.grpc_errors import translate_grpc_error
from lungserve.errors import UnavailableError
from lungserve.model_card import PARAMETER_PREFIX, Card
from lungserve.utils.types import Array

# nginx gives calls with this header a smaller admission limit.
BULK_HEADER = {"lungserve-priority": "bulk"}
# Shorter than any restart of Triton, which could bring other weights under the same number.
_METADATA_TTL_S = 1.0


class Replica:
    """One address. Calls are not retried, and raise `ServerError`."""

    def __init__(self, url: str, credentials: Credentials) -> None:
        self.url = url
        self._triton = open_connection(url, credentials)
        self._headers = credentials.headers
        self._metadata_cache: dict[tuple[str, str], tuple[ModelMetadata, float]] = {}
        self._max_batch_sizes: dict[str, int] = {}

    def close(self) -> None:
        self._triton.close()

    def check_ready(self, context: RequestContext) -> None:
        if not self._call(self._triton.is_server_ready, context):
            raise RetryableError(f"The server at {self.url} is not ready.")

    def get_model_metadata(
        self, name: str, version: str, context: RequestContext, *, refresh: bool = False
    ) -> ModelMetadata:
        """Describe `version`, or the newest loaded version if it is empty."""
        metadata, expiry = self._metadata_cache.get((name, version), (None, 0.0))
        if metadata is None or refresh or time.monotonic() > expiry:
            expiry = time.monotonic() + _METADATA_TTL_S
            metadata = self._fetch_metadata(name, version, context)
            self._metadata_cache[name, version] = metadata, expiry
        return metadata

    def get_max_batch_size(self, name: str) -> int:
        """Return the limit that came with the model's last metadata."""
        return self._max_batch_sizes[name]

    def infer(
        self,
        name: str,
        version: str,
        images: Array,
        output_names: Sequence[str],
        context: RequestContext,
    ) -> tuple[str, dict[str, Array]]:
        """Send one batch. Return the version that answered, and its outputs."""
        response = self._call(
            self._triton.infer,
            context,
            model_name=name,
            model_version=version,
            inputs=[InferInput("image", images.shape, "UINT8").set_data_from_numpy(images)],
            outputs=[InferRequestedOutput(output) for output in output_names],
        )
        outputs = {output: response.as_numpy(output) for output in output_names}
        return response.get_response().model_version, outputs

    def _fetch_metadata(self, name: str, version: str, context: RequestContext) -> ModelMetadata:
        was_listed = False
        try:
            if not version:
                listing = self._call(self._triton.get_model_metadata, context, model_name=name)
                version, was_listed = max(listing.versions, key=int), True
            config = self._call(
                self._triton.get_model_config, context, model_name=name, model_version=version
            ).config
        except ModelNotFoundError as error:
            # A server that is shutting down unloads its models first.
            self.check_ready(context)
            if was_listed:
                # Behind a proxy, a rollout can happen between the two RPCs.
                raise RetryableError(str(error)) from error
            raise
        text = config.parameters[PARAMETER_PREFIX + version].string_value
        card = _parse_card(f"Model {name} version {version} at {self.url}", text)
        self._max_batch_sizes[name] = config.max_batch_size
        return ModelMetadata(name, version, card)

    def _call(self, method: Callable[..., Any], context: RequestContext, **arguments: Any) -> Any:
        headers = self._headers | BULK_HEADER if context.is_bulk else self._headers
        try:
            timeout_s = max(context.remaining_s, 0.001)
            return method(**arguments, headers=headers, client_timeout=timeout_s)
        except InferenceServerException as error:
            raise translate_grpc_error(error, self.url) from error


def _parse_card(subject: str, text: str) -> Card:
    if not text:
        raise UnavailableError(f"{subject} has no card. Export it with lungserve.")
    try:
        return Card.model_validate_json(text)
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"]))
        raise UnavailableError(
            f"{subject} has a card that this client cannot read ({field}). "
            "Upgrade lungserve, or export the model again."
        ) from error
