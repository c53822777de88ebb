"""The tracks that earlier runs left where a job writes."""

from dataclasses import dataclass
from pathlib import Path

from sepcli.batch.integrity import Integrity, check_integrity
from sepcli.batch.job import Job
from sepcli.batch.metadata import OutputMetadata, read_metadata
from sepcli.batch.paths import ALL_TRACKS, ListDirectory, OutputPaths


@dataclass(frozen=True)
class ExistingTrack:
    name: str
    path: Path
    metadata: OutputMetadata

    def check_integrity(self) -> Integrity:
        """Not cached, since a user may save an edit while the job runs."""
        return check_integrity(self.path, self.name, self.metadata)


def read_existing_track(name: str, path: Path) -> ExistingTrack | None:
    metadata = read_metadata(path)
    return ExistingTrack(name, path, metadata) if metadata else None


def find_existing_tracks(
    job: Job, paths: OutputPaths, list_names: ListDirectory
) -> dict[Path, ExistingTrack]:
    """Find tracks with any name and format. A copy under a name that sepcli did not give it is excluded."""
    tracks = (read_existing_track(name, path) for name, path in paths.find_track_paths(job, list_names))
    return {
        track.path: track for track in tracks if track and track.name in (ALL_TRACKS, *track.metadata.tracks)
    }
