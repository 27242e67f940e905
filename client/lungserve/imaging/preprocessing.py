"""Converts grayscale pixels to a model's input, in training and in serving."""

from collections.abc import Sequence

import cv2
import numpy as np

from lungserve.imaging.borders import trim_border, trim_ringing
from lungserve.model_card import WORKING_SIDE, Preprocessing
from lungserve.utils.types import Array

MIN_SIDE = 32
_BLANK_LEVELS = 8
_BORDER_NOISE_LEVELS = 4
# Burned-in text and dead pixels must not set the range. Equalization merges this fraction anyway.
_CLIPPED_FRACTION = 0.005
# Less is rounding in the metadata, and more is a placeholder.
_MIN_PIXEL_STRETCH, _MAX_PIXEL_STRETCH = 1.02, 32
_MAX_STRETCHED_PIXELS = 4_000_000


def normalize_and_downscale(gray: Array, config: Preprocessing | None = None) -> Array | None:
    """Convert a `[height, width]` image of any depth to a small uint8 frame, or None if blank.

    Neither a uniform border nor the scale of the values has any effect on the result.
    If `config.at_full_size`, N-CLAHE is applied here and the frame suits only `config`.
    """
    gray = trim_border(gray, tolerance=0)
    if min(gray.shape) < MIN_SIDE:
        return None
    low, high = _get_value_range(gray)
    if high - low <= (_BLANK_LEVELS if gray.dtype == np.uint8 else 0):
        return None
    inner = trim_ringing(gray, gray_level=(high - low) / 255)
    if inner.shape != gray.shape and np.ptp(inner_range := _get_value_range(inner)):
        gray, (low, high) = inner, inner_range
    gray = to_uint8(gray, low, high)
    frame = trim_border(_downscale(gray), tolerance=_BORDER_NOISE_LEVELS)
    if min(frame.shape) < MIN_SIDE // 2:
        return None
    if config and config.at_full_size:
        return _downscale(_apply_n_clahe(trim_border(gray, tolerance=_BORDER_NOISE_LEVELS), config))
    return frame.copy()


def build_input_batch(frames: Sequence[Array], config: Preprocessing) -> Array:
    """Turn downscaled `[height, width]` frames into a uint8 `[frames, size, size, 1]` batch."""
    return np.stack([build_input_tensor(frame, config) for frame in frames])


def build_input_tensor(frame: Array, config: Preprocessing) -> Array:
    """Crop, enhance and resize a downscaled frame to uint8 `[config.size, config.size, 1]`."""
    return _resize_square(_crop_and_enhance(frame, config), config.size)


def _crop_and_enhance(frame: Array, config: Preprocessing) -> Array:
    x, y, width, height = compute_crop_box(frame, config)
    frame = frame[y : y + height, x : x + width]
    return _apply_n_clahe(frame, config) if config.contrast == "n-clahe" else frame


def _resize_square(frame: Array, size: int) -> Array:
    interpolation = cv2.INTER_AREA if max(frame.shape) >= size else cv2.INTER_LINEAR
    return cv2.resize(frame, (size, size), interpolation=interpolation)[..., np.newaxis]


def compute_crop_box(frame: Array, config: Preprocessing) -> tuple[int, int, int, int]:
    """Return the x, y, width and height of the part of `frame` that the model receives."""
    if config.crop_to_body:
        x, y, width, height = cv2.boundingRect(compute_body_mask(frame))
        if min(width, height) >= MIN_SIDE:
            return x, y, width, height
    return 0, 0, frame.shape[1], frame.shape[0]


def resample_to_square_pixels(gray: Array, pixel_aspect_ratio: float) -> Array:
    """Resample `[height, width]` whose pixels are `pixel_aspect_ratio` times as tall as wide."""
    stretch = max(pixel_aspect_ratio, 1 / pixel_aspect_ratio)
    if not _MIN_PIXEL_STRETCH < stretch <= _MAX_PIXEL_STRETCH:
        return gray
    height, width = gray.shape
    # Stretching the coarse axis loses nothing, but a large image has detail to spare.
    should_stretch = gray.size * stretch <= _MAX_STRETCHED_PIXELS
    if should_stretch == (pixel_aspect_ratio > 1):
        height = max(1, round(height * pixel_aspect_ratio))
    else:
        width = max(1, round(width / pixel_aspect_ratio))
    interpolation = cv2.INTER_LANCZOS4 if should_stretch else cv2.INTER_AREA
    resampled = cv2.resize(gray, (width, height), interpolation=interpolation)
    # Lanczos overshoots at edges, which would widen the value range.
    return np.asarray(np.clip(resampled, gray.min(), gray.max()))


def to_uint8(values: Array, low: float, high: float) -> Array:
    """Map `low` to 0 and `high` to 255, clipping what lies outside."""
    scale = 255 / (high - low)
    # The 0.01 breaks rounding ties in one direction, whatever the stored bit depth.
    offset = 0.01 - low * scale
    return cv2.addWeighted(values, scale, values, 0, offset, dtype=cv2.CV_8U).reshape(values.shape)


def compute_body_mask(frame: Array) -> Array:
    """Return a 0/1 mask of the patient in a CT slice, without air, the table and text."""
    _, bright = cv2.threshold(frame, 0, 1, cv2.THRESH_BINARY | cv2.THRESH_OTSU)
    solid = cv2.morphologyEx(bright, cv2.MORPH_OPEN, np.ones((5, 5), np.uint8))
    _, labels, stats, _ = cv2.connectedComponentsWithStats(solid)
    areas = stats[:, cv2.CC_STAT_AREA]
    areas[0] = 0
    # A tight crop splits the chest wall into several large components.
    mask: Array = (areas > 0.2 * areas.max()).astype(np.uint8).take(np.asarray(labels, np.intp))
    return mask


def _apply_n_clahe(gray: Array, config: Preprocessing) -> Array:
    gray = np.clip(gray, config.noise_levels, 255 - config.noise_levels)
    clahe = cv2.createCLAHE(config.clahe_clip_limit, (config.clahe_tiles, config.clahe_tiles))
    return clahe.apply(cv2.equalizeHist(gray))


def _get_value_range(gray: Array) -> tuple[float, float]:
    sample = gray[:: max(1, gray.shape[0] // 96), :: max(1, gray.shape[1] // 96)]
    values = np.sort(sample, axis=None, kind="stable")
    clipped_count = int(values.size * _CLIPPED_FRACTION)
    return float(values[clipped_count]), float(values[-1 - clipped_count])


def _downscale(gray: Array) -> Array:
    # OpenCV halves an even-sized image several times faster than it does any other ratio.
    while max(gray.shape) >= 2 * WORKING_SIDE and min(gray.shape) >= 2:
        height, width = gray.shape[0] // 2, gray.shape[1] // 2
        even = gray[: 2 * height, : 2 * width]
        gray = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA)
    scale = WORKING_SIDE / max(gray.shape)
    if scale >= 1:
        return gray
    height, width = (max(1, round(side * scale)) for side in gray.shape)
    return cv2.resize(gray, (width, height), interpolation=cv2.INTER_AREA)
