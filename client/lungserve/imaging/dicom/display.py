"""The DICOM grayscale pipeline: modality, VOI and presentation transforms. Dense is white."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from pydicom import Dataset
from pydicom.pixels.processing import apply_color_lut

from lungserve.errors import UnreadableError
from lungserve.imaging import ct
from lungserve.imaging.borders import trim_border
from lungserve.imaging.decoders.color import to_grayscale
from lungserve.imaging.dicom.attributes import get_frame_item, get_numbers
from lungserve.imaging.dicom.samples import map_strips
from lungserve.model_card import Modality
from lungserve.utils.types import Array

Transform = Callable[[Array], Array]

# A window that clips more than this fraction of the image is ignored.
_MAX_CLIPPED_FRACTION = 0.75


def render_frame(
    header: Dataset, index: int, stored: Array, modality: Modality | None, mask: Array | None = None
) -> Array:
    """Convert the stored values of frame `index` to `[rows, columns]` display values.

    Where the uint8 `mask` is 0, a shutter covers the frame, which is then displayed like padding.
    """
    if header.PhotometricInterpretation == "PALETTE COLOR":
        gray = map_strips(lambda strip: to_grayscale(apply_color_lut(strip, header)), stored)
    elif stored.ndim == 3:
        gray = to_grayscale(stored)
    else:
        return _render_monochrome(header, index, stored, modality, mask)
    return gray if mask is None else gray * mask


def is_rescaled(header: Dataset, index: int) -> bool:
    """Return whether the frame has the rescale that a CT scanner's own slices have."""
    item = get_frame_item(header, index, "PixelValueTransformationSequence")
    return bool(get_numbers(item, "RescaleIntercept")) and header.get("BitsStored", 16) > 8


def _render_monochrome(
    header: Dataset, index: int, stored: Array, modality: Modality | None, mask: Array | None
) -> Array:
    rescale = _build_modality_transform(header, index)
    stored = ct.replace_nan_with_air(stored) if modality == "ct" else stored
    inner = trim_border(stored, tolerance=0) if mask is None else stored
    grid = np.s_[:: max(1, len(inner) // 128), :: max(1, inner.shape[1] // 128)]
    sample = inner[grid] if mask is None else inner[grid][mask[grid] > 0]
    sample = sample[~_is_padding(header, sample)]
    if not sample.size:
        return np.zeros_like(stored, np.uint8)
    values = rescale(sample)
    if _is_in_hounsfield_units(header, index, values, modality):

        def apply_lung_window(levels: Array) -> Array:
            hounsfield = np.where(_is_padding(header, levels), ct.AIR_HU, rescale(levels))
            return ct.apply_lung_window(hounsfield)

        gray = _apply_transform(stored, apply_lung_window)
        air = ct.apply_lung_window(np.array([ct.AIR_HU]))
        return gray if mask is None else np.where(mask, gray, air)

    voi = _select_voi(header, index, values, stored_range=rescale(_get_stored_range(header)))
    present = _build_presentation_transform(header)
    displayed = present(voi(values))
    black, span = displayed.min(), np.ptp(displayed) or 1

    def render(levels: Array) -> Array:
        gray = (present(voi(rescale(levels))) - black) / span
        gray[_is_padding(header, levels)] = 0
        return np.asarray(np.rint(np.clip(gray, 0, 1) * 65535), np.uint16)

    gray = _apply_transform(stored, render)
    return gray if mask is None else gray * mask


def _apply_transform(stored: Array, transform: Transform) -> Array:
    if stored.itemsize > 2:
        return map_strips(lambda strip: transform(to_grayscale(strip)), stored)
    # A table over every possible value is far cheaper than float arithmetic on every pixel.
    stored = stored.astype(stored.dtype.newbyteorder("="), copy=False)
    unsigned = stored.view(f"u{stored.itemsize}")
    levels = np.arange(int(unsigned.max()) + 1, dtype=unsigned.dtype).view(stored.dtype)
    table = transform(levels)
    # In strips, the 64-bit indices that NumPy makes stay in the cache: twice as fast.
    return map_strips(lambda strip: table.take(strip, mode="clip"), unsigned)


def _is_in_hounsfield_units(
    header: Dataset, index: int, values: Array, modality: Modality | None
) -> bool:
    if modality not in ("ct", None):
        return False
    if ct.is_hounsfield(values):
        return True
    # A CT tag alone is not enough: screen captures carry it too, already windowed.
    return modality == "ct" and is_rescaled(header, index) and bool(values.min() < -200)


def _build_modality_transform(header: Dataset, index: int) -> Transform:
    if tables := header.get("ModalityLUTSequence"):
        return partial(_apply_lut, *_read_lut(header, tables[0]))
    item = get_frame_item(header, index, "PixelValueTransformationSequence")
    slope, intercept = (
        get_numbers(item, keyword) for keyword in ("RescaleSlope", "RescaleIntercept")
    )
    return lambda levels: levels.astype(np.float64) * (sum(slope) or 1) + sum(intercept)


def _select_voi(header: Dataset, index: int, values: Array, stored_range: Array) -> Transform:
    """Return the first VOI LUT or window that suits `values`, else the full range, onto 0..1."""
    for voi in _iterate_vois(header, get_frame_item(header, index, "FrameVOILUTSequence")):
        displayed = voi(values)
        if (
            np.mean((displayed == displayed.min()) | (displayed == displayed.max()))
            <= _MAX_CLIPPED_FRACTION
        ):
            return voi
    low, high = min(stored_range.min(), values.min()), max(stored_range.max(), values.max())
    return lambda values: (values - low) / (high - low or 1)


def _iterate_vois(header: Dataset, item: Dataset) -> Iterator[Transform]:
    for lut in item.get("VOILUTSequence") or []:
        with suppress(UnreadableError):
            first_value, table = _read_lut(header, lut)
            yield partial(
                _apply_lut,
                first_value,
                table / (2 ** get_numbers(lut, "LUTDescriptor")[2] - 1 or 1),
            )
    function = item.get("VOILUTFunction") or "LINEAR"
    for center, width in zip(
        get_numbers(item, "WindowCenter"), get_numbers(item, "WindowWidth"), strict=False
    ):
        if np.isfinite(center + width) and width > (1 if function == "LINEAR" else 0):
            yield partial(_apply_window, function, center, width)


def _apply_window(function: str, center: float, width: float, values: Array) -> Array:
    if function == "SIGMOID":
        return np.asarray(0.5 + 0.5 * np.tanh(2 * (values - center) / width))
    if function == "LINEAR":
        center, width = center - 0.5, width - 1
    return np.asarray(np.clip((values - center) / width + 0.5, 0, 1))


def _build_presentation_transform(header: Dataset) -> Transform:
    if luts := header.get("PresentationLUTSequence"):
        _, table = _read_lut(header, luts[0])
        return lambda displayed: _apply_lut(0, table, displayed * (len(table) - 1))
    # MONOCHROME1 and INVERSE come together in DX images, and mean one inversion, not two.
    if (
        header.PhotometricInterpretation == "MONOCHROME1"
        or header.get("PresentationLUTShape") == "INVERSE"
    ):
        return np.negative
    return np.positive


def _get_stored_range(header: Dataset) -> Array:
    levels = 2 ** int(header.get("BitsStored") or 0)
    lowest = -levels // 2 if header.get("PixelRepresentation") else 0
    return np.array([lowest, lowest + levels - 1])


def _is_padding(header: Dataset, levels: Array) -> Array:
    padding_values = get_numbers(header, "PixelPaddingValue")
    if not padding_values or levels.dtype.kind == "f":
        return np.zeros(levels.shape, bool)
    # The cast corrects a negative value that was written as unsigned.
    limits = np.array(
        padding_values + get_numbers(header, "PixelPaddingRangeLimit"), np.int64
    ).astype(levels.dtype)
    return np.asarray((levels >= limits.min()) & (levels <= limits.max()))


def _read_lut(header: Dataset, item: Dataset) -> tuple[int, Array]:
    # pydicom 3.0's own look-up wraps around in an 8-bit table of more than 256 entries.
    descriptor, data = get_numbers(item, "LUTDescriptor"), item.get("LUTData")
    if len(descriptor) != 3 or data is None:
        raise UnreadableError("has an incomplete look-up table.")
    entries = int(descriptor[0]) % 2**16 or 2**16
    if isinstance(data, bytes):
        word = "<u2" if header.file_meta.TransferSyntaxUID.is_little_endian else ">u2"
        data = np.frombuffer(data, word if len(data) >= 2 * entries or descriptor[2] > 8 else "u1")
    table = np.atleast_1d(np.array(data, np.float64))
    if len(table) < entries:
        raise UnreadableError("has an incomplete look-up table.")
    return int(descriptor[1]), table[:entries]


def _apply_lut(first_value: int, table: Array, values: Array) -> Array:
    rows = np.rint(values.astype(np.float64) - first_value).astype(np.intp)
    return np.asarray(table.take(rows, mode="clip"))
