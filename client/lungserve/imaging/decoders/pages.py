"""Finds the pages of a TIFF and counts the frames of a GIF, in linear time and up to the limit.

Pillow takes quadratic time for a TIFF's pages, and scans any number of them.
"""

import io
import struct
from typing import Any, BinaryIO

from lungserve.errors import UnreadableError
from lungserve.imaging import limits

_IMAGE_WIDTH, _IMAGE_LENGTH = 256, 257
_TIFF_INTEGER_CODES = {1: "B", 3: "H", 4: "L", 16: "Q"}


class TiffPages:
    """The pages of a TIFF or BigTIFF, without thumbnails: those of half the area or less."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        stream.seek(0)
        head = stream.read(16)
        self._order = "<" if head.startswith(b"II") else ">"
        is_big_tiff = b"+" in head[2:4]
        self._offset = struct.Struct(self._order + ("Q" if is_big_tiff else "L"))
        self._entry_count = struct.Struct(self._order + ("Q" if is_big_tiff else "H"))
        self._entry = struct.Struct(self._order + ("HHQ8s" if is_big_tiff else "HHL4s"))
        # The header ends with the offset of the first image file directory (IFD).
        self._header_start = head[: self._offset.size]
        (offset,) = self._offset.unpack_from(head, self._offset.size)

        areas: dict[int, int] = {}
        while offset and offset not in areas:
            limits.check_frames(len(areas) + 1, limits.MAX_CLIP_FRAMES)
            area, next_offset = self._read_directory(offset)
            areas[offset], offset = area, next_offset
        largest = max(areas.values())
        self._offsets = [offset for offset, area in areas.items() if 2 * area > largest]

    def __len__(self) -> int:
        return len(self._offsets)

    def open_page(self, index: int) -> Any:
        """Return a binary stream of the file in which page `index` comes first."""
        header = self._header_start + self._offset.pack(self._offsets[index])
        return _HeaderOverlay(self._stream, header)

    def _read_directory(self, offset: int) -> tuple[int, int]:
        """Return the area of the page whose IFD is at `offset`, and the next IFD's offset."""
        self._stream.seek(offset)
        (entry_count,) = self._entry_count.unpack(self._stream.read(self._entry_count.size))
        # Entries ascend by tag, so the size is among the first few.
        leading_entries = self._stream.read(min(entry_count, 32) * self._entry.size)
        size = {
            tag: struct.unpack_from(self._order + _TIFF_INTEGER_CODES[field_type], value)[0]
            for tag, field_type, _, value in self._entry.iter_unpack(leading_entries)
            if tag in (_IMAGE_WIDTH, _IMAGE_LENGTH)
        }
        width, height = size.get(_IMAGE_WIDTH, 0), size.get(_IMAGE_LENGTH, 0)
        limits.check_pixels(width, height)
        self._stream.seek(offset + self._entry_count.size + entry_count * self._entry.size)
        return width * height, self._offset.unpack(self._stream.read(self._offset.size))[0]


class _HeaderOverlay:
    """`stream` with its first bytes replaced by `header`."""

    def __init__(self, stream: BinaryIO, header: bytes) -> None:
        self._stream, self._header = stream, header

    def read(self, size: int = -1) -> bytes:
        start = self._stream.tell()
        data = self._stream.read(size)
        if start >= len(self._header):
            return data
        replacement = self._header[start : start + len(data)]
        return replacement + data[len(replacement) :]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def count_gif_frames(stream: BinaryIO) -> int:
    """Walk the blocks up to the trailer, which alone shows that a GIF is complete."""

    def skip_color_table(flags: int) -> None:
        stream.seek(3 << (flags & 7) + 1 if flags & 0x80 else 0, io.SEEK_CUR)

    stream.seek(0)
    skip_color_table(stream.read(13)[10])
    frame_count = 0
    while (introducer := stream.read(1)) not in (b";", b""):
        if introducer == b",":
            frame_count += 1
            limits.check_frames(frame_count, limits.MAX_CLIP_FRAMES)
            skip_color_table(int.from_bytes(stream.read(9)[8:]))
        if introducer in (b",", b"!"):
            # The LZW code size or the extension's label precedes the data sub-blocks.
            stream.read(1)
            while block_size := int.from_bytes(stream.read(1)):
                stream.seek(block_size, io.SEEK_CUR)
    if not introducer:
        raise UnreadableError("is truncated: the GIF has no trailer.")
    return frame_count
