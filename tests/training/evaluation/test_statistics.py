import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as reference

from lungserve.model_card import Band, Card, Preprocessing, Quality
from lungserve_export.calibration import build_stages
from lungserve_training.data.dataset import Example
from lungserve_training.evaluation import card_metrics, metrics
from lungserve_training.evaluation.audit.shortcuts import check_site_validation
from lungserve_training.evaluation.bootstrap import PatientBootstrap
from lungserve_training.evaluation.group_metrics import compute_group_metrics
from lungserve_training.evaluation.regression_check import compare_versions
from lungserve_training.evaluation.scoring import CasePrediction, CaseResult

CLASSES = ("normal", "pneumonia", "covid")
BANDS = {"cautious": Band(low=0.3, high=0.7), "screening": Band(low=0.5, high=0.5)}
CARD = Card(
    name="xray",
    classes=CLASSES,
    preprocessing=Preprocessing(size=32),
    stages=tuple(stage.model_copy(update={"bands": BANDS}) for stage in build_stages(CLASSES)),
)
REJECTED = CasePrediction(error="not_applicable")


def make_prediction(label):
    return CasePrediction(label, {name: 0.9 if name == label else 0.05 for name in CLASSES})


def make_results(count, changed=(), prediction=None):
    """`count` patients per class, all correct in the old version. Rows `changed` differ."""
    truths = [name for name in CLASSES for _ in range(count)]
    return [
        CaseResult(
            [Example(str(row), truth, str(row))],
            prediction if row in changed else make_prediction(truth),
            make_prediction(truth),
        )
        for row, truth in enumerate(truths)
    ]


def list_failed_checks(cases, sources=None, **tolerances):
    changes = compare_versions(CARD, CARD, "1", cases, sources or {}, tolerances).changes
    return {(item.check, item.source) if sources else item.check for item in changes if item.worse}


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 4), st.integers(1, 3)), max_size=30))
def test_weighted_metrics_agree_with_scikit_learn(rows):
    truth, scores, weights = np.array([(1, 4, 1), (0, 0, 1), *rows]).T
    positive, predicted, replicates = truth == 1, scores >= 2, weights[np.newaxis].astype(float)
    rates = metrics.compute_binary_rates(
        replicates, positive, ~positive, predicted, ~predicted, predicted & False
    )
    for name, function in {
        "sensitivity": reference.recall_score,
        "ppv": reference.precision_score,
        "f1": reference.f1_score,
        "accuracy": reference.accuracy_score,
    }.items():
        assert rates[name] == pytest.approx(function(positive, predicted, sample_weight=weights))
    mirrored = metrics.compute_binary_rates(
        replicates, ~positive, positive, ~predicted, predicted, predicted & False
    )
    for name, counterpart in {"specificity": "sensitivity", "npv": "ppv", "fpr": "fnr"}.items():
        assert rates[name] == pytest.approx(mirrored[counterpart])
    assert rates["fnr"] == pytest.approx(1 - rates["sensitivity"])
    assert metrics.compute_auc(replicates, positive, ~positive, scores) == pytest.approx(
        reference.roc_auc_score(positive, scores, sample_weight=weights)
    )


def test_card_metrics_match_expected_values():
    cases = [
        ("covid", [0.0, 0.45, 0.55]),  # abnormal, correct
        ("normal", [0.0, 0.45, 0.55]),  # abnormal, wrong
        ("covid", [0.95, 0.0, 0.05]),
        ("pneumonia", [0.0, 0.05, 0.95]),
        ("normal", [0.55, 0.45, 0.0]),  # inconclusive
    ]
    examples = [Example(str(row), label, str(row)) for row, (label, _) in enumerate(cases)]
    measured = card_metrics.compute_card_metrics(
        CARD, examples, {"probabilities": np.array([item for _, item in cases])}, "test", ""
    )
    expected = {
        "ece": (3 * (2 / 3 - 0.55) + 2 * 0.95) / 5,
        "cautious_inconclusive": 0.2,
        "cautious_decided": 0.4,
        "cautious_right": 0.25,
        "covid_called_normal": 0.5,
        "pneumonia_called_covid": 1,
    }
    assert {name: measured["test"].figures[name] for name in expected} == pytest.approx(expected)


def test_bootstrap_resamples_patients_not_images():
    def estimate_fraction(hits, images_per_patient):
        hit = np.repeat(hits, images_per_patient)
        replicates = PatientBootstrap(np.repeat(np.arange(len(hits)), images_per_patient))
        return replicates.estimate(
            lambda weights: {"fraction": metrics.compute_fraction(weights, hit)}
        )["fraction"]

    half = estimate_fraction([True, False] * 50, 1)
    assert (half.low, half.high) == pytest.approx((0.40, 0.60), abs=0.015)
    assert estimate_fraction([True, False] * 50, 20) == half
    assert estimate_fraction([True] * 10, 20).low == pytest.approx(0.69, abs=0.005)
    assert estimate_fraction([False] * 10, 20).high == pytest.approx(0.31, abs=0.005)
    assert estimate_fraction([True, False] * 2, 100).low is None
    assert estimate_fraction([True] * 9 + [False], 20).low == pytest.approx(0.555, abs=0.001)
    assert estimate_fraction([False] * 29 + [True], 1).high == pytest.approx(0.172, abs=0.001)
    large = estimate_fraction([True, False] * 1000, 1)
    assert (large.low, large.high) == pytest.approx((0.478, 0.522), abs=0.002)


@pytest.mark.parametrize("rate", [0.5, 0.95])
def test_interval_covers_true_rate_with_correlated_images(rate):
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(20), 4)
    bootstrap = PatientBootstrap(patients)
    # Each patient has a rate of their own, with the mean `rate`.
    samples = rng.random((200, 80)) < rng.beta(rate, 1 - rate, (200, 20))[:, patients]
    estimates = bootstrap.estimate(
        lambda weights: {
            str(index): metrics.compute_fraction(weights, hits)
            for index, hits in enumerate(samples)
        }
    )
    assert np.mean([item.low <= rate <= item.high for item in estimates.values()]) >= 0.95


def test_roc_curve_has_both_ends_and_the_reported_area():
    rng = np.random.default_rng(0)
    results = [
        CaseResult(
            [Example(str(row), CLASSES[row % 3], str(row))],
            CasePrediction(
                "normal", dict(zip(CLASSES, rng.dirichlet(1 + np.eye(3)[row % 3]), strict=True))
            ),
            None,
        )
        for row in range(60)
    ]
    group = compute_group_metrics(CARD, results)
    for stage in ("ill", "covid"):
        fpr, tpr = group.roc[stage]["fpr"], group.roc[stage]["sensitivity"]
        assert (fpr[0], tpr[0], fpr[-1], tpr[-1]) == (0, 0, 1, 1)
        assert np.trapezoid(tpr, fpr) == pytest.approx(group.auc[stage].value, abs=1e-3)


def test_rejected_cases_count_as_errors():
    group = compute_group_metrics(CARD, make_results(10, range(20, 25), REJECTED))
    assert group.confusion["covid"] == {"covid": 5, "not_applicable": 5}
    assert group.answers["unanswered"].value == pytest.approx(1 / 6, abs=1e-4)
    assert group.most_probable["accuracy"].value == pytest.approx(5 / 6, abs=1e-4)
    assert group.classes["covid"]["sensitivity"].value == 0.5
    assert group.classes["covid"]["fnr"].value == 0.5
    assert group.classes["normal"]["specificity"].value == 0.75
    assert group.stages["ill"]["screening"]["sensitivity"].value == 0.75
    assert group.auc["covid"].value == 0.75


def test_regression_check_passes_equal_version_and_one_miss():
    assert not list_failed_checks(make_results(40))
    assert not list_failed_checks(make_results(40, [119], make_prediction("normal")))


def test_regression_check_corrects_for_multiple_comparisons():
    # Without the correction, four errors in 300 would be significant.
    assert not list_failed_checks(make_results(100, range(4), make_prediction("pneumonia")))
    assert "ill_false_alarms" in list_failed_checks(
        make_results(100, range(8), make_prediction("pneumonia"))
    )
    # The checks of false negatives are not corrected.
    assert "covid_missed" in list_failed_checks(
        make_results(130, range(385, 390), make_prediction("normal"))
    )


def test_regression_check_fails_misses_rejections_and_abstentions():
    missed = make_results(100, range(292, 300), make_prediction("normal"))
    assert {"ill_missed", "covid_missed"} <= list_failed_checks(missed)
    assert "ill_missed" not in list_failed_checks(missed, ill_missed=0.05)
    assert "unanswered" in list_failed_checks(make_results(100, range(10), REJECTED))
    abstention = CasePrediction("inconclusive", make_prediction("normal").probabilities)
    assert list_failed_checks(make_results(100, range(10), abstention)) == {
        "undecided",
        "normal_found",
    }
    assert "covid_missed" in list_failed_checks(
        make_results(40, [117, 118, 119], make_prediction("normal"))
    )


def test_regression_check_detects_abstention_on_rare_class():
    abstention = CasePrediction("inconclusive", make_prediction("covid").probabilities)
    assert list_failed_checks(make_results(250, range(500, 750), abstention)[:504]) == {
        "covid_found"
    }


@pytest.mark.parametrize(
    ("values", "level"),
    [
        ({"covid_auc": 0.9}, "fine"),
        ({"covid_sensitivity": 0.9, "covid_specificity": 0.9}, "fine"),
        ({"covid_specificity": 0.9}, "caution"),
        ({"ill_auc": 0.9}, "caution"),
    ],
)
def test_site_validation_needs_positives_and_negatives(values, level):
    left_out = {"left_out/east": Quality(method="", cases=60, figures=values)}
    findings = check_site_validation(CARD.model_copy(update={"quality": left_out}), {})
    assert [item.level for item in findings if item.check.endswith("stage covid")] == [level]


def test_large_regression_fails_without_significance():
    assert "covid_missed" in list_failed_checks(make_results(3, [8], make_prediction("normal")))


def test_regression_check_detects_regression_within_source():
    cases = make_results(150, range(4), REJECTED)
    assert ("unanswered", None) not in list_failed_checks(cases, {"all": cases})
    assert ("unanswered", "small") in list_failed_checks(
        cases, {"small": cases[:8], "large": cases[8:]}
    )
