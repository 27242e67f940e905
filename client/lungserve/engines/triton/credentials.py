"""The bearer token and the TLS files of a connection."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from lungserve.utils.env import read_secret
from lungserve.utils.types import StrPath


@dataclass(frozen=True, slots=True)
class Credentials:
    """A bearer token, and the content of the PEM files. `Credentials()` has none."""

    token: str | None = field(default=None, repr=False)
    ca: bytes | None = field(default=None, repr=False)
    cert: bytes | None = field(default=None, repr=False)
    key: bytes | None = field(default=None, repr=False)

    @classmethod
    def load(
        cls,
        token: str | None = None,
        ca: StrPath | None = None,
        cert: StrPath | None = None,
        key: StrPath | None = None,
    ) -> Self:
        """Read the files. None selects the `LUNGSERVE_*` variable, and "" disables it.

        Raises:
            ValueError: A file is unreadable or malformed, or only one of `cert` and `key` is set.
        """
        token = ((read_secret("LUNGSERVE_TOKEN") or "") if token is None else token).strip()
        if not (token.isascii() and token.isprintable()):
            raise ValueError("the token must be one line of printable ASCII")
        credentials = cls(
            token or None, _read_pem(ca, "CA"), _read_pem(cert, "CERT"), _read_pem(key, "KEY")
        )
        if bool(credentials.cert) != bool(credentials.key):
            raise ValueError("mutual TLS needs both a certificate and its key")
        return credentials

    @property
    def headers(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.token}"} if self.token else {}


def _read_pem(path: StrPath | None, name: str) -> bytes | None:
    path = os.environ.get(f"LUNGSERVE_{name}") if path is None else path
    if not path:
        return None
    try:
        pem = Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ValueError(f"cannot read the {name.lower()} file: {error.strerror}") from error
    if b"-----BEGIN" not in pem:
        raise ValueError(f"the {name.lower()} file {os.fspath(path)} is not in PEM format")
    return pem
