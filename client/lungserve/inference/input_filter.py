"""Reads the router's probabilities: which modality an input has, and whether it is acceptable."""

import numpy as np

from lungserve.errors import NotApplicableError, UnavailableError
from lungserve.model_card import MODALITIES, REJECT_CLASS, Card, Modality
from lungserve.utils.types import Array

_SUBJECTS: dict[Modality, str] = {
    "xray": "an upright frontal chest X-ray",
    "ct": "an upright axial chest CT",
    "ultrasound": "a lung ultrasound",
}


def select_modality(router: Card, probabilities: Array) -> Modality:
    """Return the most probable modality, given the router's `[frames, classes]`."""
    means = dict(zip(router.classes, probabilities.mean(axis=0), strict=True))
    choice = max((name for name in means if name != REJECT_CLASS), key=means.__getitem__)
    if choice not in MODALITIES:
        raise UnavailableError(f"The router chose {choice}. Upgrade lungserve to use that model.")
    return choice


def can_filter(router: Card, modality: Modality) -> bool:
    """Return whether `router` has a reject class and was trained on `modality`."""
    return router.min_confidence is not None and modality in router.classes


def is_accepted(router: Card, probabilities: Array, modality: str) -> bool:
    """Return whether at least half of the frames are `modality` with `router.min_confidence`."""
    confident = probabilities[:, router.classes.index(modality)] >= (router.min_confidence or 0)
    return bool(np.mean(confident) >= 0.5)


def check_accepted(router: Card, probabilities: Array, modality: Modality) -> None:
    """Raise `NotApplicableError` if the router rejects the frames as `modality`."""
    if can_filter(router, modality) and not is_accepted(router, probabilities, modality):
        raise NotApplicableError(f"does not look like {_SUBJECTS[modality]} of usable quality.")
