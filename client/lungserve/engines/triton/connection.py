"""Opens a gRPC channel to Triton from an address and credentials."""

import ipaddress
from collections.abc import Sequence
from urllib.parse import urlsplit

import grpc
from tritonclient.grpc import InferenceServerClient

from lungserve.engines.triton.credentials import Credentials

DEFAULT_PORT = 8001

_TLS_BY_SCHEME = {"grpcs": True, "https": True, "grpc": False, "http": False}
_CHANNEL_ARGS = [
    # A name with several addresses, such as a headless Kubernetes service, uses them all.
    ("grpc.lb_policy_name", "round_robin"),
    # gRPC's default backoff between reconnections grows to two minutes: longer than any deadline.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # Despite its name, this is how long one attempt to connect may take.
    ("grpc.min_reconnect_backoff_ms", 3000),
    # Otherwise a new client inherits the backoff of an older one to the same address.
    ("grpc.use_local_subchannel_pool", 1),
]


def open_connection(url: str, credentials: Credentials) -> InferenceServerClient:
    """Open a channel to `[grpc://|grpcs://]HOST[:PORT]`. It connects on first use."""
    parts = urlsplit(url if "://" in url else f"//{url}")
    try:
        host, port = parts.hostname, parts.port or DEFAULT_PORT
    except ValueError:
        host = None
    if (
        not host
        or parts.path.strip("/")
        or parts.username
        or parts.scheme not in ("", *_TLS_BY_SCHEME)
    ):
        raise ValueError(f"{url.rpartition('@')[2]!r} is not an address of the form HOST:PORT")
    is_local = is_loopback(host)
    has_certificates = bool(credentials.ca or credentials.cert)
    if has_certificates and _TLS_BY_SCHEME.get(parts.scheme) is False:
        raise ValueError(f"{url} asks for no TLS, but certificates are set; drop one or the other")
    # A token crosses a network unencrypted only where the address says so.
    tls = _TLS_BY_SCHEME.get(
        parts.scheme, has_certificates or bool(credentials.token and not is_local)
    )
    return InferenceServerClient(
        f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
        creds=grpc.ssl_channel_credentials(credentials.ca, credentials.key, credentials.cert)
        if tls
        else None,
        channel_args=[*_CHANNEL_ARGS, ("grpc.enable_http_proxy", int(not is_local))],
    )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def split_urls(urls: str | Sequence[str]) -> list[str]:
    """Return the addresses in a comma-separated string or a sequence, without blank ones."""
    return [
        url.strip() for url in (urls.split(",") if isinstance(urls, str) else urls) if url.strip()
    ]
