"""Every use of pynetdicom's internals. Review it before changing the pin in pyproject.toml."""

import os
import socket
import ssl
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

from pynetdicom import AE, _config, dimse_messages
from pynetdicom.association import Association
from pynetdicom.events import Event

_NETWORK_TIMEOUT_S, _CONNECT_TIMEOUT_S = 60, 10
# The default of 16 kB splits a radiograph into hundreds of PDUs, each handled in Python.
_MAX_PDU_BYTES = 2**20


class LazyHandshakeContext(ssl.SSLContext):
    """pynetdicom does the TLS handshake in its one accept thread, which a silent peer blocks."""

    def wrap_socket(self, sock: socket.socket, *args: Any, **kwargs: Any) -> ssl.SSLSocket:
        kwargs["do_handshake_on_connect"] = False
        return super().wrap_socket(sock, *args, **kwargs)


class _IncomingFile:
    """Replaces pynetdicom's temporary file, on whose first write error it aborts with no status."""

    def __init__(self, directory: Path, **_: object) -> None:
        self.name, self.file, self.is_truncated = str(directory / uuid.uuid4().hex), self, False

    def write(self, data: bytes) -> None:
        if self.is_truncated:
            return
        try:
            with open(self.name, "ab", opener=partial(os.open, mode=0o600)) as stream:
                stream.write(data)
        except OSError:
            self.is_truncated = True

    def close(self) -> None:
        """Do nothing, as `write` keeps no descriptor open."""

    flush = close


@contextmanager
def receive_into_directory(directory: Path) -> Iterator[None]:
    """Make every SCP of this process stream instances to `directory`, not into memory."""
    with (
        patch.object(_config, "STORE_RECV_CHUNKED_DATASET", True),
        patch.object(dimse_messages, "NamedTemporaryFile", partial(_IncomingFile, directory)),
    ):
        yield


def is_truncated(store_event: Event) -> bool:
    """Whether a write error cut off the file at `store_event.dataset_path`."""
    return bool(store_event.request._dataset_file.is_truncated)  # type: ignore[union-attr]


def create_application_entity(ae_title: str) -> AE:
    entity = AE(ae_title)
    entity.maximum_pdu_size = _MAX_PDU_BYTES
    entity.connection_timeout = _CONNECT_TIMEOUT_S
    entity.network_timeout = entity.dimse_timeout = _NETWORK_TIMEOUT_S
    return entity


def configure_socket(event: Event) -> None:
    """pynetdicom has no timeout within a PDU, and Nagle's algorithm delays each response."""
    if (wrapper := event.assoc.dul.socket) and (connection := wrapper.socket):
        connection.settimeout(_NETWORK_TIMEOUT_S)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wrapper.recv = partial(_receive_bytes, connection)  # type: ignore[method-assign]


def disable_request_polling(event: Event) -> None:
    """Stop an SCU's reactor thread from consuming a C-STORE response, which then times out.

    https://github.com/pydicom/pynetdicom/issues/875 reports the same symptom for C-FIND.
    """
    get_message = event.assoc.dimse.get_msg

    def get_message_if_blocking(block: bool = False) -> Any:
        return get_message(block) if block else (None, None)

    event.assoc.dimse.get_msg = get_message_if_blocking  # type: ignore[method-assign]


def close_associations(associations: Sequence[Association]) -> None:
    """Close the sockets directly, as `Association.abort` waits for a peer that has stalled."""
    for association in associations:
        if association.dul.socket:
            association.dul.socket.close()
    for association in associations:
        if association.is_established:
            association.join(1)


def _receive_bytes(connection: socket.socket, size: int) -> bytearray:
    """pynetdicom reads 4 kB at a time, and each read must reacquire the GIL."""
    data = bytearray()
    while len(data) < size and (chunk := connection.recv(min(size - len(data), _MAX_PDU_BYTES))):
        data += chunk
    return data
