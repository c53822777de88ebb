"""Map a job's tracks and sidecar files to paths, and existing paths back to track names."""

import os
import re
import string
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import Path

from sepcli.audio.write import SUBTYPES
from sepcli.batch.job import Job
from sepcli.errors import UsageError

ALL_TRACKS = ""
"""The track name of a file that has one channel per track."""
WILDCARD = "\0"
"""Matches any track name. No path can contain it."""

type ListDirectory = Callable[[Path], Sequence[str]]


def list_directory(directory: Path) -> list[str]:
    """Return the sorted names in `directory`, or none if it does not exist."""
    return sorted(os.listdir(directory)) if directory.is_dir() else []


@dataclass(frozen=True)
class TemplatePaths:
    """One file per track, named by the `--name` template."""

    directory: Path
    template: str
    format: str

    def __post_init__(self) -> None:
        try:
            fields = {part[1:] for part in string.Formatter().parse(self.template) if part[1] is not None}
        except ValueError as error:
            raise UsageError(f"--name {self.template!r} is not a valid template: {error}") from error
        if not {("track", "", None)} <= fields <= {("track", "", None), ("stem", "", None)}:
            raise UsageError(
                f"--name must contain {{track}}, may contain {{stem}} and no other field, "
                f"got {self.template!r}"
            )
        if Path(self.template).is_absolute() or ".." in Path(self.template).parts:
            raise UsageError(f"--name must be a path inside the output directory, got {self.template!r}")

    def get_track_path(self, job: Job, name: str) -> Path:
        return Path(f"{self._get_base_path(job, name)}.{self.format}")

    def get_track_paths(self, job: Job, names: Sequence[str]) -> dict[str, Path]:
        return {name: self.get_track_path(job, name) for name in names}

    def get_sidecar_path(self, job: Job, suffix: str) -> Path:
        return self.directory / job.stem.parent / f"{job.stem.name}{suffix}"

    def find_track_paths(self, job: Job, list_names: ListDirectory) -> Iterator[tuple[str, Path]]:
        """Yield (track name, path) for each path that matches the template with any track name and format."""
        parts = Path(self._get_base_path(job, WILDCARD)).parts
        index = next(index for index, part in enumerate(parts) if WILDCARD in part)
        prefix, *literals = parts[index].split(WILDCARD)
        extension = rf"\.(?:{'|'.join(SUBTYPES)})" if index == len(parts) - 1 else ""
        expression = re.escape(prefix) + "(?P<track>.+)" + "(?P=track)".join(map(re.escape, literals))
        pattern = re.compile(expression + extension, re.DOTALL)
        entries = list_names(Path(*parts[:index]))
        tail = map(entries.__getitem__, range(bisect_left(entries, prefix), len(entries)))
        matches = map(pattern.fullmatch, takewhile(lambda entry: entry.startswith(prefix), tail))
        for name in dict.fromkeys(match["track"] for match in matches if match):
            for file_format in SUBTYPES:
                yield name, Path(f"{self._get_base_path(job, name)}.{file_format}")

    def _get_base_path(self, job: Job, name: str) -> str:
        relative_path = self.template.removesuffix(f".{self.format}").format(stem=job.stem.name, track=name)
        return os.path.join(self.directory / job.stem.parent, relative_path)


@dataclass(frozen=True)
class SingleFilePaths:
    """One file with a channel per track, as in `-o clean.wav`."""

    directory: Path
    file_name: str

    def get_track_path(self, job: Job, name: str) -> Path:
        return self.directory / self.file_name

    def get_track_paths(self, job: Job, names: Sequence[str]) -> dict[str, Path]:
        return {ALL_TRACKS: self.get_track_path(job, ALL_TRACKS)}

    def get_sidecar_path(self, job: Job, suffix: str) -> Path:
        return self.directory / f"{Path(self.file_name).stem}{suffix}"

    def find_track_paths(self, job: Job, list_names: ListDirectory) -> Iterator[tuple[str, Path]]:
        yield from self.get_track_paths(job, ()).items()


type OutputPaths = TemplatePaths | SingleFilePaths
