"""Score one system on one mixture."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from sepcli.data.rttm import SpeakerTurns
from sepcli.evaluation.signals import Problem, Signals
from sepcli.evaluation.systems import System
from sepcli.metrics import optional
from sepcli.metrics.der import compute_diarization_errors
from sepcli.metrics.overlap import compute_overlap_si_snri
from sepcli.metrics.si_snr import score_estimates
from sepcli.plural import format_count

FILE_PROBLEM_KINDS = ("missing", "unreadable", "mismatched")
"""Problems with the files themselves, as opposed to poor scores."""
DER_METRICS = ("der", "der_missed", "der_false_alarm", "der_confusion")
UNMIXED_DB = 60.0
"""A mixture with a higher SI-SNR against its only reference equals that reference, up to rounding."""


@dataclass
class ItemScores:
    """One system's scores on one mixture."""

    name: str
    problems: list[Problem]
    scores: dict[str, np.ndarray] = field(default_factory=dict)
    """By metric, one value per reference or one for the file; NaN where there is none."""
    ratios: dict[str, tuple[float, float]] = field(default_factory=dict)
    """The numerator and denominator of each metric that is pooled over files instead of averaged."""
    track_indices: tuple[int | None, ...] = ()
    """The track that each reference was scored against, if it has one."""
    expected_speaker_count: int | None = None
    speaker_count: int | None = None

    @property
    def is_scored(self) -> bool:
        return self.get_ratio("si_snr") is not None or self.get_ratio("der") is not None

    @property
    def status(self) -> str:
        if any(problem.kind in (*FILE_PROBLEM_KINDS, "silent estimate") for problem in self.problems):
            return "failed"
        return "ok" if self.is_scored else "unscored"

    def get_values(self, metric: str) -> list[float | None]:
        return [None if np.isnan(value) else float(value) for value in self.scores.get(metric, ())]

    def get_ratio(self, metric: str) -> tuple[float, float] | None:
        """The data set's score is the sum of its files' numerators over the sum of their denominators."""
        if metric in self.ratios:
            return self.ratios[metric]
        values = [value for value in self.get_values(metric) if value is not None]
        return (sum(values) / len(values), 1.0) if values else None

    def compute_mean(self, metric: str) -> float | None:
        ratio = self.get_ratio(metric)
        return ratio[0] / ratio[1] if ratio and ratio[1] else None


def score_item(signals: Signals, system: System, optional_metrics: Sequence[str] = ()) -> ItemScores:
    item = ItemScores(signals.item.name, list(signals.problems))
    estimate = system.estimate_sources(signals, item.problems)
    if len(signals.references) and estimate.tracks is not None:
        tracks = _score_tracks(item, signals, system, estimate.tracks)
        _score_optional_metrics(item, signals, tracks, [name for name in optional_metrics if name != "der"])
    if "der" in optional_metrics and signals.turns is not None and estimate.turns is not None:
        _score_turns(item, estimate.turns, signals.turns)
    item.expected_speaker_count, item.speaker_count = signals.speaker_count, estimate.speaker_count
    if item.expected_speaker_count is not None and item.speaker_count is not None:
        item.scores["count_accuracy"] = np.array(
            [100.0 * (item.speaker_count == item.expected_speaker_count)]
        )
    return item


def _score_tracks(item: ItemScores, signals: Signals, system: System, tracks: np.ndarray) -> np.ndarray:
    """Return each reference's estimate."""
    references, indices = signals.references, list[int | None](range(len(tracks)))
    has_missing_estimate = any(
        problem.kind in ("missing", "unreadable") and problem not in signals.problems
        for problem in item.problems
    )
    if system.counts_speakers and not has_missing_estimate:
        # A speaker with no track is left in the mixture, so the mixture is their estimate: 0 dB SI-SNRi.
        indices = [index for index, track in enumerate(tracks) if np.ptp(track) or system.has_fixed_order]
        indices += [None] * (np.count_nonzero(np.ptp(references, axis=1)) - len(indices))
        rows = [signals.mixture if index is None else tracks[index] for index in indices]
        tracks = np.reshape(rows, (-1, len(signals.mixture)))
    elif len(tracks) < len(references):
        text = f"{item.name}: expected {format_count(len(references), 'estimate')}, got {len(tracks)}"
        item.problems.append(Problem("missing", text))
        has_missing_estimate = True
    if (missing_count := len(references) - len(tracks)) > 0:
        tracks, indices = np.pad(tracks, ((0, missing_count), (0, 0))), indices + [None] * missing_count
    scores = score_estimates(tracks, references, signals.mixture, system.has_fixed_order)
    item.track_indices = tuple(indices[index] for index in scores.permutation)
    item.scores |= {"si_snr": scores.si_snr, "si_snri": scores.si_snri}
    if system.has_fixed_order:
        is_correct = scores.is_best_permutation and item.problems == list(signals.problems)
        item.scores["right_face"] = np.array([100.0 * is_correct])
    estimates, is_scored = tracks[list(scores.permutation)], ~np.isnan(scores.si_snr)
    item.scores["overlap_si_snri"] = compute_overlap_si_snri(
        estimates, references, signals.mixture, signals.sample_rate
    )
    for path, estimate, has_score in zip(signals.item.references, estimates, is_scored, strict=True):
        if not has_score:
            item.problems.append(Problem("silent reference", f"{path}: a silent reference has no score"))
        elif not has_missing_estimate and not np.ptp(estimate):
            item.problems.append(
                Problem("silent estimate", f"{path}: the estimate of this reference is silent")
            )
    if is_scored.sum() == 1 and np.nanmax(scores.si_snr - scores.si_snri) > UNMIXED_DB:
        item.scores["si_snri"] = np.full(len(references), np.nan)
        text = f"{item.name}: the mixture equals its only reference, so it has no SI-SNRi"
        item.problems.append(Problem("unmixed", text))
    return estimates


def _score_optional_metrics(
    item: ItemScores, signals: Signals, estimates: np.ndarray, metrics: Sequence[str]
) -> None:
    is_scored = ~np.isnan(item.scores["si_snr"])
    for metric in metrics:
        if metric in item.scores or not is_scored.any():
            continue
        try:
            results = optional.compute_metric(
                metric, estimates[is_scored], signals.references[is_scored], signals.sample_rate
            )
        except ValueError as error:
            item.problems.append(Problem("no metric", f"{item.name}: no {optional.LABELS[metric]}: {error}"))
            continue
        for name, values in results.items():
            item.scores[name] = np.full(len(is_scored), np.nan)
            item.scores[name][is_scored] = values


def _score_turns(item: ItemScores, hypothesis: SpeakerTurns, reference: SpeakerTurns) -> None:
    errors = compute_diarization_errors(hypothesis, reference)
    parts = (errors.missed, errors.false_alarm, errors.confusion)
    for metric, seconds in zip(DER_METRICS, (sum(parts), *parts), strict=True):
        item.ratios[metric] = (100 * seconds, errors.reference)
