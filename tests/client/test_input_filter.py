"""The router's reject class and the thresholds of volumes, on an engine with fixed outputs."""

import math

import numpy as np
import pytest

from lungserve import Card, NotApplicableError, UnavailableError
from lungserve.engines.base import (
    InferenceResult,
    ModelMetadata,
    ModelNotFoundError,
    RequestContext,
)
from lungserve.pipeline import Pipeline, PredictionOptions
from support.images import encode_ct_slice, make_ct_phantom

STAGE = {
    "name": "covid",
    "positive": ["covid"],
    "negative": ["non-covid"],
    "undecided": "inconclusive",
    "bands": {"cautious": {"low": 0.3, "high": 0.7}},
    "volume_bands": {"cautious": {"low": 0.5, "high": 0.9}},
}
CT = Card(name="ct", classes=("non-covid", "covid"), preprocessing={"size": 32}, stages=[STAGE])
FORMAT_1_ROUTER = Card(name="router", classes=("ct", "xray"), preprocessing={"size": 32})
ROUTER = FORMAT_1_ROUTER.model_copy(
    update={"classes": ("ct", "xray", "other"), "min_confidence": 0.9}
)


class FixedEngine:
    def __init__(self, router=None, routing=()):
        self.cards = {"ct": CT} | ({"router": router} if router else {})
        self.probabilities = {"ct": (0.2, 0.8), "router": routing}
        self.calls = []

    def get_model_metadata(self, name, version, context, *, refresh=False):
        if name not in self.cards:
            raise ModelNotFoundError(f"no model {name}")
        return ModelMetadata(name, "1", self.cards[name])

    def infer(self, request, context):
        name, count = request.model.name, len(request.images)
        self.calls.append((name, count))
        probabilities = np.tile(self.probabilities[name], (count, 1))
        outputs = {"probabilities": probabilities, "novelty": np.zeros((count, 1))}
        return InferenceResult(request.model, outputs)


def predict(engine, modality, source=None, pinned_versions=None):
    return Pipeline(engine, pinned_versions or {}).predict(
        make_ct_phantom() if source is None else source,
        PredictionOptions(modality, "cautious", {}, heatmap=False),
        lambda: RequestContext(math.inf),
    )


@pytest.fixture
def series_directory(tmp_path):
    for z in range(5):
        (tmp_path / f"{z}.dcm").write_bytes(encode_ct_slice(make_ct_phantom(lungs=z < 3), z))
    return tmp_path


@pytest.mark.parametrize("modality", ["auto", "ct"])
@pytest.mark.parametrize("routing", [(0.1, 0.0, 0.9), (0.85, 0.0, 0.15)])
def test_low_confidence_is_rejected_before_the_classifier_runs(modality, routing):
    engine = FixedEngine(ROUTER, routing)
    with pytest.raises(NotApplicableError, match="axial chest CT"):
        predict(engine, modality)
    assert engine.calls == [("router", 1)]


@pytest.mark.parametrize("modality", ["auto", "ct"])
def test_router_runs_once_for_an_accepted_image(modality):
    engine = FixedEngine(ROUTER, (0.95, 0.0, 0.05))
    image = np.clip((make_ct_phantom() + 1350) / 6, 0, 255).astype(np.uint8)
    assert predict(engine, modality, image).label == "covid"
    assert engine.calls == [("router", 1), ("ct", 1)]


def test_wrongly_named_modality_is_rejected():
    with pytest.raises(NotApplicableError, match="name another modality"):
        predict(FixedEngine(ROUTER, (0.0, 1.0, 0.0)), "ct")


@pytest.mark.parametrize("router", [None, FORMAT_1_ROUTER])
def test_named_modality_needs_no_reject_class(router):
    engine = FixedEngine(router, (0.0, 1.0))
    assert predict(engine, "ct").label == "covid"
    assert engine.calls == [("ct", 1)]


def test_missing_pinned_router_is_an_error():
    with pytest.raises(UnavailableError, match="no model router"):
        predict(FixedEngine(), "ct", pinned_versions={"router": "2"})


def test_volume_is_filtered_on_lung_slices_and_uses_volume_bands(series_directory):
    engine = FixedEngine(ROUTER, (1.0, 0.0, 0.0))
    prediction = predict(engine, "auto", series_directory)
    assert engine.calls == [("router", 3), ("ct", 3)]
    assert prediction.label == prediction.decide_again().label == "inconclusive"
    assert prediction.decide_again(thresholds={"covid": 0.6}).label == "covid"
