"""Orientation, shutters and pixel shape, in every format that can state them."""

import gzip
import struct
from fractions import Fraction

import av
import cv2
import nibabel
import numpy as np
import pytest
from PIL import Image

from lungserve import UnreadableError
from lungserve.imaging.decoding import decode
from support.images import (
    AXIAL,
    LPS_AFFINE,
    assert_same_frame,
    decode_single_frame,
    encode_ct_slice,
    encode_dataset,
    encode_dicom,
    encode_image,
    make_ct_phantom,
    make_dicom_dataset,
    make_dicom_item,
    write_clip,
)

RECTANGULAR_SHUTTER = {
    "ShutterShape": "RECTANGULAR",
    "ShutterUpperHorizontalEdge": 41,
    "ShutterLowerHorizontalEdge": 560,
    "ShutterLeftVerticalEdge": 31,
    "ShutterRightVerticalEdge": 500,
}


@pytest.fixture
def volume():
    return np.stack([make_ct_phantom(seed=seed) for seed in range(4)])


def assert_same_frames(source, reference, within=0):
    actual, expected = (
        np.array([frame.pixels for frame in decode(item).frames], int)
        for item in (source, reference)
    )
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).mean() <= within


def cover_with_noise(image, is_visible):
    noise = np.random.default_rng(0).integers(0, 256, image.shape, np.uint8)
    return np.where(is_visible, image, noise)


@pytest.mark.parametrize("modality", ["DX", "OT"])
@pytest.mark.parametrize(
    ("orientation", "store"),
    [
        ("L/F", np.asarray),
        ("R/F", np.fliplr),
        ("L/H", np.flipud),
        ("R/H", np.flip),
        ("F/L", np.transpose),
        ("F/R", np.rot90),
        ("H/L", lambda image: np.rot90(image, -1)),
        ("HP/RA", lambda image: np.flip(image).T),
        ("?/F", np.asarray),
    ],
)
@pytest.mark.filterwarnings("ignore:Invalid value for VR")
def test_patient_orientation_is_applied(xray_image, modality, orientation, store):
    data = encode_dicom(
        store(xray_image), Modality=modality, PatientOrientation=orientation.split("/")
    )
    assert_same_frame(data, encode_dicom(xray_image))


def test_direction_cosines_orient_a_radiograph(xray_image):
    data = encode_dicom(
        np.flip(xray_image), Modality="CR", ImageOrientationPatient=[-1, 0, 0, 0, 0, 1]
    )
    assert_same_frame(data, encode_dicom(xray_image))


def test_axial_cosines_do_not_override_orientation_of_a_radiograph(xray_image):
    tags = {"ImageOrientationPatient": AXIAL, "PatientOrientation": ["R", "H"]}
    data = encode_dicom(np.flip(xray_image), Modality="CR", **tags)
    assert_same_frame(data, encode_dicom(xray_image))


def test_patient_orientation_orients_ct_without_cosines():
    phantom = make_ct_phantom()
    data = encode_ct_slice(
        np.flip(phantom), ImageOrientationPatient=None, PatientOrientation=["R", "A"]
    )
    assert_same_frame(data, encode_ct_slice(phantom))


@pytest.mark.parametrize("photometric", ["MONOCHROME1", "MONOCHROME2", "RGB"])
def test_rectangular_shutter_crops(xray_image, photometric):
    stored = cover_with_noise(xray_image, np.pad(np.ones((520, 470)), ((40, 40), (30, 60))))
    stored = {"MONOCHROME1": 255 - stored, "RGB": np.dstack([stored] * 3)}.get(photometric, stored)
    data = encode_dicom(stored, photometric, **RECTANGULAR_SHUTTER)
    assert_same_frame(data, xray_image[40:560, 30:500], within=0.02)


def test_shutter_applies_before_orientation(xray_image):
    data = encode_dicom(np.flip(xray_image), PatientOrientation=["R", "H"], **RECTANGULAR_SHUTTER)
    assert_same_frame(data, xray_image[40:560, 60:530], within=0.02)


def test_circular_and_polygonal_shutters_intersect(xray_image):
    rows, columns = np.mgrid[1:601, 1:561]
    is_visible = ((rows - 280) ** 2 + (columns - 300) ** 2 <= 250**2) & (rows <= 450)
    data = encode_dicom(
        cover_with_noise(xray_image, is_visible),
        ShutterShape=["CIRCULAR", "POLYGONAL"],
        CenterOfCircularShutter=[280, 300],
        RadiusOfCircularShutter=250,
        VerticesOfThePolygonalShutter=[1, 1, 1, 560, 450, 560, 450, 1],
    )
    black = xray_image[is_visible].min()
    assert_same_frame(data, np.where(is_visible, xray_image, black), within=1)


def test_bitmap_shutter_crops(xray_image):
    is_visible = np.pad(np.ones((520, 470), bool), ((40, 40), (30, 60)))
    dataset = make_dicom_dataset(
        cover_with_noise(xray_image, is_visible), ShutterShape="BITMAP", ShutterOverlayGroup=0x6002
    )
    dataset.add_new(0x60020010, "US", 600)
    dataset.add_new(0x60020011, "US", 560)
    dataset.add_new(0x60020100, "US", 1)
    dataset.add_new(0x60023000, "OW", np.packbits(~is_visible, bitorder="little").tobytes())
    assert_same_frame(encode_dataset(dataset), xray_image[40:560, 30:500], within=0.02)


def test_shutter_on_ct_is_rendered_as_air():
    phantom = make_ct_phantom()
    rows, columns = np.mgrid[1:129, 1:161]
    is_visible = (rows - 64) ** 2 + (columns - 80) ** 2 <= 78**2
    shutter = make_dicom_item(
        ShutterShape="CIRCULAR", CenterOfCircularShutter=[64, 80], RadiusOfCircularShutter=78
    )
    data = encode_ct_slice(
        np.where(is_visible, phantom, 900),
        SharedFunctionalGroupsSequence=[make_dicom_item(FrameDisplayShutterSequence=[shutter])],
    )
    assert_same_frame(data, np.where(is_visible, phantom, -1000))


@pytest.mark.parametrize(
    "tags",
    [
        {"ShutterShape": "CIRCULAR"},
        dict.fromkeys(RECTANGULAR_SHUTTER, 0) | {"ShutterShape": "RECTANGULAR"},
    ],
)
def test_placeholder_shutter_is_ignored(xray_image, tags):
    assert_same_frame(encode_dicom(xray_image, **tags), encode_dicom(xray_image))


@pytest.mark.parametrize(
    "encode",
    [
        lambda image: encode_dicom(image, PixelAspectRatio=[2, 1]),
        lambda image: encode_dicom(image, PixelSpacing=[0.4, 0.2]),
        lambda image: encode_dicom(image, PixelSpacing=[0, 0], ImagerPixelSpacing=[0.4, 0.2]),
        lambda image: encode_dicom(image, NominalScannedPixelSpacing=[0.4, 0.2]),
        lambda image: encode_dicom(image.T, PixelSpacing=[1, 2], PatientOrientation=["F", "L"]),
        lambda image: encode_image(image, "PNG", dpi=(200, 100)),
        lambda image: encode_image(image, "JPEG", dpi=(200, 100), quality=98),
        lambda image: encode_image(image, "TIFF", dpi=(200, 100)),
        lambda image: encode_image(image.T, "TIFF", dpi=(100, 200), tiffinfo={274: 5}),
        lambda image: encode_image(image, "BMP", dpi=(200, 100)),
    ],
)
def test_tall_pixels_are_resampled(xray_image, encode):
    squashed = cv2.resize(xray_image, (560, 300), interpolation=cv2.INTER_AREA)
    assert_same_frame(encode(squashed), xray_image, within=1.5)


def test_large_image_with_tall_pixels_is_narrowed(xray_image):
    large = cv2.resize(xray_image, (4480, 1200))
    assert decode_single_frame(encode_dicom(large, PixelAspectRatio=[4, 1])).shape == (384, 358)


def test_nifti_voxel_shape_is_resampled(volume):
    data = nibabel.Nifti1Image(volume[:, ::2].T, LPS_AFFINE @ np.diag([1, 2, 1, 1])).to_bytes()
    assert np.allclose(
        decode(data).frames[0].pixels.shape, decode(volume).frames[0].pixels.shape, atol=3
    )


def test_video_sample_aspect_ratio_is_resampled(tmp_path, xray_image):
    with av.open(str(tmp_path / "clip.mp4"), "w") as container:
        stream = container.add_stream("libx264", rate=25, width=280, height=600)
        stream.codec_context.sample_aspect_ratio = Fraction(2)
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(xray_image[:, ::2]), "gray")
        container.mux([*stream.encode(frame), *stream.encode()])
    assert_same_frame(tmp_path / "clip.mp4", xray_image, within=4)


@pytest.mark.parametrize(
    ("matrix", "display"),
    [
        ((-1, 0, 0, 1), np.fliplr),
        ((1, 0, 0, -1), np.flipud),
        ((-1, 0, 0, -1), np.flip),
        ((0, 1, -1, 0), lambda image: np.rot90(image, -1)),
        ((0, -1, 1, 0), np.rot90),
        ((0, 1, 1, 0), np.transpose),
        ((0, -1, -1, 0), lambda image: np.flip(image).T),
    ],
)
def test_video_display_matrix_is_applied(tmp_path, xray_image, matrix, display):
    def pack_matrix(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    data = write_clip(tmp_path / "clip.mp4", [xray_image[100:420, 100:388]]).read_bytes()
    movie, track = data.split(b"tkhd")
    transformed = movie + b"tkhd" + track.replace(pack_matrix(1, 0, 0, 1), pack_matrix(*matrix), 1)
    expected = display(decode_single_frame(data))
    np.testing.assert_allclose(decode_single_frame(transformed), expected, atol=4)


def test_nan_outside_field_of_view_is_air(volume):
    with_nan, with_air = volume.astype(np.float32), volume.copy()
    with_nan[:, :20, :20], with_air[:, :20, :20] = np.nan, -1000
    pages = [Image.fromarray(pixels) for pixels in with_nan]
    coronal = LPS_AFFINE[:, [0, 2, 1, 3]]
    for source in (
        with_nan,
        nibabel.Nifti1Image(with_nan.T, LPS_AFFINE).to_bytes(),
        nibabel.Nifti1Image(with_nan.transpose(2, 0, 1), coronal).to_bytes(),
        encode_image(pages[0], "TIFF", save_all=True, append_images=pages[1:]),
    ):
        assert_same_frames(source, with_air)
    assert_same_frame(encode_image(pages[0], "TIFF"), with_air[0])


def test_scaled_nifti_out_of_axial_order(volume):
    image = nibabel.Nifti1Image((2 * volume + 2048).astype(np.uint16), LPS_AFFINE[:, [2, 1, 0, 3]])
    image.header.set_slope_inter(0.5, -1024)
    assert_same_frames(gzip.compress(image.to_bytes()), volume)


def test_nifti_qform_must_agree_with_sform(volume):
    image = nibabel.Nifti1Image(volume.T, LPS_AFFINE)
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(x=0.1), [5, 5, 5])
    image.set_qform(tilt @ LPS_AFFINE, code="scanner")
    assert_same_frames(image.to_bytes(), volume)
    for flip in ([-1, 1, 1, 1], [-1, -1, 1, 1], [1, 1, -1, 1]):
        image.set_qform(LPS_AFFINE * flip, code="scanner")
        with pytest.raises(UnreadableError, match="qform and an sform that disagree"):
            decode(image.to_bytes())


def test_nifti_with_identity_affine_is_unreadable(volume):
    with pytest.raises(UnreadableError, match="identity matrix"):
        decode(nibabel.Nifti1Image(volume.T, np.eye(4)).to_bytes())
