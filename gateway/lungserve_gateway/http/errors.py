"""Maps every failure of a request to one JSON body and a status."""

import asyncio
import logging
from collections.abc import Mapping
from dataclasses import replace

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lungserve import Failure, LungserveError, TooLargeError, UnauthorizedError
from lungserve.utils.logging import format_traceback_without_message

logger = logging.getLogger(__name__)


class BadRequestError(LungserveError):
    kind = "bad_request"


class AuthenticationError(LungserveError):
    kind = "unauthorized"


class ForbiddenError(LungserveError):
    kind = "forbidden"


class NotFoundError(LungserveError):
    kind = "not_found"


class InternalError(LungserveError):
    kind = "internal"


class BadGatewayError(LungserveError):
    """Triton rejected the gateway's credentials. A 401 would imply that the caller's are wrong."""

    kind = "bad_gateway"


STATUS_BY_KIND = {
    "bad_request": 400,
    "unauthorized": 401,
    "forbidden": 403,
    "not_found": 404,
    "too_large": 413,
    "unreadable": 422,
    "not_applicable": 422,
    "internal": 500,
    "bad_gateway": 502,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
}
_HEADERS_BY_KIND = {
    # Chromium shows no login dialog if the same header also offers Bearer.
    "unauthorized": {"WWW-Authenticate": 'Basic realm="lungserve", charset="UTF-8"'},
    "overloaded": {"Retry-After": "1"},
    "unavailable": {"Retry-After": "5"},
}


def build_error_response(
    error: Failure | LungserveError,
    status: int | None = None,
    headers: Mapping[str, str] | None = None,
) -> JSONResponse:
    failure = error if isinstance(error, Failure) else Failure(None, error)
    if isinstance(failure.error, UnauthorizedError):
        failure = replace(failure, error=BadGatewayError(str(failure.error)))
    kind = failure.error.kind
    return JSONResponse(
        failure.to_dict(), status or STATUS_BY_KIND[kind], headers or _HEADERS_BY_KIND.get(kind)
    )


async def handle_exception(
    request: Request, error: LungserveError | HTTPException | RequestValidationError
) -> JSONResponse:
    if isinstance(error, HTTPException):
        status = error.status_code
        error_class = {404: NotFoundError, 413: TooLargeError}.get(status, BadRequestError)
        message = f"{error.detail}. See /docs."
        return build_error_response(error_class(message), status, error.headers)
    if isinstance(error, RequestValidationError):
        first = error.errors()[0]
        error = BadRequestError(f"{'.'.join(map(str, first['loc']))}: {first['msg']}.")
    return build_error_response(error)


class InternalErrorMiddleware:
    """Logs an unexpected exception without its message, and answers with a JSON 500.

    Starlette's own re-raises for the server to log, and misses a `BaseException`, such as the
    panic of a decoder written in Rust.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_responded = False

        async def track_response(message: Message) -> None:
            nonlocal has_responded
            has_responded = True
            await send(message)

        try:
            return await self._app(scope, receive, track_response)
        except asyncio.CancelledError, GeneratorExit, KeyboardInterrupt:
            raise
        except BaseException as error:
            logger.error("A request failed with %s", format_traceback_without_message(error))
        if not has_responded:
            failure = InternalError("The gateway failed. Its log has the traceback.")
            await build_error_response(failure)(scope, receive, send)
        return None
