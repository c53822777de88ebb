"""Encode and mux video with the ffmpeg binary of the `video` extra."""

import subprocess
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import av
import numpy as np

from sepcli.audio import containers
from sepcli.audio.parts import split_file
from sepcli.errors import SepcliError, make_missing_extra_error, prefix_errors
from sepcli.video.decoding import get_video_stream, measure_origin

try:
    import ffmpeg
    from imageio_ffmpeg import get_ffmpeg_exe
except ImportError as error:
    raise make_missing_extra_error("video", "writing video") from error


def open_video_input(path: Path, **options: Any) -> Any:
    """Return the video stream of `path` as an ffmpeg input, with time zero where `open_audio` has it."""
    with prefix_errors(path):
        part, *other_parts = split_file(path)
        if other_parts:
            raise SepcliError(f"cannot copy the video: expected 1 recording, found {len(other_parts) + 1}")
        with part.open() as file, containers.open_container(file) as container:
            stream = get_video_stream(container)
            # ffmpeg counts from the start of the container, or of the streams in use if time may jump.
            if containers.allows_discontinuities(container):
                ffmpeg_origin = containers.get_start_seconds(stream) or 0.0
            else:
                ffmpeg_origin = (container.start_time or 0) / av.time_base
            offset = ffmpeg_origin - measure_origin(part, stream)
    return ffmpeg.input(
        f"file:{path.absolute()}",
        protocol_whitelist="file",
        format_whitelist=containers.FORMAT_WHITELIST,
        itsoffset=f"{offset:.6f}",
        **options,
    )["V:0"]


def stack_horizontally(streams: list[Any]) -> Any:
    return ffmpeg.filter(streams, "hstack", inputs=len(streams)) if len(streams) > 1 else streams[0]


def write_video(
    video_stream: Any, blocks: Iterable[np.ndarray], sample_rate: int, path: Path, options: Mapping[str, Any]
) -> None:
    """Write `video_stream` and the mono `blocks` to `path`, with ffmpeg's output `options`."""
    audio_stream = ffmpeg.input("pipe:0", format="f32le", ar=sample_rate, ac=1)
    output = ffmpeg.output(
        video_stream, audio_stream, f"file:{path.absolute()}", fflags="+bitexact", **options
    )
    command = output.global_args("-y", "-nostdin", "-loglevel", "error").compile(get_ffmpeg_exe())
    with (
        tempfile.TemporaryFile() as log,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        try:
            assert process.stdin
            with suppress(BrokenPipeError), process.stdin as pipe:  # the exit status reports the failure
                for block in blocks:
                    pipe.write(block.astype("<f4").tobytes())
            status = process.wait()
        finally:
            process.kill()
        if status:
            log.seek(0)
            message = log.readline().decode(errors="replace").strip()
            raise SepcliError(f"cannot write the video: ffmpeg exited with status {status}: {message}")
