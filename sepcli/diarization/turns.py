"""From per-frame speech decisions to speaker turns."""

from collections.abc import Sequence

import numpy as np

from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import SpeechInterval, find_runs


def find_turns(
    is_speech: np.ndarray, frame_seconds: float, duration: float, config: DiarizationConfig
) -> list[SpeechInterval]:
    """Join the runs of (frames,) `is_speech` over short pauses, drop the short ones, and pad the rest."""
    runs = find_runs(is_speech) * frame_seconds
    if not len(runs):
        return []
    is_boundary = runs[1:, 0] - runs[:-1, 1] > max(config.max_pause_seconds, 2 * config.turn_padding_seconds)
    starts, ends = runs[np.r_[True, is_boundary], 0], runs[np.r_[is_boundary, True], 1]
    padding = config.turn_padding_seconds
    return [
        (round(max(start - padding, 0), 3), round(min(end + padding, duration), 3))
        for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        if end - start >= config.min_turn_seconds
    ]


def compute_speech_seconds(turns: Sequence[SpeechInterval]) -> float:
    return round(sum((end - start for start, end in turns), 0.0), 3)


def compute_overlap_seconds(speaker_turns: Sequence[Sequence[SpeechInterval]]) -> float:
    """The time during which two or more speakers have a turn."""
    intervals = np.reshape([interval for turns in speaker_turns for interval in turns], (-1, 2))
    order = intervals.ravel().argsort(kind="stable")
    speaker_counts = np.tile([1, -1], len(intervals))[order].cumsum()
    return round(float(np.diff(intervals.ravel()[order])[speaker_counts[:-1] >= 2].sum()), 3)
