"""Write a video with a new audio track, or several videos side by side."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from sepcli.errors import SepcliError
from sepcli.video.frames import FPS

CONTAINERS = {".mp4": ("mp4", "aac"), ".mov": ("mov", "aac"), ".mkv": ("matroska", "flac")}
"""The muxer and the audio codec for each output suffix."""
PANEL_HEIGHT = 360
ORIGIN_PREFIX = "sepcli:"


def choose_container_suffix(video: Path) -> str:
    """Return the suffix of a container that can hold the video stream of `video` and its rotation."""
    with video.open("rb") as file:
        head = file.read(10)
    if head[4:8] != b"ftyp":
        return ".mkv"
    return ".mov" if head[8:] in (b"qt", b"3g") else ".mp4"


def mux_audio(video: Path, blocks: Iterable[np.ndarray], sample_rate: int, path: Path, origin: str) -> None:
    """Copy the video stream without re-encoding, and store `origin` for `read_origin`."""
    from sepcli.video.ffmpeg import open_video_input, write_video

    muxer, codec = CONTAINERS[choose_container_suffix(video)]
    options = {
        "format": muxer,
        "vcodec": "copy",
        "acodec": codec,
        "map_metadata": -1,  # the source's tags may hold its location
        "metadata": f"comment={ORIGIN_PREFIX}{origin}",
    }
    write_video(open_video_input(video, fflags="+genpts"), blocks, sample_rate, path, options)


def read_origin(video: Path) -> str | None:
    """Return the `origin` that `mux_audio` stored, or None for any other file."""
    from sepcli.audio.containers import open_container

    try:
        with video.open("rb", buffering=0) as file, open_container(file) as container:
            comment = {key.lower(): value for key, value in container.metadata.items()}.get("comment", "")
    except (SepcliError, OSError):
        return None
    return comment.removeprefix(ORIGIN_PREFIX) if comment.startswith(ORIGIN_PREFIX) else None


def write_side_by_side(
    videos: Sequence[tuple[Path, float]], samples: np.ndarray, sample_rate: int, path: Path
) -> None:
    """Write (path, start in seconds) `videos` left to right, as Matroska with exactly `samples`."""
    from sepcli.video.ffmpeg import open_video_input, stack_horizontally, write_video

    panels = [
        # ffmpeg-python merges equal inputs, so a distinct option keeps a repeated file apart.
        open_video_input(video, probesize=5_000_000 + index)
        .filter("fps", fps=FPS, start_time=0)
        .filter("tpad", stop=-1, stop_mode="clone")
        .trim(start=start_seconds, duration=len(samples) / sample_rate)
        .setpts("PTS-STARTPTS")
        .filter("scale", f"2*round({PANEL_HEIGHT}*dar/2)", PANEL_HEIGHT)
        .filter("setsar", 1)
        for index, (video, start_seconds) in enumerate(videos)
    ]
    options = {
        "format": "matroska",
        "acodec": "pcm_f32le",
        "vcodec": "libx264",
        "r": FPS,
        "crf": 18,
        "preset": "veryfast",
        "pix_fmt": "yuv420p",
    }
    write_video(stack_horizontally(panels), [samples], sample_rate, path, options)
