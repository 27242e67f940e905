"""Decompresses one encapsulated DICOM frame to its stored values.

The codecs are called directly. pydicom's plug-ins need further packages, hold the GIL, and
allocate whatever size a codestream states.
"""

import re
import struct
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import imagecodecs
import numpy as np
from pydicom import Dataset, uid

from lungserve.errors import UnreadableError
from lungserve.imaging.decoders import jpeg
from lungserve.imaging.dicom.samples import (
    YBR_INTERPRETATIONS,
    convert_ybr_to_rgb,
    extract_stored_bits,
)
from lungserve.utils.concurrency import count_usable_cores
from lungserve.utils.types import Array

# libjpeg-turbo's messages for valid JPEG that it does not implement: hierarchical and lossless
# arithmetic coding, a height in a DNL marker, and unusual precisions or sampling factors.
_UNSUPPORTED_JPEG = re.compile("Unsupported JPEG|not (implemented|supported)", re.IGNORECASE)
# Entropy-coded bytes, then the same after each restart marker that a truncated scan may await.
_SCAN_FILLER = b"".join(
    marker + bytes(range(128)) for marker in (b"", *(bytes([0xFF, 0xD0 + n]) for n in range(8)))
)
_RLE_HEADER = struct.Struct("<16L")


class _Samples(NamedTuple):
    """A codec's output. The sign bit of a signed value is bit `precision - 1`."""

    pixels: Array
    precision: int
    is_ybr: bool
    is_lossless: bool


def check_transfer_syntax(syntax: uid.UID) -> None:
    """Raise `UnreadableError` unless `syntax` is uncompressed or has a codec here."""
    if syntax not in (*_CODECS, uid.JPEGBaseline8Bit, *uid.UncompressedTransferSyntaxes):
        raise UnreadableError(f"uses a transfer syntax that is not supported: {syntax.name}.")


def decompress_frame(header: Dataset, data: bytes) -> Array:
    """Return `[rows, columns]` stored values, or `[rows, columns, 3]` RGB values."""
    syntax = header.file_meta.TransferSyntaxUID
    if syntax == uid.JPEGBaseline8Bit:
        return _decode_baseline_jpeg(header, data)
    pixels, precision, is_ybr, is_lossless = _CODECS[syntax](header, data)
    if pixels.ndim == 3:
        return convert_ybr_to_rgb(pixels) if is_ybr else pixels
    itemsize = max(pixels.itemsize, header.BitsAllocated // 8)
    pixels = pixels.astype(f"{'i' if header.PixelRepresentation else 'u'}{itemsize}", copy=False)
    if (unused_bits := 8 * itemsize - precision) > 0:
        pixels <<= unused_bits
        pixels >>= unused_bits
    # Lossy compression cannot carry an overlay, and its overshoot must not wrap around.
    has_extra_bits = is_lossless and precision > header.BitsStored
    return extract_stored_bits(pixels, header) if has_extra_bits else pixels


def _decode_baseline_jpeg(header: Dataset, data: bytes) -> Array:
    """Return unsigned luminance, whatever the header says about color and sign."""
    image = jpeg.open_header(data)
    _check_size(header, image.height, image.width)
    return jpeg.decode(data, image)


def _decode_jpeg(header: Dataset, data: bytes) -> _Samples:
    frame = jpeg.parse_frame_header(data)
    _check_size(header, frame.height or header.Rows, frame.width)
    # With equal color spaces, libjpeg-turbo returns the components unconverted.
    color_space = "RGB" if len(frame.component_ids) == 3 else None
    decode = partial(imagecodecs.jpeg8_decode, colorspace=color_space, outcolorspace=color_space)
    try:
        pixels = decode(data)
    except imagecodecs.Jpeg8Error as error:
        if not _UNSUPPORTED_JPEG.search(str(error)):
            raise
        pixels = _decode_jpeg_with_gpl_codec(data)
        _check_size(header, *pixels.shape[:2])
    else:
        _check_scan_is_complete(data, pixels, frame.precision, decode)
    # Encoders lower the precision to fit non-negative values, which does not move the sign bit.
    precision = max(frame.precision, header.BitsStored)
    return _Samples(pixels, precision, _is_ybr_jpeg(header, frame), frame.is_lossless)


def _check_scan_is_complete(
    data: bytes, pixels: Array, precision: int, decode: Callable[[bytes], Array]
) -> None:
    """libjpeg-turbo silently fills the rest of a scan that ends early with the middle value."""
    if not (pixels[-1] == 2 ** (precision - 1)).all(axis=0).any():
        return
    # The last row may really have that value. Then the decoder never reads what follows the scan.
    end = data.rindex(jpeg.END_OF_IMAGE)
    extended = data[:end] + _SCAN_FILLER + data[end:]
    if not np.array_equal(decode(extended), pixels):
        raise UnreadableError("is truncated: its JPEG scan ends before the last row.")


def _decode_jpeg_with_gpl_codec(data: bytes) -> Array:
    try:
        import libjpeg
    except ImportError as error:
        raise UnreadableError(
            "uses a rare JPEG process that only a GPL codec decodes. Export it in another "
            "transfer syntax or, in a clone of lungserve, run: pip install '.[gpl]'"
        ) from error
    return np.array(libjpeg.decode(data, colour_transform=0))


def _decode_jpeg_ls(header: Dataset, data: bytes) -> _Samples:
    frame = jpeg.parse_frame_header(data)
    _check_size(header, frame.height or header.Rows, frame.width)
    pixels = imagecodecs.jpegls_decode(data, planar=False)
    # The near-lossless transfer syntax also admits lossless scans, whose NEAR parameter is 0.
    scan = data.index(jpeg.START_OF_SCAN, frame.end_offset)
    is_lossless = data[scan + 5 + 2 * data[scan + 4]] == 0
    return _Samples(pixels, frame.precision, _is_ybr_jpeg(header, frame), is_lossless)


def _decode_jpeg_2000(header: Dataset, data: bytes) -> _Samples:
    info = imagecodecs.jpeg2k_info(data, planar=False)
    _check_size(header, *info["shape"][:2])
    pixels = imagecodecs.jpeg2k_decode(data, planar=False, numthreads=count_usable_cores())
    # A reversible transform is lossy too if the codestream was cut to a bit rate.
    is_lossy = header.file_meta.TransferSyntaxUID in (uid.JPEG2000, uid.HTJ2K) and (
        header.get("LossyImageCompression") == "01"
    )
    return _Samples(
        pixels, info["bitspersample"], _is_ybr(header), info["reversible"] and not is_lossy
    )


def _decode_rle(header: Dataset, data: bytes) -> _Samples:
    """Decode PS3.5 Annex G: a PackBits segment for each byte of each sample, high byte first."""
    segment_count, *offsets = _RLE_HEADER.unpack_from(data)
    itemsize, sample_count = header.BitsAllocated // 8, header.SamplesPerPixel
    if segment_count != itemsize * sample_count or not 0 < segment_count <= len(offsets):
        raise UnreadableError(
            f"has {segment_count} RLE segments, but its header implies {itemsize * sample_count}."
        )
    pixel_count = header.Rows * header.Columns
    interleaved = np.empty((pixel_count, sample_count, itemsize), np.uint8)
    for index, (start, end) in enumerate(pairwise([*offsets[:segment_count], len(data)])):
        sample_index, byte_index = divmod(index, itemsize)
        segment = _decode_rle_segment(memoryview(data)[start:end], pixel_count)
        interleaved[:, sample_index, -1 - byte_index] = segment
    pixels = interleaved.view(f"<u{itemsize}").reshape(header.Rows, header.Columns, sample_count)
    pixels = pixels[..., 0] if sample_count == 1 else pixels
    return _Samples(pixels, header.BitsAllocated, _is_ybr(header), is_lossless=True)


def _decode_rle_segment(segment: memoryview, pixel_count: int) -> Array:
    # Encoders pad a segment, before compression with extra pixels or after it with any byte.
    output = np.empty(2 * pixel_count + 128, np.uint8)
    try:
        decoded = imagecodecs.packbits_decode(segment, out=output)
    except imagecodecs.PackbitsError:
        decoded = imagecodecs.packbits_decode(segment[:-1], out=output)
    if len(decoded) < pixel_count:
        raise UnreadableError(
            f"is truncated: an RLE segment holds {len(decoded):,} of {pixel_count:,} pixels."
        )
    return decoded[:pixel_count]


def _check_size(header: Dataset, height: int, width: int) -> None:
    if (height, width) != (header.Rows, header.Columns):
        raise UnreadableError(
            f"holds a compressed frame of another size ({width} x {height}) than its header "
            f"states ({header.Columns} x {header.Rows})."
        )


def _is_ybr(header: Dataset) -> bool:
    return header.PhotometricInterpretation in YBR_INTERPRETATIONS


def _is_ybr_jpeg(header: Dataset, frame: jpeg.FrameHeader) -> bool:
    """The codestream overrides PhotometricInterpretation, which converters often leave stale."""
    return frame.component_ids.upper() != b"RGB" and (frame.is_jfif or _is_ybr(header))


_CODECS: dict[uid.UID, Callable[[Dataset, bytes], _Samples]] = {
    **dict.fromkeys((uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1), _decode_jpeg),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, _decode_jpeg_ls),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, _decode_jpeg_2000),
    uid.RLELossless: _decode_rle,
}
