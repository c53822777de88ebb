"""Mixtures and references that are already on disk."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sepcli.audio.read import load_audio
from sepcli.data import acoustics, corpus
from sepcli.data.batch import Batch, BatchSource, BatchSpec
from sepcli.data.layouts import DatasetItem, find_items
from sepcli.errors import SepcliError


def load_item(item: DatasetItem, sample_rate: int) -> Tensor:
    """(1 + speakers, samples): the mixture, then its references."""
    signals = [load_audio(path, sample_rate)[0] for path in (item.mixture, *item.references)]
    for path, signal in zip(item.references, signals[1:], strict=True):
        if len(signal) != len(signals[0]):
            raise SepcliError(
                f"{path}: expected the mixture's {len(signals[0])} samples, found {len(signal)}"
            )
    return torch.from_numpy(np.stack(signals))


def find_dataset_items(patterns: Sequence[str], reference_counts: Sequence[int]) -> list[DatasetItem]:
    """The items of each dataset that `patterns` match. Each must have a count in `reference_counts`."""
    items = [item for directory in corpus.expand_patterns(patterns) for item in find_items(directory)]
    for item in items:
        if len(item.references) not in reference_counts:
            expected = " or ".join(map(str, reference_counts))
            raise SepcliError(
                f"{item.mixture}: expected a reference count of {expected}, found {len(item.references)}"
            )
    return items


class StoredMixtures(BatchSource):
    """Random crops of stored mixtures, with no augmentation. Missing references are silent."""

    def __init__(self, items: Sequence[DatasetItem], sample_rate: int, device: torch.device) -> None:
        self.items, self.sample_rate, self.device = items, sample_rate, device

    def draw_batch(self, spec: BatchSpec, strength: Tensor | float, rng: np.random.Generator) -> Batch:
        selected_items = [
            self.items[index] for index in rng.integers(len(self.items), size=spec.batch_size).tolist()
        ]
        row_count = 1 + max(len(item.references) for item in selected_items)
        crops = []
        for item in selected_items:
            signals = load_item(item, self.sample_rate)
            signals = F.pad(signals, (0, max(spec.length - signals.shape[1], 0), 0, row_count - len(signals)))
            crops.append(
                signals.narrow(1, int(rng.integers(signals.shape[1] - spec.length + 1)), spec.length)
            )
        stacked = torch.stack(crops).to(self.device, non_blocking=True)
        return Batch(stacked[:, 0], stacked[:, 1:], acoustics.compute_rms(stacked[:, 1:]))
