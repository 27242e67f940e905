import io
import os
import struct
import threading
import zlib

import cv2
import numpy as np
import pytest
from PIL import Image

from lungserve.imaging.decoding import decode
from support.images import assert_same_frame, decode_single_frame, encode_image, make_ct_phantom


def to_rgb(gray):
    return np.dstack([gray] * 3)


def to_12_bits(gray):
    return np.rint(gray / 255 * 4095).astype(np.uint16)


def encode_with_opencv(suffix, pixels):
    return cv2.imencode(suffix, pixels)[1].tobytes()


def make_shuffled_palette_image(gray):
    order = np.random.default_rng(0).permutation(256).astype(np.uint8)
    image = Image.fromarray(np.argsort(order).astype(np.uint8)[gray])
    image.putpalette(np.repeat(order, 3).tobytes())
    return image


LOSSLESS_ENCODERS = {
    "png": lambda image: encode_image(image, "PNG"),
    "bmp": lambda image: encode_image(image, "BMP"),
    "gif": lambda image: encode_image(image, "GIF"),
    "webp": lambda image: encode_image(image, "WEBP", lossless=True),
    "tiff lzw": lambda image: encode_image(image, "TIFF", compression="tiff_lzw"),
    "tiff float": lambda image: encode_image(image.astype(np.float32) / 255, "TIFF"),
    "tiff cmyk": lambda image: encode_image(Image.fromarray(image).convert("CMYK"), "TIFF"),
    "tiff big-endian": lambda image: encode_image(
        (image.astype(np.uint16) * 257).astype(">u2"), "TIFF"
    ),
    "tiff rgb 12 in 16": lambda image: encode_with_opencv(
        ".tiff", to_rgb(image.astype(np.uint16) * 16)
    ),
    "png 16": lambda image: encode_image(image.astype(np.uint16) * 257, "PNG"),
    "png 12 in 16": lambda image: encode_image(image.astype(np.uint16) * 16, "PNG"),
    "png rgb 12 in 16": lambda image: encode_with_opencv(
        ".png", to_rgb(image.astype(np.uint16) * 16)
    ),
    "png rgb": lambda image: encode_image(to_rgb(image), "PNG"),
    "png rgba": lambda image: encode_image(Image.fromarray(image).convert("RGBA"), "PNG"),
    "png gray alpha": lambda image: encode_image(Image.fromarray(image).convert("LA"), "PNG"),
    "png palette": lambda image: encode_image(make_shuffled_palette_image(image), "PNG"),
    "array rgb": to_rgb,
    "array one channel": lambda image: image[..., None],
    "array float": lambda image: image / 255,
    "array int64": lambda image: image.astype(np.int64),
    "array column-major": np.asfortranarray,
    "file object": lambda image: io.BytesIO(encode_image(image, "PNG")),
}


@pytest.mark.parametrize("format_name", LOSSLESS_ENCODERS)
def test_every_lossless_format_decodes_to_same_frame(xray_image, format_name):
    assert_same_frame(LOSSLESS_ENCODERS[format_name](xray_image), xray_image)


def test_twelve_bit_image_differs_only_by_rounding(xray_image):
    assert_same_frame(encode_image(to_12_bits(xray_image), "PNG"), xray_image, within=0.1)


@pytest.mark.parametrize("mode", ["L", "RGB", "CMYK"])
@pytest.mark.parametrize("progressive", [False, True])
def test_jpeg(xray_image, mode, progressive):
    image = Image.fromarray(xray_image).convert(mode)
    assert_same_frame(
        encode_image(image, "JPEG", quality=98, progressive=progressive), xray_image, within=1
    )


@pytest.mark.parametrize("size", [(1601, 1703), (3301, 3502)])
def test_reduced_jpeg_decoding_matches_full_size(xray_image, size):
    jpeg = encode_image(cv2.resize(xray_image, size), "JPEG")
    small, full = (
        cv2.equalizeHist(decode_single_frame(source))
        for source in (jpeg, np.asarray(Image.open(io.BytesIO(jpeg))))
    )
    assert np.abs(small.astype(int) - full).mean() < 1


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
@pytest.mark.parametrize(
    ("orientation", "stored_as"),
    [
        (2, Image.Transpose.FLIP_LEFT_RIGHT),
        (3, Image.Transpose.ROTATE_180),
        (4, Image.Transpose.FLIP_TOP_BOTTOM),
        (5, Image.Transpose.TRANSPOSE),
        (6, Image.Transpose.ROTATE_90),
        (7, Image.Transpose.TRANSVERSE),
        (8, Image.Transpose.ROTATE_270),
    ],
)
def test_exif_rotation(xray_image, kind, orientation, stored_as, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = orientation
    options = {"JPEG": {"quality": 98}, "WEBP": {"lossless": True, "method": 0}}.get(kind, {})
    path = tmp_path / "turned"
    path.write_bytes(
        encode_image(Image.fromarray(xray_image).transpose(stored_as), kind, exif=exif, **options)
    )
    assert_same_frame(path, xray_image, within=1)


@pytest.mark.parametrize("name", ["chest.jpg", "CHEST.PNG", "chest", "Röntgen 胸部.dcm"])
def test_file_name_is_ignored(xray_image, tmp_path, name):
    (tmp_path / name).write_bytes(encode_image(xray_image, "PNG"))
    assert_same_frame(str(tmp_path / name), xray_image)


def test_pipe_is_decoded(xray_image):
    reader, writer = os.pipe()

    def write_png():
        with os.fdopen(writer, "wb") as stream:
            stream.write(encode_image(xray_image, "PNG"))

    threading.Thread(target=write_png).start()
    with os.fdopen(reader, "rb") as stream:
        assert_same_frame(stream, xray_image)


def test_transparent_pixels_are_ignored(xray_image):
    canvas = np.random.default_rng(0).integers(0, 256, (700, 700, 4), np.uint8)
    canvas[..., 3] = 0
    canvas[50:650, 70:630] = np.dstack(
        [xray_image, xray_image, xray_image, np.full_like(xray_image, 255)]
    )
    assert_same_frame(encode_image(canvas, "PNG"), xray_image)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_jpeg_compressed_border_is_trimmed(xray_image, level):
    inside = xray_image[150:480, 100:440]
    screenshot = encode_image(np.pad(inside, 77, constant_values=level), "JPEG", quality=85)
    assert np.abs(np.subtract(decode_single_frame(screenshot).shape, inside.shape)).max() <= 1


def test_bright_text_does_not_set_value_range(xray_image):
    marked = to_12_bits(xray_image)
    marked[20:40, 20:40] = 65535
    assert len(np.unique(decode_single_frame(marked))) > 200


def test_mpo_preview_is_not_a_frame(xray_image):
    preview = Image.fromarray(xray_image[::4, ::4])
    decoded = decode(encode_image(xray_image, "MPO", save_all=True, append_images=[preview]))
    assert (decoded.form, len(decoded.frames)) == ("still", 1)


def test_decode_does_not_modify_input_array(xray_image):
    array = xray_image.copy()
    decode_single_frame(array)[:] = 0
    assert np.array_equal(array, xray_image)


def test_16_bit_white_is_zero_tiff_is_inverted(xray_image):
    tiff = encode_image(65535 - xray_image.astype(np.uint16) * 257, "TIFF")
    black_is_zero = struct.pack("<HHIH", 262, 3, 1, 1)
    assert black_is_zero in tiff
    assert_same_frame(tiff.replace(black_is_zero, struct.pack("<HHIH", 262, 3, 1, 0)), xray_image)


def test_tiff_thumbnail_is_not_a_frame(xray_image):
    thumbnail = Image.fromarray(xray_image[::4, ::4])
    assert_same_frame(
        encode_image(xray_image, "TIFF", save_all=True, append_images=[thumbnail]), xray_image
    )


def test_hounsfield_units_in_a_tiff():
    assert_same_frame(encode_image(make_ct_phantom().astype(np.float32), "TIFF"), make_ct_phantom())


@pytest.mark.parametrize(
    "modify",
    [
        lambda jpeg: jpeg.replace(b"\xff\xda", b"\0\0\xff\xda"),
        lambda jpeg: jpeg.replace(b"\x01\x01\0\0\x3f\0", b"\x01\x01\0\0\0\0"),
        lambda jpeg: jpeg[:-2] + bytes(40) + jpeg[-2:],
        lambda jpeg: jpeg + b"trailer",
    ],
)
def test_jpeg_header_deviations_are_accepted(xray_image, modify):
    jpeg = encode_image(xray_image, "JPEG")
    assert modify(jpeg) != jpeg
    assert_same_frame(modify(jpeg), jpeg)


def test_interlaced_png(xray_image):
    passes = [
        (0, 0, 8, 8),
        (0, 4, 8, 8),
        (4, 0, 8, 4),
        (0, 2, 4, 4),
        (2, 0, 4, 2),
        (0, 1, 2, 2),
        (1, 0, 2, 1),
    ]
    rows = b"".join(
        b"\0" + row.tobytes()
        for y, x, down, across in passes
        for row in xray_image[y::down, x::across]
    )
    chunks = [
        b"IHDR" + struct.pack(">II5B", 560, 600, 8, 0, 0, 0, 1),
        b"IDAT" + zlib.compress(rows),
        b"IEND",
    ]
    body = b"".join(
        struct.pack(">I", len(c) - 4) + c + struct.pack(">I", zlib.crc32(c)) for c in chunks
    )
    assert_same_frame(b"\x89PNG\r\n\x1a\n" + body, xray_image)


@pytest.mark.parametrize("bits", [1, 4])
def test_low_bit_depth_png(xray_image, bits):
    image = (
        Image.fromarray(xray_image > 128) if bits == 1 else Image.fromarray(xray_image).quantize(16)
    )
    assert_same_frame(encode_image(image, "PNG", bits=bits), np.asarray(image.convert("L")))
