"""NumPy arrays: one image, or a stack of images."""

from collections.abc import Callable

from lungserve.errors import UnreadableError
from lungserve.imaging import ct, limits
from lungserve.imaging.decoders.color import to_grayscale
from lungserve.imaging.frames import DecodedInput, DecodeOptions, Frame, build_stack
from lungserve.imaging.preprocessing import resample_to_square_pixels
from lungserve.utils.types import Array

_MAX_CHANNELS = 4


def decode(array: Array, options: DecodeOptions) -> DecodedInput:
    has_channels = array.ndim >= 3 and array.shape[-1] <= _MAX_CHANNELS
    axis_count = array.ndim - has_channels
    if axis_count not in (2, 3) or not array.size or array.dtype.kind not in "buif":
        raise UnreadableError(
            f"is a {array.dtype} array of shape {array.shape}; expected numbers shaped "
            "[H, W], [H, W, C], [frames, H, W] or [frames, H, W, C]."
        )
    stack = array if axis_count == 3 else array[None]
    frame_count, height, width = stack.shape[:3]
    limits.check_pixels(width, height)
    return decode_stack(frame_count, stack.__getitem__, options, is_signed=array.dtype.kind in "if")


def decode_stack(
    frame_count: int,
    read_frame: Callable[[int], Array],
    options: DecodeOptions,
    *,
    is_signed: bool,
    pixel_aspect_ratio: float = 1,
) -> DecodedInput:
    """Decode frames without metadata. If `is_signed`, they may be CT in Hounsfield units."""
    is_hounsfield = is_signed and ct.is_hounsfield_stack(frame_count, read_frame)

    def render(index: int) -> Frame:
        pixels = read_frame(index)
        gray = to_grayscale(ct.replace_nan_with_air(pixels) if is_hounsfield else pixels)
        gray = ct.apply_lung_window(gray) if is_hounsfield else gray
        return Frame(index, resample_to_square_pixels(gray, pixel_aspect_ratio))

    return build_stack(
        frame_count,
        lambda indices: map(render, indices),
        options._replace(is_ct=options.is_ct or is_hounsfield),
        "ct" if is_hounsfield else None,
        is_cropped=is_hounsfield,
    )
