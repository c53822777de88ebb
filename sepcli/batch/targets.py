"""The files that a job writes, given the number of speakers or faces in its input."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sepcli.batch.job import Job, JobResult
from sepcli.batch.metadata import OutputMetadata
from sepcli.batch.output_config import OutputConfig
from sepcli.batch.track_names import SourceCounts, TrackGroup, TrackNames
from sepcli.batch.writers.base import SidecarWriter
from sepcli.batch.writers.plot import PlotWriter
from sepcli.batch.writers.rttm import RttmWriter
from sepcli.batch.writers.thumbnail import ThumbnailWriter
from sepcli.batch.writers.video import VideoWriter


@dataclass(frozen=True)
class Targets:
    track_names: Sequence[str]
    tracks: dict[str, Path]
    sidecars: dict[SidecarWriter, Path]

    @property
    def paths(self) -> list[Path]:
        return [*self.tracks.values(), *self.sidecars.values()]

    def make_result(self, job: Job, status: Literal["ok", "skipped"], metadata: OutputMetadata) -> JobResult:
        result = JobResult(
            job.input,
            status,
            outputs=list(map(str, self.tracks.values())),
            warnings=list(metadata.warnings),
            active=metadata.active,
            speaker_count=sum(metadata.active),
            speech_seconds=metadata.speech_seconds,
            overlap_seconds=metadata.overlap_seconds,
            voices=metadata.voices,
            gain_db=metadata.gain_db,
        )
        for writer, path in self.sidecars.items():
            writer.add_to_result(result, str(path))
        return result


def get_targets(
    job: Job,
    config: OutputConfig,
    names: TrackNames,
    counts: SourceCounts,
    needs_group_name: Callable[[str], bool],
) -> Targets:
    """`needs_group_name` says whether a sidecar's extension alone would collide with another group's file."""
    track_names = names.get_names(*counts)

    def get_suffix(extension: str) -> str:
        if names.group is TrackGroup.FACES or needs_group_name(extension):
            return f"_{names.selected_track or names.group}{extension}"
        return extension

    writers: list[SidecarWriter] = []
    if config.write_rttm:
        writers.append(RttmWriter(get_suffix(".rttm")))
    if config.write_plot:
        writers.append(PlotWriter(get_suffix(".png")))
    if names.group is TrackGroup.FACES:
        faces = list(enumerate(track_names[: 1 if names.selected_track else counts.total - counts.offscreen]))
        writers += [ThumbnailWriter(f"_{name}.jpg", index) for index, name in faces]
        if config.write_videos and Path(job.input).is_file():
            extension = VideoWriter.choose_extension(Path(job.input))
            writers += [VideoWriter(f"_{name}{extension}", index) for index, name in faces]
    return Targets(
        track_names,
        config.paths.get_track_paths(job, track_names),
        {writer: config.paths.get_sidecar_path(job, writer.suffix) for writer in writers},
    )
