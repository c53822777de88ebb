"""A training step as one CUDA graph. Launched one by one, its small kernels would leave the GPU idle."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

WARMUP_ITERATIONS = 2
"""FFT plans, workspaces and optimizer state must exist before the capture."""


class CudaGraphStep:
    """Calls `step` eagerly for `WARMUP_ITERATIONS` calls, then captures it and replays the graph.

    `step` must have static shapes, and take all its inputs from device memory and the default generator.
    """

    def __init__(self, step: Callable[[], Tensor], stream: torch.cuda.Stream, pool: Any = None) -> None:
        """All steps on one network share `stream`, on which autograd accumulates, and the memory `pool`."""
        self.step, self.stream, self.pool = step, stream, pool
        self.graph: torch.cuda.CUDAGraph | None = None
        self.call_count = 0

    def __call__(self) -> Tensor:
        self.call_count += 1
        if self.call_count <= WARMUP_ITERATIONS:
            return run_on_stream(self.step, self.stream)
        if self.graph is None:
            self.graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(
                self.graph, self.pool, stream=self.stream, capture_error_mode="thread_local"
            ):
                self.output = self.step()
        self.graph.replay()
        return self.output.clone()


def run_on_stream(step: Callable[[], Tensor], stream: torch.cuda.Stream) -> Tensor:
    """Run `step` on `stream`, after and before all other work on the device."""
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        output = step()
    torch.cuda.synchronize()
    return output
