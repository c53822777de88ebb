"""Causal level corrections, computed from running sums over all samples so far."""

import numpy as np


class RunningDcFilter:
    """Subtracts the running mean, once it is too large to be caused by the audio itself."""

    MAX_PERIOD_SECONDS = 0.1
    """The sum of zero-mean audio stays below its RMS multiplied by this many seconds of samples."""
    MIN_OFFSET = 0.003

    def __init__(self, sample_rate: int) -> None:
        self._threshold = (self.MAX_PERIOD_SECONDS * sample_rate) ** 2
        self._moments = np.zeros((3, 1))

    def remove_offset(self, block: np.ndarray) -> np.ndarray:
        moments = self._moments + np.cumsum(block.astype(np.float64) ** [[0], [1], [2]], axis=1)
        if len(block):
            self._moments = moments[:, -1:]
        count, total, energy = moments
        has_offset = (total**2 * count > self._threshold * energy) & (np.abs(total) > self.MIN_OFFSET * count)
        return block - np.where(has_offset, total / count, 0).astype(np.float32)


class RunningGain:
    """Scales each stream by its least-squares gain against the mixture, updated at every sample."""

    def __init__(self, stream_count: int) -> None:
        self._sums = np.zeros((2, stream_count, 1))

    def scale_streams(self, streams: np.ndarray, mixture: np.ndarray) -> np.ndarray:
        streams = streams.astype(np.float64)
        correlation, energy = sums = self._sums + np.cumsum([streams * mixture, streams * streams], axis=-1)
        self._sums = sums[..., -1:]
        return (streams * correlation / (energy + 1e-200)).astype(np.float32)
