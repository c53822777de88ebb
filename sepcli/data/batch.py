"""A batch of training examples, and the interface of a batch source."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from sepcli.data.config import AugmentationConfig

if TYPE_CHECKING:
    from sepcli.video.faces import VisualFeatures


@dataclass(frozen=True)
class BatchSpec:
    batch_size: int
    speaker_count: int
    length: int
    """Samples per example."""
    augmentation: AugmentationConfig


@dataclass(frozen=True)
class Batch:
    mixture: Tensor
    """(batch, samples)"""
    targets: Tensor
    """(batch, speakers, samples); an absent speaker's target is all zeros."""
    levels: Tensor
    """(batch, speakers, 1): each target's RMS while that speaker talks."""
    labels: Tensor | None = None
    """(batch,): the class of the first target's speaker."""
    visual_features: "VisualFeatures | None" = None
    """With (batch, speakers) as the leading axes."""


class BatchSource:
    has_static_shapes = False
    """Whether `draw_batch` uses only the device and its generator, so that a CUDA graph can capture it."""

    def draw_batch(self, spec: BatchSpec, strength: Tensor | float, rng: np.random.Generator) -> Batch:
        """`strength`, 0 or 1, multiplies the probability of each acoustic condition."""
        raise NotImplementedError

    def load_new_data(self) -> None:
        """Load the recordings that were added to the corpus since the last call."""
