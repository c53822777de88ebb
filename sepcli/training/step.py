"""One training step on one kind of batch: mixing, the forward and backward passes, and the update."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from sepcli.data.batch import BatchSpec
from sepcli.training.cuda_graph import CudaGraphStep, run_on_stream
from sepcli.training.optimizer import Optimizer
from sepcli.training.tasks import Task


class TrainingSteps:
    """The steps of a task, one per batch spec. On CUDA each is a graph if the task's shapes are static."""

    def __init__(self, task: Task, optimizer: Optimizer, mixed_precision: bool) -> None:
        self.task, self.optimizer = task, optimizer
        self.autocast = partial(
            torch.autocast, task.device.type, torch.bfloat16, enabled=mixed_precision, cache_enabled=False
        )
        self.rng = np.random.default_rng(0)
        self.stream = (
            torch.cuda.Stream() if task.device.type == "cuda" and task.source.has_static_shapes else None
        )
        self.captures_update = self.stream is not None and optimizer.is_capturable
        step = self._run_step_with_update if self.captures_update else self._accumulate_gradients
        self.steps: list[Callable[[], Tensor]] = [partial(step, spec) for spec in task.specs]
        if self.stream is not None:
            pool = torch.cuda.graph_pool_handle()
            self.steps = [CudaGraphStep(step, self.stream, pool) for step in self.steps]

    def compile_kernels(self) -> None:
        """Run each spec's forward and backward pass once, and discard their effects."""
        buffers = [buffer.clone() for buffer in self.task.buffers()]
        for spec in self.task.specs:
            step = partial(self._accumulate_gradients, spec)
            step() if self.stream is None else run_on_stream(step, self.stream)
        self.optimizer.gradients.zero_()
        for buffer, saved in zip(self.task.buffers(), buffers, strict=True):
            buffer.copy_(saved)

    def run_step(self, spec_index: int, learning_rate: float, rng: np.random.Generator) -> Tensor:
        """Returns the loss. `rng` determines every random draw of the step."""
        self.rng = rng
        torch.manual_seed(int(rng.integers(1 << 62)))
        self.optimizer.begin_step(learning_rate)
        loss = self.steps[spec_index]()
        if not self.captures_update:
            self.optimizer.update_weights()
        self.optimizer.end_step()
        return loss

    def _accumulate_gradients(self, spec: BatchSpec) -> Tensor:
        with torch.no_grad():
            batch = self.task.source.draw_batch(spec, self.task.augmentation_strength, self.rng)
        with self.autocast():
            loss = self.task(batch)
        (loss * self.optimizer.loss_scale).backward()
        return loss.detach()

    def _run_step_with_update(self, spec: BatchSpec) -> Tensor:
        loss = self._accumulate_gradients(spec)
        self.optimizer.update_weights()
        return loss
