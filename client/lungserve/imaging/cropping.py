"""Finds the medical image inside a screenshot or a recording of a scanner's screen.

Both start from a core that is certainly image: the largest dense area that is not background, or
the area that moves. The core then grows on each side up to the first uniform line.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import cv2
import numpy as np

from lungserve.imaging.borders import trim_border
from lungserve.imaging.preprocessing import to_uint8
from lungserve.utils.types import Array

_ANALYSIS_SIDE = 256
_TEXT_ANALYSIS_SIDE = 2048
_DENSITY_WINDOW = 9
# All sampled frames of a clip are in memory at once, each with at most this many pixels.
_MAX_CLIP_FRAME_PIXELS = 2_200_000
# Tolerances for a uniform line, in 1/255 of the value range: a flat border, noise, and the ringing
# around compressed text.
_FLAT_LEVELS, _NOISE_LEVELS, _RINGING_LEVELS = 1.5, 4, 24
_TEXT_CONTRAST_LEVELS = 64
_MIN_STROKE_COUNT = 8
# A smaller core is a cursor, a clock or a thumbnail.
_MIN_CORE_FRACTION = 0.04
_MIN_CROP_SIDE = 128
# A box that covers more than this leaves no room for a user interface.
_MAX_CROP_FRACTION = 0.95
_MAX_SIDE_CROP_FRACTION = 0.8
_LINE_BATCH_SIZE = 32


class _Box(NamedTuple):
    top: int
    bottom: int
    left: int
    right: int

    @property
    def area(self) -> int:
        return (self.bottom - self.top) * (self.right - self.left)

    def intersect(self, other: _Box) -> _Box:
        tops, bottoms, lefts, rights = zip(self, other, strict=True)
        return _Box(max(tops), min(bottoms), max(lefts), min(rights))

    def shrink(self, margin: int) -> _Box:
        margin = min(margin, (self.bottom - self.top) // 4, (self.right - self.left) // 4)
        return _Box(
            self.top + margin, self.bottom - margin, self.left + margin, self.right - margin
        )

    def relative_to(self, outer: _Box) -> _Box:
        y, x = outer.top, outer.left
        return _Box(self.top - y, self.bottom - y, self.left - x, self.right - x)

    def crop(self, image: Array) -> Array:
        return image[self.top : self.bottom, self.left : self.right]


def crop_screenshot(gray: Array) -> Array:
    """Crop `[height, width]` to its image if a flat border with text surrounds it."""
    trimmed = trim_border(gray, tolerance=0)
    box = _find_screenshot_box(trimmed)
    return box.crop(trimmed) if box else gray


def crop_to_scan_area(frames: Sequence[Array]) -> Sequence[Array]:
    """Crop all frames of a clip to the area that moves, or like screenshots if none does."""
    if len({(frame.shape, frame.dtype) for frame in frames}) != 1:
        return [crop_screenshot(frame) for frame in frames]
    darkest, brightest = frames[0].copy(), frames[0].copy()
    for frame in frames[1:]:
        np.minimum(darkest, frame, out=darkest)
        np.maximum(brightest, frame, out=brightest)
    level = _get_level(brightest)
    if not level:
        return frames
    core = _find_moving_core(frames, level)
    if not core:
        box = _find_screenshot_box(brightest)
        return [box.crop(frame) for frame in frames] if box else frames

    outer = _grow_box(core, brightest, _FLAT_LEVELS * level)
    box = _select_box(brightest, outer, _grow_box(core, brightest, _NOISE_LEVELS * level))
    # Compression also freezes the dark far field, so static lines are removed only with text.
    moving = _grow_box(core, brightest - darkest, level).intersect(box)
    if moving != box and _has_text_outside(box.crop(brightest), moving.relative_to(box)):
        box = moving
    box = _select_box(brightest, box, _grow_box(core, brightest, _RINGING_LEVELS * level))
    is_useful = _is_useful(box, trim_border(brightest, tolerance=_FLAT_LEVELS * level))
    return [box.crop(frame) for frame in frames] if is_useful else frames


def limit_size(gray: Array) -> Array:
    """Halve `gray` until the sampled frames of a clip fit in memory together."""
    while gray.size > _MAX_CLIP_FRAME_PIXELS and min(gray.shape) > 1:
        height, width = gray.shape[0] // 2, gray.shape[1] // 2
        even = gray[: 2 * height, : 2 * width]
        gray = cv2.resize(even, (width, height), interpolation=cv2.INTER_AREA)
    return gray


def _find_screenshot_box(gray: Array) -> _Box | None:
    if min(gray.shape) < _MIN_CROP_SIDE or not _has_dominant_value(gray):
        return None
    sample, stride = _subsample(gray, _ANALYSIS_SIDE)
    low, high = float(sample.min()), float(sample.max())
    if low == high:
        return None
    cores = _find_dense_boxes(_mask_foreground(to_uint8(sample, low, high)), stride)
    if not cores or not _MIN_CORE_FRACTION <= cores[0].area / gray.size <= _MAX_CROP_FRACTION:
        return None
    level = (high - low) / 255
    # Subsampling can skip the gap between the image and a caption, so the core's edge is uncertain.
    seed = cores[0].shrink(_DENSITY_WINDOW // 2 * stride)
    inner = _grow_box(seed, gray, _NOISE_LEVELS * level)
    if not (_is_useful(inner, gray) and _has_text_outside(gray, inner)):
        return None
    outer = _grow_box(inner, gray, _FLAT_LEVELS * level)
    box = _select_box(gray, outer, inner, _grow_box(seed, gray, _RINGING_LEVELS * level))
    has_second_image = any(
        core.area > 0.3 * cores[0].area and not _contains_center(box, core) for core in cores[1:]
    )
    # A radiograph's own side margins often carry exposure settings and markers.
    is_side_margin = (
        box.bottom - box.top > 0.97 * len(gray) and box.area > _MAX_SIDE_CROP_FRACTION * gray.size
    )
    return None if has_second_image or is_side_margin else box


def _select_box(gray: Array, box: _Box, *tighter_boxes: _Box) -> _Box:
    """Move each side of `box` in to that of a tighter box, if that removes some text."""
    for tighter in tighter_boxes:
        for side in _Box._fields:
            candidate = box._replace(**{side: getattr(tighter, side)})
            relative = candidate.relative_to(box)
            if candidate.area < box.area and _has_text_outside(box.crop(gray), relative, 1):
                box = candidate
    return box


def _has_dominant_value(gray: Array) -> bool:
    """A quick test for a flat background, which spares most images the analysis."""
    values = np.sort(_subsample(gray, 48)[0], axis=None, kind="stable")
    run_length = max(1, values.size // 25)
    return bool((values[run_length:] == values[:-run_length]).any())


def _mask_foreground(sample: Array) -> Array:
    """Mask the pixels that have none of the levels of large flat areas, such as toolbars."""
    is_flat = cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    is_background = np.bincount(sample[is_flat], minlength=256) > 0.01 * sample.size
    is_near_background = np.convolve(is_background, np.ones(5), mode="same") > 0
    return np.asarray(~is_near_background[sample])


def _find_moving_core(frames: Sequence[Array], level: float) -> _Box | None:
    samples, strides = zip(*(_subsample(frame, _ANALYSIS_SIDE) for frame in frames), strict=True)
    change_counts = np.zeros(samples[0].shape, np.uint16)
    for previous, current in pairwise(samples):
        change_counts += cv2.absdiff(previous, current) > _NOISE_LEVELS * level
    # A fade or a blank frame changes the user interface too, but only between a few frames.
    boxes = _find_dense_boxes(change_counts > (len(frames) - 1) // 4, strides[0])
    if not boxes:
        return None
    # Acoustic shadows split the moving area.
    parts = [box for box in boxes if box.area > 0.1 * boxes[0].area]
    tops, bottoms, lefts, rights = zip(*parts, strict=True)
    core = _Box(min(tops), max(bottoms), min(lefts), max(rights))
    return core if core.area >= _MIN_CORE_FRACTION * frames[0].size else None


def _find_dense_boxes(mask: Array, stride: int) -> list[_Box]:
    """Return the areas where `mask` is denser than text, largest first, at full resolution."""
    density = cv2.blur(mask.astype(np.uint8) * 255, (_DENSITY_WINDOW, _DENSITY_WINDOW))
    _, _, stats, _ = cv2.connectedComponentsWithStats((density > 0.7 * 255).astype(np.uint8))
    boxes = (
        _Box(y * stride, (y + height - 1) * stride + 1, x * stride, (x + width - 1) * stride + 1)
        for x, y, width, height, _ in stats[1:].tolist()
    )
    return sorted(boxes, key=lambda box: -box.area)


def _grow_box(box: _Box, image: Array, tolerance: float) -> _Box:
    top, bottom, left, right = box
    # A wider box can make a line non-uniform, so each direction is repeated.
    for _ in range(3):
        top -= _count_content_lines(image[:top, left:right][::-1], tolerance)
        bottom += _count_content_lines(image[bottom:, left:right], tolerance)
        left -= _count_content_lines(image[top:bottom, :left].T[::-1], tolerance)
        right += _count_content_lines(image[top:bottom, right:].T, tolerance)
        if box == (box := _Box(top, bottom, left, right)):
            break
    return box


def _count_content_lines(lines: Array, tolerance: float) -> int:
    """Count the leading rows of `lines` up to the first uniform one."""
    for start in range(0, len(lines), _LINE_BATCH_SIZE):
        batch = lines[start : start + 2 * _LINE_BATCH_SIZE, :: 1 + lines.shape[1] // 1024]
        batch = batch.astype(np.float32, order="C")
        medians = np.sort(batch[:, :: 1 + batch.shape[1] // 32], axis=1)
        medians = medians[:, [medians.shape[1] // 2]]
        outlier_fractions = np.mean(np.abs(batch - medians) > tolerance, axis=1)
        # A cursor or compression noise may cross a border, and a sector's tip is as narrow.
        nearly_uniform = np.flatnonzero(outlier_fractions[:_LINE_BATCH_SIZE] <= 0.02)
        if nearly_uniform.size:
            first = int(nearly_uniform[0])
            return start + first + int(np.argmax(outlier_fractions[first : first + 16] == 0))
    return len(lines)


def _has_text_outside(gray: Array, box: _Box, min_strokes: int = _MIN_STROKE_COUNT) -> bool:
    """Detect text by the vertical strokes in word-shaped clusters of sharp edges."""
    sample, stride = _subsample(gray, _TEXT_ANALYSIS_SIDE)
    low = float(sample.min())
    sample = to_uint8(sample, low, low + (255 * _get_level(sample) or 1))
    gradient = cv2.morphologyEx(sample, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    edges = (gradient >= _TEXT_CONTRAST_LEVELS).astype(np.uint8)
    top, bottom, left, right = (edge // stride for edge in box)
    edges[max(0, top - 2) : bottom + 2, max(0, left - 2) : right + 2] = 0
    words = cv2.morphologyEx(edges, cv2.MORPH_CLOSE, np.ones((1, 7), np.uint8))
    _, _, stats, _ = cv2.connectedComponentsWithStats(words)
    _, _, widths, heights, areas = stats.T
    is_word = (heights >= 6) & (heights <= 0.1 * max(sample.shape)) & (widths >= heights)
    is_word &= areas >= 0.5 * widths * heights
    is_word[0] = False
    stroke_count = 0
    for x, y, width, height, _ in stats[is_word].tolist():
        row = sample[y + height // 2, x : x + width]
        is_bright = row > (int(row.min()) + int(row.max())) / 2
        word_strokes = np.count_nonzero(np.diff(is_bright)) // 2
        # Letters have about one stroke for each line height of width. A table's edge has fewer.
        if np.ptp(row) >= _TEXT_CONTRAST_LEVELS and word_strokes >= max(3, width / height):
            stroke_count += int(word_strokes)
    return stroke_count >= min_strokes


def _is_useful(box: _Box, image: Array) -> bool:
    shorter_side = min(box.bottom - box.top, box.right - box.left)
    return shorter_side >= _MIN_CROP_SIDE and box.area <= _MAX_CROP_FRACTION * image.size


def _contains_center(outer: _Box, inner: _Box) -> bool:
    y, x = (inner.top + inner.bottom) / 2, (inner.left + inner.right) / 2
    return outer.top <= y < outer.bottom and outer.left <= x < outer.right


def _get_level(gray: Array) -> float:
    return (float(gray.max()) - float(gray.min())) / 255


def _subsample(gray: Array, max_side: int) -> tuple[Array, int]:
    """Return every `stride`-th pixel, which keeps flat areas exactly flat, and `stride`."""
    stride = -(-max(gray.shape) // max_side)
    return np.ascontiguousarray(gray[::stride, ::stride]), stride
