"""Reads the files of a ZIP archive in place. Nothing is extracted to disk."""

import io
import struct
import zipfile
from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Any, BinaryIO, Protocol, Self, cast

from lungserve.errors import TooLargeError, UnreadableError
from lungserve.imaging import limits

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED_FLAG = 0x1
# Generous for `limits.MAX_ARCHIVE_FILES` entries. `zipfile` would parse any number.
_MAX_CENTRAL_DIRECTORY_BYTES = 2**24


class _Openable(Protocol):
    def open(self, mode: Any, /) -> Any: ...


@dataclass(frozen=True, slots=True, eq=False)
class ArchiveMember:
    """A file in a ZIP archive, with the part of `Path` that decoders use.

    It is accepted wherever a path is, and holds no open file.
    """

    archive: _Openable
    info: zipfile.ZipInfo = field(repr=False)
    data_offset: int = field(repr=False)

    def __str__(self) -> str:
        return str(self._path)

    @property
    def name(self) -> str:
        return self._path.name

    @property
    def parent(self) -> PurePosixPath:
        return self._path.parent

    @property
    def suffix(self) -> str:
        return self._path.suffix

    def exists(self) -> bool:
        return True

    is_file = exists

    def open(self, mode: str = "rb") -> BinaryIO:
        """Return a stream that decompresses on demand."""
        # `ZipFile.open` would need the central directory parsed again, or the archive kept open.
        stream = self.archive.open("rb")
        stream.seek(self.data_offset)
        member = zipfile.ZipExtFile(stream, "r", self.info, close_fileobj=True)
        member.name = str(self)
        return cast(BinaryIO, member)

    @property
    def _path(self) -> PurePosixPath:
        return PurePosixPath(str(self.archive), *_split_name(self.info))


class OpenArchive:
    """An archive that is already open, for members that are read one at a time."""

    def __init__(self, stream: BinaryIO, path: str) -> None:
        self._path = path
        self.read, self.seek, self.tell = stream.read, stream.seek, stream.tell
        self.seekable = stream.seekable

    def __str__(self) -> str:
        return self._path

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def open(self, mode: str = "rb") -> Self:
        return self

    def close(self) -> None:
        """Leave the stream open, because it belongs to the caller."""


def list_members(archive: _Openable) -> list[ArchiveMember]:
    """Return the files outside hidden directories, sorted by name, or raise an `InputError`."""
    with archive.open("rb") as stream:
        _check_central_directory(stream)
        with zipfile.ZipFile(stream) as zip_file:
            infos = [info for info in zip_file.infolist() if not info.is_dir()]
        _check_entries(infos)
        return [
            ArchiveMember(archive, info, _find_data_offset(stream, info))
            for info in sorted(infos, key=_split_name)
            if not any(part.startswith((".", "__MACOSX")) for part in _split_name(info)[:-1])
        ]


def buffer_if_archived(stream: BinaryIO) -> BinaryIO:
    """Read an archive member into memory, which checks its CRC and makes seeking cheap."""
    if not isinstance(stream, zipfile.ZipExtFile):
        return stream
    stream.seek(0)
    buffer = io.BytesIO()
    while chunk := stream.read(2**20):
        buffer.write(chunk)
        if buffer.tell() > limits.MAX_BUFFER_BYTES:
            raise TooLargeError(
                f"exceeds the limit of {limits.MAX_BUFFER_BYTES // 2**20} MiB for a file in a ZIP "
                "archive. Extract it first."
            )
    buffer.seek(0)
    return buffer


def _split_name(info: zipfile.ZipInfo) -> list[str]:
    parts = info.filename.replace("\\", "/").split("/")
    return [part for part in parts if part not in ("", ".", "..")]


def _find_data_offset(stream: BinaryIO, info: zipfile.ZipInfo) -> int:
    stream.seek(info.header_offset)
    signature, *field_lengths = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if signature != b"PK\3\4":
        raise UnreadableError("is a corrupt ZIP archive: a local file header is missing.")
    return stream.tell() + int(sum(field_lengths))


def _check_entries(infos: list[zipfile.ZipInfo]) -> None:
    if len(infos) > limits.MAX_ARCHIVE_FILES:
        raise _build_file_count_error()
    if sum(info.file_size for info in infos) > limits.MAX_BYTES:
        raise TooLargeError(f"expands beyond the limit of {limits.MAX_BYTES // 2**30} GiB.")
    if any(info.flag_bits & _ENCRYPTED_FLAG for info in infos):
        raise UnreadableError("is an encrypted ZIP archive. Extract it with its password first.")
    # The other methods are decompressed without a bound on memory.
    if any(info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for info in infos):
        raise UnreadableError(
            "is a ZIP archive compressed other than by Deflate. Extract it first."
        )


def _check_central_directory(stream: BinaryIO) -> None:
    size = stream.seek(0, io.SEEK_END)
    limits.check_bytes(size)
    stream.seek(max(0, size - 2**16 - 128))
    tail = stream.read()
    if (end := tail.rfind(b"PK\5\6")) < 0:
        raise UnreadableError("is a truncated ZIP archive: it has no central directory.")
    is_zip64 = tail[end - 76 : end - 72] == b"PK\6\6"
    size_field = tail[end - 36 : end - 28] if is_zip64 else tail[end + 12 : end + 16]
    if int.from_bytes(size_field, "little") > _MAX_CENTRAL_DIRECTORY_BYTES:
        raise _build_file_count_error()


def _build_file_count_error() -> TooLargeError:
    return TooLargeError(f"has more files than the limit of {limits.MAX_ARCHIVE_FILES:,}.")
