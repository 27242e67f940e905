"""Decides which frames of a decoded input are classified, and counts those that are not.

It also rejects an input without usable frames, and marks a CT volume that is incomplete.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from lungserve.errors import NotApplicableError
from lungserve.imaging.frames import DecodedInput, VolumeLayout
from lungserve.imaging.limits import VOLUME_SAMPLES
from lungserve.imaging.preprocessing import compute_body_mask
from lungserve.inference.lung_coverage import find_coverage_defects, find_lung_indices
from lungserve.model_card import Card
from lungserve.utils.types import Array

# Under this longer side, labels change with the resolution.
MIN_LONGER_SIDES = {"xray": 160, "ct": 136, "ultrasound": 136}

_MAX_XRAY_ASPECT_RATIO = 2.0
# Pixel values relative to soft tissue, in a lung window: about -400 HU and -170 HU.
_AERATED_LEVEL, _OPACIFIED_LEVEL = 0.6, 0.8
# Fractions of the body's cross-section. The first is low so that an apex counts.
_MIN_AERATED_FRACTION, _MIN_OPACIFIED_FRACTION = 0.04, 0.15
# A lung window leaves almost none of the lung pure black, and a soft-tissue window most of it.
_MAX_BLACK_LUNG_FRACTION = 0.4
_BLACK_LEVEL = 3
_MAX_REJECTED_LUNG_FRACTION = 0.1


class _Rejection(NamedTuple):
    """Why a frame is left out: as a label for its count, and as an error if no frame remains."""

    label: str
    message: str = ""


_NO_LUNG = _Rejection(
    "without lung", "does not look like a chest CT: it has no slice through the lungs."
)
_NO_LUNG_WINDOW = _Rejection(
    "not in a lung window",
    "does not look like a chest CT in a lung window: where lung would be, it is black.",
)
_ELONGATED = _Rejection(
    "too elongated", "does not look like a whole chest X-ray: one side is over twice the other."
)
_OUT_OF_DISTRIBUTION = _Rejection("unlike the training images")


class _SliceAnalysis(NamedTuple):
    lung_fraction: float
    rejection: _Rejection | None


def filter_valid_frames(
    decoded: DecodedInput, modality: str, model_input_size: int = 0
) -> DecodedInput:
    """Return `decoded` with the frames that can be classified, and the others counted.

    Args:
        decoded: The result of `decode`.
        modality: The modality of the model.
        model_input_size: Lowers `MIN_LONGER_SIDES` for a model with a smaller input. 0 accepts any.

    Raises:
        NotApplicableError: The frames are too small, or none of them is valid.
    """
    _check_resolution(decoded, min(MIN_LONGER_SIDES.get(modality, 0), model_input_size))
    decoded = replace(decoded, left_out_counts=_count_undecoded_frames(decoded))
    if modality != "ct" or decoded.form == "still":
        rejections = [_get_rejection(frame.pixels, modality) for frame in decoded.frames]
        return _drop_frames(decoded, rejections)

    fractions, slice_rejections = zip(
        *(_analyze_ct_slice(frame.pixels) for frame in decoded.frames), strict=True
    )
    # A slice between two slices through the lungs is lung too, even if it is fully consolidated.
    lung_indices = find_lung_indices(fractions) if None in slice_rejections else range(0)
    rejections = [
        None if rejection == _NO_LUNG and index in lung_indices else rejection
        for index, rejection in enumerate(slice_rejections)
    ]
    decoded = replace(decoded, form="volume")
    if decoded.layout and lung_indices:
        numbers = [frame.number for frame in decoded.frames]
        has_lung = [rejection != _NO_LUNG for rejection in rejections]
        decoded = replace(
            decoded,
            lung_numbers=range(numbers[lung_indices[0]], numbers[lung_indices[-1]] + 1),
            partial_reasons=find_coverage_defects(decoded, fractions, has_lung),
        )
    return _drop_frames(decoded, rejections)


def filter_in_distribution_frames(
    decoded: DecodedInput, card: Card, novelty: Array
) -> tuple[DecodedInput, list[int]]:
    """Apply the card's out-of-distribution filter. Also return the accepted frames' indices.

    Raises:
        NotApplicableError: Half of the frames or more do not pass.
    """
    if not card.gate:
        return decoded, list(range(len(novelty)))
    is_accepted = novelty <= card.gate.max_novelty
    if 2 * is_accepted.sum() <= len(novelty):
        raise NotApplicableError(f"does not look like {card.gate.subject}.")
    rejections = [None if accepted else _OUT_OF_DISTRIBUTION for accepted in is_accepted]
    return _drop_frames(decoded, rejections), np.flatnonzero(is_accepted).tolist()


def get_rejection_reason(frame: Array, modality: str) -> str | None:
    """Return why the downscaled `frame` cannot be classified, as a predicate, or None."""
    rejection = _get_rejection(frame, modality)
    return rejection.message if rejection else None


def _drop_frames(decoded: DecodedInput, rejections: Sequence[_Rejection | None]) -> DecodedInput:
    found = [rejection for rejection in rejections if rejection]
    if len(found) == len(rejections):
        # A volume in the wrong window also has slices without lung, which are not the cause.
        raise NotApplicableError(min(found, key=lambda rejection: rejection == _NO_LUNG).message)
    pairs = list(zip(decoded.frames, rejections, strict=True))
    in_lungs = [
        bool(rejection) for frame, rejection in pairs if frame.number in decoded.lung_numbers
    ]
    partial_reasons = decoded.partial_reasons
    if sum(in_lungs) > _MAX_REJECTED_LUNG_FRACTION * len(in_lungs):
        partial_reasons += (
            f"{sum(in_lungs)} of {len(in_lungs)} slices through the lungs were rejected",
        )
    return replace(
        decoded,
        frames=tuple(frame for frame, rejection in pairs if not rejection),
        left_out_counts=Counter(decoded.left_out_counts)
        + Counter(rejection.label for rejection in found),
        partial_reasons=partial_reasons,
    )


def _count_undecoded_frames(decoded: DecodedInput) -> dict[str, int]:
    layout = decoded.layout or VolumeLayout(0)
    counts = {
        "in another plane or at a repeated position": layout.excluded_count,
        f"beyond the {VOLUME_SAMPLES} that are sampled": layout.slice_count - VOLUME_SAMPLES,
        "blank": len(decoded.blank_numbers),
    }
    return {label: count for label, count in counts.items() if count > 0}


def _check_resolution(decoded: DecodedInput, min_side: int) -> None:
    height, width = max((frame.pixels.shape for frame in decoded.frames), key=max)
    if max(height, width) < min_side:
        raise NotApplicableError(
            f"is too small to classify: it has {width} x {height} pixels without its border, and "
            f"the longer side needs at least {min_side}. Use the original image."
        )


def _get_rejection(frame: Array, modality: str) -> _Rejection | None:
    if modality == "xray" and max(frame.shape) > _MAX_XRAY_ASPECT_RATIO * min(frame.shape):
        return _ELONGATED
    return _analyze_ct_slice(frame).rejection if modality == "ct" else None


def _analyze_ct_slice(frame: Array) -> _SliceAnalysis:
    body = compute_body_mask(frame)
    contours, _ = cv2.findContours(body, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    if not contours:
        return _SliceAnalysis(0, _NO_LUNG)
    # The convex hull, because a narrow field of view opens the outline of the chest wall.
    hull = cv2.fillConvexPoly(np.zeros_like(body), cv2.convexHull(np.vstack(contours)), (1,))
    tissue_value, body_area = float(np.median(frame[body > 0])), cv2.countNonZero(hull)

    def mask_darker_than(level: float) -> Array:
        dark = hull * (frame < int(np.ceil(level * tissue_value)))
        return cv2.morphologyEx(dark, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))

    aerated = frame[mask_darker_than(_AERATED_LEVEL) > 0]
    lung_fraction = cv2.countNonZero(mask_darker_than(_OPACIFIED_LEVEL)) / body_area
    if aerated.size < _MIN_AERATED_FRACTION * body_area:
        is_opacified = lung_fraction >= _MIN_OPACIFIED_FRACTION
        return _SliceAnalysis(lung_fraction, None if is_opacified else _NO_LUNG)
    is_black = np.mean(aerated <= _BLACK_LEVEL) > _MAX_BLACK_LUNG_FRACTION
    return _SliceAnalysis(lung_fraction, _NO_LUNG_WINDOW if is_black else None)
