"""The state of a training run, and its checkpoint."""

import copy
import pickle
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from sepcli.atomic import remove_stale_temp_files, write_atomically
from sepcli.checkpoints.format import Model, save_weights
from sepcli.errors import SepcliError
from sepcli.models import build_network, get_architecture_name
from sepcli.tables import write_table
from sepcli.training.initial_model import build_initial_model
from sepcli.training.optimizer import Optimizer
from sepcli.training.recipe import Recipe
from sepcli.training.task_selection import build_task

CHECKPOINT_VERSION = 1
CHECKPOINT_NAME, WEIGHTS_NAME = "checkpoint.pt", "weights.safetensors"
CUDA_LOSS_SCALE = 128.0
"""Under autocast cuDNN runs an LSTM in float16, in which unscaled gradients would underflow."""


@dataclass
class TrainingProgress:
    step: int = 0
    seconds: float = 0.0
    cpu_seconds: float = 0.0
    audio_seconds: float = 0.0


class TrainingRun:
    """Resumes from the checkpoint in `directory`, or starts from `previous_weights` or the recipe."""

    def __init__(
        self, recipe: Recipe, directory: Path, device: torch.device, previous_weights: Path | None = None
    ) -> None:
        self.recipe, self.directory = recipe, directory
        self.checkpoint_path, self.weights_path = directory / CHECKPOINT_NAME, directory / WEIGHTS_NAME
        remove_stale_temp_files(directory)
        torch.manual_seed(recipe.train.seed)
        self.settings = {
            "model": recipe.model,
            "rate": recipe.rate,
            "optimiser": recipe.train.optimiser,
            "start_from": recipe.start_from,
            "refiner_from": recipe.refiner_from,
        }
        checkpoint = self._read_checkpoint() if self.checkpoint_path.exists() else None
        if checkpoint:
            model = Model(build_network(checkpoint["architecture"], checkpoint["config"]), checkpoint["rate"])
        elif self.weights_path.exists():
            raise SepcliError(
                f"{self.weights_path}: already exists, with no checkpoint to resume; choose another -o"
            )
        else:
            model = build_initial_model(recipe, previous_weights or recipe.start_from)
        self.task = build_task(model, recipe, device)
        if not checkpoint:
            self.task.initialize_parameters(is_pretrained=bool(previous_weights or recipe.start_from))
        self.ema = copy.deepcopy(self.task.network).to(device).eval().requires_grad_(False)
        self._parameter_lists: tuple[list[torch.Tensor], list[torch.Tensor]] = (
            list(self.ema.parameters()),
            list(self.task.network.parameters()),
        )
        loss_scale = CUDA_LOSS_SCALE if device.type == "cuda" else 1.0
        self.optimizer = Optimizer(
            self.task.get_trained_module(), recipe.train, loss_scale, self.task.get_row_sparse_parameters()
        )
        self.progress = TrainingProgress()
        self.curve: list[dict[str, Any]] = []
        if checkpoint:
            self._restore_state(checkpoint)

    @torch.no_grad()
    def update_ema(self) -> None:
        decay = min(self.recipe.train.average, self.progress.step / (self.progress.step + 10))
        torch._foreach_lerp_(*self._parameter_lists, 1 - decay)

    def copy_buffers_to_ema(self) -> None:
        for target, source in zip(self.ema.buffers(), self.task.network.buffers(), strict=True):
            target.copy_(source)

    def save_checkpoint(self) -> None:
        state = {
            "format": CHECKPOINT_VERSION,
            "settings": self.settings,
            "architecture": get_architecture_name(self.ema),
            "config": asdict(self.ema.config),
            "rate": self.task.sample_rate,
            "task": self.task.state_dict(),
            "average": self.ema.state_dict(),
            "optimisers": [optimizer.state_dict() for optimizer in self.optimizer.torch_optimizers],
            "skipped": int(self.optimizer.skipped_step_count),
            "clock": asdict(self.progress),
            "curve": self.curve,
        }
        with write_atomically(self.checkpoint_path) as temp_path, temp_path.open("wb") as file:
            torch.save(state, file)
        self._write_weights_and_curve()

    def _write_weights_and_curve(self) -> None:
        preserves_scale = self.task.is_scale_preserved(self.ema)
        save_weights(Model(self.ema, self.task.sample_rate, preserves_scale), self.weights_path)
        write_table(self.directory / "curve.csv", self.curve)

    def _read_checkpoint(self) -> dict[str, Any]:
        path = self.checkpoint_path
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            version, settings = checkpoint["format"], checkpoint["settings"]
        except (pickle.UnpicklingError, RuntimeError, EOFError, KeyError, OSError) as error:
            raise SepcliError(f"{path}: damaged, or not a sepcli checkpoint") from error
        if version > CHECKPOINT_VERSION:
            raise SepcliError(
                f"{path}: expected format {CHECKPOINT_VERSION}, found {version}; upgrade sepcli"
            )
        for key, value in self.settings.items():
            if settings.get(key) != value:
                raise SepcliError(
                    f"{path}: trained with another {key}: expected {value}, found {settings.get(key)}; "
                    "choose another -o"
                )
        return checkpoint

    def _restore_state(self, checkpoint: dict[str, Any]) -> None:
        try:
            self.task.load_state_dict(checkpoint["task"])
        except RuntimeError as error:
            hint = "the corpus's speakers or train.target changed; use start_from and another -o"
            raise SepcliError(f"{self.checkpoint_path}: {hint}") from error
        self.ema.load_state_dict(checkpoint["average"])
        for optimizer, state in zip(self.optimizer.torch_optimizers, checkpoint["optimisers"], strict=True):
            optimizer.load_state_dict(state)
        self.optimizer.skipped_step_count += checkpoint["skipped"]
        self.progress, self.curve = TrainingProgress(**checkpoint["clock"]), checkpoint["curve"]
        self._write_weights_and_curve()  # the process may have been killed between the checkpoint and these
