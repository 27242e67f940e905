"""Checks that a CT volume covers the whole of the lungs."""

from collections.abc import Sequence

import numpy as np

from lungserve.imaging.frames import DecodedInput

# Lung areas relative to the largest in the volume. Bowel gas stays under the first.
_DEFINITE_LUNG_RATIO = 0.35
_MAX_END_SLICE_RATIO = 0.5
_MIN_LUNG_SLICE_COUNT = 10
_MIN_LUNG_LENGTH_MM = 100
# As long as whole lungs, so a volume with this much needs no taper at its ends.
_FULL_LUNG_LENGTH_MM = 240
_MAX_SPACING_MM = 20


def find_lung_indices(lung_fractions: Sequence[float]) -> range:
    """Return the indices from the first to the last slice that definitely contains lung."""
    fractions = np.asarray(lung_fractions)
    indices = np.flatnonzero(fractions >= _DEFINITE_LUNG_RATIO * fractions.max())
    return range(indices[0], indices[-1] + 1)


def find_coverage_defects(
    volume: DecodedInput, lung_fractions: Sequence[float], has_lung: Sequence[bool]
) -> tuple[str, ...]:
    """Return the reasons why `volume` may lack part of the lungs, each as a clause.

    Args:
        volume: A volume with a layout, before any frame is dropped.
        lung_fractions: For each frame, the fraction of the body's cross-section that is lung.
        has_lung: For each frame, whether it passes through the lungs. At least one does.
    """
    layout = volume.layout
    assert layout
    numbers = [frame.number for frame, lung in zip(volume.frames, has_lung, strict=True) if lung]
    defects = []
    if layout.missing_count:
        defects.append(f"it has gaps, with about {layout.missing_count} of its slices missing")
    if blank_count := sum(numbers[0] < number < numbers[-1] for number in volume.blank_numbers):
        defects.append(f"the lungs are blank in {blank_count} of its slices")
    if layout.spacing_mm and layout.spacing_mm > _MAX_SPACING_MM:
        defects.append(f"its slices are {layout.spacing_mm:.0f} mm apart")

    sampled_count = len(volume.frames) + len(volume.blank_numbers)
    lung_slice_count = round(len(numbers) * layout.slice_count / sampled_count)
    length_mm = lung_slice_count * layout.spacing_mm if layout.spacing_mm else None
    # The lungs taper towards the apex and the base, so a wide end slice means that they continue.
    is_wide = np.asarray(lung_fractions) >= _MAX_END_SLICE_RATIO * max(lung_fractions)
    first, last = np.flatnonzero(is_wide)[[0, -1]]
    is_short = (length_mm or 0) < _FULL_LUNG_LENGTH_MM
    if lung_slice_count < _MIN_LUNG_SLICE_COUNT:
        defects.append(f"the lungs appear in only {lung_slice_count} of its slices")
    elif length_mm and length_mm < _MIN_LUNG_LENGTH_MM:
        defects.append(f"it covers only {length_mm:.0f} mm of the lungs")
    elif is_short and (is_wide[0] or is_wide[-1]):
        defects.append("it starts or ends inside the lungs")
    elif is_short and not (has_lung[first - 1] and has_lung[last + 1]):
        defects.append("the lungs end abruptly, so the slices beyond are missing or have no air")
    return tuple(defects)
