"""Metrics at held-out sites: for each site, and as the mean over sites, with 95% intervals."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from lungserve.imaging.frames import Form
from lungserve.inference.thresholds import decide_label, select_bands
from lungserve.model_card import Card, Quality
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example, get_sites
from lungserve_training.evaluation.card_metrics import (
    MIN_CASES_PER_CLASS,
    Case,
    Scores,
    get_class_masks,
    get_classes_by_label,
)
from lungserve_training.evaluation.metrics import Metrics, compute_fraction

_REPLICATE_COUNT = 500


def compute_site_metrics(
    card: Card,
    cases: Sequence[Case],
    examples: Sequence[Example],
    name: str,
    method: str,
    form: Form = "still",
) -> dict[str, Quality]:
    """Return the mean over sites as `name`, and each site's metrics as `name/<site>`.

    `examples` has one entry for each of `cases`. Each metric `x` has the percentile interval
    `x_low` to `x_high`, from resampling the patients of each site. The error rates and `decided`
    are those of the `cautious` operating point; sensitivity and specificity are at 0.5.
    """
    bands, sites = select_bands(card, "cautious", form=form), get_sites(examples)
    patients = np.array([example.patient for example in examples])
    rng = np.random.default_rng(0)
    by_site, values_by_metric = {}, defaultdict(list)
    for site in np.unique(sites):
        site_cases = [cases[row] for row in np.flatnonzero(sites == site).tolist()]
        labels = np.array([decide_label(card, case[1], bands) for case in site_cases])
        weights = _resample_patients(patients[sites == site], rng)
        if metrics := _compute_metrics(Scores.from_cases(card, site_cases), labels, weights):
            by_site[f"{name}/{site}"] = _summarize_replicates(metrics, method, len(site_cases))
        for metric, values in metrics.items():
            # A replicate without one of the classes keeps the site's point estimate.
            values_by_metric[metric].append(np.where(np.isnan(values), values[0], values))
    means = {metric: np.mean(values, axis=0) for metric, values in values_by_metric.items()}
    return {name: _summarize_replicates(means, method, len(cases))} | by_site


def _resample_patients(patients: Array, rng: np.random.Generator) -> Array:
    """Return `[1 + replicates, cases]` weights, whose first row is the sample itself."""
    names, indices = np.unique(patients, return_inverse=True)
    counts = rng.multinomial(len(names), np.full(len(names), 1 / len(names)), _REPLICATE_COUNT)
    return np.vstack([np.ones(len(patients)), counts[:, indices]])


def _compute_metrics(scores: Scores, labels: Array, weights: Array) -> Metrics:
    card, result = scores.card, {}
    classes_by_label = get_classes_by_label(card)
    for stage in card.stages:
        positive, negative = get_class_masks(stage, scores.truth)
        if min(positive.sum(), negative.sum()) >= MIN_CASES_PER_CLASS:
            result[f"{stage.name}_auc"] = scores.compute_auc(weights, stage)
        at_half = scores.compute_stage_metrics(weights, stage, 0.5)
        for rate_name, error, mask, wrong_side in (
            ("sensitivity", "false_negative", positive, stage.negative),
            ("specificity", "false_positive", negative, stage.positive),
        ):
            wrong_labels = [key for key, own in classes_by_label.items() if {*own} <= {*wrong_side}]
            if mask.sum() >= MIN_CASES_PER_CLASS:
                rate = compute_fraction(weights, np.isin(labels, wrong_labels), mask)
                result[f"{stage.name}_{error}_rate"] = rate
                result[f"{stage.name}_{rate_name}"] = at_half[rate_name]
    if result:
        result["decided"] = compute_fraction(weights, np.isin(labels, list(classes_by_label)))
    return result


def _summarize_replicates(metrics: Metrics, method: str, case_count: int) -> Quality:
    summary: Metrics = {}
    for name, values in sorted(metrics.items()):
        low, high = np.nanquantile(values, (0.025, 0.975))
        summary |= {name: values[0], f"{name}_low": low, f"{name}_high": high}
    rounded = {name: round(float(value), 3) for name, value in summary.items()}
    return Quality(method=method, cases=case_count, figures=rounded)
