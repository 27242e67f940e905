"""Hounsfield units and slice orientation."""

from collections.abc import Callable, Sequence

import numpy as np

from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import to_uint8
from lungserve.utils.types import Array

# The usual lung window (level -600, width 1500), which the training slices show.
LUNG_WINDOW_HU = (-1350, 150)

AIR_HU = -1000
_AXIAL_COSINE = 0.8
_HOUNSFIELD_PROBE_COUNT = 5


def apply_lung_window(hounsfield: Array) -> Array:
    """Map Hounsfield units to uint8 through `LUNG_WINDOW_HU`."""
    # Scanners pad the corners with -2000 or -3024, which is displayed as air.
    return to_uint8(np.maximum(hounsfield, AIR_HU, dtype=np.float32), *LUNG_WINDOW_HU)


def replace_nan_with_air(values: Array) -> Array:
    """Resampling tools write NaN outside the field of view."""
    has_nan = values.dtype.kind == "f" and np.isnan(values.min())
    return np.where(np.isnan(values), AIR_HU, values) if has_nan else values


def is_hounsfield(values: Array) -> bool:
    """Detect Hounsfield units without metadata, by the histogram peaks of air and soft tissue."""
    sample = values.ravel()[:: 1 + 2 * (values.size // 50_000)]
    air = np.mean((sample >= -1100) & (sample <= -600))
    tissue = np.mean((sample >= -200) & (sample <= 200))
    # A signed radiograph spreads evenly over these ranges, and beyond them.
    between = np.mean((sample > -600) & (sample < -200))
    beyond = np.mean(sample > 400)
    return bool(air > 0.02 and tissue > max(0.02, beyond) and between < max(air, tissue))


def is_hounsfield_stack(slice_count: int, read_slice: Callable[[int], Array]) -> bool:
    """Probe several slices, because any one of them may be blank."""
    probes = sample_indices(slice_count, _HOUNSFIELD_PROBE_COUNT)
    return any(is_hounsfield(read_slice(index)) for index in probes)


def is_axial(orientation: Sequence[float]) -> bool:
    return bool(abs(np.cross(orientation[:3], orientation[3:])[2]) >= _AXIAL_COSINE)


def orient_upright(gray: Array, orientation: Sequence[float]) -> Array:
    """Put anterior on top and the patient's left on the right.

    `orientation` holds the six direction cosines of ImageOrientationPatient.
    """
    along_row, along_column = orientation[:3], orientation[3:]
    if abs(along_row[0]) < abs(along_row[1]):
        gray, along_row, along_column = gray.T, along_column, along_row
    return np.ascontiguousarray(
        gray[:: 1 if along_column[1] > 0 else -1, :: 1 if along_row[0] > 0 else -1]
    )
