"""Decoding and N-CLAHE at full size, as in Horry et al., IEEE Access 8, 2020.

As a baseline, it shares no code with the client.
"""

import io

import cv2
import numpy as np
import pydicom

from lungserve.utils.types import Array


def preprocess_at_full_size(data: bytes, size: int) -> Array:
    """Convert the bytes of an image or DICOM file to uint8 of shape `[size, size, 1]`."""
    if data[128:132] == b"DICM":
        stored = pydicom.dcmread(io.BytesIO(data)).pixel_array
        image = cv2.convertScaleAbs(stored, alpha=255 / float(stored.max()))
    else:
        image = np.asarray(cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_GRAYSCALE))
    enhanced = cv2.createCLAHE(2.0, (8, 8)).apply(cv2.equalizeHist(image))
    return cv2.resize(enhanced, (size, size))[..., np.newaxis]
