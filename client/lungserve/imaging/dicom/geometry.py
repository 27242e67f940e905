"""The spatial attributes that a viewer applies: shutters, regions, orientation and pixel shape."""

from typing import NamedTuple

import cv2
import numpy as np
from pydicom import Dataset

from lungserve.errors import NotApplicableError
from lungserve.imaging import ct
from lungserve.imaging.dicom.attributes import get_frame_item, get_numbers, get_strings
from lungserve.imaging.preprocessing import resample_to_square_pixels
from lungserve.model_card import Modality
from lungserve.utils.types import Array

# The letters of PatientOrientation as vectors in the patient coordinate system.
_DIRECTIONS = {
    "L": (1, 0, 0),
    "R": (-1, 0, 0),
    "P": (0, 1, 0),
    "A": (0, -1, 0),
    "H": (0, 0, 1),
    "F": (0, 0, -1),
}
_SPATIAL_FORMAT_2D = 1
# RegionDataType: unspecified, tissue and color flow.
_IMAGE_DATA_TYPES = (0, 1, 2)
_RECTANGLE_KEYWORDS = (
    "ShutterUpperHorizontalEdge",
    "ShutterLowerHorizontalEdge",
    "ShutterLeftVerticalEdge",
    "ShutterRightVerticalEdge",
)


class UltrasoundRegion(NamedTuple):
    rows: slice
    columns: slice
    pixel_size: list[float]


def get_orientation(header: Dataset, index: int) -> list[float] | None:
    """Return the six direction cosines of ImageOrientationPatient."""
    plane = get_frame_item(header, index, "PlaneOrientationSequence")
    cosines = get_numbers(plane, "ImageOrientationPatient")
    return cosines if len(cosines) == 6 and any(cosines) else None


def find_ultrasound_region(header: Dataset) -> UltrasoundRegion | None:
    """Return the largest B-mode region, or None if the header has none that fits the image."""
    items = header.get("SequenceOfUltrasoundRegions") or []
    formats = {item.get("RegionSpatialFormat") for item in items}
    if formats & {2, 3} and _SPATIAL_FORMAT_2D not in formats:
        raise NotApplicableError(
            "is an M-mode or spectral Doppler image (SequenceOfUltrasoundRegions). "
            "Only B-mode lung ultrasound is supported."
        )
    regions_by_area = {}
    for item in items:
        corners = [
            int(value)
            for corner in ("MinX0", "MinY0", "MaxX1", "MaxY1")
            for value in get_numbers(item, f"RegionLocation{corner}")
        ]
        is_image = item.get("RegionSpatialFormat") == _SPATIAL_FORMAT_2D and (
            (item.get("RegionDataType") or 0) in _IMAGE_DATA_TYPES
        )
        if not is_image or len(corners) != 4:
            continue
        left, top, right, bottom = corners
        # Some writers count the far edge exclusively. Beyond that, the image was resized since.
        if 0 <= left < right <= header.Columns and 0 <= top < bottom <= header.Rows:
            pixel_size = get_numbers(item, "PhysicalDeltaY") + get_numbers(item, "PhysicalDeltaX")
            regions_by_area[(right - left) * (bottom - top)] = UltrasoundRegion(
                slice(top, bottom + 1), slice(left, right + 1), pixel_size
            )
    return regions_by_area[max(regions_by_area)] if regions_by_area else None


def has_cropping_region(header: Dataset) -> bool:
    """Return False also for a region that spans the whole screen, user interface included."""
    region = find_ultrasound_region(header)
    if not region:
        return False
    height, width = (span.stop - span.start for span in (region.rows, region.columns))
    return bool(height < header.Rows or width < header.Columns)


def build_shutter_mask(header: Dataset, index: int) -> Array | None:
    """Return a uint8 `[rows, columns]` mask of what the display shutters leave visible."""
    item = get_frame_item(header, index, "FrameDisplayShutterSequence")
    mask = None
    for shape in set(get_strings(item, "ShutterShape")):
        opening = _draw_shutter(header, item, shape)
        # A shutter that is incomplete or hides everything is a writer's placeholder.
        if cv2.countNonZero(opening) > 1:
            mask = opening if mask is None else mask & opening
    return mask


def apply_geometry(
    header: Dataset,
    index: int,
    gray: Array,
    modality: Modality | None,
    region: UltrasoundRegion | None,
) -> Array:
    """Resample a rendered frame to square pixels, and rotate and mirror it to the standard view."""
    gray = resample_to_square_pixels(gray, _get_pixel_aspect_ratio(header, index, region))
    cosines = get_orientation(header, index)
    # No radiograph is axial, so such cosines are a converter's default.
    if not cosines or (modality == "xray" and ct.is_axial(cosines)):
        cosines = _parse_patient_orientation(header)
    if not cosines or modality == "ultrasound":
        return gray
    if ct.is_axial(cosines):
        return gray if modality == "xray" else ct.orient_upright(gray, cosines)
    # Rotating the coronal plane onto the axial one puts the head on top instead of the sternum.
    rotated = [value for x, y, z in (cosines[:3], cosines[3:]) for value in (x, -z, y)]
    is_frontal = modality != "ct" and ct.is_axial(rotated)
    return ct.orient_upright(gray, rotated) if is_frontal else gray


def _parse_patient_orientation(header: Dataset) -> list[float] | None:
    letters = [value[:1] for value in get_strings(header, "PatientOrientation")]
    cosines = [float(value) for letter in letters for value in _DIRECTIONS.get(letter, ())]
    return cosines if len(cosines) == 6 else None


def _get_pixel_aspect_ratio(header: Dataset, index: int, region: UltrasoundRegion | None) -> float:
    """Return a pixel's height divided by its width."""
    candidates = (
        get_numbers(get_frame_item(header, index, "PixelMeasuresSequence"), "PixelSpacing"),
        get_numbers(header, "ImagerPixelSpacing"),
        get_numbers(header, "NominalScannedPixelSpacing"),
        get_numbers(header, "PixelAspectRatio"),
        [abs(size) for size in region.pixel_size] if region else [],
    )
    return next((size[0] / size[1] for size in candidates if len(size) == 2 and min(size) > 0), 1)


def _draw_shutter(header: Dataset, item: Dataset, shape: str) -> Array:
    """Draw the opening of one shutter. Its coordinates are (row, column), counted from 1."""

    def get_indices(*keywords: str) -> list[int]:
        return [int(value) - 1 for keyword in keywords for value in get_numbers(item, keyword)]

    opening = np.zeros((header.Rows, header.Columns), np.uint8)
    if shape == "RECTANGULAR" and len(edges := get_indices(*_RECTANGLE_KEYWORDS)) == 4:
        top, bottom, left, right = edges
        opening[max(0, top) : max(0, bottom + 1), max(0, left) : max(0, right + 1)] = 1
    elif shape == "CIRCULAR" and len(center := get_indices("CenterOfCircularShutter")) == 2:
        # The radius is in columns, and the shutter is a circle on the display.
        radius = min(2**15, sum(get_numbers(item, "RadiusOfCircularShutter")))
        rows = (np.arange(header.Rows) - center[0]) * _get_pixel_aspect_ratio(header, 0, None)
        columns = np.arange(header.Columns, dtype=np.float64) - center[1]
        opening[:] = columns**2 <= (radius**2 - rows**2)[:, np.newaxis]
    elif shape == "POLYGONAL" and len(points := get_indices("VerticesOfThePolygonalShutter")) >= 6:
        vertices = np.reshape(points[: len(points) // 2 * 2], (-1, 2))[:, ::-1]
        cv2.fillPoly(opening, [np.clip(vertices, -(2**15), 2**16).astype(np.int32)], (1,))
    elif shape == "BITMAP" and (group := item.get("ShutterOverlayGroup")):
        _draw_bitmap_shutter(opening, header, group)
    return opening


def _draw_bitmap_shutter(opening: Array, header: Dataset, group: int) -> None:
    """Open the pixels that are 0 in overlay `group`, which must have the image's size."""
    size = [header[group, element].value for element in (0x10, 0x11) if (group, element) in header]
    if size == [header.Rows, header.Columns] and (group, 0x3000) in header:
        opening[:] = header.overlay_array(group) == 0
