"""The streaming API: push a block of samples, get the separated samples that are complete."""

from pathlib import Path

import numpy as np
import torch

from sepcli.audio.source import check_limits, wrap_array
from sepcli.checkpoints import registry
from sepcli.dsp.bandwidth import BandwidthExtender, limit_attenuation
from sepcli.dsp.blocks import SampleQueue
from sepcli.dsp.running import RunningDcFilter
from sepcli.errors import SepcliError, UsageError
from sepcli.inference.backends.stateful import StatefulRunner
from sepcli.inference.options import check_max_attenuation
from sepcli.inference.threads import run_isolated
from sepcli.models.framed import FramedSeparator


class Streamer:
    """Separates or denoises one mono stream with a causal model, on the CPU.

    >>> streamer = Streamer(rate=16000)
    >>> tracks = streamer.push(block)  # (speakers, samples), slightly behind the input
    >>> rest = streamer.flush()  # the total output is now as long as the input
    """

    def __init__(
        self,
        model: str | Path = "conv-tasnet-causal",
        *,
        rate: int,
        raw: bool = False,
        max_attenuation: float | None = None,
        model_rate: int | None = None,
    ) -> None:
        check_limits(rate, 1)
        self.model = run_isolated(lambda: registry.load_model(model, model_rate))
        if not self.model.capabilities.is_causal:
            causal_names = ", ".join(registry.list_causal_models())
            raise SepcliError(f"streaming needs a causal model ({causal_names}), got {model}")
        network = self.model.network.require_interface(FramedSeparator)
        self._network = run_isolated(lambda: network.copy_for_inference(torch.device("cpu"), torch.float32))
        self.speakers = self._network.config.speakers
        check_max_attenuation(max_attenuation, self.speakers)
        self.rate, self.raw, self.max_attenuation = rate, raw, max_attenuation
        # Frames end where the resampler's output blocks do; otherwise each would wait for the next block.
        self._lead_samples = self._create_extender().downsampling_latency % self._network.hop
        self._reset_state()

    def push(self, block: np.ndarray) -> np.ndarray:
        """Take mono samples and return float32 (speakers, samples)."""
        block = np.asarray(block)
        if block.ndim != 1:
            raise SepcliError(f"block must be mono samples with 1 axis, got shape {block.shape}")
        if not len(block):
            return np.zeros((self.speakers, 0), np.float32)
        parts = list(wrap_array(block, self.rate).read_blocks())  # validates all before the state changes
        return np.hstack([self._process_block(part[0], is_last=False) for part in parts])

    def flush(self) -> np.ndarray:
        """End the stream and return its last samples. The next `push` starts a new stream."""
        remainder = self._process_block(np.zeros(0, np.float32), is_last=True)
        self._reset_state()
        return remainder

    def delay(self, block: int) -> float:
        """Return the maximum algorithmic latency in seconds, for blocks of `block` samples.

        It includes filling the block, the model's window and the resamplers, but no computing time.
        """
        if not isinstance(block, int | np.integer) or block < 1:
            raise UsageError(f"block must be a positive integer sample count, got {block}")
        config, extender = self._network.config, self._create_extender()
        padding = config.padding + self._lead_samples
        input_count = output_count = max_backlog = 0
        for _ in range(max(3 * self.rate // block, 3)):
            input_count += len(extender.downsample(np.zeros(block, np.float32)))
            frame_count = (input_count + padding - config.span) // config.hop + 1
            ready_count = max(frame_count * config.hop - padding, 0)
            extender.extend_bandwidth(np.zeros((self.speakers, ready_count - output_count), np.float32))
            output_count, max_backlog = ready_count, max(max_backlog, extender.pending_sample_count)
        return (block + max_backlog) / self.rate

    def _create_extender(self) -> BandwidthExtender:
        return BandwidthExtender(
            self.rate,
            self.model.sample_rate,
            self.speakers,
            restores_high_band=not self.raw,
            is_streaming=True,
        )

    def _reset_state(self) -> None:
        self._runner = StatefulRunner(
            self._network, self.model.preserves_scale, torch.device("cpu"), self._lead_samples
        )
        self._dc_filter = RunningDcFilter(self.rate)
        self._extender, self._mixture = self._create_extender(), SampleQueue()

    def _process_block(self, block: np.ndarray, is_last: bool) -> np.ndarray:
        self._mixture.put(block)
        if not self.raw:
            block = self._dc_filter.remove_offset(block)
        streams = self._runner.push(self._extender.downsample(block, is_last), is_last)
        tracks = self._extender.extend_bandwidth(streams, is_last)
        return limit_attenuation(tracks, self._mixture.take(tracks.shape[1]), self.max_attenuation)
