"""Renders a frame, the model's input and the heat map on one pixel grid."""

from dataclasses import dataclass

import cv2
import numpy as np

from lungserve import Card, FrameScore, Prediction
from lungserve.results import Box
from lungserve.utils.types import Array

# Lookup tables by heat level: the overlay's opacity, and its color from red to yellow.
_LEVELS = np.linspace(0, 1, 256, dtype=np.float32)
_OPACITY = 0.65 * _LEVELS
_COLORS = (255 * np.stack([np.ones(256), _LEVELS**2, np.zeros(256)], axis=-1)).astype(np.uint8)


@dataclass(frozen=True, slots=True)
class FrameViews:
    """Three uint8 images of one size: two in grayscale, and `overlay` in RGB."""

    original: Array
    enhanced: Array
    overlay: Array
    # The coarse map in 0..1, the region of the images that it spans, and the classes it supports.
    heat: Array
    box: Box
    classes: tuple[str, ...]


def get_key_frame(prediction: Prediction) -> FrameScore:
    """Return the most suspicious frame, or the only one."""
    return (prediction.most_suspicious or prediction.frame_scores)[0]


def render_views(frame: FrameScore, card: Card) -> FrameViews:
    """Render one frame of a prediction that was made with `heatmap=True`."""
    if frame.original is None or frame.image is None or frame.heatmap is None or not frame.box:
        raise ValueError("frame has no heat map; predict with heatmap=True")
    positive = card.stages[0].positive if card.stages else card.classes[-1:]
    evidence = _compute_evidence(frame.heatmap, np.isin(card.classes, positive))
    # The peak is scaled to the positive probability, or every normal chest would show a hot spot.
    probability = sum(frame.probabilities[name] for name in positive)
    heat = np.clip(evidence * (probability / max(float(evidence.max()), 1e-6)), 0, 1)
    levels = _project_to_frame((255 * heat).astype(np.uint8), frame.box, frame.original)
    opacity = _OPACITY.take(levels)
    gray = cv2.cvtColor(frame.original, cv2.COLOR_GRAY2RGB)
    overlay = cv2.blendLinear(gray, _COLORS.take(levels, axis=0), 1 - opacity, opacity)
    enhanced = _project_to_frame(frame.image, frame.box, frame.original)
    return FrameViews(frame.original, enhanced, overlay, heat, frame.box, positive)


def encode_png(image: Array) -> bytes:
    """Encode a uint8 `[H, W]` or RGB `[H, W, 3]` image."""
    return cv2.imencode(".png", image[..., ::-1] if image.ndim == 3 else image)[1].tobytes()


def _compute_evidence(activation_maps: Array, is_positive: Array) -> Array:
    """Return each cell's contribution to the log-odds of the positive classes against the rest."""
    logits = activation_maps.mean(axis=(0, 1), dtype=np.float64)
    weights = np.zeros_like(logits)
    # Within each group, a class is weighted by its softmax over the whole frame.
    for mask, sign in ((is_positive, 1), (~is_positive, -1)):
        odds = np.exp(logits[mask] - logits[mask].max())
        weights[mask] = sign * odds / odds.sum()
    return np.asarray(activation_maps @ weights, np.float32)


def _project_to_frame(square: Array, box: Box, frame: Array) -> Array:
    """Invert the crop and the resize that produced the model's input."""
    canvas = np.zeros(frame.shape, square.dtype)
    canvas[box.y : box.y + box.height, box.x : box.x + box.width] = cv2.resize(
        square, (box.width, box.height), interpolation=cv2.INTER_CUBIC
    )
    return canvas
