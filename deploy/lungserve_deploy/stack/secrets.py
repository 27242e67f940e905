"""The stack's token, passwords and certificate. Each has its own directory and volume."""

import datetime
import ipaddress
import secrets
from collections.abc import Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as pem
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from lungserve.utils.atomic_io import write_file_atomically
from lungserve_deploy.errors import ServeError

_PREFIXES = {"token": "", "login": "lungserve:", "grafana": "", "database": ""}
_CERTIFICATE = Path("tls", "server.pem")
_SUBJECT = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "lungserve, self-signed")])
# The longest lifetime that Apple's systems accept.
_LIFETIME = datetime.timedelta(days=825)
_RENEWAL_MARGIN = datetime.timedelta(days=30)


def ensure_secrets(root: Path, hosts: Sequence[str]) -> None:
    """Create missing secrets. Renew our own certificate if it lacks a host or expires soon."""
    for name, prefix in _PREFIXES.items():
        file = root / name / "value"
        if not (file.exists() and file.read_text().strip()):
            # Grafana and PostgreSQL run as other users. Only containers that mount it see it.
            write_file_atomically(file, f"{prefix}{secrets.token_hex(24)}".encode(), 0o644)
    names = {_parse_host(host) for host in ("localhost", "127.0.0.1", *hosts)}
    now = datetime.datetime.now(datetime.UTC)
    if (root / _CERTIFICATE).exists():
        current = _read_chain(root)[0]
        if current.subject != _SUBJECT:
            return
        covered = set(current.extensions.get_extension_for_class(x509.SubjectAlternativeName).value)
        if names <= covered and current.not_valid_after_utc - now > _RENEWAL_MARGIN:
            return
        names |= covered
    key = ec.generate_private_key(ec.SECP256R1())
    start = now - datetime.timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(
            _SUBJECT,
            _SUBJECT,
            key.public_key(),
            x509.random_serial_number(),
            start,
            start + _LIFETIME,
        )
        .add_extension(x509.SubjectAlternativeName(sorted(names, key=str)), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
        .sign(key, hashes.SHA256())
    )
    key_pem = key.private_bytes(pem.Encoding.PEM, pem.PrivateFormat.PKCS8, pem.NoEncryption())
    install_certificate(root, certificate.public_bytes(pem.Encoding.PEM) + key_pem)


def install_certificate(root: Path, text: bytes) -> None:
    """`text` holds the server's certificate, the rest of its chain, and its key."""
    try:
        certificate = x509.load_pem_x509_certificates(text)[0]
        key = pem.load_pem_private_key(text, password=None)
    except (ValueError, TypeError) as error:
        raise ServeError("Expected a certificate and its unencrypted key, both as PEM.") from error
    if certificate.public_key() != key.public_key():
        raise ServeError("The key does not belong to the first certificate.")
    write_file_atomically(root / _CERTIFICATE, text, 0o600)


def read_secret_value(root: Path, name: str) -> str:
    if name == "certificate":
        return b"".join(link.public_bytes(pem.Encoding.PEM) for link in _read_chain(root)).decode()
    return (root / name / "value").read_text()


def _read_chain(root: Path) -> list[x509.Certificate]:
    return x509.load_pem_x509_certificates((root / _CERTIFICATE).read_bytes())


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        if set(host) & set(":/ "):
            raise ServeError(f"{host!r} is not a bare host name or address.") from None
        return x509.DNSName(host.encode("idna").decode().lower())
