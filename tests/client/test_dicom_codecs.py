"""Every compressed transfer syntax, with the client's own dependencies."""

import io
import struct
import sys
import zlib
from importlib.util import find_spec
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
from pydicom import uid
from pydicom.data import get_testdata_file

from lungserve import UnreadableError
from lungserve.imaging.decoding import decode
from lungserve.imaging.dicom.header import read_header
from lungserve.imaging.dicom.pixels import decode_frames
from support.images import (
    compress_frame,
    encode_compressed_dicom,
    encode_dataset,
    encode_encapsulated,
    encode_rle_segments,
    make_dicom_dataset,
)

LOSSLESS_SYNTAXES = [
    uid.RLELossless,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEG2000Lossless,
    uid.HTJ2KLossless,
    uid.HTJ2KLosslessRPCL,
]
parametrize_lossless_syntaxes = pytest.mark.parametrize(
    "syntax", LOSSLESS_SYNTAXES, ids=lambda syntax: syntax.keyword
)


@pytest.fixture(autouse=True)
def hide_gpl_codec(monkeypatch):
    monkeypatch.setitem(sys.modules, "libjpeg", None)


def decode_stored_values(data):
    ((_, stored),) = decode_frames(*read_header(io.BytesIO(data)), [0])
    return stored


def make_noise(dtype, bits, shape=(67, 75)):
    low = -(2 ** (bits - 1)) if np.dtype(dtype).kind == "i" else 0
    return np.random.default_rng(0).integers(low, low + 2**bits, shape, dtype)


@pytest.mark.parametrize(
    ("name", "expected_crc"),
    [
        ("693_J2KI.dcm", 0x557FACEE),
        ("693_J2KR.dcm", 0xF704E925),
        ("GDCMJ2K_TextGBR.dcm", 0x3917876D),
        ("J2K_pixelrep_mismatch.dcm", 0x33BFB872),
        ("JPEG-LL.dcm", 0x89C1C89F),
        ("JPEGLSNearLossless_16.dcm", 0x1D8715E6),
        ("JPGLosslessP14SV1_1s_1f_8b.dcm", 0xC7D36060),
        ("MR_small_RLE.dcm", 0x2614499C),
        ("MR_small_jpeg_ls_lossless.dcm", 0x2614499C),
        ("OBXXXX1A_rle.dcm", 0x035C154E),
        ("SC_rgb_jls_lossy_line.dcm", 0xAAB48C78),
        ("SC_rgb_jpeg_gdcm.dcm", 0x0EF37133),
        ("SC_rgb_rle_32bit.dcm", 0x965469BC),
        ("US1_J2KR.dcm", 0x1533FE9D),
    ],
)
def test_files_of_other_encoders_match_reference_decoders(name, expected_crc):
    """The checksums are of the pixels that pydicom 3.0 returns with its pylibjpeg plug-ins."""
    stored = decode_stored_values(Path(get_testdata_file(name, download=False)).read_bytes())
    assert zlib.crc32(stored.tobytes()) == expected_crc


@parametrize_lossless_syntaxes
@pytest.mark.parametrize(("dtype", "bits"), [("u1", 8), ("u2", 12), ("i2", 12), ("i2", 16)])
def test_monochrome_round_trip(syntax, dtype, bits):
    pixels = make_noise(dtype, bits)
    stored = decode_stored_values(encode_compressed_dicom(pixels, syntax, bits=bits))
    np.testing.assert_array_equal(stored, pixels, strict=True)


@parametrize_lossless_syntaxes
def test_rgb_round_trip(syntax):
    pixels = make_noise("u1", 8, (67, 75, 3))
    stored = decode_stored_values(encode_compressed_dicom(pixels, syntax, "RGB"))
    np.testing.assert_array_equal(stored, pixels, strict=True)


def encode_words(words, syntax, **attributes):
    """Encode all 16 bits of `words`, whatever BitsStored says."""
    dataset = make_dicom_dataset(words, **attributes)
    if syntax.is_compressed:
        return encode_encapsulated(dataset, syntax, [compress_frame(words, syntax)])
    return encode_dataset(dataset)


@pytest.mark.parametrize(
    "syntax", [uid.ExplicitVRLittleEndian, uid.JPEGLSNearLossless, *LOSSLESS_SYNTAXES]
)
@pytest.mark.parametrize("dtype", ["u2", "i2"])
@pytest.mark.parametrize("high_bit", [11, 13, 15])
def test_only_stored_bits_are_read(syntax, dtype, high_bit):
    pixels, shift = make_noise(dtype, 12), high_bit - 11
    overlay = make_noise("u2", 16)[::-1] & ~np.uint16(0xFFF << shift)
    words = ((pixels.view("u2") & 0xFFF) << shift | overlay).view(dtype)
    data = encode_words(words, syntax, BitsStored=12, HighBit=high_bit)
    np.testing.assert_array_equal(decode_stored_values(data), pixels)


@pytest.mark.parametrize("syntax", [uid.ExplicitVRLittleEndian, uid.JPEG2000Lossless])
@pytest.mark.parametrize("dtype", ["u2", "i2"])
def test_high_bit_that_contradicts_the_values_is_ignored(syntax, dtype):
    pixels = make_noise(dtype, 12)
    data = encode_words(pixels, syntax, BitsStored=12, HighBit=15)
    np.testing.assert_array_equal(decode_stored_values(data), pixels)


def test_high_bit_applies_to_a_narrow_value_range():
    pixels = 2000 + make_noise("u2", 7)
    data = encode_words(pixels << 4, uid.ExplicitVRLittleEndian, BitsStored=12, HighBit=15)
    np.testing.assert_array_equal(decode_stored_values(data), pixels)


@pytest.mark.parametrize("syntax", [uid.JPEGExtended12Bit, *LOSSLESS_SYNTAXES])
@pytest.mark.parametrize("fraction", [0.2, 0.5, 0.95])
@pytest.mark.parametrize("bits", [8, 12])
def test_truncated_codestream_with_end_marker_is_unreadable(xray_image, syntax, fraction, bits):
    pixels = xray_image[::2, ::2] if bits == 8 else xray_image[::2, ::2].astype(np.uint16) * 16
    frame = compress_frame(np.ascontiguousarray(pixels), syntax, bits)
    truncated = frame[: int(fraction * len(frame))] + b"\xff\xd9"
    with pytest.raises(UnreadableError):
        decode(encode_encapsulated(make_dicom_dataset(pixels, bits=bits), syntax, [truncated]))


@pytest.mark.parametrize("syntax", [uid.JPEGExtended12Bit, uid.JPEGLosslessSV1])
def test_jpeg_that_ends_in_the_middle_value_is_complete(syntax):
    pixels = make_noise("u2", 12)
    pixels[32:] = 2048
    stored = decode_stored_values(encode_compressed_dicom(pixels, syntax, bits=12))
    np.testing.assert_allclose(stored, pixels, atol=3)


def test_jpeg_precision_below_bits_stored_keeps_values_positive():
    pixels = make_noise("u2", 12).astype("i2")
    frames = [compress_frame(pixels, uid.JPEGLosslessSV1, 12)]
    data = encode_encapsulated(make_dicom_dataset(pixels), uid.JPEGLosslessSV1, frames)
    np.testing.assert_array_equal(decode_stored_values(data), pixels, strict=True)


def test_planar_jpeg_ls_is_interleaved():
    pixels = make_noise("u1", 8, (67, 75, 3))
    frame = imagecodecs.jpegls_encode(np.ascontiguousarray(pixels.transpose(2, 0, 1)), planar=True)
    data = encode_encapsulated(make_dicom_dataset(pixels, "RGB"), uid.JPEGLSLossless, [frame])
    np.testing.assert_array_equal(decode_stored_values(data), pixels)


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEGExtended12Bit])
def test_ybr_is_converted_to_rgb(xray_image, syntax):
    rgb = np.dstack([xray_image] * 3)
    ybr = np.dstack([xray_image, *[np.full_like(xray_image, 128)] * 2])
    # The lossy encoder converts to YBR itself.
    pixels = rgb if syntax == uid.JPEGExtended12Bit else ybr
    stored = decode_stored_values(encode_compressed_dicom(pixels, syntax, "YBR_FULL"))
    np.testing.assert_allclose(stored, rgb, atol=2)


def test_twelve_bit_lossy_jpeg(xray_image):
    pixels = xray_image.astype(np.uint16) * 16
    stored = decode_stored_values(encode_compressed_dicom(pixels, uid.JPEGExtended12Bit, bits=12))
    np.testing.assert_allclose(stored, pixels, atol=3)


@pytest.mark.parametrize(("extra_pixels", "suffix"), [(1, b""), (0, b"\0"), (0, b"\xff")])
def test_rle_segment_padding_is_ignored(extra_pixels, suffix):
    pixels = make_noise("u1", 8)
    segment = imagecodecs.packbits_encode(pixels.tobytes() + bytes(extra_pixels)) + suffix
    segment += bytes(len(segment) % 2)
    frames = [encode_rle_segments([segment])]
    data = encode_encapsulated(make_dicom_dataset(pixels), uid.RLELossless, frames)
    np.testing.assert_array_equal(decode_stored_values(data), pixels)


@pytest.mark.parametrize("syntax", [uid.JPEGLossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_codestream_size_must_match_header(syntax):
    pixels = make_noise("u1", 8)
    data = encode_encapsulated(
        make_dicom_dataset(pixels), syntax, [compress_frame(pixels.T.copy(), syntax)]
    )
    with pytest.raises(UnreadableError, match="another size"):
        decode_stored_values(data)


def test_jpeg_with_dnl_marker_needs_the_gpl_extra(monkeypatch):
    pixels = make_noise("u2", 12)
    frame = compress_frame(pixels, uid.JPEGLosslessSV1, 12)
    size = struct.pack(">HH", *pixels.shape)
    frame = (
        frame.replace(size, b"\0\0" + size[2:], 1)[:-2] + b"\xff\xdc\0\4" + size[:2] + frame[-2:]
    )
    data = encode_encapsulated(make_dicom_dataset(pixels, bits=12), uid.JPEGLosslessSV1, [frame])
    with pytest.raises(UnreadableError, match=r"\.\[gpl\]"):
        decode_stored_values(data)

    monkeypatch.undo()
    # CI runs this file both with and without the extra.
    if find_spec("libjpeg"):
        np.testing.assert_array_equal(decode_stored_values(data), pixels)
