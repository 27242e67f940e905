"""Thresholds and metrics from held-out sites, on synthetic scores."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from lungserve.inference.thresholds import decide_label, select_bands
from lungserve_training.data.dataset import Example
from lungserve_training.fitting.card_builder import build_initial_card, calibrate_card
from lungserve_training.recipes import load_recipe

LIMITS = {"covid": {"false_negative": 0.05, "false_positive": 0.1}}


def calibrate(site_offsets, separation=1.5, slice_count=1, shift=None):
    """Calibrate a CT card on sites whose logits are displaced by `site_offsets`."""
    rng = np.random.default_rng(0)
    examples, logits = [], []
    for site, offset in enumerate(site_offsets):
        for label, sign in (("covid", 1), ("non-covid", -1)):
            for patient in range(20 * (site + 1)):
                name = f"{site}-{label}-{patient}"
                for index in range(slice_count):
                    examples.append(Example(f"{name}-{index}", label, name, site=f"site-{site}"))
                    logits.append(offset + sign * separation + rng.normal(0, 1.5))
    logits = np.multiply.outer(logits, (-1, 1))
    outputs = {"probabilities": expit(logits)}
    if shift:
        outputs["shifted"] = expit(logits + np.multiply(shift, (-1, 1)))[:, np.newaxis]
    recipe = load_recipe("ct", cautious={"error_limits": LIMITS})
    card = build_initial_card(recipe, examples)
    return calibrate_card(card, recipe, examples, outputs, by_site=True)


def get_cautious_band(card):
    return card.stages[0].bands["cautious"]


@settings(max_examples=15)
@given(st.lists(st.floats(-3, 3), min_size=3, max_size=4))
def test_each_error_rate_meets_its_limit_as_mean_over_sites(site_offsets):
    card = calibrate(site_offsets)
    mean = card.quality["left_out"].figures
    assert next(iter(card.quality)) == "left_out"
    assert mean["covid_false_negative_rate"] <= 0.05
    assert mean["covid_false_positive_rate"] <= 0.1
    assert mean["covid_auc_low"] < mean["covid_auc"] < mean["covid_auc_high"]
    by_site = [card.quality[f"left_out/site-{site}"].figures for site in range(len(site_offsets))]
    assert mean["decided"] == pytest.approx(np.mean([m["decided"] for m in by_site]), abs=1e-3)


def test_band_widens_only_on_the_side_that_a_site_shifts():
    base, shifted = (get_cautious_band(calibrate([0, 0, offset])) for offset in (0, -3))
    assert shifted.low < base.low / 3
    assert shifted.high <= base.high


def test_uninformative_scores_abstain_and_warn_without_naming_a_site():
    card = calibrate([0, 0, 0], separation=0)
    assert card.quality["left_out"].figures["decided"] < 0.25
    warnings = [limit.text for limit in card.limits if "non-covid" in limit.labels]
    assert "Non-covid does not mean healthy" in warnings[0]
    assert "unreliable" in warnings[1]
    assert "site-" not in "".join(warnings)


def test_simulated_shift_widens_band():
    card = calibrate([0, 0, 0], shift=-2)
    assert card.quality["shifted"].figures["covid_false_negative_rate"] <= 0.05
    assert get_cautious_band(card).low < get_cautious_band(calibrate([0, 0, 0])).low


def test_volumes_get_thresholds_fitted_by_patient():
    card = calibrate([0, 0, 0], separation=0.6, slice_count=8)
    (stage,) = card.stages
    assert (card.format, card.quality["volumes"].cases) == (2, 240)
    assert card.quality["volumes"].figures["covid_false_positive_rate"] <= 0.1
    assert stage.volume_bands["cautious"].low > stage.bands["cautious"].low
    assert not any("volume" in limit.forms for limit in card.limits)


def test_single_slices_leave_volumes_with_a_warning():
    card = calibrate([0, 0, 0])
    assert (card.format, card.stages[0].volume_bands) == (1, {})
    assert any("volume" in limit.forms for limit in card.limits)


def test_label_without_held_out_counterexamples_is_never_given():
    examples = [
        Example(f"{label}-{index}", label, f"{label}-{index}", site="east")
        for label in ("normal", "covid")
        for index in range(20)
    ]
    recipe = load_recipe("xray")
    card = build_initial_card(recipe, [*examples, Example("1", "pneumonia", "1", site="west")])
    probabilities = np.repeat([[0.98, 0.01, 0.01], [0.01, 0.01, 0.98]], 20, axis=0)
    card = calibrate_card(card, recipe, examples, {"probabilities": probabilities}, by_site=True)
    ill = dict(zip(card.classes, probabilities[-1], strict=True))
    labels = [decide_label(card, ill, select_bands(card, x)) for x in ("cautious", "screening")]
    assert labels == ["abnormal", "covid"]
    assert set(card.curves) == {"ill"}
