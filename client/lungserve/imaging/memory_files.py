"""In-memory files, such as uploads, grouped into inputs like the files of a directory."""

import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import BinaryIO, cast

from lungserve.imaging.discovery import Found, Series, expand_archives, group_files_by_series


@dataclass(frozen=True, slots=True, eq=False)
class MemoryFile:
    """The part of `Path` that decoders use. Not a `PathLike`: `path` is untrusted."""

    path: str
    data: bytes = field(repr=False)

    def __str__(self) -> str:
        return self.path

    @property
    def name(self) -> str:
        return PurePosixPath(self.path).name

    @property
    def parent(self) -> PurePosixPath:
        # Always relative, or the slices of a series might have no common directory.
        return PurePosixPath(self.path.lstrip("/")).parent

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.path).suffix

    def exists(self) -> bool:
        return True

    is_file = exists

    def open(self, mode: str = "rb") -> BinaryIO:
        stream = io.BytesIO(self.data)
        stream.name = self.path
        return stream


def find_inputs_in_memory(files: Sequence[MemoryFile]) -> tuple[list[BinaryIO | Series], list[str]]:
    """Return the inputs, with each CT series as one, and the names of the skipped files.

    A file named `*.zip` is replaced with the applicable inputs in it, as streams that decompress on
    demand. `decode` reads a ZIP archive of any name if it holds one input.
    """
    paths = cast(Sequence[Path], files)
    found = group_files_by_series(paths) if len(files) > 1 else Found((), tuple(paths))
    found = expand_archives(found, applicable_only=True)
    if not found.inputs:
        # Without any image, decoding each file reports its error.
        return [file.open() for file in files], []
    inputs = [item if isinstance(item, Series) else item.open("rb") for item in found.inputs]
    return list(inputs), [str(stray) for stray in found.strays]
