"""Reads stored pixel values from a DICOM stream, one frame at a time."""

import io
import struct
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import numpy as np
from pydicom import Dataset, encaps, uid
from pydicom.datadict import keyword_for_tag
from pydicom.pixels.decoders.base import get_decoder
from pydicom.pixels.utils import as_pixel_options

from lungserve.errors import UnreadableError
from lungserve.imaging.decoders import jpeg
from lungserve.imaging.dicom.attributes import get_frame_count
from lungserve.imaging.dicom.codecs import check_transfer_syntax, decompress_frame
from lungserve.imaging.dicom.samples import (
    YBR_INTERPRETATIONS,
    convert_ybr_to_rgb,
    extract_stored_bits,
)
from lungserve.utils.types import Array


def decode_frames(
    header: Dataset, stream: BinaryIO, indices: Sequence[int]
) -> Iterator[tuple[int, Array]]:
    """Yield the frames at `indices` in file order. `stream` is positioned at the pixel element."""
    syntax = header.file_meta.TransferSyntaxUID
    check_transfer_syntax(syntax)
    element, length = enter_pixel_element(header, stream)
    if not syntax.is_compressed:
        decoder, options = get_decoder(syntax), as_pixel_options(header, **element)
        options["correct_unused_bits"] = False
        is_integer, start = element["pixel_keyword"] == "PixelData", stream.tell()
        if stream.seek(0, io.SEEK_END) - start < length or length < _get_native_length(header):
            raise UnreadableError("is truncated: it holds fewer pixels than its header states.")
        for index in sorted(indices):
            stream.seek(start)
            frame, properties = decoder.as_array(stream, index=index, raw=True, **options)
            if index == get_frame_count(header) - 1 and _ends_in_unwritten_zeros(frame):
                raise UnreadableError("is truncated: its last pixels were never written.")
            frame = extract_stored_bits(frame, header) if is_integer else frame
            is_ybr = properties["photometric_interpretation"] in YBR_INTERPRETATIONS
            yield index, convert_ybr_to_rgb(frame) if is_ybr else frame
        return

    for index, data in _iterate_encapsulated_frames(header, stream):
        if index in indices:
            yield index, decompress_frame(header, data)


def enter_pixel_element(header: Dataset, stream: BinaryIO) -> tuple[dict[str, Any], int]:
    """Read the element's tag. Return pydicom's decoder options for it, and its length."""
    syntax = header.file_meta.TransferSyntaxUID
    order = "<" if syntax.is_little_endian else ">"
    start = stream.read(8)
    if len(start) < 8:
        raise UnreadableError("has no pixel data: it is truncated, or was saved without its image.")
    group, element, length = struct.unpack(f"{order}HHL", start)
    options = {"pixel_keyword": keyword_for_tag(group << 16 | element)}
    if not header.original_encoding[0]:
        options["pixel_vr"] = start[4:6].decode()
        (length,) = struct.unpack(f"{order}L", stream.read(4))
    return options, length


def _iterate_encapsulated_frames(header: Dataset, stream: BinaryIO) -> Iterator[tuple[int, bytes]]:
    frame_count = get_frame_count(header)
    has_end_marker = header.file_meta.TransferSyntaxUID != uid.RLELossless
    frames = encaps.generate_frames(stream, number_of_frames=frame_count)
    for index in range(frame_count):
        data = next(frames, b"")
        if not data or (has_end_marker and jpeg.END_OF_IMAGE not in data.rstrip(b"\0")[-16:]):
            raise UnreadableError(f"is truncated in frame {index + 1} of {frame_count}.")
        yield index, data


def _ends_in_unwritten_zeros(frame: Array) -> bool:
    """Detect an interrupted copy, which ends inside a row. A black margin is straight or tapers."""
    height, width = frame.shape[:2]
    if frame[-max(1, height // 20) :].any():
        return False
    written = frame.reshape(height, width, -1).any(axis=2)
    rows = np.flatnonzero(written.any(axis=1))
    if len(rows) < 16:
        return False
    last, above = written[rows[-1]], written[rows[-16:-1]]
    end = int(np.flatnonzero(last)[-1]) + 1
    is_full_until_the_break = last[:end].mean() > 0.9 and end >= 2
    return bool(
        is_full_until_the_break and width - end >= 8 and above[:, end:].mean(axis=1).min() > 0.9
    )


def _get_native_length(header: Dataset) -> int:
    samples = 2 if header.PhotometricInterpretation == "YBR_FULL_422" else header.SamplesPerPixel
    pixels = header.Rows * header.Columns * get_frame_count(header)
    return int(pixels * samples * header.BitsAllocated // 8)
