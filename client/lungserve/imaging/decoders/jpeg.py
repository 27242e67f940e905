"""JPEG headers, and 8-bit decoding that raises on the corruption that Pillow conceals."""

import io
import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg
from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from lungserve.imaging.decoders.color import to_grayscale
from lungserve.utils.types import Array

START_OF_SCAN = b"\xff\xda"
END_OF_IMAGE = b"\xff\xd9"

# libjpeg's warnings about some encoders' headers. None affects the pixels.
_HEADER_WARNINGS = re.compile(
    "Invalid SOS param|JFIF revision|extraneous bytes before marker 0x(c.|d[abd]|e.|fe)"
)
_EXTRANEOUS_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0xd9")


# Start-of-frame markers: SOF0 to SOF15 without DHT, JPG and DAC, and JPEG-LS's SOF55.
_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_LOSSLESS_MARKERS = (0xC3, 0xC7, 0xCB, 0xCF)
_MARKER = re.compile(rb"\xff[^\0\xff]")


class FrameHeader(NamedTuple):
    """The start-of-frame segment. `height` is 0 if a DNL marker states it later."""

    precision: int
    height: int
    width: int
    component_ids: bytes
    is_jfif: bool
    is_lossless: bool
    end_offset: int


def parse_frame_header(data: bytes) -> FrameHeader:
    """Parse the header of any JPEG process or of JPEG-LS. Pillow accepts only 8-bit JPEG."""
    offset, is_jfif = 2, False
    while marker := _MARKER.search(data, offset):
        start = marker.end()
        if marker[0][1] in _FRAME_MARKERS:
            precision, height, width, count = struct.unpack_from(">BHHB", data, start + 2)
            component_ids = data[start + 8 : start + 8 + 3 * count : 3]
            is_lossless = marker[0][1] in _LOSSLESS_MARKERS
            end = start + 8 + 3 * count
            return FrameHeader(precision, height, width, component_ids, is_jfif, is_lossless, end)
        is_jfif |= data.startswith(b"JFIF", start + 2)
        # A SPIFF header is followed by a second start-of-image marker, which has no length.
        offset = start + (0 if marker[0][1] == 0xD8 else int.from_bytes(data[start : start + 2]))
    raise ValueError("the JPEG has no frame header")


def open_header(data: bytes) -> Image.Image:
    return JpegImageFile(io.BytesIO(data))


def decode(data: bytes, header: Image.Image, reduction: int = 1) -> Array:
    """Decode to grayscale, smaller by the factor `reduction`: 1, 2, 4 or 8."""
    try:
        pixels = simplejpeg.decode_jpeg(
            data,
            colorspace="RGB" if header.mode == "CMYK" else "GRAY",
            min_width=-(-header.width // reduction),
            min_height=-(-header.height // reduction),
        )
    except ValueError as error:
        if not _is_harmless_warning(str(error), data):
            raise
        return np.asarray(header.convert("L"))
    return to_grayscale(pixels[: header.height // reduction, : header.width // reduction])


def _is_harmless_warning(message: str, data: bytes) -> bool:
    if extraneous := _EXTRANEOUS_BYTES.search(message):
        # Zeros are padding. Other bytes remain because corruption ended the scan early.
        return bytes(int(extraneous[1])) + END_OF_IMAGE in data
    return bool(_HEADER_WARNINGS.search(message)) and data.rstrip(b"\0").endswith(END_OF_IMAGE)
