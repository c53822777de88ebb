"""Speaker turns in NIST's RTTM format."""

from pathlib import Path

from sepcli.batch.job import JobResult
from sepcli.batch.writers.base import JobContext, SidecarWriter
from sepcli.data.rttm import format_rttm


class RttmWriter(SidecarWriter):
    def write(self, path: Path, context: JobContext) -> None:
        turns = dict(zip(context.track_names, context.separation.speech_intervals, strict=False))
        path.write_bytes(format_rttm(context.job.stem.name, turns).encode(errors="replace"))

    def add_to_result(self, result: JobResult, path: str) -> None:
        result.rttm = path
