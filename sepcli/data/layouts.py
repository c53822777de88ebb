"""Find a data set's mixtures, their references, and other tools' estimates, all by name."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sepcli.audio.find import find_recordings
from sepcli.data.rttm import read_rttm
from sepcli.errors import SepcliError, UsageError, prefix_errors
from sepcli.tables import get_numbered_names, read_table

MIXTURE_DIRECTORY = re.compile(r"mix|mixture|mix_(clean|both|single)(_anechoic|_reverb)?|noisy(_\w+)?")
SOURCE_DIRECTORY_TEMPLATES = ("s{}", "source{}", "s{}_anechoic", "s{}_reverb")
RTTM_DIRECTORY = "rttm"
FACE_TEMPLATE = "{name}_face{number}"
ESTIMATE_TEMPLATES = (FACE_TEMPLATE, "{name}_est{number}", "{name}_s{number}", "s{number}/{name}")


@dataclass(frozen=True)
class DatasetItem:
    """Any of the paths may be missing: scoring reports and counts those."""

    name: str
    mixture: Path
    references: tuple[Path, ...]
    rttm: Path | None = None
    """The reference turns, if the data set has any."""

    @property
    def paths(self) -> tuple[Path, ...]:
        """The audio files."""
        return (self.mixture, *self.references)


def find_items(
    path: Path, mixture_name: str | None = None, reference_name: str | None = None
) -> list[DatasetItem]:
    """`path` is a LibriMix CSV, a data set's directory, its directory of mixtures, or recordings with RTTM.

    `mixture_name` and `reference_name` select among several sets of mixtures or references.
    """
    with prefix_errors(path):
        if not path.is_dir():
            return _read_items(path)
        directories = sorted(child.name for child in path.iterdir() if child.is_dir())
        candidates = [name for name in directories if MIXTURE_DIRECTORY.fullmatch(name)]
        if not candidates and not mixture_name:
            if MIXTURE_DIRECTORY.fullmatch(path.resolve().name):
                return find_items(path.resolve().parent, path.resolve().name, reference_name)
            if items := _find_annotated_recordings(path):
                return items
        if mixture_name is None or mixture_name not in directories:
            mixture_name = _select_candidate(candidates, mixture_name, "mixtures", "--mix")
        has_rttm = RTTM_DIRECTORY in directories
        source_names = _find_source_directories(directories, mixture_name, reference_name, has_rttm)
        files = {name: _index_recordings(path / name) for name in (mixture_name, *source_names)}
        if not files[mixture_name]:
            raise SepcliError(f"expected recordings in {mixture_name}/, found none")
        items = []
        for name in sorted(set().union(*files.values())):
            mixture, *references = (
                files[directory].get(name, path / directory / f"{name}.wav")
                for directory in (mixture_name, *source_names)
            )
            rttm = path / RTTM_DIRECTORY / f"{name}.rttm" if has_rttm else None
            items.append(DatasetItem(name, mixture, _drop_absent_speakers(references, rttm), rttm))
        return items


class EstimateDirectory:
    """Another tool's output, named by one of `ESTIMATE_TEMPLATES`.

    A single estimate of `x` may also be `x_speech.wav` or `x.wav`. Its turns are `x.rttm` or `rttm/x.rttm`.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self.files, self.rttm_files = _index_recordings(directory), _index_rttm_files(directory)
        self.is_named_by_face = any(name.endswith(("_face1", "_offscreen1")) for name in self.files)

    def get_rttm_path(self, item: DatasetItem) -> Path:
        return self.rttm_files.get(item.name, self._directory / f"{item.name}.rttm")

    def find_paths(self, item: DatasetItem, allows_fewer: bool = False) -> list[Path | None]:
        """Return at least one entry per reference, with None for a missing file, and any extra estimates.

        With `allows_fewer`, the entries end at the last file, if there is one.
        """
        reference_count = len(item.references)
        for template in ESTIMATE_TEMPLATES if self.is_named_by_face else ESTIMATE_TEMPLATES[1:]:
            paths = [self._get_path(template, item, number) for number in range(1, reference_count + 1)]
            while path := self._get_path(template, item, len(paths) + 1):
                paths.append(path)
            if any(paths):
                while allows_fewer and paths[-1] is None:
                    paths.pop()
                return paths
        if reference_count == 1:
            return [self.files.get(f"{item.name}_speech") or self.files.get(item.name)]
        return [None] * reference_count

    def _get_path(self, template: str, item: DatasetItem, number: int) -> Path | None:
        if template == FACE_TEMPLATE:  # the off-screen speakers follow the last face
            face_count = sum(f"{item.name}_face{index}" in self.files for index in range(1, number + 1))
            if offscreen_path := self.files.get(f"{item.name}_offscreen{number - face_count}"):
                return offscreen_path
        return self.files.get(template.format(name=item.name, number=number))


def _select_candidate(candidates: list[str], requested: str | None, description: str, option: str) -> str:
    if not candidates:
        raise SepcliError(f"no directory of {description}; expected a layout such as mix/, s1/, s2/")
    if requested in candidates or (requested is None and len(candidates) == 1):
        return requested or candidates[0]
    actual = f"; got {requested!r}" if requested else ""
    raise UsageError(f"choose the {description} with {option}: {', '.join(candidates)}{actual}")


def _find_source_directories(
    directories: list[str], mixture_name: str, reference_name: str | None, has_rttm: bool
) -> list[str]:
    candidates = {}
    for template in SOURCE_DIRECTORY_TEMPLATES:
        if names := get_numbered_names(directories, template):
            candidates[template.partition("_")[2] or names[0]] = names
    if (
        mixture_name.startswith("noisy")
        and (clean := mixture_name.replace("noisy", "clean", 1)) in directories
    ):
        candidates[clean] = [clean]
    if has_rttm and not candidates:
        return []
    names = candidates[_select_candidate(list(candidates), reference_name, "references", "--references")]
    return names[:1] if mixture_name.startswith("mix_single") else names


def _drop_absent_speakers(references: Sequence[Path], rttm: Path | None) -> tuple[Path, ...]:
    """Keep as many references as `rttm` has speakers, if none of the further ones exists."""
    if rttm and references and not references[-1].exists():
        with suppress(SepcliError, OSError):  # scoring then reports the references as missing
            speaker_count = len(read_rttm(rttm))
            if not any(path.exists() for path in references[speaker_count:]):
                return tuple(references[:speaker_count])
    return tuple(references)


def _find_annotated_recordings(directory: Path) -> list[DatasetItem]:
    """Items with no references, or none unless some recording has an RTTM file."""
    rttm_files = _index_rttm_files(directory)
    recordings = _index_recordings(directory) if rttm_files else {}
    if recordings.keys().isdisjoint(rttm_files):
        return []
    return [
        DatasetItem(
            name,
            recordings.get(name, directory / f"{name}.wav"),
            (),
            rttm_files.get(name, directory / f"{name}.rttm"),
        )
        for name in sorted(recordings | rttm_files)
    ]


def _index_rttm_files(directory: Path) -> dict[str, Path]:
    """Map `x` to `x.rttm` or `rttm/x.rttm`, at any depth. Hidden files are excluded."""
    paths = (path.relative_to(directory) for path in sorted(directory.rglob("*.rttm")))
    return {
        path.with_suffix("").as_posix().removeprefix(f"{RTTM_DIRECTORY}/"): directory / path
        for path in paths
        if not any(part.startswith(".") for part in path.parts)
    }


def _index_recordings(directory: Path) -> dict[str, Path]:
    """Map each recording's relative path, without its extension, to its path."""
    paths_by_name = defaultdict(list)
    for path in find_recordings(directory):
        paths_by_name[os.path.splitext(path.relative_to(directory).as_posix())[0]].append(path)
    for name, paths in paths_by_name.items():
        if re.search(r"_face\d+$", name):  # a track, and perhaps the video that `--mux` made of it
            paths[:] = [path for path in paths if path.suffix in (".wav", ".flac")] or paths
        if len(paths) > 1:
            raise SepcliError(f"expected one recording named {name}, found {paths[0]} and {paths[1]}")
    return {name: paths[0] for name, paths in paths_by_name.items()}


def _read_items(csv_path: Path) -> list[DatasetItem]:
    items = []
    for line_number, row in read_table(csv_path, "mixture_path").items():
        if not (source_columns := get_numbered_names(row, "source_{}_path")) or "mixture_path" not in row:
            raise SepcliError(
                f"expected the columns mixture_path, source_1_path and so on, got {', '.join(row)}"
            )
        columns = ["mixture_path", *source_columns]
        for column in columns:
            if not row[column]:
                raise SepcliError(f"line {line_number}: expected a path in {column}, got an empty cell")
        mixture, *references = (_resolve_path(row[column], csv_path) for column in columns)
        is_single = mixture.parent.name == "mix_single"
        items.append(DatasetItem(mixture.stem, mixture, tuple(references[:1] if is_single else references)))
    return items


def _resolve_path(cell: str, csv_path: Path) -> Path:
    """LibriMix's paths are absolute and break when it moves, so each suffix is tried near the CSV."""
    path, directory = Path(cell.replace("\\", "/")), csv_path.absolute().parent
    suffixes = [Path(*path.parts[start:]) for start in range(len(path.parts) - 1)]
    candidates = (base / suffix for suffix in suffixes for base in (directory, directory.parent))
    return next(filter(os.path.isfile, candidates), directory / path)
