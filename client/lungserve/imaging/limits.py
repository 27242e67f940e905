"""Size limits, which are checked from the header, and frame sampling."""

from lungserve.errors import TooLargeError, UnreadableError

MAX_BYTES = 4 * 2**30
MAX_PIXELS = 80_000_000
MAX_CLIP_FRAMES = 100_000
MAX_SLICES = 5_000
# All frames together. A compressed stack must be decompressed from the start to reach any frame.
MAX_VOXELS = 2**31
# Data that must be in memory whole: a file from a ZIP archive, or NIfTI slices out of axial order.
MAX_BUFFER_BYTES = 512 * 2**20
MAX_ARCHIVE_FILES = 20_000

CLIP_SAMPLES = 32
VOLUME_SAMPLES = 256


def check_bytes(byte_count: int) -> None:
    if byte_count == 0:
        raise UnreadableError("is empty.")
    if byte_count > MAX_BYTES:
        raise TooLargeError(f"is larger than the limit of {MAX_BYTES // 2**30} GiB.")


def check_pixels(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise TooLargeError(
            f"has {width} x {height} pixels; the limit is {MAX_PIXELS // 10**6} megapixels."
        )


def check_frames(frame_count: int, max_frames: int) -> None:
    if frame_count > max_frames:
        raise TooLargeError(f"has more frames than the limit of {max_frames:,}.")


def check_voxels(voxel_count: int) -> None:
    if voxel_count > MAX_VOXELS:
        raise TooLargeError(
            f"has {voxel_count:,} pixels in all frames together; the limit is {MAX_VOXELS:,}."
        )


def sample_indices(frame_count: int, max_samples: int) -> list[int]:
    """Return at most `max_samples` evenly spaced indices in `range(frame_count)`."""
    sample_count = min(max_samples, frame_count)
    return [(2 * index + 1) * frame_count // (2 * sample_count) for index in range(sample_count)]
