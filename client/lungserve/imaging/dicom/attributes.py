"""Lenient access to DICOM attributes, whatever their multiplicity and functional group."""

import math
from typing import Any

from pydicom import Dataset
from pydicom.multival import MultiValue


def get_frame_count(header: Dataset) -> int:
    return max(1, int(header.get("NumberOfFrames") or 1))


def get_frame_item(header: Dataset, index: int, sequence: str) -> Dataset:
    """Return the item of `sequence` in the functional groups of frame `index`, else `header`."""
    per_frame = header.get("PerFrameFunctionalGroupsSequence") or []
    shared = header.get("SharedFunctionalGroupsSequence") or []
    groups = [*per_frame[index : index + 1], *shared]
    return next((group.get(sequence)[0] for group in groups if group.get(sequence)), header)


def get_numbers(item: Dataset, keyword: str) -> list[float]:
    """Return an attribute's values; none if it is missing, empty, or not finite numbers."""
    try:
        numbers = [float(value) for value in _get_values(item, keyword)]
    except TypeError, ValueError:
        return []
    return numbers if all(map(math.isfinite, numbers)) else []


def get_strings(item: Dataset, keyword: str) -> list[str]:
    """Return an attribute's non-empty values in upper case."""
    return [str(value).strip().upper() for value in _get_values(item, keyword) if value]


def _get_values(item: Dataset, keyword: str) -> list[Any]:
    value: Any = item.get(keyword)
    return list(value) if isinstance(value, list | MultiValue) else [value]
