"""Sampling weights and folds that keep a site's appearance from predicting the label."""

from collections import Counter

import numpy as np

from lungserve.utils.types import Array

_SITE_FOLD_COUNT = 5
_MIN_SITE_COUNT = 3
# A source whose smaller side is under this fraction of it counts as one-sided.
_MIN_SIDE_FRACTION = 0.1


def compute_source_balanced_weights(
    sources: Array, sides: Array, patients: Array, one_sided_weight: float
) -> Array:
    """Return sampling probabilities under which each source has both `sides` equally often.

    A source weighs the square root of its size. One that has a single side can only teach its own
    appearance as a sign of that side, so its weight is multiplied by `one_sided_weight`.
    """
    weights = _get_group_sizes(patients) ** -0.25
    for source in np.unique(sources):
        in_source = sources == source
        cells = [in_source & (sides == side) for side in np.unique(sides[in_source])]
        total = np.sqrt(in_source.sum())
        if len(cells) < 2 or min(map(np.sum, cells)) < _MIN_SIDE_FRACTION * in_source.sum():
            cells, total = [in_source], total * one_sided_weight
        for cell in cells:
            weights[cell] *= total / len(cells) / weights[cell].sum()
    return _balance(weights, sides)


def compute_class_balanced_weights(sites: Array, classes: Array) -> Array:
    """Return probabilities that are equal by class, and by the square root of a site's size."""
    return _balance(_get_group_sizes(sites) ** -0.5, classes)


def get_site_masks(sites: Array, labels: Array, patients: Array, *, by_class: bool) -> list[Array]:
    """Return up to five masks of whole sites, each of which leaves every class to train on.

    With `by_class`, each mask has sites of every class. The list is empty if there are fewer than
    three sites, or if some class can never be held out.
    """
    folds = assign_site_folds(sites, labels if by_class else np.zeros(len(sites)), patients)
    masks = [
        folds == fold
        for fold in np.unique(folds)
        if set(labels[~np.isin(patients, patients[folds == fold])]) == set(labels)
    ]
    held_out_labels = {label for mask in masks for label in labels[mask]}
    return masks if len(set(sites)) >= _MIN_SITE_COUNT and held_out_labels == set(labels) else []


def assign_site_folds(sites: Array, strata: Array, patients: Array) -> Array:
    """Assign whole sites to folds in turn, largest first, separately in each of `strata`.

    A stratum that has a single site is divided by patient instead.
    """
    folds = np.zeros(len(sites), int)
    for stratum in np.unique(strata):
        rows = strata == stratum
        groups = (sites if len(set(sites[rows])) > 1 else patients)[rows].tolist()
        ranks = {group: rank for rank, (group, _) in enumerate(Counter(groups).most_common())}
        folds[rows] = [ranks[group] % _SITE_FOLD_COUNT for group in groups]
    return folds


def _get_group_sizes(groups: Array) -> Array:
    _, indices, counts = np.unique(groups, return_inverse=True, return_counts=True)
    return counts[indices].astype(float)


def _balance(weights: Array, groups: Array) -> Array:
    _, indices = np.unique(groups, return_inverse=True)
    balanced = weights / np.bincount(indices, weights)[indices]
    return np.asarray(balanced / balanced.sum())
