"""Weighted metrics, vectorized over bootstrap replicates.

`weights` is `[replicates, cases]`: how often each replicate contains each case. A row of ones
gives the point estimate. Each function returns one value per replicate, or NaN if undefined.
"""

import numpy as np

from lungserve.utils.types import Array

CONFIDENCE_BIN_COUNT = 10

# One value per replicate, by metric name.
type Metrics = dict[str, Array]


def divide_or_nan(numerator: Array, denominator: Array) -> Array:
    result = np.full(np.shape(numerator), np.nan)
    np.divide(numerator, denominator, out=result, where=denominator > 0)
    return result


def compute_fraction(weights: Array, condition: Array, subset: Array | None = None) -> Array:
    """Return the fraction of `subset`, by default all cases, for which `condition` is true."""
    subset = np.ones_like(condition) if subset is None else subset
    return divide_or_nan(weights @ (condition & subset), weights @ subset)


def compute_binary_rates(
    weights: Array,
    positive: Array,
    negative: Array,
    predicted_positive: Array,
    predicted_negative: Array,
    unanswered: Array,
) -> Metrics:
    """Return the rates of the confusion matrix. An abstention is neither correct nor an error.

    An `unanswered` case is an error: otherwise rejecting hard cases would lower the error rates.
    """
    included = positive | negative
    true_positive, flagged = positive & predicted_positive, included & predicted_positive
    correct = true_positive | (negative & predicted_negative)
    return {
        "sensitivity": compute_fraction(weights, predicted_positive, positive),
        "specificity": compute_fraction(weights, predicted_negative, negative),
        "ppv": compute_fraction(weights, positive, flagged),
        "npv": compute_fraction(weights, negative, predicted_negative & included),
        "fpr": compute_fraction(weights, predicted_positive | unanswered, negative),
        "fnr": compute_fraction(weights, predicted_negative | unanswered, positive),
        "f1": divide_or_nan(2 * (weights @ true_positive), weights @ positive + weights @ flagged),
        "accuracy": compute_fraction(weights, correct, included),
    }


def compute_auc(weights: Array, positive: Array, negative: Array, scores: Array) -> Array:
    """Return the probability that a positive outscores a negative. Ties and NaN count as half."""
    pair_count = (weights @ positive) * (weights @ negative)
    positive, negative = (mask & ~np.isnan(scores) for mask in (positive, negative))
    order = np.flatnonzero(negative)[np.argsort(scores[negative])]
    cumulative = np.pad(np.cumsum(weights[:, order], axis=1), ((0, 0), (1, 0)))
    below, at_or_below = (
        cumulative[:, np.searchsorted(scores[order], scores[positive], side)]
        for side in ("left", "right")
    )
    concordance = (weights[:, positive] * (below + at_or_below - cumulative[:, -1:])).sum(axis=1)
    return np.asarray((1 + divide_or_nan(concordance, pair_count)) / 2)


def assign_confidence_bins(confidence: Array) -> Array:
    """Return a one-hot `[cases, bins]` mask, for bins of equal width."""
    bins = np.minimum((confidence * CONFIDENCE_BIN_COUNT).astype(int), CONFIDENCE_BIN_COUNT - 1)
    return np.asarray(bins[:, np.newaxis] == np.arange(CONFIDENCE_BIN_COUNT))


def compute_calibration_error(weights: Array, confidence: Array, correct: Array) -> Array:
    """Return the expected calibration error (ECE)."""
    gaps = weights @ (assign_confidence_bins(confidence) * (confidence - correct)[:, np.newaxis])
    return divide_or_nan(np.abs(gaps).sum(axis=1), weights.sum(axis=1))
