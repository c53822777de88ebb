"""Load a data set item's audio, and record its files' problems."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from sepcli.audio.read import load_audio, open_audio
from sepcli.data.layouts import DatasetItem
from sepcli.data.rttm import SpeakerTurns, read_rttm
from sepcli.dsp.blocks import pad_or_trim
from sepcli.errors import SepcliError


@dataclass(frozen=True)
class Problem:
    kind: Literal[
        "missing", "unreadable", "mismatched", "silent estimate", "silent reference", "unmixed", "no metric"
    ]
    text: str


class Waveform(NamedTuple):
    samples: np.ndarray
    sample_rate: int


@dataclass(frozen=True)
class Signals:
    item: DatasetItem
    mixture: np.ndarray
    references: np.ndarray
    """(references, samples), with no rows if the data set has only RTTM."""
    sample_rate: int
    turns: SpeakerTurns | None = None
    problems: tuple[Problem, ...] = ()
    """Why `turns` could not be read, which leaves the other scores valid."""

    @property
    def speaker_count(self) -> int | None:
        if len(self.references):
            return int(np.count_nonzero(np.ptp(self.references, axis=1)))
        return None if self.turns is None else len(self.turns)


def load_turns(path: Path, problems: list[Problem]) -> SpeakerTurns | None:
    """On failure, append to `problems` and return None."""
    try:
        return read_rttm(path)
    except (SepcliError, OSError) as error:
        text = f"{path}: {error.strerror}" if isinstance(error, OSError) else str(error)
        problems.append(Problem("unreadable" if path.exists() else "missing", text))
        return None


def load_waveform(path: Path, problems: list[Problem], channel: int | None = None) -> Waveform | None:
    """On failure, append to `problems` and return None."""
    try:
        return Waveform(*load_audio(path, channel=channel))
    except SepcliError as error:
        problems.append(Problem("unreadable" if path.exists() else "missing", str(error)))
        return None


def load_signals(
    item: DatasetItem, problems: list[Problem], channel: int | None = None, needs_turns: bool = False
) -> Signals | None:
    """Return None unless the mixture and all references load, with one sample rate and one length.

    `channel` selects one of the mixture's channels.
    """
    mixture = load_waveform(item.mixture, problems, channel)
    references = [waveform for path in item.references if (waveform := load_waveform(path, problems))]
    if mixture is None or len(references) < len(item.references):
        return None
    length = len(mixture.samples)
    unpadded_length = len(references[0].samples) if references else length
    if length > unpadded_length and length - unpadded_length <= _read_max_padding(item.mixture):
        references = [
            Waveform(
                pad_or_trim(samples, length) if len(samples) == unpadded_length else samples, sample_rate
            )
            for samples, sample_rate in references
        ]
    mismatches = [
        problem
        for path, reference in zip(item.references, references, strict=True)
        if (problem := find_mismatch(path, reference, mixture))
    ]
    if mismatches:
        problems += mismatches
        return None
    turn_problems: list[Problem] = []
    turns = load_turns(item.rttm, turn_problems) if needs_turns and item.rttm else None
    rows = np.reshape([samples for samples, _ in references], (-1, length))
    return Signals(item, mixture.samples, rows, mixture.sample_rate, turns, tuple(turn_problems))


def find_mismatch(path: Path, waveform: Waveform, mixture: Waveform) -> Problem | None:
    actual, expected = (
        f"{len(samples)} samples at {sample_rate} Hz" for samples, sample_rate in (waveform, mixture)
    )
    return (
        None
        if actual == expected
        else Problem("mismatched", f"{path}: {actual}, but its mixture has {expected}")
    )


def _read_max_padding(path: Path) -> int:
    with open_audio(path) as source:
        return source.max_padding_samples
