"""Leave-one-site-out validation, which estimates performance at an unseen hospital."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from copy import replace

import numpy as np

from lungserve.model_card import Card, Limitation, Quality, Stage
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example, get_sources
from lungserve_training.evaluation.card_metrics import compute_card_metrics

# Takes a checkpoint name, the mask of the training examples, and the rows to predict. Returns
# calibrated `probabilities` for those rows, and an ensemble's `members`.
type FitAndPredict = Callable[[str, Array, Array], Mapping[str, Array]]

SITE_GROUP = "left_out"
GROUP_PREFIX = f"{SITE_GROUP}/"
# Below these, a stage fails on an unseen site. The rates, at 0.5, cover single-class sites.
UNSEEN_SITE_MINIMUMS = {"auc": 0.7, "sensitivity": 0.5, "specificity": 0.5}
# Each site costs one training run, and a small one gives noisy metrics.
_MAX_SITES = 5
_MIN_IMAGES = 50
_METHOD = "every image of one source, by a model of the same recipe trained without that source"


def validate_by_site(
    card: Card, examples: Sequence[Example], fit_and_predict: FitAndPredict
) -> Card:
    """Add `left_out/<source>` metrics, and a limitation for each failed or untestable stage.

    The labels of `examples` are the card's classes, or "" for an example that is not scored.
    """
    sources, labels = get_sources(examples), np.array([example.label for example in examples])
    patients = np.array([example.patient for example in examples])
    quality: dict[str, Quality] = {}
    largest = Counter(sources[labels != ""].tolist()).most_common(_MAX_SITES)
    for index, (source, count) in enumerate(largest):
        # If sources are scanners, one patient can have images in several.
        train = ~np.isin(patients, patients[sources == source])
        if count >= _MIN_IMAGES and set(card.classes) <= set(labels[train]):
            rows = np.flatnonzero((sources == source) & (labels != ""))
            outputs = fit_and_predict(f"left-out-{index}", train, rows)
            scored = [examples[row] for row in rows.tolist()]
            quality |= compute_card_metrics(card, scored, outputs, GROUP_PREFIX + source, _METHOD)
    limitations = (
        *card.limits,
        *list_failed_stages(card, quality.values()),
        *_list_single_source_stages(card, sources, labels),
    )
    return replace(card, quality=card.quality | quality, limits=limitations)


def get_metrics_by_site(card: Card) -> dict[str, dict[str, float]]:
    """Return the metrics that `validate_by_site` recorded, by held-out source."""
    groups = (name for name in card.quality if name.startswith(GROUP_PREFIX))
    return {name.removeprefix(GROUP_PREFIX): card.quality[name].figures for name in groups}


def list_failed_stages(card: Card, results: Collection[Quality]) -> Iterator[Limitation]:
    """Yield a limitation for each stage that is under `UNSEEN_SITE_MINIMUMS` in any result."""
    for stage in card.stages:
        if any(
            result.figures.get(f"{stage.name}_{name}", 1) < minimum
            for result in results
            for name, minimum in UNSEEN_SITE_MINIMUMS.items()
        ):
            text = (
                f"Telling {_describe_stage(stage)} was unreliable at hospitals that were left out "
                "of training."
            )
            yield Limitation(text=text, labels=_list_dependent_labels(card, stage))


def _list_single_source_stages(card: Card, sources: Array, labels: Array) -> Iterator[Limitation]:
    """A class with one source cannot be validated by site, and is the most prone to shortcuts."""
    for stage in card.stages:
        groups = (stage.negative, stage.positive)
        if single := [group for group in groups if len(set(sources[np.isin(labels, group)])) == 1]:
            text = (
                f"The {' and '.join(name for group in single for name in group)} training images "
                f"{'each ' * (len(single) > 1)}came from one source, so telling "
                f"{_describe_stage(stage)} could not be validated on another, and may depend on "
                "that source's equipment."
            )
            yield Limitation(text=text, labels=_list_dependent_labels(card, stage))


def _describe_stage(stage: Stage) -> str:
    return " from ".join(" or ".join(group) for group in (stage.positive, stage.negative))


def _list_dependent_labels(card: Card, stage: Stage) -> tuple[str, ...]:
    """Return the labels that depend on `stage` having decided."""
    classes = (*stage.positive, *stage.negative)
    later = [item for item in card.stages if {*item.positive, *item.negative} < set(classes)]
    return (*classes, *(item.undecided for item in later))
