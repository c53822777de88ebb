"""Ideal time-frequency masks, computed from the references: the oracle baselines for masking models."""

from typing import Any

import numpy as np

WINDOW_SECONDS = 0.032
HOPS_PER_WINDOW = 4


def compute_ideal_masks(magnitudes: Any, kind: str) -> Any:
    """Return `ibm`, `irm` or `wfm` masks for an array or a tensor with the sources on its first axis."""
    if kind == "ibm":
        magnitudes = 1.0 * (magnitudes[:, None] >= magnitudes).all(1)
    elif kind == "wfm":
        magnitudes = magnitudes**2
    return magnitudes / (magnitudes.sum(0) + 1e-30)


def apply_ideal_masks(mixture: np.ndarray, references: np.ndarray, sample_rate: int, kind: str) -> np.ndarray:
    """Return (sources, samples). The residual `mixture - sum(references)` counts as one more source."""
    hop = round(WINDOW_SECONDS * sample_rate / HOPS_PER_WINDOW)
    window_length, length = HOPS_PER_WINDOW * hop, len(mixture)
    window = np.hanning(window_length + 1)[:-1]
    signals = np.pad(
        np.vstack([references, mixture - references.sum(0)]), ((0, 0), (window_length, window_length + hop))
    )
    spectra = np.fft.rfft(
        np.lib.stride_tricks.sliding_window_view(signals, window_length, -1)[:, ::hop] * window
    )
    frames = np.fft.irfft(compute_ideal_masks(np.abs(spectra), kind)[:-1] * spectra.sum(0)) * window
    frame_hops = frames.reshape(len(references), -1, HOPS_PER_WINDOW, hop)
    tracks = sum(np.roll(frame_hops[:, :, shift], shift, axis=1) for shift in range(HOPS_PER_WINDOW))
    return np.reshape(tracks, (len(references), -1))[:, window_length : window_length + length] / (
        window @ window / hop
    )
