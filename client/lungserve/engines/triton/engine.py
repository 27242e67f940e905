"""The engine that sends frames to Triton replicas."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from lungserve.engines.base import (
    InferenceRequest,
    InferenceResult,
    ModelChangedError,
    ModelMetadata,
    ModelNotFoundError,
    RequestContext,
    RetryableError,
)
from lungserve.engines.triton.admission import InFlightLimiter
from lungserve.engines.triton.connection import split_urls
from lungserve.engines.triton.credentials import Credentials
from lungserve.engines.triton.load_balancer import LoadBalancer
from lungserve.engines.triton.replica import Replica
from lungserve.engines.triton.retry import call_with_retry

# A running batch cannot be interrupted, so small chunks keep interactive calls from waiting long.
_MAX_CHUNK_SIZE = 8
# Metadata calls do not queue behind inference, so a slow one means that the replica hangs.
_METADATA_FAILOVER_TIMEOUT_S = 2.0


class TritonEngine:
    def __init__(
        self, urls: str | Sequence[str], credentials: Credentials, max_in_flight: int
    ) -> None:
        if not (addresses := split_urls(urls)):
            raise ValueError("give the server's address, or set LUNGSERVE_URL")
        self._balancer = LoadBalancer([Replica(url, credentials) for url in addresses])
        self._limiter = InFlightLimiter(max_in_flight)

    def wait_until_ready(self, context: RequestContext) -> None:
        call_with_retry(
            Replica.check_ready, self._balancer, "", context, _METADATA_FAILOVER_TIMEOUT_S
        )

    def get_model_metadata(
        self, name: str, version: str, context: RequestContext, *, refresh: bool = False
    ) -> ModelMetadata:
        def fetch(replica: Replica, context: RequestContext) -> ModelMetadata:
            return replica.get_model_metadata(name, version, context, refresh=refresh)

        return call_with_retry(
            fetch, self._balancer, f"metadata:{name}", context, _METADATA_FAILOVER_TIMEOUT_S
        )

    def infer(self, request: InferenceRequest, context: RequestContext) -> InferenceResult:
        """Send the frames in chunks. The version that answers the first chunk gets the rest."""
        model, outputs = self._infer_next_chunk(request, context, is_first=True)
        chunks, remaining = [outputs], replace(request, model=model, is_pinned=True)
        while len(images := remaining.images[len(chunks[-1][request.output_names[0]]) :]):
            remaining = replace(remaining, images=images)
            try:
                chunks.append(self._infer_next_chunk(remaining, context, is_first=False).outputs)
            except ModelNotFoundError:
                if request.is_pinned:
                    raise
                live = self.get_model_metadata(model.name, "", context, refresh=True)
                raise ModelChangedError(live) from None
        return InferenceResult(
            model, {name: np.concatenate([chunk[name] for chunk in chunks]) for name in outputs}
        )

    def close(self) -> None:
        for replica in self._balancer.replicas:
            replica.close()

    def _infer_next_chunk(
        self, request: InferenceRequest, context: RequestContext, *, is_first: bool
    ) -> InferenceResult:
        def attempt(replica: Replica, context: RequestContext) -> InferenceResult:
            result = _infer_on_replica(replica, request, context)
            # Only the weights must match. The card of the first chunk decides for all frames.
            if not is_first and result.model.card.sha256 != request.model.card.sha256:
                raise ModelChangedError(result.model)
            return result

        with self._limiter.admit(context):
            return call_with_retry(attempt, self._balancer, request.model.name, context)


def _infer_on_replica(
    replica: Replica, request: InferenceRequest, context: RequestContext
) -> InferenceResult:
    """Send as many leading frames as fit one chunk."""
    name, version = request.model.name, request.model.version if request.is_pinned else ""
    expected = replica.get_model_metadata(name, version, context)
    if not expected.accepts_inputs_of(request.model):
        raise ModelChangedError(expected)
    images = request.images[: min(_MAX_CHUNK_SIZE, replica.get_max_batch_size(name))]
    try:
        actual_version, outputs = replica.infer(
            name, version, images, request.output_names, context
        )
    except ModelNotFoundError as error:
        current = replica.get_model_metadata(name, version, context, refresh=True)
        if current != expected or replica.get_max_batch_size(name) < len(images):
            raise RetryableError(str(error)) from error
        raise
    if actual_version == expected.version:
        return InferenceResult(expected, outputs)
    try:
        actual = replica.get_model_metadata(name, actual_version, context)
    except ModelNotFoundError as error:
        # Behind a load balancer, this RPC can reach a server that lacks the new version.
        raise RetryableError(str(error)) from error
    if not actual.accepts_inputs_of(request.model):
        replica.get_model_metadata(name, version, context, refresh=True)
        raise ModelChangedError(actual)
    return InferenceResult(actual, outputs)
