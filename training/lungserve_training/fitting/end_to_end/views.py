"""Views of a frame as another site would have stored it, and corrupted views for the reject class.

They are computed before preprocessing, because N-CLAHE amplifies noise, lettering and compression.
"""

import string

import cv2
import numpy as np
from numpy.random import Generator

from lungserve.utils.types import Array

_CHARACTERS = list(string.ascii_uppercase + string.digits + "  :/->")


def simulate_acquisition(frame: Array, strength: float, rng: Generator) -> Array:
    """Vary the field of view, window, sharpness, noise, resolution, lettering and compression."""
    pixels = _vary_field_of_view(frame, strength, rng).astype(np.float32)
    if rng.random() < 0.5:
        blurred = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.7, 3))
        pixels += np.float32(strength * rng.uniform(-0.6, 1.5)) * (pixels - blurred)
    if rng.random() < 0.5:
        noise = cv2.GaussianBlur(
            rng.standard_normal(pixels.shape, np.float32), (0, 0), rng.uniform(0.2, 1)
        )
        pixels += noise * np.float32(strength * rng.uniform(0, 3) ** 2 / noise.std())
    low, high = 255 * (strength * rng.uniform((-0.1, -0.25), (0.12, 0.1)) + (0, 1))
    gamma = np.exp(strength * rng.uniform(-0.5, 0.5))
    window = np.clip((np.arange(256) - low) / (high - low), 0, 1) ** gamma
    frame = cv2.LUT(np.clip(pixels, 0, 255).astype(np.uint8), (255 * window).astype(np.uint8))
    if rng.random() < 0.4:
        frame = _draw_text(frame, rng.integers(1, 5), rng)
    if rng.random() < 0.4:
        frame = _scale_to(frame, min(max(frame.shape), rng.uniform(110, 256)))
    if rng.random() < 0.5:
        frame = _compress(frame, rng.integers(30, 96))
    return _stretch(frame)


def corrupt(frame: Array, rng: Generator) -> Array:
    """Return a view of `frame` that no classifier should label."""
    height, width = frame.shape
    match rng.choice(8, p=(0.16, 0.16, 0.16, 0.1, 0.1, 0.1, 0.08, 0.14)):
        case 0:
            frame = frame[::-1]
        case 1:
            frame = np.rot90(frame, rng.choice((1, 3)))
        case 2:
            frame = 255 - np.rot90(frame, rng.choice(4, p=(0.7, 0.1, 0.1, 0.1)))
        case 3:
            frame = _degrade(frame, rng)
        case 4:
            crop_height, crop_width = (rng.uniform(0.2, 0.4, 2) * frame.shape).astype(int)
            top, left = rng.integers((height - crop_height, width - crop_width))
            frame = frame[top : top + crop_height + 1, left : left + crop_width + 1]
        case 5:
            # One hemithorax, which is the nearest that frontal images come to a lateral view.
            half = frame[:, :: rng.choice((1, -1))][:, : int(width * rng.uniform(0.42, 0.56))]
            frame = cv2.resize(np.ascontiguousarray(half), (width, height))
        case 6:
            # A figure with several panels.
            frame = _scale_to(
                np.tile(frame, ((1, 2), (2, 1), (2, 2), (2, 3))[rng.integers(4)]), 256
            )
        case _:
            frame = _synthesize_pattern(rng)
    return np.ascontiguousarray(frame)


def _vary_field_of_view(frame: Array, strength: float, rng: Generator) -> Array:
    height, width = frame.shape
    left, top, right, bottom = strength * rng.uniform(-0.07, 0.09, 4) * ((width, height) * 2)
    degrees = strength * rng.uniform(-7, 7) * (rng.random() < 0.5)
    matrix: Array = cv2.getRotationMatrix2D((width / 2, height / 2), degrees, 1)
    matrix[:, 2] -= (left, top)
    size = round(width - left - right), round(height - top - bottom)
    border = cv2.BORDER_CONSTANT if rng.random() < 0.5 else cv2.BORDER_REPLICATE
    return cv2.warpAffine(frame, matrix, size, flags=cv2.INTER_CUBIC, borderMode=border)


def _degrade(frame: Array, rng: Generator) -> Array:
    match rng.integers(4):
        case 0:
            return _scale_to(frame, rng.uniform(20, 48))
        case 1:
            return cv2.GaussianBlur(frame, (0, 0), max(frame.shape) * rng.uniform(0.015, 0.04))
        case 2:
            noisy = frame + rng.normal(0, rng.uniform(50, 120), frame.shape)
            return np.asarray(np.clip(noisy, 0, 255), np.uint8)
        case _:
            return _compress(_scale_to(frame, rng.uniform(96, 192)), rng.integers(1, 6))


def _synthesize_pattern(rng: Generator) -> Array:
    """Stand in for photos and documents: fractal noise, with shapes or text on it."""
    side, slope = 192, rng.uniform(0, 1.5)
    noise = sum(
        cv2.resize(rng.standard_normal((cells, cells), np.float32), (side, side)) / cells**slope
        for cells in (3, 6, 12, 24, 48, 96)
    )
    frame = _stretch(np.asarray(noise))
    if rng.random() < 0.3:
        frame[:] = rng.choice((0, 255))
    for _ in range(rng.integers(1, 40)):
        x, y, width, height = (rng.random(4) ** (1, 1, 2, 2) * side).astype(int).tolist()
        color = (rng.uniform(0, 255),)
        if rng.random() < 0.5:
            cv2.ellipse(frame, (x, y), (width // 2, height // 2), x + y, 0, 360, color, -1)
        else:
            cv2.rectangle(frame, (x, y, width, height), color, -1)
    frame = _draw_text(frame, rng.choice((0, 0, 40)), rng)
    return cv2.addWeighted(frame, 0.7, _stretch(np.asarray(noise)), rng.uniform(0, 0.5), 0)


def _draw_text(frame: Array, line_count: int | np.integer, rng: Generator) -> Array:
    for _ in range(line_count):
        text = "".join(rng.choice(_CHARACTERS, rng.integers(1, 10)))
        # The beta distribution favors the margins, where annotations usually are.
        x, y = (rng.beta(0.4, 0.4, 2) * frame.shape[::-1] * 0.92).astype(int).tolist()
        scale = max(frame.shape) / 256 * rng.uniform(0.25, 0.6)
        color = (float(rng.choice((0, 255, 255))),)
        cv2.putText(
            frame, text, (x, y + 10), cv2.FONT_HERSHEY_SIMPLEX, scale, color, 1, cv2.LINE_AA
        )
    return frame


def _scale_to(frame: Array, longer_side: float) -> Array:
    height, width = (max(8, round(side * longer_side / max(frame.shape))) for side in frame.shape)
    return cv2.resize(frame, (width, height), interpolation=cv2.INTER_AREA)


def _compress(frame: Array, quality: int | np.integer) -> Array:
    _, encoded = cv2.imencode(".jpg", frame, (cv2.IMWRITE_JPEG_QUALITY, int(quality)))
    return np.asarray(cv2.imdecode(encoded, cv2.IMREAD_GRAYSCALE))


def _stretch(pixels: Array) -> Array:
    """Map the range of `pixels` to 0..255, as decoding does for every input."""
    stretched = np.empty(pixels.shape, np.uint8)
    return cv2.normalize(pixels, stretched, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
