"""Downmix to mono without losing a speaker.

The mean of the channels halves a speaker who is on one channel and cancels one in opposite phase.
So each candidate weight vector is evaluated on short frames, and the one that cancels the fewest is used.
"""

from collections import deque
from itertools import islice

import numpy as np

from sepcli.audio.source import AudioSource
from sepcli.dsp.blocks import Blocks, pad_to_multiple, resize_blocks
from sepcli.errors import SepcliError

FRAME_SECONDS = 0.1
FRAMES_PER_BLOCK = 20
LOOKAHEAD_BLOCKS = 5
CANCELLATION_THRESHOLD = 0.05
"""A frame is cancelled if its downmix has less than this fraction of the channels' total energy."""
TIE_TOLERANCE = 0.002
"""Candidates whose cancelled amplitude differs by less than this fraction of the total are tied."""


def downmix_to_mono(source: AudioSource, channel: int | None = None) -> Blocks:
    """Yield the 1-based `channel`, or the downmix of all channels.

    A seekable source is read twice, so that the weights are constant. A pipe's weights adapt per block.
    """
    if channel is not None and not 1 <= channel <= source.channel_count:
        raise SepcliError(
            f"--channel must be between 1 and the channel count ({source.channel_count}), got {channel}"
        )
    if channel is not None or source.channel_count == 1:
        yield from (block[(channel or 1) - 1] for block in source.read_blocks())
        return
    estimator = DownmixEstimator(source)
    if source.is_seekable:
        for _ in estimator.read_blocks():
            pass
        weights = estimator.compute_weights()
        yield from (weights @ block for block in source.read_blocks())
        return
    previous_weights, fade_length = None, estimator.frame_length
    for block in estimator.read_blocks():
        weights = estimator.compute_weights()
        downmix = weights @ block
        if previous_weights is not None:
            ramp = np.linspace(1, 0, min(fade_length, len(downmix)), dtype=np.float32)
            downmix[:fade_length] += ramp * ((previous_weights - weights) @ block[:, :fade_length])
        previous_weights = weights
        yield downmix


class SinglePassDownmix:
    """`downmix_to_mono` in one pass, with weights estimated from the first `LOOKAHEAD_BLOCKS`."""

    def __init__(self, source: AudioSource, channel: int | None) -> None:
        self.source, self.channel = source, channel
        self.gain_correction: float | None = 1.0
        """After the last block: the gain that gives the output of `downmix_to_mono`, or None if none does."""

    def read_blocks(self) -> Blocks:
        source = self.source
        if self.channel is not None or source.channel_count == 1 or not source.is_seekable:
            yield from downmix_to_mono(source, self.channel)
            return
        estimator = DownmixEstimator(source)
        blocks = estimator.read_blocks()
        lookahead = deque(islice(blocks, LOOKAHEAD_BLOCKS))
        initial_weights = estimator.compute_weights()
        while lookahead:
            yield initial_weights @ lookahead.popleft()
        yield from (initial_weights @ block for block in blocks)
        final_weights = estimator.compute_weights()
        gain = float(np.abs(final_weights).max() / np.abs(initial_weights).max())
        has_same_signs = np.array_equal(np.sign(final_weights), np.sign(initial_weights))
        self.gain_correction = gain if has_same_signs else None


class DownmixEstimator:
    def __init__(self, source: AudioSource) -> None:
        self.source, self.frame_length = source, round(FRAME_SECONDS * source.sample_rate)
        identity = np.eye(source.channel_count)
        # In order of preference: the sum, the sum with one channel inverted, one channel.
        self.candidates = np.vstack([np.ones(source.channel_count), 1 - 2 * identity[::-1], identity])
        self.covariance = np.zeros_like(identity)
        self.cancelled_amplitudes = np.zeros(len(self.candidates))
        self.total_amplitude = 0.0

    def read_blocks(self) -> Blocks:
        """Yield the source's blocks, C-contiguous, after accumulating the statistics of each."""
        for block in resize_blocks(self.source.read_blocks(), FRAMES_PER_BLOCK * self.frame_length):
            block = np.ascontiguousarray(block)
            self._accumulate_statistics(block)
            yield block

    def compute_weights(self) -> np.ndarray:
        """Return weights that preserve level: correlated channels are averaged, uncorrelated ones summed."""
        tie_limit = self.cancelled_amplitudes.min() + TIE_TOLERANCE * self.total_amplitude
        signs = self.candidates[np.argmax(self.cancelled_amplitudes <= tie_limit)]
        channel_energy, downmix_energy = (
            signs**2 @ self.covariance.diagonal(),
            signs @ self.covariance @ signs,
        )
        gain = channel_energy / downmix_energy if downmix_energy > channel_energy else 1
        return (signs * gain).astype(np.float32)

    def _accumulate_statistics(self, block: np.ndarray) -> None:
        frames = pad_to_multiple(block - block.mean(axis=1, keepdims=True), self.frame_length)
        frames = frames.reshape(len(block), -1, self.frame_length).swapaxes(0, 1)
        covariances = (frames @ frames.swapaxes(1, 2)).astype(np.float64)
        energies = covariances.trace(axis1=1, axis2=2)
        downmix_energies = ((self.candidates @ covariances) * self.candidates).sum(-1)
        is_cancelled = downmix_energies < CANCELLATION_THRESHOLD * energies[:, None]
        self.cancelled_amplitudes += np.sqrt(energies) @ is_cancelled
        self.total_amplitude += np.sqrt(energies).sum()
        self.covariance += covariances.sum(0)
