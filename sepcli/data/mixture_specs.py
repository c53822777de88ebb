"""The recordings of each fixed mixture: read from a CSV, or drawn with a seed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from sepcli.audio.read import load_audio
from sepcli.data.corpus import NORMALIZED_RMS
from sepcli.errors import SepcliError
from sepcli.tables import get_numbered_names, read_table

MAX_SECONDS, MAX_SPEAKERS = 4 * 3600, 32
MAX_TURN_SECONDS = 15.0
LONG_PAUSE_PROBABILITY = 0.04
INTRO_SECONDS = (4.0, 12.0)
NOISE_SOURCE = 0


@dataclass(frozen=True)
class Placement:
    """An excerpt of a file, from `offset` seconds into it, added to a source at `start` seconds."""

    source: int
    """A speaker's number, from 1, or `NOISE_SOURCE`."""
    path: Path
    gain: float
    start: float = 0.0
    offset: float = 0.0
    seconds: float | None = None


@dataclass
class MixtureSpec:
    name: str
    is_conversation: bool
    placements: list[Placement] = field(default_factory=list)

    @property
    def speaker_count(self) -> int:
        return max(placement.source for placement in self.placements)


def read_mixture_specs(table_path: Path, root: Path, noise_root: Path | None) -> list[MixtureSpec]:
    """LibriMix's form has a row per mixture. A conversation has a row per utterance."""
    specs: dict[str, MixtureSpec] = {}
    for line_number, row in read_table(table_path, "mixture_id").items():
        try:
            name, is_conversation = row["mixture_id"], "start" in row or {"source", "path"} <= row.keys()
            if not name or name.startswith(".") or any(character in name for character in "/\\\0"):
                raise ValueError(f"mixture_id must be a valid file name, got {name!r}")
            if name in specs and not is_conversation:
                raise ValueError(f"mixture_id must be unique, found {name} twice")
            placements = (
                _parse_utterance_row(row, root)
                if is_conversation
                else _parse_librimix_row(row, root, noise_root)
            )
            specs.setdefault(name, MixtureSpec(name, is_conversation)).placements.extend(placements)
        except KeyError as error:
            raise SepcliError(f"no column {error.args[0]}; found {', '.join(row)}") from error
        except ValueError as error:
            raise SepcliError(f"line {line_number}: {error}") from error
    return list(specs.values())


def _parse_number(row: Mapping[str, str], column: str, low: float = -1e6, high: float = 1e6) -> float:
    try:
        value = float(row[column])
    except ValueError:
        value = math.nan
    if not low <= value <= high:
        raise ValueError(
            f"{column} is {row[column]!r}; expected a number from {low:g} to {high:g}, written like 0.5"
        )
    return value


def _parse_path(row: Mapping[str, str], column: str, root: Path) -> Path:
    if not row[column]:
        raise ValueError(f"{column} is empty; expected the path of a recording")
    if (path := root / row[column]).is_dir():
        raise ValueError(f"{column} is the directory {path}; expected the path of a recording")
    if not path.is_file():
        flag = "--noise-root" if column == "noise_path" else "--root"
        raise ValueError(f"{path} is missing; {flag} sets the base directory of {column}")
    return path


def _parse_utterance_row(row: Mapping[str, str], root: Path) -> list[Placement]:
    try:
        source = _parse_number(row, "source", 1, MAX_SPEAKERS)
    except ValueError:
        source = math.nan
    if not source.is_integer():
        raise ValueError(f"source is {row['source']!r}; expected an integer from 1 to {MAX_SPEAKERS}")
    gain, start = _parse_number(row, "gain"), _parse_number(row, "start", 0, MAX_SECONDS)
    return [Placement(int(source), _parse_path(row, "path", root), gain, start)]


def _parse_librimix_row(row: Mapping[str, str], root: Path, noise_root: Path | None) -> list[Placement]:
    source_count = max(
        1, *(len(get_numbered_names(row, name)) for name in ("source_{}_path", "source_{}_gain"))
    )
    placements = [
        Placement(
            source,
            _parse_path(row, f"source_{source}_path", root),
            _parse_number(row, f"source_{source}_gain"),
        )
        for source in range(1, source_count + 1)
    ]
    if noise_root:
        placements.append(
            Placement(
                NOISE_SOURCE, _parse_path(row, "noise_path", noise_root), _parse_number(row, "noise_gain")
            )
        )
    return placements


def draw_mixture_spec(
    name: str,
    speaker_files: Sequence[Sequence[Path]],
    speaker_count: int,
    conversation_seconds: float | None,
    rng: np.random.Generator,
) -> MixtureSpec:
    """Draw distinct speakers within 5 dB, fully overlapped or taking turns for `conversation_seconds`."""
    speakers = [
        speaker_files[index]
        for index in rng.choice(len(speaker_files), speaker_count, replace=False).tolist()
    ]
    levels = NORMALIZED_RMS * 10 ** (rng.uniform(-2.5, 2.5, speaker_count) / 20)
    spec, end_times = MixtureSpec(name, conversation_seconds is not None), np.zeros(speaker_count)
    speaker_index = 0
    while len(spec.placements) < speaker_count or end_times.max() < (conversation_seconds or 0):
        gap = rng.uniform(5, 20) if rng.random() < LONG_PAUSE_PROBABILITY else rng.normal(0, 0.8)
        start = (
            max(end_times.max() + gap, end_times[speaker_index])
            if conversation_seconds and spec.placements
            else 0
        )
        path = speakers[speaker_index][int(rng.integers(len(speakers[speaker_index])))]
        samples, sample_rate = load_audio(path)
        duration = len(samples) / sample_rate
        seconds = duration if duration <= MAX_TURN_SECONDS else rng.uniform(3, MAX_TURN_SECONDS)
        gain = float(levels[speaker_index] / max(samples.std(), 1e-6))
        spec.placements.append(
            Placement(speaker_index + 1, path, gain, start, rng.uniform(0, duration - seconds), seconds)
        )
        end_times[speaker_index] = start + seconds
        # Each speaker has one turn in order; after that, the next speaker is any other.
        increment = int(rng.integers(1, speaker_count)) if len(spec.placements) >= speaker_count > 1 else 1
        speaker_index = (speaker_index + increment) % speaker_count
    return spec


def prepend_intro(spec: MixtureSpec, intro_paths: Sequence[Path], rng: np.random.Generator) -> MixtureSpec:
    """Prepend an excerpt of a random non-speech recording to `spec`, at the level of the speech."""
    path = intro_paths[int(rng.integers(len(intro_paths)))]
    samples, sample_rate = load_audio(path)
    seconds = min(rng.uniform(*INTRO_SECONDS), len(samples) / sample_rate)
    gain = float(NORMALIZED_RMS / max(samples[: round(seconds * sample_rate)].std(), 1e-6))
    delayed = [replace(placement, start=placement.start + seconds) for placement in spec.placements]
    return replace(spec, placements=[Placement(NOISE_SOURCE, path, gain, seconds=seconds), *delayed])
