"""Decode video frames with PyAV, and align them with the audio's timeline."""

import math
from collections.abc import Iterator, Sequence
from functools import cache

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter
from PIL import Image

from sepcli.audio import containers
from sepcli.audio.clock import DISCONTINUITY_SECONDS, MAX_GAP_SECONDS
from sepcli.audio.containers import StreamDecoder, open_container
from sepcli.audio.parts import Part
from sepcli.audio.pyav import measure_clock
from sepcli.errors import SepcliError

MAX_SIDE_PIXELS = 1280
MAX_REORDER_SECONDS = 0.5
"""A timestamp that goes back by more than this is a discontinuity."""
DEFAULT_FRAME_RATE = 25
TRANSPOSITIONS = {
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}
"""By the signs of the display matrix's upper left 2 x 2 block."""


def get_video_stream(container: InputContainer) -> av.VideoStream:
    if (stream := containers.find_video_stream(container)) is None:
        raise SepcliError("no video stream: expected at least one that is not cover art, found 0")
    return stream


def measure_origin(part: Part, stream: av.VideoStream) -> float:
    """Return the timestamp, in seconds, that is time zero of the decoded audio."""
    clock = measure_clock(part, is_start_only=True)
    return -clock.offsets[0] if clock and clock.offsets else containers.get_start_seconds(stream) or 0.0


class VideoDecoder:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.warnings: list[str] = []
        self._reformatter = VideoReformatter()
        self._pixel_aspect_ratio = 1.0
        self._image_size: tuple[int, int] | None = None
        self._transposition: Image.Transpose | None = None

    def decode_frames(self) -> Iterator[tuple[av.VideoFrame, float]]:
        """Yield each frame with the time at which its display ends."""
        part_start = 0.0
        for part in self.parts:
            # Concatenated audio is contiguous, so its duration decides where the next part starts.
            clock = None if part is self.parts[-1] else measure_clock(part)
            max_end, end = clock.elapsed_seconds if clock else math.inf, 0.0
            frame = None
            for frame, end in self._decode_part(part):
                yield frame, part_start + min(end, max_end)
            part_start += max_end if clock else end
            if frame is not None:
                yield frame, part_start

    def convert_frame(self, frame: av.VideoFrame) -> Image.Image:
        """Return an upright RGB image with square pixels, of the same size as the first one."""
        if self._image_size is None:
            self._transposition = _get_transposition(frame)
            width = frame.width * self._pixel_aspect_ratio
            scale = min(1, MAX_SIDE_PIXELS / max(width, frame.height))
            self._image_size = max(int(width * scale), 1), max(int(frame.height * scale), 1)
        width, height = self._image_size
        image = self._reformatter.reformat(frame, width, height, "rgb24", interpolation="AREA").to_image()
        return image if self._transposition is None else image.transpose(self._transposition)

    def _decode_part(self, part: Part) -> Iterator[tuple[av.VideoFrame, float]]:
        @cache
        def get_audio_offsets() -> list[float]:
            return clock.offsets if (clock := measure_clock(part)) else []

        with part.open() as file, open_container(file) as container:
            stream = get_video_stream(container)
            decoder = StreamDecoder(container, stream)
            stream.cctx.thread_type = "AUTO"
            self._pixel_aspect_ratio = float(stream.sample_aspect_ratio or 1)
            max_gap = (
                DISCONTINUITY_SECONDS if containers.allows_discontinuities(container) else MAX_GAP_SECONDS
            )
            # For AVI, libavformat guesses presentation times, and B-frames make them wrong.
            stores_presentation_times = containers.get_format_name(container) != "avi"
            period = 1 / float(stream.guessed_rate or DEFAULT_FRAME_RATE)
            offset, end, previous = -measure_origin(part, stream), 0.0, None
            for frame in decoder.decode_frames():
                ticks = frame.best_effort_timestamp if stores_presentation_times else frame.dts
                timestamp = end - offset if ticks is None else float(ticks * stream.time_base)
                gap = timestamp + offset - end
                if gap > MAX_GAP_SECONDS or (
                    previous is not None and not -MAX_REORDER_SECONDS <= gap <= max_gap
                ):
                    offset = _choose_offset(get_audio_offsets(), end - timestamp)
                if previous is not None:
                    yield previous, timestamp + offset
                duration = float(frame.duration * stream.time_base) or period
                previous, end = frame, timestamp + offset + duration
            if previous is None:
                raise SepcliError(f"no video frames: decoded 0 from {decoder.packet_count} packets")
            yield previous, end
            self.warnings += decoder.get_warnings()


def _get_transposition(frame: av.VideoFrame) -> Image.Transpose | None:
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    a, b, _, c, d = np.sign(np.frombuffer(bytes(matrix), np.int32)[:5]).tolist()
    return TRANSPOSITIONS.get((a, b, c, d))


def _choose_offset(audio_offsets: Sequence[float], contiguous: float) -> float:
    """After a discontinuity, return the offset with which the audio continues, else `contiguous`."""
    nearest = min(audio_offsets, key=lambda offset: abs(offset - contiguous), default=contiguous)
    return nearest if abs(nearest - contiguous) <= DISCONTINUITY_SECONDS else contiguous
