"""Default inputs: generated tensors, and variants of pydicom-data's chest radiograph."""

from functools import cache
from pathlib import Path

import cv2
import numpy as np
import pydicom
from pydicom.data import get_testdata_file

from lungserve.utils.types import Array
from lungserve_loadtest.errors import MeasurementError


def find_radiograph_path() -> Path:
    """Return the path of the original: 3.6 megapixels of uncompressed DICOM."""
    if not (path := get_testdata_file("RG1_UNCR.dcm", download=False)):
        raise MeasurementError("the example radiograph is missing: pip install pydicom-data")
    return Path(str(path))


@cache
def load_radiograph() -> Array:
    """Return the radiograph as uint8 of shape `[height, width]`."""
    stored = pydicom.dcmread(find_radiograph_path()).pixel_array
    return np.asarray(255 - cv2.convertScaleAbs(stored, alpha=255 / float(stored.max())))


def resize_image(image: Array, longer_side: int) -> Array:
    scale = longer_side / max(image.shape)
    method = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=method)


def encode_jpeg(image: Array) -> bytes:
    return cv2.imencode(".jpg", image)[1].tobytes()


def make_radiographs(count: int, longer_side: int = 1024) -> list[bytes]:
    """Return JPEGs with distinct crops, so that a response to the wrong request is detected."""
    image = load_radiograph()
    margins = np.random.default_rng(0).integers(1, min(image.shape) // 12, (count, 4))
    return [
        encode_jpeg(resize_image(image[top:-bottom, left:-right], longer_side))
        for top, bottom, left, right in margins
    ]


def make_tensors(count: int, size: int) -> Array:
    """Return uint8 noise of shape `[count, size, size, 1]`, each image at a random scale."""
    rng = np.random.default_rng(0)
    coarse = (rng.integers(0, 256, (side, side), np.uint8) for side in rng.integers(3, 33, count))
    return np.stack([cv2.resize(image, (size, size)) for image in coarse])[..., np.newaxis]
