"""The training loop, for one process or for many under `torchrun`."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from sepcli.checkpoints import registry
from sepcli.checkpoints.format import save_weights
from sepcli.errors import SepcliError
from sepcli.inference.device import has_bfloat16, select_device
from sepcli.machine import reuse_freed_memory
from sepcli.training.recipe import Recipe
from sepcli.training.run import CHECKPOINT_NAME, WEIGHTS_NAME, TrainingRun
from sepcli.training.step import TrainingSteps

CORPUS_POLL_SECONDS = 10
RECOMPILE_LIMIT = 64
"""A compiled layer has a version per batch spec and per position in the network."""

type CurveRow = dict[str, Any]


def train_recipe(
    recipe: Recipe,
    run_directory: Path,
    device_name: str = "auto",
    on_step: Callable[[float], None] = lambda progress: None,
    on_save: Callable[[CurveRow], None] = lambda row: None,
) -> None:
    """Run each of `recipe.stages` in `run_directory/stage-N`, then `recipe` itself. All of them resume."""
    reuse_freed_memory()
    stages = () if (run_directory / CHECKPOINT_NAME).exists() else recipe.stages
    stage_directories = [run_directory / f"stage-{index + 1}" for index in range(len(recipe.stages))]
    directories = [*stage_directories[: len(stages)], run_directory]
    with _join_process_group(select_device(device_name, is_training=True)) as device:
        previous_weights = None
        for stage, directory in zip((*stages, recipe), directories, strict=True):
            trainer = Trainer(TrainingRun(stage, directory, device, previous_weights))
            trainer.train(on_step, on_save)
            previous_weights = trainer.run.weights_path
            del trainer  # frees the corpus before the next stage loads it
            if dist.is_initialized():
                dist.barrier()
        if recipe.stages and recipe.average_with_stage and not (dist.is_initialized() and dist.get_rank()):
            _average_weights(
                run_directory / WEIGHTS_NAME, stage_directories[recipe.average_with_stage - 1] / WEIGHTS_NAME
            )


def _average_weights(path: Path, other_path: Path) -> None:
    """Replace the parameters in `path` by their mean with those in `other_path`."""
    model, other_model = registry.load_model(path), registry.load_model(other_path)
    if model.network.config != other_model.network.config:
        raise SepcliError(
            f"average_with_stage needs equal models: {path} has {model.network.config}, "
            f"and {other_path} has {other_model.network.config}"
        )
    for parameter, other in zip(model.network.parameters(), other_model.network.parameters(), strict=True):
        parameter.detach().lerp_(other, 0.5)
    save_weights(model, path)


class Trainer:
    """Trains one stage. Compilation happens on construction, and does not count against the budget."""

    def __init__(self, run: TrainingRun) -> None:
        self.run, self.config = run, run.recipe.train
        self.rank, self.world_size = (
            (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        )
        mixed_precision = self.config.mixed_precision and has_bfloat16(run.task.device)
        if run.task.device.type == "cuda":
            torch.backends.cudnn.benchmark = run.task.source.has_static_shapes
            torch.backends.cuda.matmul.allow_tf32 = mixed_precision
        self.steps = TrainingSteps(run.task, run.optimizer, mixed_precision)
        if self.config.compile and self.get_progress() < 1:
            torch._dynamo.config.recompile_limit = RECOMPILE_LIMIT
            for module in run.task.get_compilable_modules():
                module.compile(dynamic=False)
            self.steps.compile_kernels()

    def get_progress(self) -> float:
        progress, config = self.run.progress, self.config
        return min(
            progress.step / config.steps if config.steps else progress.seconds / (60 * config.minutes), 1
        )

    def train(self, on_step: Callable[[float], None], on_save: Callable[[CurveRow], None]) -> None:
        progress, losses = self.run.progress, []
        saved_at = scored_at = polled_at = progress.seconds
        start_time, cpu_start_time = (
            time.monotonic() - progress.seconds,
            time.process_time() - progress.cpu_seconds,
        )
        while self.get_progress() < 1:
            learning_rate = self.run.optimizer.compute_learning_rate(progress.step, self.get_progress())
            losses.append(self._run_step(learning_rate))
            progress.cpu_seconds = time.process_time() - cpu_start_time
            progress.seconds = _broadcast_from_first_rank(time.monotonic() - start_time)
            if progress.seconds - polled_at >= CORPUS_POLL_SECONDS:
                self.run.task.source.load_new_data()
                polled_at = progress.seconds
            if self.rank > 0:
                losses.clear()
                continue
            on_step(self.get_progress())
            is_done = self.get_progress() >= 1
            if is_done or progress.seconds - saved_at >= 60 * self.config.save_minutes:
                with_dev = is_done or progress.seconds - scored_at >= 60 * self.config.dev_minutes
                on_save(self._save_checkpoint(learning_rate, torch.stack(losses), with_dev))
                saved_at, scored_at = progress.seconds, progress.seconds if with_dev else scored_at
                losses.clear()

    def _run_step(self, learning_rate: float) -> torch.Tensor:
        task, progress = self.run.task, self.run.progress
        rng = np.random.default_rng([self.config.seed, self.rank, progress.step])
        is_augmented = progress.step >= self.run.recipe.conditions.plain_steps
        spec_index = int(rng.choice(len(task.specs), p=task.spec_probabilities)) if is_augmented else 0
        task.begin_step(is_augmented, self.get_progress())
        loss = self.steps.run_step(spec_index, learning_rate, rng)
        self.run.update_ema()
        spec = task.specs[spec_index]
        progress.step += 1
        progress.audio_seconds += spec.batch_size * spec.length / task.sample_rate * self.world_size
        return loss

    def _save_checkpoint(self, learning_rate: float, losses: torch.Tensor, with_dev: bool) -> CurveRow:
        run, progress = self.run, self.run.progress
        run.copy_buffers_to_ema()
        dev_score = None
        if with_dev and run.task.dev_examples:
            with torch.no_grad(), self.steps.autocast(), torch.backends.cudnn.flags(enabled=True):
                dev_score = round(run.task.compute_dev_score(run.ema), 3)
        row = {
            "step": progress.step,
            "minutes": round(progress.seconds / 60, 2),
            "cpu_minutes": round(progress.cpu_seconds / 60, 2),
            "audio_hours": round(progress.audio_seconds / 3600, 3),
            "learning_rate": float(f"{learning_rate:.3g}"),
            "loss": round(float(losses.nanmean()), 3),
            "skipped_steps": int(run.optimizer.skipped_step_count),
            **run.task.get_curve_columns(),
            run.task.dev_metric: dev_score,
        }
        run.curve.append(row)
        run.save_checkpoint()
        return row


@contextmanager
def _join_process_group(device: torch.device) -> Iterator[torch.device]:
    """Under `torchrun`, join the other processes and select this one's GPU."""
    if "WORLD_SIZE" not in os.environ:
        yield device
        return
    if device.type == "cuda":
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        yield device
    finally:
        dist.destroy_process_group()


def _broadcast_from_first_rank(seconds: float) -> float:
    """The first process's elapsed time, so that all follow one schedule and stop at one step."""
    if not dist.is_initialized():
        return seconds
    shared = torch.tensor(seconds, dtype=torch.float64)
    dist.broadcast(shared, src=0)
    return float(shared)
