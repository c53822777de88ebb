"""The backend for any audio-only network: separate overlapping chunks independently, then stitch them."""

import numpy as np
import torch
from torch import Tensor

from sepcli.checkpoints.format import Model
from sepcli.dsp.blocks import Blocks
from sepcli.dsp.chunks import split_chunks, stitch_chunks
from sepcli.inference.backends.chunk_runner import ChunkRunner
from sepcli.inference.bypass import BypassDetector
from sepcli.inference.optimize import optimize_for_inference
from sepcli.inference.options import Options
from sepcli.inference.recording import Recording
from sepcli.inference.threads import InferencePool
from sepcli.models.base import SeparatorNetwork


class ChunkedBackend:
    def __init__(
        self,
        model: Model,
        options: Options,
        device: torch.device,
        pool: InferencePool,
        stream_count: int,
        bypass: BypassDetector | None = None,
    ) -> None:
        self.bypass = bypass
        network = model.network.require_interface(SeparatorNetwork)
        optimized = optimize_for_inference(network, device, options.precision)

        def separate_batch(mixture: Tensor) -> Tensor:
            with optimized.autocast():
                return optimized.network.separate(mixture, stream_count)

        self.runner = ChunkRunner(separate_batch, model, stream_count, device, pool)
        self.chunk_length, self.overlap = options.get_chunk_size(model.sample_rate)

    def separate(self, mixture: Blocks, recording: Recording, *, read_ahead: bool) -> Blocks:
        bypass, seconds = self.bypass, recording.source.duration_seconds
        if bypass and seconds is not None and seconds < bypass.config.short_clip_seconds:
            bypass = None
        jobs = (
            (chunk, [] if bypass and bypass.can_bypass(chunk) else [(chunk,)])
            for chunk in split_chunks(mixture, self.chunk_length, self.overlap)
        )
        silent_rows = (0, self.runner.stream_count - 1), (0, 0)
        streams = (
            outputs[0] if outputs else np.pad(chunk[None], silent_rows)
            for chunk, outputs in self.runner.run_jobs(jobs, read_ahead)
        )
        return stitch_chunks(streams, self.overlap)
