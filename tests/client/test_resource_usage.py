"""Decoding does work in proportion to the input, and survives any failure of a decoder."""

import gzip
import io
import struct
import tracemalloc
from unittest.mock import Mock

import av
import imagecodecs
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from lungserve import TooLargeError, UnreadableError
from lungserve.imaging import limits
from lungserve.imaging.decoding import decode
from support.images import (
    LPS_AFFINE,
    assert_same_frame,
    encode_compressed_dicom,
    encode_dicom,
    encode_image,
    make_ct_phantom,
)


class PanicError(BaseException):
    """Like a Rust extension's panic, this is not an `Exception`."""


class CountingStream(io.BytesIO):
    bytes_read = 0

    def read(self, size=-1):
        self.bytes_read += len(data := super().read(size))
        return data

    def readinto(self, buffer):
        self.bytes_read += (count := super().readinto(buffer))
        return count


def measure_peak_bytes(source):
    tracemalloc.start()
    try:
        decode(source)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def encode_tiff_with_shared_strip(image, page_count):
    height, width = image.shape
    tags = {256: width, 257: height, 258: 8, 262: 1, 273: 8, 279: image.size}
    entries = b"".join(struct.pack("<HHLL", tag, 4, 1, value) for tag, value in tags.items())
    offsets = [8 + image.size + index * (len(entries) + 6) for index in range(page_count)]
    directories = (
        struct.pack("<H", len(tags)) + entries + struct.pack("<L", offset)
        for offset in [*offsets[1:], 0]
    )
    return b"II*\0" + struct.pack("<L", offsets[0]) + image.tobytes() + b"".join(directories)


@pytest.mark.parametrize(
    ("raised", "expected"),
    [
        (PanicError, UnreadableError),
        (RecursionError, UnreadableError),
        (ImportError, UnreadableError),
        (MemoryError, TooLargeError),
        (KeyboardInterrupt, KeyboardInterrupt),
    ],
)
def test_decoder_failure_becomes_input_error(monkeypatch, xray_image, raised, expected):
    sources = [
        encode_image(xray_image, "PNG"),
        encode_compressed_dicom(xray_image, uid.RLELossless),
    ]
    for name in ("png_decode", "packbits_decode"):
        monkeypatch.setattr(imagecodecs, name, Mock(side_effect=raised))
    for source in sources:
        with pytest.raises(expected):
            decode(source)


@pytest.mark.parametrize("axes", [(0, 2, 1), (2, 0, 1), (2, 1, 0)])
def test_nifti_out_of_axial_order_is_read_in_one_pass(monkeypatch, axes):
    monkeypatch.setattr(limits, "VOLUME_SAMPLES", 8)
    voxels = np.stack([make_ct_phantom()] * 800).T
    data = nibabel.Nifti1Image(voxels.transpose(axes), LPS_AFFINE[:, [*axes, 3]]).to_bytes()
    stream = CountingStream(data)
    assert measure_peak_bytes(stream) < 0.5 * voxels.nbytes
    assert stream.bytes_read < 1.01 * len(data)
    monkeypatch.setattr(limits, "MAX_BUFFER_BYTES", 100_000)
    with pytest.raises(TooLargeError, match="axial order"):
        decode(gzip.compress(data[:9999]))


def test_tiff_page_count_is_checked_up_to_the_limit(xray_image):
    image = xray_image[::10, ::10]
    stream = CountingStream(encode_tiff_with_shared_strip(image, 3 * limits.MAX_CLIP_FRAMES))
    with pytest.raises(TooLargeError, match="more frames"):
        decode(stream)
    assert stream.bytes_read < 0.4 * len(stream.getvalue())
    frames = decode(encode_tiff_with_shared_strip(image, limits.MAX_CLIP_FRAMES)).frames
    assert [frame.number for frame in frames] == limits.sample_indices(limits.MAX_CLIP_FRAMES, 32)


@pytest.mark.parametrize("options", [{}, {"big_tiff": True}, {"compression": "tiff_lzw"}])
def test_tiff_pages_are_read_from_files_and_bytes(tmp_path, xray_image, options):
    images = [xray_image[::4, ::4], xray_image, xray_image[::-1]]
    first, *others = map(Image.fromarray, images)
    data = encode_image(first, "TIFF", save_all=True, append_images=others, **options)
    (tmp_path / "pages.tif").write_bytes(data)
    for source in (data, tmp_path / "pages.tif"):
        for frame, image in zip(decode(source).frames, images[1:], strict=True):
            assert_same_frame(frame.pixels, image, within=1)


@pytest.mark.parametrize(("side", "frame_count"), [(64, limits.MAX_CLIP_FRAMES + 1), (8000, 40)])
def test_gif_limits_are_checked_before_decoding(side, frame_count):
    header = b"GIF89a" + struct.pack("<HH3B", side, side, 0x80, 0, 0) + bytes(6)
    one_pixel_frame = b"," + struct.pack("<4HB", 0, 0, 1, 1, 0) + b"\2\2\x44\1\0"
    with pytest.raises(TooLargeError, match="limit"):
        decode(header + one_pixel_frame * frame_count + b";")


def test_long_clip_with_one_key_frame_is_decoded_once(tmp_path):
    ramp = np.add.outer(np.arange(64), np.arange(64)).astype(np.uint8)
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        options = {"x264-params": "keyint=infinite:scenecut=0", "preset": "ultrafast"}
        stream = container.add_stream("libx264", rate=25, width=64, height=64, options=options)
        for number in range(4000):
            frame = av.VideoFrame.from_ndarray(np.roll(ramp, number, axis=1), "gray")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    source = CountingStream((tmp_path / "clip.mp4").read_bytes())
    frames = decode(source).frames
    assert [frame.number for frame in frames] == limits.sample_indices(4000, 32)
    for frame in frames:
        assert (np.argmin(frame.pixels[32]) - frame.number + 1) % 64 <= 2
    # Once to count the packets, and once to decode them.
    assert source.bytes_read < 4 * len(source.getvalue())


@pytest.mark.parametrize("photometric", ["MONOCHROME2", "YBR_FULL"])
def test_large_dicom_frame_needs_a_few_copies_of_memory(xray_image, photometric):
    large = np.kron(xray_image, np.ones((4, 4), np.uint8))
    if photometric == "YBR_FULL":
        data = encode_dicom(np.dstack([large] * 3), photometric)
    else:
        layout = {"BitsAllocated": 32, "BitsStored": 32, "HighBit": 31}
        data = encode_dicom(large, PixelData=large.astype("<u4").tobytes(), **layout)
    assert measure_peak_bytes(data) < 3 * len(data)
