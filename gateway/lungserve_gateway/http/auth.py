"""Authentication, cross-site checks and security headers for every route."""

import base64
import hashlib
import hmac
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lungserve.engines.triton.connection import is_loopback
from lungserve.utils.env import read_secret
from lungserve_gateway.http.errors import AuthenticationError, ForbiddenError, build_error_response

LIVENESS_PATH, READINESS_PATH = "/v1/health/live", "/v1/health/ready"

_TOKEN, _LOGIN = "LUNGSERVE_API_TOKEN", "LUNGSERVE_LOGIN"
_CACHEABLE_PATHS = ("/assets/", "/static/", "/svelte/", "/docs/static/")
_HISTORY_PATHS = ("/v1/cases", "/page/cases")
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-", "x-real-ip")
_SECURITY_HEADERS = {
    # The browser then blocks every request to another host. Gradio needs both "unsafe" sources.
    "Content-Security-Policy": "default-src 'self' data: blob: 'unsafe-inline' 'unsafe-eval'; "
    "frame-ancestors 'self'; form-action 'self'",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


@dataclass(frozen=True, slots=True)
class AuthConfig:
    """A bearer token, a `user:password` login, both or neither."""

    token: str | None = field(default=None, repr=False)
    login: str | None = field(default=None, repr=False)

    @classmethod
    def load(cls, host: str) -> Self:
        """Read the environment. Raise `ValueError` if a non-loopback `host` has no credential."""
        config = cls(read_secret(_TOKEN), read_secret(_LOGIN))
        if config.token and not config.token.isascii():
            raise ValueError(f"{_TOKEN} must be ASCII, as it is sent in a header.")
        if config.login and not all(config.login.partition(":")):
            raise ValueError(f"{_LOGIN} must have the form user:password.")
        if config.is_open and not is_loopback(host):
            raise ValueError(
                f"other machines can reach {host or 'every address'}, so it needs a token or a "
                f"login. Set {_TOKEN} or {_LOGIN}, or name a file in {_TOKEN}_FILE or "
                f"{_LOGIN}_FILE."
            )
        return config

    @property
    def is_open(self) -> bool:
        return not (self.token or self.login)

    def accepts_header(self, authorization: str) -> bool:
        scheme, _, value = authorization.partition(" ")
        if scheme.lower() == "bearer":
            return _matches_secret(value.strip().encode(), self.token)
        try:
            pair = base64.b64decode(value) if scheme.lower() == "basic" else b""
        except ValueError:
            return False
        # A browser cannot send a bearer token, so the token is also any user's password.
        password = pair.partition(b":")[2]
        return _matches_secret(pair, self.login) | _matches_secret(password, self.token)


class AuthMiddleware:
    """Rejects a request before its body is read.

    `history_token` protects the history of a server that has no other credential. A browser
    presents it once, as `/?token=`, and then in a cookie.
    """

    def __init__(self, app: ASGIApp, config: AuthConfig, history_token: str | None) -> None:
        self._app, self._config, self._history_token = app, config, history_token
        # Cookies are shared by all ports of a host, so each history has its own cookie name.
        suffix = hashlib.sha256((history_token or "").encode()).hexdigest()[:8]
        self._cookie_name = f"lungserve_history_{suffix}"

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.update(_SECURITY_HEADERS)
                if not scope["path"].startswith(_CACHEABLE_PATHS):
                    headers["Cache-Control"] = "no-store"
            await send(message)

        request, response = HTTPConnection(scope), None
        try:
            if scope["path"] not in (LIVENESS_PATH, READINESS_PATH):
                self._check_origin(request)
                self._check_credentials(request)
                response = self._exchange_token_for_cookie(request)
        except (AuthenticationError, ForbiddenError) as error:
            response = build_error_response(error)
        return await (response or self._app)(scope, receive, send_with_headers)

    def _check_origin(self, request: HTTPConnection) -> None:
        headers = request.headers
        if _is_cross_site(headers, request.scope.get("method")):
            raise ForbiddenError("Cross-site requests are not allowed.")
        # The Host check stops DNS rebinding. A proxy is detected only if it adds a header.
        is_proxied = any(name.startswith(_PROXY_HEADERS) for name in headers)
        if self._config.is_open and (is_proxied or not is_loopback(_get_hostname(headers))):
            raise ForbiddenError(
                "With no token or login, this server answers only as localhost, and through no "
                f"proxy. Set {_TOKEN}."
            )

    def _check_credentials(self, request: HTTPConnection) -> None:
        config, authorization = self._config, request.headers.get("authorization", "")
        message = "Send the token as `Authorization: Bearer TOKEN`, or log in."
        is_history = request.scope["path"].startswith(_HISTORY_PATHS)
        if is_history and config.login:
            # Applications and Prometheus hold the token, and must not read cases.
            config = AuthConfig(login=config.login)
            message = "The case history needs the login. The token does not open it."
        elif is_history and self._history_token:
            cookie = request.cookies.get(self._cookie_name, "")
            if _matches_secret(cookie.encode(), self._history_token):
                return
            config = AuthConfig(token=self._history_token)
            message = (
                "The case history needs its token. Open the sign-in address that the server "
                "printed, or send the output of `lungserve history token` as a bearer token."
            )
        if not (config.is_open or config.accepts_header(authorization)):
            raise AuthenticationError(message)

    def _exchange_token_for_cookie(self, request: HTTPConnection) -> Response | None:
        is_sign_in = request.scope["path"] == "/" and "token" in request.query_params
        if not (self._history_token and is_sign_in):
            return None
        if not _matches_secret(request.query_params["token"].encode(), self._history_token):
            raise ForbiddenError("The token is wrong. Open the address that the server printed.")
        # The redirect removes the token from the address bar.
        response = RedirectResponse("/", 303)
        response.set_cookie(self._cookie_name, self._history_token, httponly=True, samesite="lax")
        return response


def _matches_secret(candidate: bytes, secret: str | None) -> bool:
    return secret is not None and hmac.compare_digest(candidate, secret.encode())


def _get_hostname(headers: Headers) -> str:
    try:
        return urlsplit(f"//{headers.get('host', '')}").hostname or ""
    except ValueError:
        return ""


def _is_cross_site(headers: Headers, method: str | None) -> bool:
    """Detect CSRF: a browser attaches credentials to such requests. Navigation is allowed."""
    if fetch_site := headers.get("sec-fetch-site"):
        is_navigation = method == "GET" and headers.get("sec-fetch-mode") == "navigate"
        return fetch_site not in ("same-origin", "none") and not is_navigation
    # Browsers send Sec-Fetch-Site only over TLS or to loopback.
    return "origin" in headers and headers["origin"].partition("://")[2] != headers.get("host")
