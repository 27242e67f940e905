"""Clips in MP4, MOV, AVI, MPEG and similar containers."""

from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import dropwhile
from typing import BinaryIO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from lungserve.errors import UnreadableError
from lungserve.imaging import limits
from lungserve.imaging.frames import DecodedInput, DecodeOptions, Frame, build_stack
from lungserve.imaging.preprocessing import resample_to_square_pixels
from lungserve.utils.types import Array

# Other demuxers, such as playlists, would open whatever addresses the file names.
_OPTIONS = {"format_whitelist": "mov,avi,mpeg,mpegvideo,mpegts,matroska,asf"}
# Up to here, decoding every frame is cheap, and counts frames exactly in any container.
_MAX_FRAMES_WITHOUT_SEEKING = 1_500


class _PacketIndex(NamedTuple):
    """Times are in the video stream's time base."""

    frame_count: int
    time_range: range
    key_frame_times: list[int]


def decode(stream: BinaryIO, options: DecodeOptions) -> DecodedInput:
    return build_stack(*open_frames(stream), options)


def open_frames(stream: BinaryIO) -> tuple[int, Callable[[Sequence[int]], Iterator[Frame]]]:
    """Return the frame count, and a function that yields the frames at ascending indices."""
    with _open_container(stream) as container:
        packets = _scan_packets(container)

    def read_frames(indices: Sequence[int]) -> Iterator[Frame]:
        with _open_container(stream) as container:
            pixel_width = float(container.streams.video[0].sample_aspect_ratio or 1)
            if packets.frame_count > _MAX_FRAMES_WITHOUT_SEEKING and packets.time_range:
                frames = _decode_by_seeking(container, packets, indices)
            else:
                frames = _decode_sequentially(container, set(indices))
            for number, frame in frames:
                gray = resample_to_square_pixels(frame.to_ndarray(format="gray"), 1 / pixel_width)
                yield Frame(number, _apply_display_matrix(gray, frame))

    return packets.frame_count, read_frames


def _open_container(stream: BinaryIO) -> InputContainer:
    stream.seek(0)
    container: InputContainer = av.open(stream, "r", options=_OPTIONS)
    if not container.streams.video:
        container.close()
        raise UnreadableError("has no video track.")
    # By default FFmpeg conceals corruption with blocks of earlier frames.
    container.streams.video[0].codec_context.options = {"err_detect": "explode"}
    return container


def _scan_packets(container: InputContainer) -> _PacketIndex:
    """Check the limits and for truncation, without decoding."""
    video = container.streams.video[0]
    limits.check_pixels(video.codec_context.width, video.codec_context.height)
    limits.check_frames(video.frames, limits.MAX_CLIP_FRAMES)
    frame_count, end_s = 0, 0.0
    frame_times, key_frame_times = [], []
    for packet in container.demux():
        if not packet.size:
            continue
        time = packet.dts if packet.pts is None else packet.pts
        if time is not None:
            end_s = max(end_s, float((time + (packet.duration or 0)) * packet.time_base))
        if packet.stream is not video:
            continue
        if packet.is_corrupt:
            raise UnreadableError(f"is truncated or corrupt at frame {frame_count + 1}.")
        frame_count += not packet.is_discard
        limits.check_frames(frame_count, limits.MAX_CLIP_FRAMES)
        if time is not None and not packet.is_discard:
            frame_times.append(time)
            if packet.is_keyframe:
                key_frame_times.append(time)
    stated_s = (container.duration or 0) / av.time_base
    if container.format.name == "avi" and video.time_base:
        # FFmpeg shortens the duration of a truncated AVI to fit, but not its frame count.
        stated_s = float(video.frames * video.time_base)
    if not frame_count or (frame_times and end_s < stated_s - 3 / float(video.guessed_rate or 1)):
        raise UnreadableError(f"is truncated: it holds {end_s:.1f} s of {stated_s:.1f} s.")
    time_range = range(min(frame_times, default=0), max(frame_times, default=0))
    return _PacketIndex(frame_count, time_range, sorted(key_frame_times))


def _decode_sequentially(
    container: InputContainer, indices: set[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    for number, frame in enumerate(map(_check_frame, container.decode(video=0))):
        if number in indices:
            yield number, frame


def _decode_by_seeking(
    container: InputContainer, packets: _PacketIndex, indices: Sequence[int]
) -> Iterator[tuple[int, av.VideoFrame]]:
    def decode_from_key_frame() -> Iterator[av.VideoFrame]:
        from_key = dropwhile(lambda packet: not packet.is_keyframe, container.demux(video=0))
        return (frame for packet in from_key for frame in packet.decode())

    # MPEG streams have no index, so a seek may land after the key frame that it targets.
    margin = int(container.format.name.startswith("mpeg"))
    frames, previous_group = decode_from_key_frame(), 0
    for number in indices:
        time_range = packets.time_range
        time = time_range.start + len(time_range) * number // (packets.frame_count - 1)
        # Within one group of pictures, a seek would decode again from the same key frame.
        group = max(0, bisect_right(packets.key_frame_times, time) - 1)
        if group - margin > previous_group:
            key_frame_time = packets.key_frame_times[group - margin]
            container.seek(key_frame_time, stream=container.streams.video[0])
            frames = decode_from_key_frame()
        previous_group = group
        later_frames = (frame for frame in frames if frame.pts is None or frame.pts >= time)
        if frame := next(later_frames, None):
            yield number, _check_frame(frame)


def _check_frame(frame: av.VideoFrame) -> av.VideoFrame:
    if frame.is_corrupt:
        raise UnreadableError("has a corrupt frame.")
    limits.check_pixels(frame.width, frame.height)
    return frame


def _apply_display_matrix(gray: Array, frame: av.VideoFrame) -> Array:
    """Rotate and mirror as a player does. `frame.rotation` reports a mirror as a half turn."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return gray
    # The matrix maps (x, y) to (a x + c y, b x + d y).
    a, b, _, c, d = np.frombuffer(matrix, np.int32)[:5].tolist()
    if abs(b) > abs(a):
        gray, a, d = gray.T, c, b
    return np.ascontiguousarray(gray[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
