"""Properties of thresholds, pooling and preprocessing."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve.imaging.limits import sample_indices
from lungserve.imaging.preprocessing import build_input_tensor, normalize_and_downscale
from lungserve.inference.aggregation import aggregate_frames
from lungserve.inference.thresholds import decide_label, parse_thresholds, select_bands
from lungserve.model_card import Card, Preprocessing

BANDS = {"cautious": {"low": 0.3, "high": 0.7}, "screening": {"low": 0.25, "high": 0.25}}
CARD = Card(
    name="xray",
    classes=("normal", "pneumonia", "covid"),
    preprocessing={"size": 64},
    stages=[
        {
            "name": "ill",
            "positive": ["pneumonia", "covid"],
            "negative": ["normal"],
            "undecided": "inconclusive",
            "bands": BANDS,
        },
        {
            "name": "covid",
            "positive": ["covid"],
            "negative": ["pneumonia"],
            "undecided": "abnormal",
            "bands": BANDS,
        },
    ],
)
softmaxes = st.lists(st.floats(1e-6, 1), min_size=3, max_size=3).map(lambda v: np.divide(v, sum(v)))
margins = st.tuples(st.integers(0, 300), st.integers(0, 300))


def decide(scores, operating_point="cautious", thresholds=None):
    probabilities = dict(zip(CARD.classes, scores, strict=True))
    return decide_label(CARD, probabilities, select_bands(CARD, operating_point, thresholds))


@pytest.mark.parametrize(
    ("scores", "expected"),
    [
        ((0.8, 0.1, 0.1), "normal"),
        ((0.5, 0.49, 0.01), "inconclusive"),
        ((0.04, 0.51, 0.45), "abnormal"),
        ((0.2, 0.7, 0.1), "pneumonia"),
        ((0.2, 0.1, 0.7), "covid"),
        ((1, 0, 0), "normal"),
    ],
)
def test_labels(scores, expected):
    assert decide(scores) == expected


@given(softmaxes)
def test_screening_always_decides(scores):
    assert decide(scores, "screening") in CARD.classes


@given(softmaxes, st.floats(0, 1), st.floats(0, 1))
def test_label_is_monotonic_in_the_threshold(scores, one, other):
    low, high = sorted([one, other])
    if decide(scores, thresholds={"ill": low}) == "normal":
        assert decide(scores, thresholds={"ill": high}) == "normal"


@pytest.mark.parametrize("value", [1.5, -0.1, (0.7, 0.3), float("nan")])
def test_invalid_thresholds_are_rejected(value):
    with pytest.raises(ValueError, match="low <= high"):
        parse_thresholds({"ill": value})


@given(st.lists(softmaxes, min_size=1, max_size=20), st.floats(0.01, 1))
def test_pooled_probabilities_are_at_least_as_suspicious_as_the_mean(frames, fraction):
    frames = np.array(frames)
    pooled, ranking = aggregate_frames(CARD.model_copy(update={"pooled_share": fraction}), frames)
    assert sum(pooled.values()) == pytest.approx(1)
    assert pooled["normal"] <= frames[:, 0].mean() + 1e-9
    assert frames[ranking[0], 0] == pytest.approx(frames[:, 0].min(), abs=1e-9)


@given(rows=margins, columns=margins, inner=st.integers(0, 255), outer=st.integers(0, 255))
def test_uniform_border_does_not_change_the_frame(xray_image, rows, columns, inner, outer):
    framed = np.pad(
        np.pad(xray_image, (rows, columns), constant_values=inner), 7, constant_values=outer
    )
    assert np.array_equal(normalize_and_downscale(framed), normalize_and_downscale(xray_image))


@given(st.integers(32, 900), st.integers(32, 900), st.booleans())
def test_any_frame_shape_gives_a_valid_input_tensor(height, width, crop):
    frame = normalize_and_downscale(
        np.random.default_rng(0).integers(0, 256, (height, width), np.uint8)
    )
    if frame is None:
        assert max(height, width) > 20 * min(height, width)
    else:
        plane = build_input_tensor(frame, Preprocessing(size=64, crop_to_body=crop))
        assert (plane.shape, plane.dtype) == ((64, 64, 1), np.uint8)


@given(st.integers(1, 10**5), st.integers(1, 300))
def test_sampled_indices_are_evenly_spaced(count, samples):
    indices = sample_indices(count, samples)
    assert len(set(indices)) == min(count, samples)
    assert 0 <= indices[0] <= indices[-1] < count
    assert len(indices) < 2 or np.ptp(np.diff(indices)) <= 1


def test_card_rejects_unknown_preprocessing_step():
    with pytest.raises(ValueError, match="invert"):
        Card(**CARD.model_dump() | {"preprocessing": {"size": 64, "invert": True}})
