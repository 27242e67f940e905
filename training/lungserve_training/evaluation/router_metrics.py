"""Acceptance and rejection rates of a router that has a reject class."""

from collections.abc import Sequence

import numpy as np

from lungserve.inference.input_filter import is_accepted
from lungserve.model_card import REJECT_CLASS, Card, Quality
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example, get_sites


def compute_router_metrics(
    card: Card, examples: Sequence[Example], probabilities: Array, name: str, method: str
) -> dict[str, Quality]:
    """Return `name_accepted` by site of chest images, and `name_rejected` by kind of negative.

    A chest image must be accepted as its own modality, and a negative rejected as every modality.
    """
    labels, sites = np.array([example.label for example in examples]), get_sites(examples)
    accepted = {
        modality: np.array([is_accepted(card, row[np.newaxis], modality) for row in probabilities])
        for modality in card.classes
        if modality != REJECT_CLASS
    }
    is_negative = labels == REJECT_CLASS
    is_accepted_as_own = np.any(
        [mask & (labels == modality) for modality, mask in accepted.items()], axis=0
    )
    is_correct = np.where(is_negative, ~np.any([*accepted.values()], axis=0), is_accepted_as_own)
    return {
        f"{name}_{outcome}": Quality(
            method=method,
            cases=int(mask.sum()),
            figures={
                site or "all": round(float(is_correct[mask & (sites == site)].mean()), 4)
                for site in np.unique(sites[mask]).tolist()
            },
        )
        for outcome, mask in (("accepted", ~is_negative), ("rejected", is_negative))
        if mask.any()
    }
