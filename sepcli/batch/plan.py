"""Turn the paths that the user gave into jobs whose outputs cannot collide."""

import os
import re
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sepcli.audio.find import find_recordings
from sepcli.batch.job import STDIN, Job
from sepcli.batch.metadata import compute_path_digest, read_metadata
from sepcli.batch.paths import WILDCARD, OutputPaths
from sepcli.batch.track_names import NUMBERED_PREFIXES, TrackNames
from sepcli.batch.writers.video import VideoWriter
from sepcli.errors import SepcliError, UsageError


@dataclass(frozen=True)
class BatchPlan:
    jobs: list[Job]
    ignored_files: list[Path]
    """The files in scanned directories that are not recordings."""


def plan_batch(
    arguments: Sequence[str],
    listed_paths: Sequence[str],
    paths: OutputPaths,
    names: TrackNames,
    root: Path | None = None,
) -> BatchPlan:
    """A file in `arguments` has its tracks directly in the output directory, and a directory is mirrored.

    `listed_paths` are mirrored from their deepest common directory. With `root`, all is mirrored from there.
    """
    inputs = [*arguments, *listed_paths]
    if STDIN in arguments:
        if len(inputs) > 1:
            raise UsageError(f"- (standard input) must be the only input, got {len(inputs)} inputs")
        return BatchPlan([Job(STDIN, Path("stdin"))], [])
    has_one_directory = sum(map(os.path.isdir, arguments)) == 1
    list_base = _get_common_directory(filter(os.path.exists, listed_paths))
    jobs_by_path: dict[Path, Job] = {}
    ignored_files: list[Path] = []
    for index, name in enumerate(inputs):
        if root:
            base = _make_absolute(root)
        elif index >= len(arguments):
            base = list_base
        elif has_one_directory and os.path.isdir(name):
            base = _make_absolute(name)
        else:
            base = _make_absolute(name).parent
        for job in _create_jobs(name, base, ignored_files.append):
            jobs_by_path.setdefault(_make_absolute(job.input), job)
    jobs = _exclude_own_outputs(list(jobs_by_path.values()), set(inputs), paths)
    if jobs_by_path and not jobs:
        raise SepcliError(
            f"expected recordings, found only tracks that sepcli wrote to {paths.directory}; "
            "pass that directory itself to process them"
        )
    ignored_by_path = {_make_absolute(path): path for path in ignored_files}
    return BatchPlan(
        _resolve_collisions(jobs, paths, names),
        [path for absolute_path, path in ignored_by_path.items() if absolute_path not in jobs_by_path],
    )


def select_shard(jobs: Sequence[Job], shard: str) -> list[Job]:
    """Return shard `I/N`, counted from 1. A job's shard depends only on its stem."""
    number, _, count = shard.partition("/")
    if not (number.isdecimal() and count.isdecimal() and 1 <= int(number) <= int(count)):
        raise UsageError(f"--shard must be I/N with I from 1 to N, such as 1/4, got {shard!r}")
    return [
        job for job in jobs if zlib.crc32(os.fsencode(job.stem.as_posix())) % int(count) == int(number) - 1
    ]


def _make_absolute(path: str | Path) -> Path:
    return Path(os.path.abspath(path))


def _get_common_directory(paths: Iterable[str]) -> Path:
    return Path(os.path.commonpath([_make_absolute(path).parent for path in paths] or [Path.cwd()]))


def _create_jobs(name: str, base: Path, on_ignore: Callable[[Path], None]) -> list[Job]:
    scan_errors: list[OSError] = []
    files = [name]
    if os.path.isdir(name):
        files = list(map(str, find_recordings(Path(name), scan_errors.append, on_ignore)))
    errors = {str(error.filename): error.strerror for error in scan_errors}
    if not files and not errors:
        errors[name] = "no recordings: expected audio or video files in this directory, found none"
    jobs = []
    for file in (*files, *errors):
        path, error = _make_absolute(file), errors.get(file)
        if not error and base not in path.parents:
            error = f"not inside --root {base}" if os.path.exists(file) else "No such file or directory"
        stem = Path(path.stem) if error else path.relative_to(base).parent / path.stem
        jobs.append(Job(file, stem, error and f"{file}: {error}"))
    return jobs


def _exclude_own_outputs(jobs: list[Job], inputs: set[str], paths: OutputPaths) -> list[Job]:
    """Drop the outputs of this run's inputs, and any that a scan found in a nested output directory."""
    input_digests = {compute_path_digest(Path(job.input)) for job in jobs}
    patterns = {os.path.abspath(paths.get_track_path(job, WILDCARD).with_suffix("")) for job in jobs}
    output_directory = _make_absolute(paths.directory)
    is_output_nested = any(_make_absolute(name) in output_directory.parents for name in inputs)

    def is_own_output(job: Job) -> bool:
        path = _make_absolute(job.input)
        metadata = read_metadata(path)
        if (origin := metadata.path if metadata else VideoWriter.read_origin(path)) is None:
            return False
        was_scanned = job.input not in inputs
        return (
            origin in input_digests
            or (is_output_nested and was_scanned and output_directory in path.parents)
            # After a move, the origin's path has another digest, but the track is still where it would go.
            or not patterns.isdisjoint(
                _mask_names(str(path.with_suffix("")), metadata.tracks if metadata else ())
            )
        )

    return [job for job in jobs if not is_own_output(job)]


def _resolve_collisions(jobs: list[Job], paths: OutputPaths, names: TrackNames) -> list[Job]:
    """Disambiguate colliding stems by the inputs' directories, then by their extensions."""
    for use_extension in (False, True):
        if not (collisions := _find_collisions(jobs, paths, names)):
            return jobs
        for indices in collisions:
            common_directory = _get_common_directory(jobs[index].input for index in indices)
            for index in indices:
                job, path = jobs[index], _make_absolute(jobs[index].input)
                if use_extension:
                    stem = job.stem.with_name(path.name)
                else:
                    stem = job.stem.parent / path.parent.relative_to(common_directory) / path.stem
                jobs[index] = replace(job, stem=stem)
    for indices in _find_collisions(jobs, paths, names):
        inputs = " and ".join(jobs[index].input for index in indices[:2])
        raise UsageError(
            f"{inputs} would write the same files; use a --name such as {{stem}}_{{track}}, or --root"
        )
    return jobs


def _find_collisions(jobs: Sequence[Job], paths: OutputPaths, names: TrackNames) -> list[list[int]]:
    """Return disjoint groups of indices of jobs that could write one path, for any number of tracks."""
    valid_jobs = {index: job for index, job in enumerate(jobs) if not job.error}
    patterns = {str(paths.get_track_path(job, WILDCARD)): index for index, job in valid_jobs.items()}
    writers: dict[str, set[int]] = defaultdict(set)
    for index, job in valid_jobs.items():
        for path in map(str, paths.get_track_paths(job, names.initial_names).values()):
            writers[path].add(index)
            masked_paths = _mask_names(path, _find_possible_names(path, names))
            writers[path] |= {patterns[masked] for masked in masked_paths if masked in patterns}
    groups: dict[int, frozenset[int]] = {}
    for indices in writers.values():
        if len(indices) > 1:
            group = frozenset(indices).union(*(groups.get(index, ()) for index in indices))
            groups |= dict.fromkeys(group, group)
    return [sorted(group) for group in dict.fromkeys(groups.values())]


def _find_possible_names(path: str, names: TrackNames) -> set[str]:
    """Return the track names that could occur in `path`, such as `s1` and `s12` in `x_s12.wav`."""
    candidates = set(names.initial_names)
    if prefix_pattern := NUMBERED_PREFIXES.get(names.group):
        for prefix, digits in re.findall(rf"({prefix_pattern})(\d+)", path):
            candidates.update(prefix + digits[: index + 1] for index in range(len(digits)))
    return set(filter(names.can_include, candidates))


def _mask_names(path: str, names: Iterable[str]) -> Iterator[str]:
    """Yield `path` with `WILDCARD` in place of each occurrence of each name in turn."""
    for name in names:
        for match in re.finditer(re.escape(name), path):
            yield path[: match.start()] + WILDCARD + path[match.end() :]
