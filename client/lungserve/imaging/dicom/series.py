"""Orders the slices of a CT series, and finds its duplicates and gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pydicom import Dataset

from lungserve.errors import NotApplicableError
from lungserve.imaging import ct
from lungserve.imaging.dicom.attributes import get_frame_item, get_numbers
from lungserve.imaging.dicom.geometry import get_orientation
from lungserve.imaging.dicom.header import is_localizer
from lungserve.imaging.frames import VolumeLayout
from lungserve.utils.types import Array

# A step between neighboring slices is a gap if it exceeds the usual step by this factor.
_GAP_RATIO = 1.5


class SliceHeader(NamedTuple):
    """The attributes that identify and locate a slice. Equal values mean a duplicate."""

    instance_uid: str
    frame_index: int
    is_axial: bool
    position_mm: float | None
    instance_number: float
    thickness_mm: float


def read_slice_header(header: Dataset, frame_index: int, fallback_uid: str = "") -> SliceHeader:
    cosines = get_orientation(header, frame_index)
    plane = get_frame_item(header, frame_index, "PlanePositionSequence")
    position = get_numbers(plane, "ImagePositionPatient")[2:] or get_numbers(
        header, "SliceLocation"
    )
    measures = get_frame_item(header, frame_index, "PixelMeasuresSequence")
    return SliceHeader(
        instance_uid=str(header.get("SOPInstanceUID") or fallback_uid),
        frame_index=frame_index,
        is_axial=not is_localizer(header, frame_index) and (not cosines or ct.is_axial(cosines)),
        position_mm=round(position[0], 2) if position else None,
        instance_number=sum(get_numbers(header, "InstanceNumber")),
        thickness_mm=sum(get_numbers(measures, "SliceThickness")),
    )


def order_slices(slices: Sequence[SliceHeader]) -> tuple[list[int], VolumeLayout]:
    """Return the indices of the distinct axial slices from the feet to the head, and the layout.

    Without positions, the order and the gaps are those of InstanceNumber.
    """
    distinct = {header: index for index, header in reversed(list(enumerate(slices)))}
    axial = sorted(
        (header for header in distinct if header.is_axial),
        key=lambda header: (header.instance_number, distinct[header]),
    )
    if not axial:
        raise NotApplicableError(
            "is a CT localizer or lies in another plane. Only axial slices are supported."
        )
    # Where a series holds several acquisitions, the first slice at each position is used.
    by_position = {
        header.position_mm: header for header in reversed(axial) if header.position_mm is not None
    }
    spacing_mm = None
    numbers = sorted({header.instance_number for header in axial})
    if len(by_position) > 1:
        positions = sorted(by_position)
        axial = [by_position[position] for position in positions]
        spacing_mm = float(np.median(np.diff(positions)))
        missing_count = _count_missing_positions(np.diff(positions), axial)
    else:
        missing_count = _count_missing_slices(np.diff(numbers), _find_usual_step(np.diff(numbers)))
    layout = VolumeLayout(len(axial), spacing_mm, missing_count, len(distinct) - len(axial))
    return [distinct[header] for header in axial], layout


def _count_missing_positions(steps_mm: Array, slices: Sequence[SliceHeader]) -> int:
    thicknesses = np.array([header.thickness_mm for header in slices])
    if thicknesses.min() <= 0:
        return _count_missing_slices(steps_mm, _find_usual_step(steps_mm))
    # In slice thicknesses, because a series may change from thin to thick slices.
    steps = 2 * steps_mm / (thicknesses[:-1] + thicknesses[1:])
    usual_step = _find_usual_step(steps)
    if usual_step > _GAP_RATIO:
        # Every nth slice of a series has regular positions, but skips instance numbers.
        number_steps = np.diff(sorted({header.instance_number for header in slices}))
        usual_step = max(1, usual_step / _find_usual_step(number_steps))
    return _count_missing_slices(steps, usual_step)


def _find_usual_step(steps: Array) -> float:
    """Return the first decile, or 1 without steps. The median would be a gap if most steps are."""
    return float(np.quantile(steps, 0.1, method="nearest")) if steps.size else 1


def _count_missing_slices(steps: Array, usual_step: float) -> int:
    gaps = steps[steps > _GAP_RATIO * usual_step]
    return int(np.sum(np.rint(gaps / usual_step) - 1))
