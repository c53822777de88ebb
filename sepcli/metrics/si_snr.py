"""SI-SNR, for the training loss (torch) and for reports (NumPy) alike."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from sepcli.dsp.permutation import find_best_permutation

FLOOR_DB = -40.0
CEILING_DB = 140.0


def compute_si_snr(estimate: Any, reference: Any, ceiling_db: float = CEILING_DB) -> Any:
    """Zero-mean SI-SNR in dB over the last axis of two arrays or two tensors.

    No epsilon is added, so the score does not depend on level. A silent signal gives `FLOOR_DB`, and
    the score approaches `ceiling_db` smoothly.
    """
    estimate = estimate - estimate.mean(-1)[..., None]
    reference = reference - reference.mean(-1)[..., None]
    energies = (estimate * estimate).sum(-1) * (reference * reference).sum(-1)
    squared_cosine = (estimate * reference).sum(-1) ** 2 / (energies + (energies == 0))
    ratio = squared_cosine / ((1 - squared_cosine).clip(0) + 10 ** (-ceiling_db / 10))
    ratio = ratio.clip(10 ** (FLOOR_DB / 10))
    return 10 * (ratio.log10() if hasattr(ratio, "log10") else np.log10(ratio))


@dataclass(frozen=True)
class Scores:
    """One value per reference. A silent reference has NaN."""

    permutation: tuple[int, ...]
    """The index of the estimate that is assigned to each reference."""
    si_snr: np.ndarray
    si_snri: np.ndarray
    is_best_permutation: bool


def score_estimates(
    estimates: np.ndarray, references: np.ndarray, mixture: np.ndarray, ordered: bool = False
) -> Scores:
    """Score (tracks, samples) against (speakers, samples), with at least as many tracks as speakers.

    The permutation maximises the total SI-SNR, or is the identity if `ordered`.
    """
    signals = [np.asarray(signal, np.float64) for signal in (*estimates, mixture)]
    pairwise = np.array(
        [
            [compute_si_snr(signal, reference.astype(np.float64)) for signal in signals]
            for reference in references
        ]
    )
    rows = np.arange(len(references))
    best = find_best_permutation(pairwise[:, :-1])
    permutation = tuple(range(len(rows))) if ordered else best
    si_snr = np.where(np.ptp(references, axis=-1) > 0, pairwise[rows, permutation], np.nan)
    return Scores(permutation, si_snr, si_snr - pairwise[:, -1], permutation == best)
