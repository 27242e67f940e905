import gzip
import io
import tracemalloc

import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from lungserve import NotApplicableError, Series, UnreadableError, find_inputs
from lungserve.imaging.decoders import video
from lungserve.imaging.decoding import decode
from lungserve.imaging.limits import sample_indices
from lungserve.inference.input_validation import filter_valid_frames
from support.images import (
    AXIAL,
    LPS_AFFINE,
    decode_single_frame,
    encode_ct_slice,
    encode_dataset,
    encode_dicom,
    encode_encapsulated,
    encode_image,
    make_ct_phantom,
    make_dicom_dataset,
    make_dicom_item,
    write_clip,
)


def generate_sweep_frames(count):
    """Yield frames in which the position of a bright bar encodes the frame number."""
    ramp = np.add.outer(np.arange(64), np.arange(128) // 2).astype(np.uint8)
    for number in range(count):
        frame = ramp.copy()
        left = 8 + 100 * number // count
        frame[16:48, left : left + 8] = 255
        yield frame


def assert_sampled_evenly(decoded, count):
    assert decoded.form == "clip"
    assert [frame.number for frame in decoded.frames] == sample_indices(count, 32)
    for frame in decoded.frames:
        assert abs(np.argmax(frame.pixels[32] > 230) - (8 + 100 * frame.number // count)) <= 2


@pytest.mark.parametrize("count", [100, 2000])
@pytest.mark.parametrize(
    ("suffix", "codec"),
    [
        ("mp4", "libx264"),
        ("mov", "mpeg4"),
        ("avi", "mpeg4"),
        ("avi", "libx264"),
        ("mpeg", "mpeg2video"),
        ("mkv", "libx264"),
    ],
)
def test_video_is_sampled_evenly(tmp_path, suffix, codec, count):
    path = write_clip(tmp_path / f"clip.{suffix}", generate_sweep_frames(count), codec)
    assert_sampled_evenly(decode(path.read_bytes()), count)


def test_gif_dicom_and_array_clips(tmp_path):
    frames = np.stack(list(generate_sweep_frames(100)))
    rest = [Image.fromarray(frame) for frame in frames[1:]]
    video = write_clip(tmp_path / "clip.mp4", frames, "libx264").read_bytes()
    for source in (
        frames,
        encode_image(frames[0], "GIF", save_all=True, append_images=rest),
        encode_dicom(frames, Modality="US"),
        encode_encapsulated(
            make_dicom_dataset(frames),
            uid.JPEGBaseline8Bit,
            [encode_image(f, "JPEG") for f in frames],
        ),
        encode_encapsulated(make_dicom_dataset(frames), uid.MPEG4HP41, [video]),
    ):
        assert_sampled_evenly(decode(source), 100)


def test_blank_frames_are_skipped(tmp_path):
    frames = [np.zeros((64, 128), np.uint8)] * 10 + list(generate_sweep_frames(10))
    decoded = decode(write_clip(tmp_path / "clip.avi", frames))
    assert [frame.number for frame in decoded.frames] == list(range(10, 20))


@pytest.mark.parametrize("suffix", ["avi", "dcm"])
def test_clip_memory_is_independent_of_length(tmp_path, suffix):
    peaks = []
    for count in (100, 100, 1000):
        path = tmp_path / f"{count}.{suffix}"
        if suffix == "dcm":
            path.write_bytes(encode_dicom(np.stack(list(generate_sweep_frames(count)))))
        else:
            write_clip(path, generate_sweep_frames(count))
        tracemalloc.start()
        decode(path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.2 * peaks[1]


@pytest.fixture
def volume():
    """Ten slices from the feet up. The lowest three and the top one have no lung."""
    return np.stack([make_ct_phantom(lungs=3 <= z < 9, seed=z) for z in range(10)])


def assert_is_volume(decoded, volume):
    decoded = filter_valid_frames(decoded, decoded.modality)
    assert (decoded.form, decoded.modality) == ("volume", "ct")
    assert [frame.number for frame in decoded.frames] == [3, 4, 5, 6, 7, 8]
    for frame in decoded.frames:
        assert np.array_equal(frame.pixels, decode_single_frame(volume[frame.number]))


def write_series(directory, volume, series="1.2.3"):
    directory.mkdir(exist_ok=True)
    for name, z in enumerate(np.random.default_rng(0).permutation(len(volume))):
        data = encode_ct_slice(volume[z], 2.5 * z - 10, series, InstanceNumber=name)
        (directory / f"{series}-{name}").write_bytes(data)


def test_series_is_ordered_by_position(tmp_path, volume):
    write_series(tmp_path, volume)
    (tmp_path / "scout").write_bytes(
        encode_ct_slice(volume[5], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    )
    decoded = decode(tmp_path)
    assert_is_volume(decoded, volume)
    assert np.array_equal(decode_single_frame(decoded.frames[0].path), decoded.frames[0].pixels)


def test_enhanced_multi_frame(volume):
    order = np.random.default_rng(1).permutation(len(volume))
    shared = make_dicom_item(
        PlaneOrientationSequence=[make_dicom_item(ImageOrientationPatient=AXIAL)],
        PixelValueTransformationSequence=[make_dicom_item(RescaleSlope=1, RescaleIntercept=-1024)],
    )
    data = encode_dicom(
        (volume[order] + 1024).astype(np.uint16),
        SOPClassUID=uid.EnhancedCTImageStorage,
        SharedFunctionalGroupsSequence=[shared],
        PerFrameFunctionalGroupsSequence=[
            make_dicom_item(
                PlanePositionSequence=[make_dicom_item(ImagePositionPatient=[0, 0, int(z)])]
            )
            for z in order
        ],
    )
    assert_is_volume(decode(data), volume)


@pytest.mark.parametrize("axes", ["LPS", "RAS", "LAI", "PIR", "SRA"])
@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_in_any_axis_order(volume, axes, kind):
    image = kind(volume.T, np.diag([-0.7, -0.7, 5, 1]))
    transform = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt(axes)
    )
    data = image.as_reoriented(transform).to_bytes()
    assert_is_volume(decode(data), volume)
    assert_is_volume(decode(gzip.compress(data, 1)), volume)


def test_gzipped_nifti_is_read_once_and_checksummed(volume):
    class CountingStream(io.BytesIO):
        bytes_read = 0

        def readinto(self, buffer):
            self.bytes_read += (count := super().readinto(buffer))
            return count

    noisy = np.tile(volume, (8, 1, 1))
    noisy += np.random.default_rng(0).integers(0, 9, noisy.shape, noisy.dtype)
    data = gzip.compress(nibabel.Nifti1Image(noisy.T, LPS_AFFINE).to_bytes(), 1)
    decode(stream := CountingStream(data))
    assert len(data) <= stream.bytes_read < 1.8 * len(data)
    with pytest.raises(UnreadableError, match="CRC"):
        decode(data[:-8] + bytes(4) + data[-4:])


def test_array_in_hounsfield_units_is_a_volume(volume):
    assert_is_volume(decode(volume), volume)


def test_volume_without_lung_is_rejected(volume):
    with pytest.raises(NotApplicableError, match="no slice through the lungs"):
        filter_valid_frames(decode(volume[:3]), "ct")


@pytest.mark.parametrize(
    "tag", ["PatientID", "PatientName", "IssuerOfPatientID", "StudyInstanceUID"]
)
def test_patients_with_same_series_uid_are_separate(tag, tmp_path, volume):
    for z in range(4):
        (tmp_path / str(z)).write_bytes(encode_ct_slice(volume[5], z, **{tag: f"1.{z % 2}"}))
    assert find_inputs([tmp_path]).inputs == tuple(
        Series("1.2.3", (tmp_path / first, tmp_path / second)) for first, second in ("02", "13")
    )


def test_truncated_slice_fails_its_series(tmp_path, volume):
    write_series(tmp_path, volume)
    truncated = tmp_path / "1.2.3-4"
    truncated.write_bytes(truncated.read_bytes()[:-999])
    with pytest.raises(UnreadableError, match=r"1\.2\.3-4, that is truncated"):
        decode(tmp_path)


def test_directory_is_grouped_into_images_series_and_strays(tmp_path, volume, xray_image):
    write_series(tmp_path / "ct", volume, "1.1")
    write_series(tmp_path / "ct", volume, "1.2")
    report = make_dicom_dataset(xray_image)
    report.clear()
    report.update({"SOPClassUID": uid.BasicTextSRStorage, "SOPInstanceUID": "1.9"})
    images = {
        "IM4": bytes(999),
        "a": encode_image(xray_image, "PNG"),
        "b.png": b"",
        "c.dcm": encode_dicom(xray_image),
        "d.dcm": encode_dicom(xray_image)[:400],
    }
    strays = {
        ".DS_Store": b"\0\0\0\1Bud1",
        "._a.png": b"\0\5\26\7",
        "DICOMDIR": encode_dicom(xray_image),
        "dose": encode_ct_slice(volume[5], ImageType=["DERIVED", "SECONDARY", "SCREEN SAVE"]),
        "logs.tar.gz": gzip.compress(b"text"),
        "report.dcm": encode_dataset(report),
        "report.pdf": b"%PDF-1.4",
    }
    for name, data in (images | strays).items():
        (tmp_path / name).write_bytes(data)
    (tmp_path / "loop").symlink_to(tmp_path)

    found = find_inputs([tmp_path])
    assert [item.uid if isinstance(item, Series) else item.name for item in found.inputs] == [
        "IM4",
        "a",
        "b.png",
        "c.dcm",
        "1.1",
        "1.2",
        "d.dcm",
    ]
    assert [file.name for file in found.strays] == list(strays)
    with pytest.raises(UnreadableError, match="directory of 7"):
        decode(tmp_path)


@pytest.mark.parametrize(
    ("image_type", "is_slice"),
    [
        ("ORIGINAL/PRIMARY/AXIAL/LOW_DOSE", True),
        ("ORIGINAL/PRIMARY/AXIAL/LOW DOSE", True),
        ("ORIGINAL/PRIMARY/AXIAL/LOW DOSE PROT", True),
        ("DERIVED/SECONDARY/AXIAL/IDOSE", True),
        ("ORIGINAL/PRIMARY/AXIAL/CT_SOM5 SPI", True),
        ("DERIVED/SECONDARY/DOSE_INFO", False),
        ("DERIVED/SECONDARY/DOSE REPORT", False),
        ("DERIVED/SECONDARY/OTHER/CT_SOM5 PROT", False),
    ],
)
def test_only_dose_and_protocol_pages_are_strays(tmp_path, image_type, is_slice):
    data = encode_ct_slice(make_ct_phantom(), ImageType=image_type.split("/"))
    (tmp_path / "slice").write_bytes(data)
    assert bool(find_inputs([tmp_path]).inputs) == is_slice


def test_video_with_non_utf8_metadata(tmp_path):
    data = write_clip(tmp_path / "clip.avi", generate_sweep_frames(10)).read_bytes()
    assert b"Lavf" in data
    assert len(decode(data.replace(b"Lavf", b"R\xf6nt")).frames) == 10


@pytest.mark.parametrize("suffix", ["ts", "mp4", "mkv"])
@pytest.mark.parametrize("key_frame_interval", [30, 700, 2000])
def test_long_clip_yields_the_requested_frames(tmp_path, suffix, key_frame_interval):
    levels = np.uint8(20 + np.arange(1600) // 8)
    frames = (np.full((32, 32), level) for level in levels)
    codec_options = {"g": str(key_frame_interval), "sc_threshold": "0", "preset": "veryfast"}
    path = write_clip(tmp_path / f"clip.{suffix}", frames, "libx264", codec_options)
    indices = range(25, 1600, 50)
    with path.open("rb") as stream:
        _, read_frames = video.open_frames(stream)
        actual = [frame.pixels.mean() for frame in read_frames(indices)]
    np.testing.assert_allclose(actual, levels[indices], atol=1.5)
