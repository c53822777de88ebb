"""The interface of a training task: its batches, its loss and its dev score."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from sepcli.checkpoints.format import Model
from sepcli.data.batch import BatchSource, BatchSpec
from sepcli.errors import SepcliError
from sepcli.models.base import Network
from sepcli.training.recipe import Recipe

MAX_DEV_ITEMS = 200
MAX_DEV_SECONDS = 20


class Task(nn.Module):
    """Calling a task on a batch gives the loss."""

    network: Network
    dev_metric: str
    """The name of the dev score's column in the curve."""
    dev_examples: Sequence[object]
    source: BatchSource
    augmentation_strength: Tensor

    def __init__(
        self, model: Model, recipe: Recipe, device: torch.device, speaker_counts: Sequence[int]
    ) -> None:
        """`speaker_counts` holds the valid numbers of sources per example; the default is the largest."""
        super().__init__()
        self.network = model.network
        self.sample_rate, self.device = model.sample_rate, device
        self.register_buffer("augmentation_strength", torch.zeros(()), persistent=False)
        config, conditions = recipe.train, recipe.conditions
        speaker_count = config.speakers or speaker_counts[-1]
        self.specs = [
            BatchSpec(config.batch, speaker_count, round(config.seconds * model.sample_rate), conditions)
        ]
        self.specs += [
            BatchSpec(
                variant.batch or config.batch,
                variant.speakers or speaker_count,
                round((variant.seconds or config.seconds) * model.sample_rate),
                variant.override_conditions(conditions),
            )
            for variant in config.variants
        ]
        probabilities = [variant.probability for variant in config.variants]
        self.spec_probabilities = [max(1 - sum(probabilities), 0), *probabilities]
        for spec in self.specs:
            if spec.speaker_count not in speaker_counts:
                expected = " or ".join(map(str, speaker_counts))
                raise SepcliError(
                    f"train.speakers must be {expected} for this model, got {spec.speaker_count}"
                )

    def get_trained_module(self) -> nn.Module:
        return self

    def get_row_sparse_parameters(self) -> list[nn.Parameter]:
        """The matrices with a row per class, of which a batch contains only a few."""
        return []

    def get_compilable_modules(self) -> list[nn.Module]:
        """Modules of one class and shape share compiled code, which shortens compilation."""
        return []

    def initialize_parameters(self, is_pretrained: bool) -> None:
        """Initialize the task's own parameters for a new run, whose network may have trained weights."""

    def begin_step(self, is_augmented: bool, progress: float) -> None:
        """Write the step's scalar inputs to the device, outside any CUDA graph."""
        self.augmentation_strength.fill_(1.0 if is_augmented else 0.0)

    def compute_dev_score(self, network: Network) -> float:
        raise NotImplementedError

    def get_curve_columns(self) -> dict[str, float]:
        return {}

    def is_scale_preserved(self, network: Network) -> bool:
        """Whether each output of `network` has its source's level in the mixture."""
        return False


def subsample_dev_items[T](items: Sequence[T]) -> Sequence[T]:
    """At most `MAX_DEV_ITEMS`, evenly spaced."""
    return items[:: max(-(-len(items) // MAX_DEV_ITEMS), 1)]
