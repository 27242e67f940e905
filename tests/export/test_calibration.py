import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve.model_card import Card, Preprocessing
from lungserve_export.calibration import (
    build_stages,
    compute_threshold_curve,
    fit_bands,
    fit_temperature,
)
from lungserve_training.evaluation.card_metrics import Scores
from lungserve_training.recipes import AbstentionTargets

scores = st.lists(st.integers(0, 100).map(lambda n: n / 100), min_size=1).map(np.array)


def make_card(*classes):
    stages = build_stages(classes)
    return Card(name="xray", classes=classes, preprocessing=Preprocessing(size=64), stages=stages)


def make_stage_scores(positive, negative):
    cases = [
        (label, {"covid": score, "non-covid": 1 - score})
        for label, values in (("covid", positive), ("non-covid", negative))
        for score in values
    ]
    card = make_card("non-covid", "covid")
    return card.stages[0], Scores.from_cases(card, cases)


@given(scores, scores)
def test_operating_points_meet_their_targets(positive, negative):
    stage, cases = make_stage_scores(positive, negative)
    targets = AbstentionTargets(mistakes={"covid": {"non-covid": 0.05}})
    bands = fit_bands(stage, cases, np.zeros(len(cases.truth)), targets).bands
    positive, negative = np.split(cases.by_stage["covid"], [len(positive)])
    low, high = bands["cautious"].low, bands["cautious"].high
    assert np.mean(positive >= bands["screening"].high) >= 0.9 - 1e-9
    assert np.mean(positive < low) <= 0.05
    assert low <= 0.3 + 1e-9 < 0.7 <= high


@given(scores, scores)
def test_cautious_decisions_reach_target_accuracy(positive, negative):
    stage, cases = make_stage_scores(positive, negative)
    band = fit_bands(stage, cases, np.zeros(len(cases.truth)), AbstentionTargets()).bands[
        "cautious"
    ]
    correct = np.mean(positive >= band.high) + np.mean(negative < band.low)
    wrong = np.mean(positive < band.low) + np.mean(negative >= band.high)
    assert band.high == 1 or correct >= 0.9 * (correct + wrong) - 1e-9


def test_sources_are_weighted_equally():
    stage, cases = make_stage_scores([0.9] * 510, [0.1] * 500 + [0.8] * 10)
    sources = np.array((["large"] * 500 + ["small"] * 10) * 2)
    assert (
        fit_bands(stage, cases, np.zeros(1020), AbstentionTargets()).bands["cautious"].high == 0.7
    )
    assert 0.8 < fit_bands(stage, cases, sources, AbstentionTargets()).bands["cautious"].high < 0.9
    assert compute_threshold_curve(stage, cases, sources).at(0.5) == (1, 0.5)


def test_temperature_corrects_overconfidence():
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 1.5, (5000, 3))
    targets = (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_temperature(3 * logits, targets)[0] == pytest.approx(3, rel=0.1)
