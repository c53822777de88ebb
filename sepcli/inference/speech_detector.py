"""Speech probabilities for a stream of NumPy blocks, at any sample rate and level."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import torch

from sepcli.diarization.frames import compute_frame_powers, get_frame_length
from sepcli.dsp.blocks import BlockReader, Blocks, Resampler, SampleQueue, pad_to_multiple
from sepcli.inference.threads import InferencePool
from sepcli.models.speech_detector import FRAME_LENGTH, SpeechDetectorNetwork
from sepcli.models.streaming_state import StreamingState

BLOCK_SECONDS = 4
INPUT_RMS = 0.05
LEVEL_FRAMES = 48
"""The network's result depends on level, so each frame is divided by the RMS of this many recent frames."""
MAX_CREST = 4.0
"""A frame's RMS is limited to this multiple of `INPUT_RMS`."""


class SpeechDetector:
    def __init__(self, pool: InferencePool) -> None:
        self._network, self._pool = SpeechDetectorNetwork(), pool

    def detect_speech(
        self, blocks: Iterable[np.ndarray], sample_rate: int, block_seconds: int = BLOCK_SECONDS
    ) -> Blocks:
        """Map (rows, samples) blocks to (rows, frames) probabilities, for at least every frame of the input.

        All rows share the gain of the first, the mixture, so a row that holds only leakage stays quiet.
        A longer `block_seconds` is faster, and adds latency.
        """
        reader = BlockReader(blocks)
        row_count = len(reader.peek(1))
        resampler, queue = (
            Resampler(get_frame_length(sample_rate), FRAME_LENGTH, row_count),
            SampleQueue(row_count),
        )
        run = _DetectorRun(self._network)
        while (block := reader.read(block_seconds * sample_rate)).size:
            queue.put(resampler.push(block))
            if length := len(queue) - len(queue) % FRAME_LENGTH:
                # Retaining thousands of small tensors would fragment the worker thread's heap.
                yield self._pool.run_task(partial(run.process_frames, queue.take(length))).copy()
        queue.put(resampler.flush(), np.zeros((row_count, FRAME_LENGTH), np.float32))
        yield self._pool.run_task(partial(run.process_frames, pad_to_multiple(queue.samples, FRAME_LENGTH)))


class _DetectorRun:
    """The state of one stream."""

    def __init__(self, network: SpeechDetectorNetwork) -> None:
        self._network, self._state_tensors = network, list[torch.Tensor]()
        self._recent_powers = np.zeros(0)

    def process_frames(self, samples: np.ndarray) -> np.ndarray:
        powers = compute_frame_powers(samples[0].astype(np.float64), FRAME_LENGTH)
        history = np.concatenate([self._recent_powers, powers])
        self._recent_powers = history[1 - LEVEL_FRAMES :]
        sums, counts = (
            np.convolve(x, np.ones(LEVEL_FRAMES))[: len(x)] for x in (history, np.ones_like(history))
        )
        levels = np.maximum((sums / counts)[-len(powers) :], powers / MAX_CREST**2)
        gains = (INPUT_RMS / np.sqrt(levels + 1e-30)).astype(np.float32)
        frames = samples.reshape(len(samples), -1, FRAME_LENGTH) * gains[:, None]
        state = StreamingState(self._state_tensors)
        with torch.inference_mode():
            probabilities = self._network(torch.from_numpy(frames), state).numpy()
        self._state_tensors = state.next_tensors
        return probabilities
