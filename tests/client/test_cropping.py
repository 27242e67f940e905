"""Screenshots, screen recordings and ultrasound regions."""

import cv2
import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from pydicom import uid

from lungserve import NotApplicableError
from lungserve.imaging.cropping import crop_screenshot
from lungserve.imaging.ct import apply_lung_window
from lungserve.imaging.decoding import decode
from support.images import (
    assert_same_frame,
    decode_single_frame,
    encode_dicom,
    encode_encapsulated,
    encode_image,
    make_ct_phantom,
    make_dicom_dataset,
    make_dicom_item,
    write_clip,
)

TOP, LEFT = 96, 192


def make_screen(image, background=0, font_size=16, has_toolbar=False, gap=32):
    """Show `image` at (`LEFT`, `TOP`) with a viewer's text around it."""
    screen = np.pad(image, ((TOP, 64), (LEFT, 128)), constant_values=background)
    if has_toolbar:
        screen[:30], screen[:, -60:] = 200, 70
    canvas = Image.fromarray(screen)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(font_size)
    ink = 0 if background > 127 else 255
    draw.text((20, 36), "DOE, JANE   ID 0012345   2021-03-04 10:15", ink, font)
    for row, text in enumerate(["Gain 54", "Depth 12", "MI 0.9", "Zoom 100%"]):
        draw.text((LEFT - gap, TOP + 20 + 36 * row), text, ink, font, anchor="ra")
    draw.text((LEFT, len(screen) - 36), "General Hospital", ink, font)
    return np.asarray(canvas)


def make_scan_frames(frame_count=8):
    """A sector of changing speckle that fades with depth."""
    rows, columns = np.mgrid[:256, -144:144]
    in_sector = np.abs(columns) < 40 + rows
    rng = np.random.default_rng(0)
    speckle = (cv2.blur(rng.uniform(0, 2, rows.shape), (5, 3)) for _ in range(frame_count))
    return np.uint8([in_sector * noise * (160 - rows / 2) for noise in speckle])


def make_region(left, top, width, height, spatial_format=1, **attributes):
    return make_dicom_item(
        RegionSpatialFormat=spatial_format,
        RegionDataType=1,
        RegionLocationMinX0=left,
        RegionLocationMinY0=top,
        RegionLocationMaxX1=left + width - 1,
        RegionLocationMaxY1=top + height - 1,
        **attributes,
    )


def assert_same_clip(source, reference, within=0):
    pairs = zip(decode(source).frames, decode(reference).frames, strict=True)
    for actual, expected in ((first.pixels, second.pixels) for first, second in pairs):
        assert np.allclose(actual.shape, expected.shape, atol=within)
        actual = cv2.resize(actual, expected.shape[::-1])
        assert np.abs(actual.astype(int) - expected).mean() <= 2 * within


@pytest.mark.parametrize("has_toolbar", [False, True])
@pytest.mark.parametrize("font_size", [11, 24])
@pytest.mark.parametrize("background", [0, 40, 255])
def test_screenshot_is_cropped_to_its_image(xray_image, background, font_size, has_toolbar):
    screen = make_screen(xray_image, background, font_size, has_toolbar, gap=4)
    assert_same_frame(encode_image(screen, "PNG"), xray_image)


@pytest.mark.parametrize("gap", [2, 4, 6])
def test_caption_close_to_the_image_is_cropped_on_a_wide_screen(xray_image, gap):
    canvas = Image.fromarray(np.pad(xray_image, ((100, 100), (670, 670))))
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(14)
    draw.text((5, 4), "File  Edit  View  Tools  Help", 255, font)
    draw.text((1830, 4), "10:15 AM", 255, font)
    draw.text((670, 700 + gap), "W 2000 L 1000  Zoom 100%", 255, font)
    assert_same_frame(np.asarray(canvas), xray_image)


def test_screenshot_is_cropped_in_every_format(xray_image):
    screen = make_screen(xray_image)
    assert_same_frame(np.dstack([screen] * 3), xray_image)
    assert_same_frame(encode_image(screen.astype(np.uint16) * 257, "TIFF"), xray_image)
    assert_same_frame(encode_dicom(screen, Modality="CR"), xray_image, within=0.02)
    assert_same_frame(encode_dicom(screen, Modality="CT"), xray_image, within=0.02)
    assert_same_clip(encode_image(screen, "JPEG", quality=80), xray_image, within=3)
    assert_same_clip(np.stack([screen] * 3), np.stack([xray_image] * 3))


def test_ct_and_ultrasound_screenshots_are_cropped():
    ct_slice = apply_lung_window(cv2.resize(make_ct_phantom(), None, fx=3, fy=3))
    for image in (ct_slice, make_scan_frames()[0]):
        assert_same_frame(make_screen(image), image)


def test_image_that_is_no_screenshot_is_not_cropped(xray_image):
    annotated = cv2.putText(xray_image.copy(), "PORTABLE AP 10:15", (20, 40), 0, 0.8, 255, 2)
    with_marker = cv2.putText(np.pad(xray_image, 80), "L", (10, 50), 0, 1.5, 255, 3)
    with_table = np.pad(apply_lung_window(make_ct_phantom()), 60, constant_values=60)
    with_table[-30:-26, 20:-20] = 255
    with_settings = Image.fromarray(np.pad(xray_image, ((0, 0), (0, 80))))
    ImageDraw.Draw(with_settings).text((570, 5), "kV: 55\nmA: 400\nmAs: 2.80", 255, font_size=14)
    for image in (xray_image, annotated, with_marker, with_table, np.asarray(with_settings)):
        assert crop_screenshot(image) is image


def test_screenshot_of_two_images_is_not_cropped_to_one(xray_image):
    screen = make_screen(np.hstack([xray_image, np.zeros((600, 60), np.uint8), xray_image]))
    assert crop_screenshot(screen) is screen


@pytest.mark.parametrize("background", [0, 40])
def test_screen_recording_is_cropped_to_moving_area(tmp_path, background):
    scan = make_scan_frames()
    screens = np.stack([make_screen(frame, background, has_toolbar=True) for frame in scan])
    pages = [Image.fromarray(screen) for screen in screens]
    assert_same_clip(screens, scan)
    assert_same_clip(encode_dicom(screens, Modality="US"), scan, within=0.1)
    assert_same_clip(encode_image(pages[0], "GIF", save_all=True, append_images=pages[1:]), scan)
    assert_same_clip(write_clip(tmp_path / "clip.mp4", screens, "libx264"), scan, within=4)


def test_textured_interface_is_cropped_where_it_does_not_move():
    scan = make_scan_frames()[:, 104:]
    screens = np.stack([make_screen(frame) for frame in scan])
    is_interface = np.pad(
        np.zeros(scan.shape[1:], bool), ((TOP, 64), (LEFT, 128)), constant_values=1
    )
    texture = np.random.default_rng(0).integers(0, 20, is_interface.shape, np.uint8)
    assert_same_clip(np.maximum(screens, texture * is_interface), scan)


def test_static_part_of_a_scan_is_not_cropped():
    scan = make_scan_frames()
    scan[:, :60], scan[:, 200:] = scan[0, :60], scan[0, 200:] // 6
    assert decode(scan).frames[0].pixels.shape == (256, 288)


def test_ultrasound_is_cropped_to_largest_b_mode_region(tmp_path):
    scan = make_scan_frames()
    screens = np.random.default_rng(0).integers(0, 256, (8, 416, 608), np.uint8)
    screens[:, TOP : TOP + 256, LEFT : LEFT + 288] = scan
    regions = [
        make_region(0, 0, 608, 400, spatial_format=3),
        make_region(LEFT + 50, TOP + 50, 100, 100),
        make_region(LEFT, TOP, 288, 256),
    ]
    tags = {"Modality": "US", "SequenceOfUltrasoundRegions": regions}
    assert_same_clip(encode_dicom(screens, **tags), scan, within=0.1)
    assert_same_frame(encode_dicom(np.dstack([screens[0]] * 3), "RGB", **tags), scan[0])
    video = write_clip(tmp_path / "clip.mp4", screens, "libx264").read_bytes()
    wrapped = encode_encapsulated(make_dicom_dataset(screens, **tags), uid.MPEG4HP41, [video])
    assert decode(wrapped).frames[0].pixels.shape == (256, 288)


def test_region_of_the_whole_screen_is_cropped_to_moving_area():
    scan = make_scan_frames()
    screens = np.stack([make_screen(frame) for frame in scan])
    regions = [make_region(0, 0, 608, 416)]
    assert_same_clip(encode_dicom(screens, SequenceOfUltrasoundRegions=regions), scan, within=0.1)


def test_ultrasound_region_sets_pixel_shape():
    region = make_region(0, 0, 288, 128, PhysicalDeltaX=0.02, PhysicalDeltaY=0.04)
    data = encode_dicom(make_scan_frames()[0, ::2], SequenceOfUltrasoundRegions=[region])
    assert decode_single_frame(data).shape == (256, 288)


def test_ultrasound_region_outside_image_is_ignored():
    scan = make_scan_frames()[0]
    data = encode_dicom(scan, SequenceOfUltrasoundRegions=[make_region(100, 50, 600, 500)])
    assert_same_frame(data, scan, within=0.1)


def test_m_mode_image_is_rejected():
    regions = [make_region(0, 0, 288, 256, spatial_format=2)]
    with pytest.raises(NotApplicableError, match="M-mode"):
        decode(encode_dicom(make_scan_frames()[0], SequenceOfUltrasoundRegions=regions))
