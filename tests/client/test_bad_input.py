import gzip
import struct
import subprocess
import sys
import zlib

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from lungserve import NotApplicableError, TooLargeError, UnreadableError
from lungserve.imaging import limits
from lungserve.imaging.decoding import decode
from support.images import (
    LPS_AFFINE,
    encode_compressed_dicom,
    encode_dataset,
    encode_dicom,
    encode_encapsulated,
    encode_image,
    make_ct_phantom,
    make_dicom_dataset,
    write_clip,
)


def make_clip_encoder(name, codec="mpeg4", **options):
    def encode(xray_image, directory):
        frames = (np.roll(xray_image[:256, :256], 3 * step, 1) for step in range(40))
        return write_clip(directory / name, frames, codec, **options).read_bytes()

    return encode


def encode_nifti():
    return nibabel.Nifti1Image(np.stack([make_ct_phantom()] * 8).T, LPS_AFFINE).to_bytes()


ENCODERS = {
    **{
        kind: lambda image, _, kind=kind: encode_image(image, kind)
        for kind in ("PNG", "JPEG", "BMP", "TIFF", "WEBP")
    },
    "progressive jpeg": lambda image, _: encode_image(image, "JPEG", progressive=True),
    "gif": lambda image, _: encode_image(
        image, "GIF", save_all=True, append_images=[Image.fromarray(255 - image)]
    ),
    "dicom": lambda image, _: encode_dicom(image),
    "dicom clip": lambda image, _: encode_dicom(np.stack([image] * 3)),
    "dicom jpeg": lambda image, _: encode_encapsulated(
        make_dicom_dataset(image), uid.JPEGBaseline8Bit, [encode_image(image, "JPEG")]
    ),
    "dicom rle": lambda image, _: encode_compressed_dicom(image, uid.RLELossless),
    "dicom jpeg-ls": lambda image, _: encode_compressed_dicom(image, uid.JPEGLSLossless),
    "dicom jpeg 2000": lambda image, _: encode_compressed_dicom(image, uid.JPEG2000Lossless),
    "nifti": lambda *_: encode_nifti(),
    "nifti gz": lambda *_: gzip.compress(encode_nifti()),
    "mp4": make_clip_encoder("a.mp4"),
    "mp4, index first": make_clip_encoder("a.mp4", "libx264", movflags="faststart"),
    "avi": make_clip_encoder("a.avi"),
    "mkv": make_clip_encoder("a.mkv"),
    "mpeg": make_clip_encoder("a.mpeg", "mpeg2video"),
}


@pytest.mark.parametrize("format_name", ENCODERS)
def test_truncated_file_is_unreadable(xray_image, tmp_path, format_name):
    data = ENCODERS[format_name](xray_image, tmp_path)
    assert decode(data).frames
    for fraction in (0.001, 0.3, 0.61, 0.9):
        with pytest.raises(UnreadableError):
            decode(data[: int(fraction * len(data))])


def test_truncated_jpeg_with_end_marker_is_unreadable(xray_image):
    jpeg = encode_image(xray_image, "JPEG")
    half = jpeg[: len(jpeg) // 2] + b"\xff\xd9"
    for source in (
        half,
        encode_encapsulated(make_dicom_dataset(xray_image), uid.JPEGBaseline8Bit, [half]),
    ):
        with pytest.raises(UnreadableError, match="corrupt"):
            decode(source)


def test_png_with_flipped_bit_is_unreadable(xray_image):
    png = encode_image(xray_image, "PNG")
    for offset in range(100, len(png) - 100, len(png) // 40):
        with pytest.raises(UnreadableError):
            decode(png[:offset] + bytes([png[offset] ^ 4]) + png[offset + 1 :])


def test_jpeg_size_must_match_dicom_header(xray_image):
    with pytest.raises(UnreadableError, match="another size"):
        decode(
            encode_encapsulated(
                make_dicom_dataset(xray_image),
                uid.JPEGBaseline8Bit,
                [encode_image(xray_image[:99], "JPEG")],
            )
        )


def test_nifti_without_orientation_is_unreadable():
    with pytest.raises(UnreadableError, match="no patient orientation"):
        decode(nibabel.Nifti1Image(np.stack([make_ct_phantom()] * 8).T, None).to_bytes())


def test_errors_name_the_file_and_the_cause(tmp_path, xray_image):
    no_pixels = make_dicom_dataset(xray_image)
    del no_pixels.PixelData
    cases = {
        "empty.png": (b"", "is empty"),
        "notes.png": (b"hello", "is not in a known format"),
        "header.dcm": (encode_dataset(no_pixels), "has no pixel data"),
        "packed.gz": (gzip.compress(encode_image(xray_image, "PNG")), "is a gzip archive"),
    }
    for name, (data, cause) in cases.items():
        (tmp_path / name).write_bytes(data)
        with pytest.raises(UnreadableError, match=f"^{name} {cause}"):
            decode(tmp_path / name)
    with pytest.raises(UnreadableError, match=r"^gone\.png does not exist"):
        decode(tmp_path / "gone.png")


@pytest.mark.parametrize(
    "array", [np.zeros(9), np.zeros((0, 9)), np.full((64, 64), np.nan), np.full((64, 64), "a")]
)
def test_invalid_array_is_unreadable(array):
    with pytest.raises(UnreadableError):
        decode(array)


@pytest.mark.parametrize("level", [0, 128, 255])
def test_blank_frame_is_not_applicable(level):
    with pytest.raises(NotApplicableError, match="blank"):
        decode(np.full((300, 300), level, np.uint8))


def test_unsupported_source_type_raises_type_error():
    with pytest.raises(TypeError, match="not int"):
        decode(5)


def encode_png_header(side):
    png = bytearray(encode_image(np.zeros((8, 8), np.uint8), "PNG"))
    png[16:24] = struct.pack(">II", side, side)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    return png


def encode_nifti_header(shape):
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape)
    return header.binaryblock + bytes(400)


SMALL = np.zeros((8, 8), np.uint8)


@pytest.mark.parametrize(
    "header",
    [
        encode_png_header(9000),
        encode_png_header(60000),
        encode_dicom(SMALL, Rows=40000, Columns=40000),
        encode_dicom(SMALL, NumberOfFrames=limits.MAX_CLIP_FRAMES + 1),
        encode_dicom(SMALL, NumberOfFrames=limits.MAX_SLICES + 1, Modality="CT"),
        encode_nifti_header((512, 512, limits.MAX_SLICES + 1)),
        encode_nifti_header((4000, 4000, 4000)),
    ],
    ids=range(7),
)
def test_limits_are_checked_from_the_header(header):
    with pytest.raises(TooLargeError, match="limit"):
        decode(header)


def test_oversized_file_is_rejected_without_reading(tmp_path):
    path = tmp_path / "huge.png"
    with path.open("wb") as stream:
        stream.truncate(limits.MAX_BYTES + 1)
    program = (
        "import sys; from lungserve.imaging.decoding import decode\n"
        "try: decode(sys.argv[1])\n"
        "except Exception as error: print(error.kind, open('/proc/self/status').read())"
    )
    report = subprocess.check_output([sys.executable, "-c", program, path], text=True)
    kind, peak_kb = report.split()[0], report.split("VmHWM:")[1].split()[0]
    assert kind == "too_large"
    assert int(peak_kb) < 300_000


def test_fifty_megapixel_radiograph_is_decoded(xray_image):
    assert decode(np.kron(xray_image, np.ones((13, 12), np.uint8))).frames[0].pixels.shape[0] > 370


def test_preallocated_interrupted_copy_is_unreadable(xray_image):
    data = encode_dicom(xray_image)
    written_bytes = 4096 * 57
    with pytest.raises(UnreadableError, match="never written"):
        decode(data[:written_bytes] + bytes(len(data) - written_bytes))


@pytest.mark.parametrize("degrees", [0, 0.1, 0.3, 1, 7])
def test_black_bottom_margin_is_not_truncation(xray_image, degrees):
    y, x = np.mgrid[:600, :560]
    for slope in np.tan(np.radians([degrees, -degrees])):
        assert decode(encode_dicom(xray_image * (y < 480 - slope * x))).frames
