"""Finds copies of an image that were recompressed, resized, slightly cropped or tone-mapped.

Chest images are alike at low resolution, so a perceptual hash either misses cropped copies or
matches different patients. Here keypoint patches vote for candidate pairs through a k-d tree, and
only those pairs are registered and compared in fine detail.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array

_SIZE, _COARSE_SIZE = 192, 96
_KEYPOINT_COUNT = 32
# Where a patch is sampled, in coarse pixels from its keypoint.
_PATCH_OFFSETS = np.arange(-10, 11, 3)
_INDEX_OPTIONS: dict[str, Any] = {"algorithm": 1, "trees": 2}
_SEARCH_OPTIONS: dict[str, Any] = {"checks": 48}
_MIN_VOTES = 3
_MAX_CANDIDATES = 2
_ECC_CRITERIA = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 25, 1e-3)
_TILE_GRID = (6, 6)
# Adjacent CT slices, and two radiographs of one patient, reach about 0.6.
_MIN_CORRELATION = 0.7
_MAX_SHIFT, _PEAK_RADIUS = 24, 8

type _Pair = tuple[int, int]


@dataclass(frozen=True, slots=True)
class ImageDescriptor:
    """The data needed to match one frame: about 45 kB."""

    thumbnail: Array
    keypoints: Array
    patches: Array


def compute_descriptor(frame: Array) -> ImageDescriptor:
    thumbnail = cv2.resize(frame, (_SIZE, _SIZE), interpolation=cv2.INTER_AREA)
    coarse, margin = _filter_coarse(thumbnail), _PATCH_OFFSETS[-1]
    response = np.abs(coarse)
    peaks = (response == cv2.dilate(response, np.ones((5, 5), np.uint8))) & (response > 0.5)
    y, x = (axis + margin for axis in np.nonzero(peaks[margin:-margin, margin:-margin]))
    best = np.argsort(-response[y, x], kind="stable")[:_KEYPOINT_COUNT]
    y, x = y[best], x[best]
    patches = coarse[y[:, None, None] + _PATCH_OFFSETS[:, None], x[:, None, None] + _PATCH_OFFSETS]
    patches = patches.reshape(len(best), len(_PATCH_OFFSETS) ** 2)
    patches /= np.linalg.norm(patches, axis=1, keepdims=True) + 1e-6
    keypoints = np.stack([x, y], axis=1).astype(np.float32)
    # A slight crop barely moves a keypoint, so its position is part of the feature vector.
    vectors = np.hstack([patches, keypoints * (2 / _COARSE_SIZE)])
    return ImageDescriptor(thumbnail, keypoints, vectors)


def find_near_duplicates(
    descriptors: Sequence[ImageDescriptor], partitions: Sequence[str]
) -> list[_Pair]:
    """Return the index pairs that show one image in two different `partitions`.

    If an image has many copies, each is in some pair, but not every pair is listed.
    """
    if len(set(partitions)) < 2:
        return []
    shifts = dict(_find_candidates(descriptors, np.array(partitions)))

    def verify_pair(pair: _Pair) -> bool:
        first, second = (descriptors[index].thumbnail for index in pair)
        return _is_near_duplicate(first, second, shifts[pair])

    results = zip(shifts, map_in_order(verify_pair, shifts), strict=True)
    verified = {pair for pair, is_duplicate in results if is_duplicate}
    return sorted(verified.union(_find_identical(descriptors, partitions)))


def _find_identical(
    descriptors: Sequence[ImageDescriptor], partitions: Sequence[str]
) -> Iterator[_Pair]:
    """Match by checksum, which also covers images too flat or periodic to register."""
    first_indices: dict[bytes, dict[str, int]] = defaultdict(dict)
    for index, (descriptor, partition) in enumerate(zip(descriptors, partitions, strict=True)):
        firsts = first_indices[hashlib.sha256(descriptor.thumbnail.tobytes()).digest()]
        firsts.setdefault(partition, index)
        yield from ((first, index) for other, first in firsts.items() if other != partition)


def _find_candidates(
    descriptors: Sequence[ImageDescriptor], partitions: Array
) -> Iterator[tuple[_Pair, Array]]:
    """Yield candidate pairs, each with the estimated shift of its second image."""
    owners = np.repeat(np.arange(len(descriptors)), [len(item.keypoints) for item in descriptors])
    patches = np.concatenate([descriptor.patches for descriptor in descriptors])
    keypoints = np.concatenate([descriptor.keypoints for descriptor in descriptors])
    # One index per partition: otherwise a frame's nearest neighbours are its own clip's frames.
    for partition in np.unique(partitions):
        is_query = (partitions == partition)[owners]
        queries, others = np.flatnonzero(is_query), np.flatnonzero(~is_query)
        if not (queries.size and others.size):
            continue
        cv2.setRNGSeed(0)
        indexed = patches[others]
        tree = cv2.flann.Index(indexed, _INDEX_OPTIONS)
        neighbours, _ = tree.knnSearch(patches[queries], 1, params=_SEARCH_OPTIONS)
        starts = np.flatnonzero(np.diff(owners[queries])) + 1
        matches_by_image = np.split(others[neighbours.ravel().astype(int)], starts)
        for points, matches in zip(np.split(queries, starts), matches_by_image, strict=True):
            index = int(owners[points[0]])
            for other, votes in Counter(owners[matches].tolist()).most_common(_MAX_CANDIDATES):
                if votes >= _MIN_VOTES:
                    offsets = (keypoints[matches] - keypoints[points])[owners[matches] == other]
                    shift = np.median(offsets, axis=0)
                    yield ((index, other), shift) if index < other else ((other, index), -shift)


def _is_near_duplicate(first: Array, second: Array, shift: Array) -> bool:
    warp = np.hstack([np.eye(2), shift[:, np.newaxis]]).astype(np.float32)
    template, moving = _filter_coarse(first), _filter_coarse(second)
    try:
        _, fitted = cv2.findTransformECC(
            template, moving, warp, cv2.MOTION_AFFINE, _ECC_CRITERIA, np.ones_like(moving, "u1"), 1
        )
    except cv2.error:
        # The registration did not converge.
        return False
    # Convert the translation from coarse to fine pixel centres.
    warp = np.array(fitted)
    warp[:, 2] = 2 * warp[:, 2] + (1 - warp[:, :2].sum(axis=1)) / 2
    aligned, overlap = (
        cv2.warpAffine(image, warp, (_SIZE, _SIZE), flags=cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP)
        for image in (second, np.ones_like(second))
    )
    overlap = cv2.erode(overlap, np.ones((9, 9), np.uint8))
    details = [_filter_band_pass(image, 0.8, 1.6) * overlap for image in (first, aligned)]
    return _correlate_tiles(*details) >= _MIN_CORRELATION and _has_unique_peak(*details)


def _correlate_tiles(first: Array, second: Array) -> float:
    """Return the median correlation over tiles, which a shared border or caption cannot raise."""
    products: list[Array] = [first * second, first**2, second**2]
    covariance, first_variance, second_variance = (
        cv2.resize(product, _TILE_GRID, interpolation=cv2.INTER_AREA) for product in products
    )
    has_detail = np.minimum(first_variance, second_variance) > 0.1
    correlations = covariance[has_detail] / np.sqrt((first_variance * second_variance)[has_detail])
    return float(np.median(correlations)) if has_detail.any() else 0.0


def _has_unique_peak(first: Array, second: Array) -> bool:
    """Reject periodic patterns, such as grids and scan lines, which correlate at many shifts."""
    inner = slice(_MAX_SHIFT, -_MAX_SHIFT)
    correlations = cv2.matchTemplate(first, second[inner, inner], cv2.TM_CCORR)
    peak = float(correlations[_MAX_SHIFT, _MAX_SHIFT])
    near_peak = slice(_MAX_SHIFT - _PEAK_RADIUS, _MAX_SHIFT + _PEAK_RADIUS)
    correlations[near_peak, near_peak] = 0
    return float(np.abs(correlations).max()) < 0.6 * peak


def _filter_coarse(image: Array) -> Array:
    small = cv2.resize(image, (_COARSE_SIZE, _COARSE_SIZE), interpolation=cv2.INTER_AREA)
    return _filter_band_pass(small, 1.5, 3)


def _filter_band_pass(image: Array, low_sigma: float, high_sigma: float) -> Array:
    """Return a difference of Gaussians, normalized locally so that tone curves cancel out."""
    values = image.astype(np.float32)
    band = np.subtract(*(cv2.GaussianBlur(values, (0, 0), s) for s in (low_sigma, high_sigma)))
    return np.asarray(band / np.sqrt(cv2.blur(band**2, (15, 15)) + 0.25))
