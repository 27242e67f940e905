"""Trims uniform borders, such as a screenshot's margin or a scanner's padding."""

import numpy as np

from lungserve.utils.types import Array

# Lossy compression causes ringing within one block of an edge. No common codec's block is larger.
_BLOCK_SIZE = 16
_RINGING_LEVELS = 4


def trim_border(gray: Array, *, tolerance: float) -> Array:
    """Remove edge rows and columns whose value range is at most `tolerance`, repeatedly."""
    while gray.size:
        shape = gray.shape
        for _ in range(2):
            gray = gray[_count_uniform_rows(gray, tolerance) :]
            gray = gray[: len(gray) - _count_uniform_rows(gray[::-1], tolerance)].T
        if gray.shape == shape:
            break
    return gray


def trim_ringing(gray: Array, *, gray_level: float) -> Array:
    """Remove the ringing that lossy compression leaves of a border.

    `gray_level` is 1/255 of the image's value range.
    """
    if min(gray.shape) <= 4 * _BLOCK_SIZE:
        return gray
    top, bottom, left, right = (
        _count_ringing_rows(side, gray_level) for side in (gray, gray[::-1], gray.T, gray.T[::-1])
    )
    return gray[top : gray.shape[0] - bottom, left : gray.shape[1] - right]


def _count_uniform_rows(gray: Array, tolerance: float) -> int:
    if not gray.size:
        return 0
    start, step = 0, 1
    while start < len(gray):
        rows = gray[start : start + step]
        has_detail = rows.max(axis=1).astype(np.float64) - rows.min(axis=1) > tolerance
        if has_detail.any():
            return start + int(has_detail.argmax())
        start, step = start + step, step * 2
    return len(gray)


def _count_ringing_rows(gray: Array, gray_level: float) -> int:
    """Count the nearly flat rows at the top, if a sharp step ends them within one block."""
    strip = gray[: _BLOCK_SIZE + 2, :: 1 + gray.shape[1] // 256].astype(np.float32)
    offsets = np.abs(strip - strip[0].mean()).mean(axis=1) / gray_level
    edge = int(np.argmax(offsets[:-1] > _RINGING_LEVELS))
    if edge == 0 or offsets[edge + 1] < 3 * offsets[:edge].max():
        return 0
    # After resampling, the row at the step mixes border and image.
    return edge + int(offsets[edge] < 0.8 * offsets[edge + 1])
