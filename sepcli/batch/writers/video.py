"""A copy of the input video with one track as its only audio stream."""

import re
from dataclasses import dataclass
from pathlib import Path

from sepcli.audio.write import compute_headroom_gain_db
from sepcli.batch.job import JobResult
from sepcli.batch.metadata import compute_path_digest
from sepcli.batch.writers.base import JobContext, SidecarWriter


@dataclass(frozen=True)
class VideoWriter(SidecarWriter):
    track_index: int

    @staticmethod
    def choose_extension(input_path: Path) -> str:
        from sepcli.video.writing import choose_container_suffix

        return choose_container_suffix(input_path)

    @staticmethod
    def read_origin(path: Path) -> str | None:
        """Return the path digest of the input from which this writer made `path`, if it did."""
        if not (re.search(r"_face\d+$", path.stem) and path.is_file()):  # avoids probing every input
            return None
        from sepcli.video.writing import CONTAINERS, read_origin

        return read_origin(path) if path.suffix in CONTAINERS else None

    def write(self, path: Path, context: JobContext) -> None:
        from sepcli.video.writing import mux_audio

        separation, input_path = context.separation, Path(context.job.input)
        gain = 10 ** (compute_headroom_gain_db(context.peak) / 20)
        blocks = (gain * block[self.track_index] for block in separation.render_blocks())
        mux_audio(input_path, blocks, separation.sample_rate, path, compute_path_digest(input_path))

    def add_to_result(self, result: JobResult, path: str) -> None:
        result.videos.append(path)
