"""Low-latency resampling for streaming. soxr uses large FFTs, with a latency of 35 to 115 ms."""

import math

import numpy as np

from sepcli.dsp.blocks import SampleQueue

FILTER_HALF_WIDTH = 24
"""In samples at the lower of the two rates. This is also the latency."""
CUTOFF, KAISER_BETA = 0.92, 8.0
MAX_PHASES = 1024


class StreamingResampler:
    """A polyphase windowed-sinc filter with the interface of `Resampler`."""

    def __init__(self, input_rate: int, output_rate: int, *leading_shape: int) -> None:
        self.input_rate, self.output_rate = input_rate, output_rate
        decimation = max(input_rate / output_rate, 1)
        self.half_width = math.ceil(FILTER_HALF_WIDTH * decimation)
        self.latency_samples = self.half_width * output_rate // input_rate
        """At `output_rate`."""
        phase_count = min(output_rate // math.gcd(input_rate, output_rate), MAX_PHASES)
        phases = np.arange(phase_count)[:, None] / phase_count
        distances = np.arange(1 - self.half_width, self.half_width + 1) - phases
        window = np.i0(KAISER_BETA * np.sqrt(1 - (distances / self.half_width) ** 2))
        taps = np.sinc(CUTOFF * distances / decimation) * window
        self.taps = (taps / taps.sum(1, keepdims=True)).astype(np.float32)
        self.queue = SampleQueue(*leading_shape)
        self.queue.put(np.zeros((*leading_shape, self.half_width - 1), np.float32))
        self.consumed_count = self.output_count = 0

    def push(self, block: np.ndarray) -> np.ndarray:
        self.queue.put(block)
        window_count = self.consumed_count + len(self.queue) - 2 * self.half_width + 1
        end = -(-window_count * self.output_rate // self.input_rate)
        if end <= self.output_count:
            return block[..., :0]
        indices, remainders = np.divmod(np.arange(self.output_count, end) * self.input_rate, self.output_rate)
        windows = np.lib.stride_tricks.sliding_window_view(self.queue.samples, 2 * self.half_width, -1)
        taps = self.taps[remainders * len(self.taps) // self.output_rate]
        output = np.einsum("...nk,nk->...n", windows[..., indices - self.consumed_count, :], taps)
        self.output_count = end
        consumed = self.queue.take(end * self.input_rate // self.output_rate - self.consumed_count)
        self.consumed_count += consumed.shape[-1]
        return output

    def flush(self) -> np.ndarray:
        return self.push(np.zeros((*self.queue.samples.shape[:-1], self.half_width), np.float32))
