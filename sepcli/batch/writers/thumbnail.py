"""A JPEG of the face that a track belongs to."""

from dataclasses import dataclass
from pathlib import Path

from sepcli.batch.job import JobResult
from sepcli.batch.writers.base import JobContext, SidecarWriter


@dataclass(frozen=True)
class ThumbnailWriter(SidecarWriter):
    track_index: int

    def write(self, path: Path, context: JobContext) -> None:
        from PIL import Image

        portrait = context.separation.read_portraits()[self.track_index]
        Image.fromarray(portrait).save(path, "JPEG", quality=90)

    def add_to_result(self, result: JobResult, path: str) -> None:
        result.thumbnails.append(path)
