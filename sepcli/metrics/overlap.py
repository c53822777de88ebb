"""SI-SNRi where speakers overlap, which a whole-file score hides in a conversation."""

import numpy as np

from sepcli.diarization.frames import compute_frame_powers, compute_moving_sum, get_frame_length
from sepcli.metrics.si_snr import compute_si_snr

ACTIVITY_RANGE_DB = 25.0
"""A reference is active within this range of its speech level, the power-weighted mean frame power."""
SMOOTHING_RADIUS = 2
MIN_OVERLAP_SECONDS = 0.25


def find_overlapping_frames(references: np.ndarray, frame_length: int) -> np.ndarray:
    """(references, frames): where a reference and at least one other are active."""
    powers = np.array(
        [compute_frame_powers(row - row.mean(dtype=np.float64), frame_length) for row in references]
    )
    powers = compute_moving_sum(powers, SMOOTHING_RADIUS)
    levels = (powers**2).sum(1, keepdims=True) / (powers.sum(1, keepdims=True) + 1e-300)
    is_active = powers > levels * 10 ** (-ACTIVITY_RANGE_DB / 10)
    return is_active & (is_active.sum(0) > 1)


def compute_overlap_si_snri(
    estimates: np.ndarray, references: np.ndarray, mixture: np.ndarray, sample_rate: int
) -> np.ndarray:
    """One value per reference, over its joined overlaps; NaN if they total under `MIN_OVERLAP_SECONDS`."""
    frame_length, scores = get_frame_length(sample_rate), np.full(len(references), np.nan)
    for index, frames in enumerate(find_overlapping_frames(references, frame_length)):
        mask = frames.repeat(frame_length)[: len(mixture)]
        if np.count_nonzero(mask) >= MIN_OVERLAP_SECONDS * sample_rate:
            signals = np.array([estimates[index, mask], mixture[mask]], np.float64)
            after, before = compute_si_snr(signals, references[index, mask].astype(np.float64))
            scores[index] = after - before
    return scores
