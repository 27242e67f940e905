import csv
import io

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lungserve.engines.base import InferenceResult, ModelMetadata
from lungserve.imaging.decoding import decode
from lungserve.imaging.preprocessing import build_input_tensor
from lungserve.inference.postprocessing import build_prediction
from lungserve.inference.thresholds import select_bands
from lungserve_gateway.outputs.csv import encode_csv
from lungserve_gateway.outputs.heatmap import render_views


def make_chest_image(spot):
    """A wide, noisy image whose body lies off center, with one bright spot."""
    image = np.random.default_rng(0).integers(0, 14, (420, 900), np.uint8)
    cv2.ellipse(image, (560, 180), (300, 150), 0, 0, 360, 150, -1)
    return cv2.circle(image, spot, 30, 255, -1)


def compute_centroid(mask):
    return np.argwhere(mask).mean(axis=0)


@pytest.mark.parametrize("crop", [False, True])
@pytest.mark.parametrize("spot", [(380, 130), (740, 240)])
def test_heatmap_is_aligned_with_a_synthetic_spot(embedded_client, crop, spot):
    card = embedded_client.card("ct")
    preprocessing = card.preprocessing.model_copy(update={"crop_to_body": crop, "contrast": "none"})
    card = card.model_copy(update={"preprocessing": preprocessing, "gate": None})
    decoded = decode(make_chest_image(spot))
    # The coarse activation maps of a model that responds only to the spot.
    bright = np.float32(build_input_tensor(decoded.frames[0].pixels, preprocessing)[..., 0] > 225)
    cells = cv2.resize(bright, (16, 16), interpolation=cv2.INTER_AREA)
    outputs = {
        "probabilities": np.array([[0.0, 1.0]]),
        "novelty": np.zeros(1),
        "heatmap": np.stack([-cells, cells], axis=-1)[np.newaxis],
    }
    model = ModelMetadata("ct", "1", card)
    prediction = build_prediction(
        decoded,
        "ct",
        build_input_tensor(decoded.frames[0].pixels, preprocessing)[np.newaxis],
        InferenceResult(model, outputs),
        select_bands(card, "cautious"),
    )

    views = render_views(prediction.frame_scores[0], card)
    assert (views.box.x > 0) == crop
    expected = compute_centroid(views.original > 225)
    assert expected == pytest.approx(np.array(spot[::-1]) * views.original.shape[1] / 900, abs=1)
    assert compute_centroid(views.enhanced > 225) == pytest.approx(expected, abs=1)
    redness = views.overlay[..., 0].astype(int) - views.overlay[..., 2]
    assert compute_centroid(redness > redness.max() / 3) == pytest.approx(expected, abs=4)


@given(st.text('=+-@ \t\r\n,;"aé'), st.floats(-1, 1))
def test_csv_escapes_formulas(text, number):
    lines = io.StringIO(encode_csv([[text, number]]).decode("utf-8-sig"), newline="")
    ((cell, value),) = csv.reader(lines, quoting=csv.QUOTE_NONNUMERIC)
    assert (cell.removeprefix("'"), value) == (text, number)
    assert not cell.lstrip().startswith(tuple("=+-@"))
