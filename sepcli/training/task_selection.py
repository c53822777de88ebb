"""Select the task that trains a network."""

from collections.abc import Callable

import torch

from sepcli.checkpoints.format import Model
from sepcli.errors import SepcliError
from sepcli.models import get_architecture_name
from sepcli.training.embedding_tasks import AngularMarginTask, VoiceprintTask
from sepcli.training.recipe import Recipe
from sepcli.training.separation_tasks import (
    CountingSeparationTask,
    MaskMatchingTask,
    OneStageTask,
    SeparationTask,
)
from sepcli.training.tasks import Task

type TaskFactory = Callable[[Model, Recipe, torch.device], Task]


def _build_audio_visual_task(model: Model, recipe: Recipe, device: torch.device) -> Task:
    """Imported on use, so that audio-only training needs no video library."""
    from sepcli.training.audio_visual_tasks import JointTask, LipMatchingTask

    return (LipMatchingTask if recipe.train.target == "lips" else JointTask)(model, recipe, device)


WAVEFORM_TASKS: dict[str, TaskFactory] = {
    "av": _build_audio_visual_task,
    "speaker-encoder": AngularMarginTask,
    "tf-splitnet": CountingSeparationTask,
    "voiceprint": VoiceprintTask,
}
"""By architecture, for the default `train.target`. Any other architecture has `SeparationTask`."""
TARGET_TASKS: dict[str, TaskFactory] = {
    "lips": _build_audio_visual_task,
    "separator": OneStageTask,
    "refiner": OneStageTask,
    "angular-margin": AngularMarginTask,
    "irm": MaskMatchingTask,
    "ibm": MaskMatchingTask,
}


def build_task(model: Model, recipe: Recipe, device: torch.device) -> Task:
    architecture, target = get_architecture_name(model.network), recipe.train.target
    if (recipe.data.videos or target == "lips") and (
        architecture != "av" or target not in ("waveform", "lips")
    ):
        raise SepcliError(
            'data.videos needs the av architecture and the train.target "waveform" or "lips", '
            f'got {architecture} and "{target}"'
        )
    factory = TARGET_TASKS.get(target) or WAVEFORM_TASKS.get(architecture, SeparationTask)
    task = factory(model, recipe, device).to(device).train().requires_grad_(False)
    task.get_trained_module().requires_grad_()
    return task
