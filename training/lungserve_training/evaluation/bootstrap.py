"""Confidence intervals from a cluster bootstrap: one patient's images are not independent."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from scipy.special import betaincinv

from lungserve.utils.types import Array
from lungserve_training.evaluation.metrics import Metrics
from lungserve_training.evaluation.report.schema import Estimate, Estimates

REPLICATE_COUNT = 2000
MIN_PATIENTS = 5
TAIL_PROBABILITY = 0.025
_MAX_CHUNK_ELEMENTS = 2**20
# Counting the patients in a metric's denominator costs one evaluation each, so it is capped.
_MAX_COUNTED_PATIENTS = 500
# These compare classes, so they are undefined for a single patient.
_BETWEEN_CLASS_METRICS = ("auc", "macro_f1", "balanced_accuracy")
_NON_BINOMIAL_METRICS = (*_BETWEEN_CLASS_METRICS, "f1", "ece")


class PatientBootstrap:
    """Seeded replicates, shared by all metrics of one list of cases. `patients` is per case."""

    def __init__(self, patients: Sequence[str]) -> None:
        unique, self._patient_indices = np.unique(patients, return_inverse=True)
        self.patient_count = count = len(unique)
        rng = np.random.default_rng(0)
        self._replicates = np.empty((REPLICATE_COUNT, count), np.uint8)
        for replicate in self._replicates:
            replicate[:] = np.bincount(rng.integers(count, size=count), minlength=count)
        groups = np.arange(min(count, _MAX_COUNTED_PATIENTS))
        self._single_patients = groups[:, np.newaxis] == np.arange(count) % len(groups)

    def estimate(
        self,
        compute_metrics: Callable[[Array], Metrics],
        class_masks: Iterable[Array] = (),
        *,
        is_fraction: bool = True,
        tail: float = TAIL_PROBABILITY,
    ) -> Estimates:
        """Return each defined metric with its percentile interval.

        Args:
            compute_metrics: Takes `[replicates, cases]` weights.
            class_masks: The classes that an AUC or a macro average compares.
            is_fraction: Whether values lie in 0..1, so that intervals are widened near the bounds.
            tail: The probability excluded on each side.
        """
        values, replicated, by_patient = (
            self._evaluate(compute_metrics, counts)
            for counts in (
                np.ones((1, self.patient_count)),
                self._replicates,
                self._single_patients,
            )
        )
        smallest_class = min((len(set(self._patient_indices[m])) for m in class_masks), default=0)
        estimates = {}
        for name, (value,) in values.items():
            if np.isnan(value):
                continue
            count = int((~np.isnan(by_patient[name])).sum())
            count = smallest_class if name.endswith(_BETWEEN_CLASS_METRICS) else count
            interval = {}
            if count >= MIN_PATIENTS:
                low, high = np.nanquantile(replicated[name], [tail, 1 - tail])
                if is_fraction:
                    low, high = self._widen_interval(
                        name, value, replicated[name], low, high, count
                    )
                interval = {"low": round(low, 4), "high": round(high, 4)}
            estimates[name] = Estimate(value=round(value, 4), **interval)
        return estimates

    def _widen_interval(
        self, name: str, value: float, replicated: Array, low: float, high: float, count: float
    ) -> tuple[float, float]:
        """The bootstrap undercovers near 0 and 1: a perfect score has only perfect replicates."""
        if name.endswith(_NON_BINOMIAL_METRICS):
            bound = _compute_clopper_pearson_bound(1, count)
            # Noise only increases `ece`, so all its replicates can exceed its value.
            return min(low, value, bound), max(high, 1 - bound)
        if self.patient_count > _MAX_COUNTED_PATIENTS and high > low:
            # `count` was capped, so take the effective sample size from the variance.
            count = max(count, value * (1 - value) / float(np.nanvar(replicated)))
        return (
            min(low, _compute_clopper_pearson_bound(value, count)),
            max(high, 1 - _compute_clopper_pearson_bound(1 - value, count)),
        )

    def _evaluate(self, compute_metrics: Callable[[Array], Metrics], counts: Array) -> Metrics:
        step = max(1, _MAX_CHUNK_ELEMENTS // len(self._patient_indices))
        chunks = (counts[start : start + step] for start in range(0, len(counts), step))
        parts = [compute_metrics(c.take(self._patient_indices, 1).astype(float)) for c in chunks]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _compute_clopper_pearson_bound(fraction: float, count: float) -> float:
    """Return the exact binomial lower bound."""
    successes = fraction * count
    return float(betaincinv(successes, count - successes + 1, TAIL_PROBABILITY) if successes else 0)
