"""Admission control, and multipart parsing in memory. No upload is written to a disk."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

import anyio
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect, Request

from lungserve import Failure, OverloadedError, TooLargeError
from lungserve.imaging.limits import MAX_SLICES
from lungserve.imaging.memory_files import MemoryFile
from lungserve_gateway.http.errors import BadRequestError
from lungserve_gateway.metrics import Metrics

MEGABYTE = 10**6
_MAX_FIELDS, _MAX_FIELD_BYTES = 16, 4096
_IDLE_TIMEOUT_S = 30
# An upload counts as stalled once it is this far behind this rate.
_STALL_GRACE_S, _MIN_BYTES_PER_S = 1.0, 100_000
# Above the largest radiographs: such a body is a volume, a clip or an archive.
_BULK_BYTES = 64 * MEGABYTE
_USAGE = "Send multipart/form-data with a named file in the field `file`: curl -F file=@chest.dcm."
_OUT_OF_MEMORY = "The gateway's memory for uploads is full. Try again shortly."


@dataclass(frozen=True, slots=True)
class UploadLimits:
    """Per worker: the size of one body, and the number of requests that are being classified."""

    max_bytes: int = 512 * MEGABYTE
    max_pending: int = 64


@dataclass(frozen=True, slots=True)
class UploadForm:
    files: list[MemoryFile]
    fields: dict[str, str]


@dataclass(slots=True, eq=False)
class _Upload:
    size: int = 0
    stalls_at: float = field(default_factory=lambda: anyio.current_time() + _STALL_GRACE_S)
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)


class _InMemoryParser(MultiPartParser):
    # Starlette moves a file to the temporary directory beyond this size. Zero disables that.
    spool_max_size = 0
    is_complete = False

    def on_end(self) -> None:
        self.is_complete = True


class UploadLimiter:
    """Bounds pending predictions, and buffered bytes to `2 * max_bytes`. Not thread-safe.

    An unfinished upload holds only the bytes that it has sent, and no prediction slot.
    """

    def __init__(self, limits: UploadLimits, metrics: Metrics) -> None:
        self._limits, self._metrics = limits, metrics
        # For predictions only, so that probes and scrapes never wait for a thread.
        self.thread_limiter = anyio.CapacityLimiter(limits.max_pending)
        self._receiving: list[_Upload] = []
        self._pending: list[_Upload] = []

    @asynccontextmanager
    async def receive_form(self, request: Request, interface: str) -> AsyncIterator[UploadForm]:
        """Yield the request's form, which counts against the limits until the block ends."""
        self._receiving.append(upload := _Upload())
        try:
            self._check_size(announced := int(request.headers.get("content-length", 0)))
            self._check_capacity(is_bulk=announced > _BULK_BYTES)
            form = None
            upload.scope.deadline = anyio.current_time() + _IDLE_TIMEOUT_S
            with upload.scope, suppress(ClientDisconnect):
                form = await _parse_form(request, self._read_chunks(request, upload))
            if upload not in self._receiving:
                raise OverloadedError(_OUT_OF_MEMORY)
            if form is None:
                raise BadRequestError("The upload stopped before its end.")
            has_many_files = len(form.files) > 1 or form.files[0].suffix.lower() == ".zip"
            self._check_capacity(is_bulk=has_many_files or upload.size > _BULK_BYTES)
            self._receiving.remove(upload)
            self._pending.append(upload)
            yield form
        except (TooLargeError, OverloadedError) as error:
            self._metrics.record_result(Failure(None, error), interface)
            raise
        finally:
            for uploads in (self._receiving, self._pending):
                if upload in uploads:
                    uploads.remove(upload)

    async def _read_chunks(self, request: Request, upload: _Upload) -> AsyncGenerator[bytes]:
        async for chunk in request.stream():
            now = anyio.current_time()
            upload.size += len(chunk)
            upload.scope.deadline = now + _IDLE_TIMEOUT_S
            earned_s = len(chunk) / _MIN_BYTES_PER_S
            upload.stalls_at = min(max(upload.stalls_at, now) + earned_s, now + _STALL_GRACE_S)
            self._check_size(upload.size)
            self._evict_uploads(now)
            await anyio.lowlevel.checkpoint_if_cancelled()
            yield chunk

    def _evict_uploads(self, now: float) -> None:
        """Cancel uploads until the rest fit in memory: stalled ones first, then the newest."""
        budget = 2 * self._limits.max_bytes - sum(upload.size for upload in self._pending)
        while sum(upload.size for upload in self._receiving) > budget:
            started = [upload for upload in self._receiving if upload.size]
            stalled = [upload for upload in started if upload.stalls_at < now]
            evicted = max(stalled, key=lambda upload: upload.size, default=started[-1])
            self._receiving.remove(evicted)
            evicted.scope.cancel()

    def _check_size(self, size: int) -> None:
        if size > self._limits.max_bytes:
            limit_mb = self._limits.max_bytes // MEGABYTE
            raise TooLargeError(f"The upload is larger than the limit of {limit_mb} MB.")

    def _check_capacity(self, *, is_bulk: bool) -> None:
        # Bulk requests are refused at half the limit, which leaves slots for single images.
        limit = max(1, self._limits.max_pending // 2) if is_bulk else self._limits.max_pending
        if len(self._pending) >= limit:
            raise OverloadedError("The gateway has too many requests. Try again shortly.")


async def _parse_form(request: Request, chunks: AsyncGenerator[bytes]) -> UploadForm:
    if not request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        raise BadRequestError(_USAGE)
    parser = _InMemoryParser(
        request.headers,
        chunks,
        max_files=MAX_SLICES,
        max_fields=_MAX_FIELDS,
        max_part_size=_MAX_FIELD_BYTES,
    )
    try:
        parts = await parser.parse()
    except MultiPartException as error:
        if error.message.startswith("Too many files"):
            raise TooLargeError(f"The upload has more than {MAX_SLICES:,} files.") from error
        raise BadRequestError(f"{error.message} {_USAGE}") from error
    if not parser.is_complete:
        raise BadRequestError("The multipart body is truncated before its closing boundary.")
    form = UploadForm([], {})
    for name, part in request.query_params.multi_items() + parts.multi_items():
        if isinstance(part, str) == (name == "file"):
            raise BadRequestError(_USAGE)
        if not isinstance(part, str):
            form.files.append(MemoryFile(part.filename or "", await part.read()))
            await part.close()
        elif form.fields.setdefault(name, part) != part:
            raise BadRequestError(f"{name}: Given twice, with different values.")
    if not form.files:
        raise BadRequestError(_USAGE)
    return form
