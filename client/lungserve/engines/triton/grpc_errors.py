"""Maps gRPC errors from Triton and its proxy to `ServerError`."""

import re

from tritonclient.utils import InferenceServerException

from lungserve.engines.base import ModelNotFoundError, RetryableError
from lungserve.errors import (
    DeadlineError,
    OverloadedError,
    ServerError,
    UnauthorizedError,
    UnavailableError,
)

# Triton and gRPC return UNAVAILABLE for several causes, which only the message distinguishes.
_QUEUE_FULL = re.compile("maximum queue size|timeout expired", re.IGNORECASE)
_CREDENTIALS_REFUSED = re.compile(
    "protocol is restricted|SSL routines|certificate|peer name|hostname verif", re.IGNORECASE
)
_CONNECTION_CLOSED = re.compile("last error.*(closed|reset|broken pipe)", re.IGNORECASE)
# The local Triton returns this until its supervisor has restarted it.
_MODEL_PROCESS_DEAD = re.compile("stub process.*not healthy", re.IGNORECASE)
_MODEL_MISSING = re.compile("unknown model|not at ready state|no available versions", re.IGNORECASE)


def translate_grpc_error(error: InferenceServerException, url: str) -> ServerError:
    status, detail = str(error.status()).removeprefix("StatusCode."), str(error.message())
    server, is_unavailable = f"The server at {url}", status == "UNAVAILABLE"
    if status == "DEADLINE_EXCEEDED":
        return DeadlineError(f"{server} did not answer in time.")
    if status in ("UNAUTHENTICATED", "PERMISSION_DENIED") or (
        is_unavailable and _CREDENTIALS_REFUSED.search(detail)
    ):
        return UnauthorizedError(
            f"{server} and this client do not accept each other's credentials: {detail}"
        )
    if status == "RESOURCE_EXHAUSTED" or (is_unavailable and _QUEUE_FULL.search(detail)):
        return OverloadedError(f"{server} is overloaded: it has too many calls in flight.")
    if status in ("NOT_FOUND", "INVALID_ARGUMENT") or _MODEL_MISSING.search(detail):
        return ModelNotFoundError(f"{server} cannot run the model: {detail}")
    if _MODEL_PROCESS_DEAD.search(detail):
        return RetryableError(f"{server} has lost the model's process: {detail}")
    if is_unavailable or status == "CANCELLED":
        # A server that rejects a TLS handshake often just closes the connection, as in a restart.
        is_closed = _CONNECTION_CLOSED.search(detail)
        hint = " It may require TLS or a client certificate." if is_closed else ""
        cause = detail.rpartition("last error: ")[2]
        if "Connection refused" in cause:
            cause = "nothing listens there. Check the address, or start `lungserve serve`"
        return RetryableError(f"{server} cannot be reached: {cause}.{hint}")
    return UnavailableError(f"{server} failed: {detail}")
