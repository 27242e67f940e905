"""The PACS service's settings: its peers, TLS and limits."""

import ipaddress
import re
import ssl
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from lungserve.engines.triton.connection import is_loopback
from lungserve.utils.types import StrPath
from lungserve_gateway.outputs.dicom_writer import ObjectKind
from lungserve_gateway.pacs.pynetdicom_patches import LazyHandshakeContext


class PacsError(Exception):
    """The service cannot start with these settings."""


@dataclass(frozen=True, slots=True)
class Destination:
    """The Storage SCP that receives the results."""

    ae_title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        match = re.fullmatch(r"(.+)@\[?([\w.:-]+?)\]?:(\d{1,5})", text.strip())
        if not match or not 0 < int(match[3]) < 2**16:
            raise PacsError(
                "--send-to or LUNGSERVE_PACS_SEND_TO must be AE@HOST:PORT, such as "
                f"ARCHIVE@pacs:104, not {text!r}."
            )
        return cls(parse_ae_title(match[1]), match[2], int(match[3]))

    def __str__(self) -> str:
        return f"{self.ae_title}@{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class AllowedScu:
    """A calling AE title, from `network` or from any address."""

    ae_title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        ae_title, separator, address = text.partition("@")
        try:
            network = ipaddress.ip_network(address.strip(), strict=False) if separator else None
        except ValueError:
            raise PacsError(
                "--allow must be AE, AE@10.0.0.5 or AE@10.0.0.0/24, with no host name or port, "
                f"not {text!r}."
            ) from None
        return cls(parse_ae_title(ae_title), network)

    def matches(self, ae_title: str, address: str) -> bool:
        peer = ipaddress.ip_address(address)
        # A socket bound to :: reports IPv4 peers under IPv6 addresses.
        peer = getattr(peer, "ipv4_mapped", None) or peer
        return ae_title.strip() == self.ae_title and (not self.network or peer in self.network)


@dataclass(frozen=True, slots=True)
class TlsContexts:
    scp: ssl.SSLContext
    scu: ssl.SSLContext

    @classmethod
    def load(cls, cert: StrPath, key: StrPath = "", ca: StrPath = "") -> Self | None:
        """Use `cert` in both roles. With `ca`, calling SCUs need one too. "" means none."""
        if not cert:
            if key or ca:
                raise PacsError("TLS needs --tls-cert.")
            return None
        try:
            scp = LazyHandshakeContext(ssl.PROTOCOL_TLS_SERVER)
            scu = ssl.create_default_context(cafile=ca or None)
            for context in (scp, scu):
                context.minimum_version = ssl.TLSVersion.TLSv1_2
                # Without a password argument, OpenSSL would prompt for one on the terminal.
                context.load_cert_chain(cert, key or None, password="")
            if ca:
                scp.load_verify_locations(ca)
                scp.verify_mode = ssl.CERT_REQUIRED
        except OSError as error:
            raise PacsError(
                f"cannot load the TLS files ({error.strerror}). Give PEM files, and a key that "
                "belongs to the certificate and has no password."
            ) from error
        return cls(scp, scu)


@dataclass(frozen=True, slots=True, kw_only=True)
class PacsSettings:
    """Raises `PacsError` if other machines could connect and `allow_list` is empty."""

    ae_title: str
    host: str
    port: int
    allow_list: tuple[AllowedScu, ...]
    destination: Destination
    tls: TlsContexts | None
    spool_directory: Path
    spool_limit_bytes: int
    quiet_period_s: float
    operating_point: str
    object_kinds: tuple[ObjectKind, ...]
    metrics_port: int | None

    def __post_init__(self) -> None:
        if not self.allow_list and not is_loopback(self.host):
            raise PacsError(
                f"other machines can reach --host {self.host!r}, so name those that may send, "
                "with --allow AE[@NETWORK] or LUNGSERVE_PACS_ALLOW."
            )


def parse_ae_title(text: str) -> str:
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", ae_title := text.strip()):
        raise PacsError(
            f"{text!r} is not an AE title: expected 1 to 16 ASCII characters and no backslash."
        )
    return ae_title


def parse_allow_list(values: Iterable[str]) -> tuple[AllowedScu, ...]:
    """Each of `values` may hold several entries, separated by commas."""
    return tuple(AllowedScu.parse(text) for text in ",".join(values).split(",") if text.strip())
