"""Clips in device memory, from which crops are drawn with static shapes."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sepcli.data import acoustics
from sepcli.data.corpus import INT16_SCALE, NORMALIZED_RMS
from sepcli.data.sampling import Sampler
from sepcli.errors import SepcliError

EMPTY_LOG_WEIGHT = -1e9


class WaveformStore:
    """Concatenated int16 clips. `append` writes in place, so a captured CUDA graph sees new clips."""

    def __init__(self, sample_capacity: int, clip_capacity: int, device: torch.device) -> None:
        self.sampler = Sampler(device)
        self.samples = torch.empty(sample_capacity, dtype=torch.int16, device=device)
        self.offsets, self.lengths = torch.ones(2, clip_capacity, dtype=torch.long, device=device)
        self.log_weights = torch.full((clip_capacity,), EMPTY_LOG_WEIGHT, device=device)
        self.sample_count = self.clip_count = 0

    def append(self, clips: Sequence[np.ndarray], weights: np.ndarray) -> slice:
        """Add int16 `clips`, to be drawn in proportion to `weights`. Returns their indices."""
        lengths = torch.tensor([len(clip) for clip in clips])
        sample_count, clip_count = self.sample_count + int(lengths.sum()), self.clip_count + len(clips)
        if sample_count > len(self.samples) or clip_count > len(self.lengths):
            raise SepcliError(
                f"data.reserve_hours allows {len(self.samples)} samples in {len(self.lengths)} clips, "
                f"and the corpus grew to {sample_count} in {clip_count}; restart the run to load it"
            )
        indices = slice(self.clip_count, clip_count)
        self.samples[self.sample_count : sample_count].copy_(torch.from_numpy(np.concatenate(clips)))
        self.offsets[indices].copy_(lengths.cumsum(0) - lengths + self.sample_count)
        self.lengths[indices].copy_(lengths)
        self.log_weights[indices].copy_(torch.from_numpy(np.log(weights)))
        self.sample_count, self.clip_count = sample_count, clip_count
        return indices

    def draw_indices(self, *shape: int) -> Tensor:
        return self.sampler.add_gumbel_noise(self.log_weights, *shape).argmax(-1)

    def draw_crops(self, indices: Tensor, length: int) -> Tensor:
        """(*indices.shape, length) from random offsets, scaled to unit clip RMS. Clips wrap around."""
        clip_lengths = self.lengths[indices].unsqueeze(-1)
        starts = self.sampler.draw_integers(0, 1 << 40, *clip_lengths.shape)
        positions = (starts + torch.arange(length, device=starts.device)) % clip_lengths
        return self.samples[self.offsets[indices].unsqueeze(-1) + positions] * (
            1 / (NORMALIZED_RMS * INT16_SCALE)
        )

    def draw_perturbed_crops(
        self, indices: Tensor, length: int, speeds: Tensor, max_speed: float, gains_db: Tensor
    ) -> Tensor:
        """Crops played at (..., 1) `speeds`, through equalizers with (..., knots) `gains_db`."""
        crop_length = acoustics.round_up_fft_size(
            math.ceil((length + 2 * acoustics.EDGE_SAMPLES) * max_speed)
        )
        return acoustics.apply_speed_and_eq(self.draw_crops(indices, crop_length), length, speeds, gains_db)
