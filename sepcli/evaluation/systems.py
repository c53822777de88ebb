"""The systems that can be scored: a model, another tool's files, or an ideal mask."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sepcli.audio.read import load_audio
from sepcli.data.layouts import EstimateDirectory
from sepcli.data.rttm import SpeakerTurns
from sepcli.dsp.blocks import pad_or_trim
from sepcli.errors import SepcliError, SetupError, UsageError
from sepcli.evaluation.signals import Problem, Signals, Waveform, find_mismatch, load_turns, load_waveform
from sepcli.inference.separator import Separator
from sepcli.metrics.ideal_masks import apply_ideal_masks

ORACLES = ("ibm", "irm", "wfm")


@dataclass(frozen=True)
class Estimate:
    """A system's output for one mixture. A field is None if the system has no output of that kind."""

    tracks: np.ndarray | None
    """(tracks, samples)"""
    turns: SpeakerTurns | None = None
    speaker_count: int | None = None


@dataclass(frozen=True)
class System:
    name: str
    estimate_sources: Callable[[Signals, list[Problem]], Estimate]
    """Appends any problem to the list."""
    has_fixed_order: bool = False
    """Whether track i must match reference i, instead of the best permutation being scored."""
    files: Sequence[Path] = ()
    """The precomputed estimates that the system reads."""
    counts_speakers: bool = False
    """Whether the system chose the number of tracks, so that too few are a poor score and no failure."""


def make_model_system(separator: Separator) -> System:
    """Run one separator on every mixture."""
    return make_count_dependent_system({0: separator})


def is_auto_count(separator: Separator) -> bool:
    return separator.layout.needs_diarization and not separator.options.speakers


def make_count_dependent_system(separators: Mapping[int, Separator]) -> System:
    """Run the separator for each mixture's number of references, or else the first one."""
    first = next(iter(separators.values()))
    for separator in separators.values():
        separator.load()

    def estimate_sources(signals: Signals, problems: list[Problem]) -> Estimate:
        try:
            tracks = separators.get(len(signals.references), first)(signals.item.mixture)
        except SetupError:
            raise
        except SepcliError as error:
            problems.append(Problem("missing", str(error)))
            return Estimate(np.zeros_like(signals.references), {}, 0)
        turns = dict(zip(tracks.names, tracks.segments, strict=False))
        return Estimate(tracks.audio, turns, tracks.speaker_count)

    name = ", ".join(dict.fromkeys(separator.name for separator in separators.values()))
    if first.second_pass:
        name += f" + {first.second_pass.name}"
    counts_speakers = all(map(is_auto_count, separators.values()))
    return System(name, estimate_sources, first.layout.is_ordered, counts_speakers=counts_speakers)


def make_oracle_system(kind: str) -> System:
    if kind not in ORACLES:
        raise UsageError(f"--oracle must be one of {', '.join(ORACLES)}, got {kind!r}")

    def estimate_sources(signals: Signals, problems: list[Problem]) -> Estimate:
        return Estimate(apply_ideal_masks(signals.mixture, signals.references, signals.sample_rate, kind))

    return System(f"oracle {kind}", estimate_sources)


def make_directory_system(
    directory: Path, counts_speakers: bool = False, needs_turns: bool = False
) -> System:
    """A directory with only RTTM files has no tracks, and one with none has no turns."""
    estimates = EstimateDirectory(directory)
    counts_speakers = counts_speakers and not estimates.is_named_by_face

    def estimate_sources(signals: Signals, problems: list[Problem]) -> Estimate:
        tracks = turns = speaker_count = None
        if len(signals.references) and (estimates.files or not (needs_turns and estimates.rttm_files)):
            paths = estimates.find_paths(signals.item, counts_speakers)
            tracks = _load_tracks(directory, paths, signals, problems)
            speaker_count = int(np.count_nonzero(np.ptp(tracks, axis=1)))
        if needs_turns and estimates.rttm_files:
            turns = load_turns(estimates.get_rttm_path(signals.item), problems) or {}
            speaker_count = len(turns)
        elif needs_turns:
            problems.append(Problem("no metric", f"{directory}: no DER: expected RTTM files, found none"))
        return Estimate(tracks, turns, speaker_count)

    files = [*estimates.files.values(), *estimates.rttm_files.values()]
    return System(str(directory), estimate_sources, estimates.is_named_by_face, files, counts_speakers)


def _load_tracks(
    directory: Path, paths: Sequence[Path | None], signals: Signals, problems: list[Problem]
) -> np.ndarray:
    tracks = np.zeros((len(paths), len(signals.mixture)), np.float32)
    for index, path in enumerate(paths):
        if path is None:
            problems.append(
                Problem("missing", f"{directory}: no estimate {index + 1} of {signals.item.name}")
            )
        elif waveform := load_waveform(path, problems):
            if mismatch := find_mismatch(path, waveform, Waveform(signals.mixture, signals.sample_rate)):
                problems.append(mismatch)
                waveform = Waveform(*load_audio(path, signals.sample_rate))
            tracks[index] = pad_or_trim(waveform.samples, tracks.shape[1])
    return tracks
