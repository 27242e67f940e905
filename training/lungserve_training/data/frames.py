"""Decodes training images with the client's decoders."""

from collections.abc import Sequence

from lungserve.errors import InputError
from lungserve.imaging.decoding import decode
from lungserve.model_card import Preprocessing
from lungserve.utils.concurrency import map_in_order
from lungserve.utils.types import Array
from lungserve_training.data.dataset import Example
from lungserve_training.errors import TrainingError

MAX_LISTED_ERRORS = 10


def load_frames(examples: Sequence[Example]) -> list[Array]:
    """Return one downscaled uint8 `[height, width]` frame per example.

    Raises:
        TrainingError: Some files are unusable. All are tried first, and the message lists them.
    """
    results = list(map_in_order(_load_frame_or_error, examples))
    if errors := [result for result in results if isinstance(result, str)]:
        heading = f"{len(errors)} of {len(examples)} images cannot be used. Fix or remove them:"
        raise TrainingError("\n  ".join([heading, *errors[:MAX_LISTED_ERRORS]]))
    return [result for result in results if not isinstance(result, str)]


def reload_frames_if_needed(
    config: Preprocessing, examples: Sequence[Example], frames: Sequence[Array]
) -> Sequence[Array]:
    """Return `frames`, or decode the files again if `config` applies N-CLAHE at full size."""
    if not config.at_full_size:
        return frames
    return list(map_in_order(lambda item: decode(item.path, config).frames[0].pixels, examples))


def _load_frame_or_error(example: Example) -> Array | str:
    try:
        decoded = decode(example.path)
    except InputError as error:
        return f"{example.path}: {error}"
    if decoded.form != "still":
        return f"{example.path} is a {decoded.form}. Save its frames as images with one `clip`."
    return decoded.frames[0].pixels
