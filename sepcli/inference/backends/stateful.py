"""The backend for a causal network: its state passes from block to block, so it needs no chunks."""

import copy
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sepcli.checkpoints.format import Model
from sepcli.dsp.blocks import Blocks, SampleQueue, pad_or_trim, resize_blocks
from sepcli.dsp.running import RunningGain
from sepcli.inference.options import Options
from sepcli.inference.recording import Recording
from sepcli.inference.threads import InferencePool
from sepcli.models.framed import FramedSeparator
from sepcli.models.streaming_state import StreamingState


class StatefulBackend:
    def __init__(self, model: Model, options: Options, device: torch.device, pool: InferencePool) -> None:
        self.network = copy.deepcopy(model.network.require_interface(FramedSeparator)).to(device)
        self.preserves_scale, self.device, self._pool = model.preserves_scale, device, pool
        self.block_length, _ = options.get_chunk_size(model.sample_rate)

    def separate(self, mixture: Blocks, recording: Recording, *, read_ahead: bool) -> Blocks:
        runner = StatefulRunner(self.network, self.preserves_scale, self.device)
        for block in resize_blocks(mixture, self.block_length):
            yield self._pool.run_task(partial(runner.push, block))
        yield self._pool.run_task(partial(runner.push, np.zeros(0, np.float32), is_last=True))


class StatefulRunner:
    """Runs one stream through one network, at the network's rate. Frames start `lead_samples` early."""

    def __init__(
        self, network: FramedSeparator, preserves_scale: bool, device: torch.device, lead_samples: int = 0
    ) -> None:
        self.network, self.device, self.lead_samples = network, device, lead_samples
        self.config = config = network.config
        self._state_tensors: list[Tensor] = []
        self._input = SampleQueue()
        self._input.put(np.zeros(config.padding + lead_samples, np.float32))
        self._overlap = np.zeros((config.speakers, max(config.window - config.stride, 0)), np.float32)
        self._received_count, self._emitted_count = lead_samples, -config.padding
        self._gain = None if preserves_scale else RunningGain(config.speakers)

    def push(self, block: np.ndarray, is_last: bool = False) -> np.ndarray:
        """Take (samples,) and return (speakers, samples): the output that no later frame overlaps."""
        self._received_count += len(block)
        self._input.put(block)
        if is_last:
            self._input.put(np.zeros(self.network.get_end_padding(self._received_count), np.float32))
        sample_count = max((len(self._input) - self.config.span) // self.config.hop + 1, 0) * self.config.hop
        streams = self._run_network() if sample_count else self._overlap
        if is_last:
            sample_count = self._received_count - self._emitted_count
        output, self._overlap = pad_or_trim(streams, sample_count), streams[:, sample_count:]
        padding_count = max(self.lead_samples - self._emitted_count, 0)  # the output for the leading zeros
        output, mixture = output[:, padding_count:], self._input.take(sample_count)[padding_count:]
        self._emitted_count += sample_count
        return self._gain.scale_streams(output, mixture) if self._gain and output.size else output

    def _run_network(self) -> np.ndarray:
        state = StreamingState(self._state_tensors)
        with torch.inference_mode():
            samples = torch.tensor(self._input.samples[None], device=self.device)
            streams = self.network.process_block(samples, state)[0].cpu().numpy()
        self._state_tensors = state.next_tensors
        streams[:, : self._overlap.shape[1]] += self._overlap
        return streams
