"""DICOM stills, clips and CT volumes, in one file or in one file per slice."""

import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import cv2
from pydicom import Dataset, encaps, uid

from lungserve.errors import UnreadableError
from lungserve.imaging import cropping, limits
from lungserve.imaging.archives import buffer_if_archived
from lungserve.imaging.dicom import geometry
from lungserve.imaging.dicom.attributes import get_frame_count
from lungserve.imaging.dicom.display import is_rescaled, render_frame
from lungserve.imaging.dicom.header import get_modality, is_non_image, read_header
from lungserve.imaging.dicom.pixels import decode_frames, enter_pixel_element
from lungserve.imaging.dicom.series import order_slices, read_slice_header
from lungserve.imaging.error_context import translate_decoder_errors
from lungserve.imaging.frames import (
    DecodedInput,
    DecodeOptions,
    Frame,
    build_frame_sequence,
    build_stack,
    build_volume,
)
from lungserve.model_card import Modality
from lungserve.utils.types import Array


def decode(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    header, stream = _open_image(stream)
    modality, frame_count = get_modality(header), get_frame_count(header)
    is_ct = modality == "ct" or (options.is_ct and frame_count > 1)
    limits.check_frames(frame_count, limits.MAX_SLICES if is_ct else limits.MAX_CLIP_FRAMES)
    if header.file_meta.TransferSyntaxUID in uid.MPEGTransferSyntaxes:
        return _decode_video(header, stream, options._replace(is_ct=is_ct), modality)
    if not is_ct:
        return build_stack(
            frame_count,
            lambda indices: _render_frames(header, stream, modality, {i: i for i in indices}),
            options,
            modality,
            is_cropped=geometry.has_cropping_region(header),
        )

    order, layout = order_slices([read_slice_header(header, i) for i in range(frame_count)])
    sampled = limits.sample_indices(len(order), limits.VOLUME_SAMPLES)
    slices = _render_slices(header, stream, {order[number]: number for number in sampled})
    if frame_count == 1:
        return build_frame_sequence(slices, options, "still", "ct")
    return build_volume(slices, options, layout)


def decode_series(files: Sequence[Path], options: DecodeOptions) -> DecodedInput:
    limits.check_frames(len(files), limits.MAX_SLICES)
    slice_headers = []
    for file in files:
        with _open_slice(file) as stream:
            header, _ = _open_image(stream)
            get_modality(header)
            slice_headers.append(read_slice_header(header, 0, fallback_uid=str(file)))
    order, layout = order_slices(slice_headers)

    def decode_slices() -> Iterator[Frame]:
        for number in limits.sample_indices(len(order), limits.VOLUME_SAMPLES):
            file = files[order[number]]
            with _open_slice(file) as stream:
                (frame,) = _render_slices(*_open_image(buffer_if_archived(stream)), {0: number})
            yield frame._replace(path=str(file))

    return build_volume(decode_slices(), options, layout)


@contextmanager
def _open_slice(file: Path) -> Iterator[BinaryIO]:
    with translate_decoder_errors(f"has a slice, {file.name}, that"), file.open("rb") as stream:
        yield stream


def _open_image(stream: BinaryIO) -> tuple[Dataset, BinaryIO]:
    header, stream = read_header(stream)
    if is_non_image(header):
        raise UnreadableError("is a DICOM object that holds no image, such as a report.")
    if not all(header.get(keyword) for keyword in ("Rows", "Columns", "PhotometricInterpretation")):
        raise UnreadableError("has no pixel data: its DICOM header is truncated or describes none.")
    limits.check_pixels(header.Columns, header.Rows)
    return header, stream


def _render_slices(
    header: Dataset, stream: BinaryIO, numbers: Mapping[int, int]
) -> Iterator[Frame]:
    # Only a slice without Hounsfield units can be a screen capture.
    may_have_text = not is_rescaled(header, 0)
    for frame in _render_frames(header, stream, get_modality(header), numbers):
        pixels = cropping.crop_screenshot(frame.pixels) if may_have_text else frame.pixels
        yield frame._replace(pixels=pixels)


def _render_frames(
    header: Dataset, stream: BinaryIO, modality: Modality | None, numbers: Mapping[int, int]
) -> Iterator[Frame]:
    """Decode the frames whose indices are the keys of `numbers`, and number them by its values."""
    region = geometry.find_ultrasound_region(header)
    for index, stored in decode_frames(header, stream, list(numbers)):
        stored, mask = _crop_to_visible(stored, geometry.build_shutter_mask(header, index), region)
        gray = render_frame(header, index, stored, modality, mask)
        yield Frame(numbers[index], geometry.apply_geometry(header, index, gray, modality, region))


def _crop_to_visible(
    stored: Array, mask: Array | None, region: geometry.UltrasoundRegion | None
) -> tuple[Array, Array | None]:
    if region:
        stored = stored[region.rows, region.columns]
        mask = None if mask is None else mask[region.rows, region.columns]
    if mask is None or not mask.any():
        return stored, None
    x, y, width, height = cv2.boundingRect(mask)
    box = slice(y, y + height), slice(x, x + width)
    return stored[box], mask[box]


def _decode_video(
    header: Dataset, stream: BinaryIO, options: DecodeOptions, modality: Modality | None
) -> DecodedInput:
    from lungserve.imaging.decoders import video

    enter_pixel_element(header, stream)
    encaps.parse_basic_offsets(stream)
    data = io.BytesIO(b"".join(encaps.generate_fragments(stream)))
    frame_count, read_frames = video.open_frames(data)
    region, shutter = (
        geometry.find_ultrasound_region(header),
        geometry.build_shutter_mask(header, 0),
    )

    def read_visible_frames(indices: Sequence[int]) -> Iterator[Frame]:
        for frame in read_frames(indices):
            # The header's coordinates do not apply to a stream of another size.
            if frame.pixels.shape != (header.Rows, header.Columns):
                yield frame
                continue
            gray, mask = _crop_to_visible(frame.pixels, shutter, region)
            gray = gray if mask is None else gray * mask
            yield frame._replace(pixels=geometry.apply_geometry(header, 0, gray, modality, region))

    is_cropped = geometry.has_cropping_region(header)
    return build_stack(frame_count, read_visible_frames, options, modality, is_cropped=is_cropped)
