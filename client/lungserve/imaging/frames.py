"""The result of decoding, for every format."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from lungserve.errors import NotApplicableError
from lungserve.imaging import cropping, limits
from lungserve.imaging.preprocessing import MIN_SIDE, normalize_and_downscale
from lungserve.model_card import Modality, Preprocessing
from lungserve.utils.types import Array

Form = Literal["still", "clip", "volume"]


class DecodeOptions(NamedTuple):
    """The parameters of `decode`, as the format decoders receive them."""

    preprocessing: Preprocessing | None = None
    is_ct: bool = False


class Frame(NamedTuple):
    """An upright grayscale image, its index in the clip or volume and, in a series, its file."""

    number: int
    pixels: Array
    path: str | None = None


class VolumeLayout(NamedTuple):
    """How the slices of a CT volume lie along the body.

    Attributes:
        slice_count: The number of axial slices at distinct positions, before sampling.
        spacing_mm: The usual distance between them, if the file states it.
        missing_count: The number of slices that would fill the gaps between them.
        excluded_count: The number of other images, in another plane or at a repeated position.
    """

    slice_count: int
    spacing_mm: float | None = None
    missing_count: int = 0
    excluded_count: int = 0


@dataclass(frozen=True, slots=True)
class DecodedInput:
    """One or more downscaled frames. `modality` is set if the file determines it."""

    frames: tuple[Frame, ...]
    form: Form
    modality: Modality | None = None
    layout: VolumeLayout | None = None
    # The sampled frames that are missing from `frames` because they are blank.
    blank_numbers: tuple[int, ...] = ()
    # The remaining fields are set by `inference.input_validation`.
    left_out_counts: Mapping[str, int] = field(default_factory=dict)
    lung_numbers: range = range(0)
    partial_reasons: tuple[str, ...] = ()


def build_frame_sequence(
    frames: Iterable[Frame], options: DecodeOptions, form: Form, modality: Modality | None = None
) -> DecodedInput:
    """Downscale each frame as it is decoded, so that only one is in memory at full size."""
    downscaled, blank_numbers = [], []
    for frame in frames:
        pixels = normalize_and_downscale(frame.pixels, options.preprocessing)
        if pixels is None:
            blank_numbers.append(frame.number)
        else:
            downscaled.append(frame._replace(pixels=pixels))
    if not downscaled:
        raise NotApplicableError(
            f"is blank in every sampled frame, or under {MIN_SIDE} pixels across."
        )
    downscaled.sort(key=lambda frame: frame.number)
    return DecodedInput(tuple(downscaled), form, modality, blank_numbers=tuple(blank_numbers))


def build_volume(
    slices: Iterable[Frame], options: DecodeOptions, layout: VolumeLayout
) -> DecodedInput:
    return replace(build_frame_sequence(slices, options, "volume", "ct"), layout=layout)


def build_stack(
    frame_count: int,
    read_frames: Callable[[Sequence[int]], Iterable[Frame]],
    options: DecodeOptions,
    modality: Modality | None = None,
    *,
    is_cropped: bool = False,
) -> DecodedInput:
    """Sample and crop frames that have no positions, in the same way for every container.

    Args:
        frame_count: The number of frames in the file.
        read_frames: Yields the frames at the given ascending indices.
        options: With `is_ct`, several frames are a volume instead of a clip.
        modality: The modality, if the file determines it.
        is_cropped: Whether the frames are known to contain no user interface.
    """
    is_volume = options.is_ct and frame_count > 1
    max_samples = limits.VOLUME_SAMPLES if is_volume else limits.CLIP_SAMPLES
    limits.check_frames(frame_count, limits.MAX_SLICES if is_volume else limits.MAX_CLIP_FRAMES)
    frames = read_frames(limits.sample_indices(frame_count, max_samples))
    form: Form = "volume" if is_volume else "clip" if frame_count > 1 else "still"
    if not is_cropped:
        frames = _crop_clip(frames) if form == "clip" else crop_screenshots(frames)
    if is_volume:
        return build_volume(frames, options, VolumeLayout(frame_count))
    return build_frame_sequence(frames, options, form, modality)


def crop_screenshots(frames: Iterable[Frame]) -> Iterator[Frame]:
    for frame in frames:
        yield frame._replace(pixels=cropping.crop_screenshot(frame.pixels))


def _crop_clip(frames: Iterable[Frame]) -> Iterator[Frame]:
    buffered = [frame._replace(pixels=cropping.limit_size(frame.pixels)) for frame in frames]
    cropped = cropping.crop_to_scan_area([frame.pixels for frame in buffered])
    for frame, pixels in zip(buffered, cropped, strict=True):
        yield frame._replace(pixels=pixels)
