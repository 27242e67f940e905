"""A size limit for the routes that take no upload. FastAPI and Gradio read a body of any size."""

from collections.abc import Collection

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_MAX_BYTES = 16_384


class BodySizeLimitMiddleware:
    """Unlike Starlette's own limit, which answers in plain text, it yields the JSON error body."""

    def __init__(self, app: ASGIApp, exempt_paths: Collection[str]) -> None:
        self._app, self._exempt_paths = app, exempt_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        size = 0

        async def receive_within_limit() -> Message:
            nonlocal size
            message = await receive()
            if (size := size + len(message.get("body", b""))) > _MAX_BYTES:
                # FastAPI would turn any other exception into a 400.
                raise HTTPException(413, f"The body is larger than {_MAX_BYTES:,} bytes")
            return message

        is_exempt = scope.get("path") in self._exempt_paths
        await self._app(scope, receive if is_exempt else receive_within_limit, send)
