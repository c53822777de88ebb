"""Score one input's written tracks against the files named by `--ref`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from sepcli.audio.read import load_audio
from sepcli.batch.job import JobResult
from sepcli.data.layouts import DatasetItem
from sepcli.errors import SepcliError
from sepcli.evaluation.scoring import score_item
from sepcli.evaluation.signals import Problem, load_signals
from sepcli.evaluation.systems import Estimate, System, is_auto_count
from sepcli.inference.separator import Separator


@dataclass(frozen=True)
class SpeakerScore:
    reference: str
    output: str | None
    """None if the model counted fewer speakers than there are references."""
    si_snr: float | None
    si_snri: float | None


@dataclass(frozen=True)
class ReferenceScores:
    """The field names, here and in `SpeakerScore`, are public keys of `--json`."""

    si_snr: float | None
    si_snri: float | None
    speakers: list[SpeakerScore]


def score_tracks(
    result: JobResult, separator: Separator, references: Sequence[Path], is_single_file: bool
) -> ReferenceScores:
    problems: list[Problem] = []
    item = DatasetItem(result.input, Path(result.input), tuple(references))
    signals = load_signals(item, problems, separator.options.channel)
    if signals is None:
        raise SepcliError(problems[0].text)
    track_count = len(result.active or ())
    counts_speakers = is_auto_count(separator)
    if len(references) > track_count and not counts_speakers:
        raise SepcliError(f"expected at most one --ref per track ({track_count}), got {len(references)}")
    paths = [result.outputs[0 if is_single_file else index] for index in range(track_count)]
    estimates = np.stack(
        [
            load_audio(Path(path), channel=index + 1 if is_single_file else None)[0]
            for index, path in enumerate(paths)
        ]
    )
    has_fixed_order = separator.layout.is_ordered and len(references) == track_count
    system = System("", lambda signals, problems: Estimate(estimates), has_fixed_order, (), counts_speakers)
    scores = score_item(signals, system)
    outputs = [None if index is None else paths[index] for index in scores.track_indices]
    rows = zip(references, outputs, scores.get_values("si_snr"), scores.get_values("si_snri"), strict=True)
    return ReferenceScores(
        scores.compute_mean("si_snr"),
        scores.compute_mean("si_snri"),
        [SpeakerScore(str(path), output, si_snr, si_snri) for path, output, si_snr, si_snri in rows],
    )
