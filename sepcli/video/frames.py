"""Read a video as images at a constant frame rate, on the timeline of its audio."""

import math
from collections.abc import Generator
from pathlib import Path

from PIL import Image

from sepcli.audio.parts import split_file

FPS = 25


def read_frames(path: Path, warnings: list[str]) -> Generator[Image.Image, None, None]:
    """Yield one image per 1 / `FPS` seconds. The first frame also fills the time before the video starts."""
    from sepcli.video.decoding import VideoDecoder  # importing `FPS` must not need PyAV

    decoder = VideoDecoder(split_file(path))
    frame_count = 0
    for frame, end_seconds in decoder.decode_frames():
        if (repeat_count := math.floor(end_seconds * FPS + 0.5 + 1e-6) - frame_count) > 0:
            frame_count += repeat_count
            yield from [decoder.convert_frame(frame)] * repeat_count
    warnings.extend(decoder.warnings)
