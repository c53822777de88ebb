"""Dynamic mixing on the training device, with static shapes and no host synchronization."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sepcli.checkpoints.format import Model
from sepcli.data import acoustics
from sepcli.data.augmentation import AcousticAugmentation
from sepcli.data.batch import Batch, BatchSource, BatchSpec
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.data.sampling import Sampler, replace_rows
from sepcli.data.speech_store import SpeechStore
from sepcli.data.turn_taking import draw_activity_gates

LEVEL_RANGE_DB = (-38.0, -18.0)
"""The RMS of an example's first source, relative to full scale."""
MIN_CROP_RMS = 0.3
"""Relative to its clip. A crop that is mostly a pause is not amplified beyond this."""
ORIGINAL_SPEED_PROBABILITY = 0.2
SPEED_CLASS_COUNT, SPEED_CLASS_JITTER = 3, 0.015


class DynamicMixer(BatchSource):
    """Mixes single speakers, noise and rooms."""

    has_static_shapes = True

    def __init__(
        self, data: DataConfig, specs: Sequence[BatchSpec], sample_rate: int, device: torch.device
    ) -> None:
        """`specs` lists every kind of batch that will be drawn."""
        self.sample_rate, self.sampler = sample_rate, Sampler(device)
        speaker_count = max(spec.speaker_count for spec in specs)
        with_embeddings = any(spec.augmentation.alike for spec in specs)
        self.speech = SpeechStore(data, speaker_count, with_embeddings, sample_rate, device)
        self.augmentation = AcousticAugmentation(
            data, specs[0].augmentation.synthetic_rooms, speaker_count, self.speech, sample_rate, device
        )

    def load_new_data(self) -> None:
        if self.speech.data.reserve_hours:
            self.speech.load_new_speakers()

    def draw_batch(self, spec: BatchSpec, strength: Tensor | float, rng: np.random.Generator) -> Batch:
        config = spec.augmentation
        speaker_indices = self.speech.draw_speakers(
            spec.batch_size, spec.speaker_count, config.alike * strength
        )
        speeds, labels = self.draw_speeds(speaker_indices, config)
        levels = draw_levels(spec, strength, self.sampler)
        sources = self.draw_sources(speaker_indices, spec.length, speeds, levels, config)
        if config.partial or config.turns or config.interjections:
            sources = sources * draw_activity_gates(
                sources.shape, self.sample_rate, config, strength, self.sampler
            )
        return Batch(*self.augmentation.mix_sources(sources, config, strength), levels, labels)

    def draw_speeds(self, speaker_indices: Tensor, config: AugmentationConfig) -> tuple[Tensor, Tensor]:
        """(batch, speakers, 1) playback speeds, and the class of each example's first speaker."""
        shape = (*speaker_indices.shape, 1)
        is_perturbed = self.sampler.draw_bernoulli(1 - ORIGINAL_SPEED_PROBABILITY, *shape)
        speeds = 1 + self.sampler.draw_uniform(-config.speed, config.speed, *shape) * is_perturbed
        return speeds, speaker_indices[:, 0]

    def draw_sources(
        self, speaker_indices: Tensor, length: int, speeds: Tensor, levels: Tensor, config: AugmentationConfig
    ) -> Tensor:
        """(batch, speakers, length) crops at the RMS `levels`, each through a random equalizer."""
        batch_size, speaker_count = speaker_indices.shape
        gains_db = self.sampler.draw_normal(
            config.equaliser_db, batch_size, speaker_count, acoustics.EQ_KNOT_COUNT
        )
        gains_db += self.sampler.draw_normal(
            config.shared_equaliser_db, batch_size, 1, acoustics.EQ_KNOT_COUNT
        )
        gains_db *= self.sampler.draw_uniform(0, 3**0.5, batch_size, 1, 1)  # a factor with unit mean square
        gains_db -= gains_db[..., :6].mean(-1, keepdim=True)  # these knots span most of speech's power
        max_speed = 1 + config.speed + SPEED_CLASS_JITTER

        def draw_crops(speaker_indices: Tensor, speeds: Tensor, gains_db: Tensor, levels: Tensor) -> Tensor:
            crops = self.speech.draw_perturbed_crops(speaker_indices, length, speeds, max_speed, gains_db)
            return crops * (levels / acoustics.compute_rms(crops).clamp(min=MIN_CROP_RMS))

        rows = [tensor.flatten(0, 1) for tensor in (speaker_indices, speeds, gains_db, levels)]
        sources = replace_rows(
            levels.new_zeros(speaker_indices.numel(), length), levels.flatten() > 0, draw_crops, *rows
        )
        return sources.unflatten(0, speaker_indices.shape)


class SpeedClassMixer(DynamicMixer):
    """For speaker classification: each speaker at each of three speeds is a class of its own."""

    def draw_speeds(self, speaker_indices: Tensor, config: AugmentationConfig) -> tuple[Tensor, Tensor]:
        shape = (*speaker_indices.shape, 1)
        speed_classes = self.sampler.draw_integers(0, SPEED_CLASS_COUNT, *shape)
        jitter = self.sampler.draw_uniform(-SPEED_CLASS_JITTER, SPEED_CLASS_JITTER, *shape)
        labels = speaker_indices[:, 0] * SPEED_CLASS_COUNT + speed_classes[:, 0, 0]
        return 1 + (speed_classes - 1) * config.speed + jitter, labels

    def embed_classes(self, encoder: Model, seconds: int, config: AugmentationConfig) -> Tensor:
        """(classes, embedding size): `encoder` on a clean crop of each class, in the order of the labels."""
        labels = torch.arange(SPEED_CLASS_COUNT * self.speech.clip_count, device=self.sampler.device)
        speeds = 1 + (labels.unsqueeze(1) % SPEED_CLASS_COUNT - 1) * config.speed
        return self.speech.embed_speakers(
            encoder, labels // SPEED_CLASS_COUNT, seconds, speeds, 1 + config.speed
        )


def draw_levels(spec: BatchSpec, strength: Tensor | float, sampler: Sampler) -> Tensor:
    """(batch, speakers, 1) RMS levels, with 0 for an absent speaker."""
    config, speaker_count, per_example = spec.augmentation, spec.speaker_count, (spec.batch_size, 1, 1)
    source_index = torch.arange(speaker_count, device=sampler.device)[:, None]
    relative_db = torch.where(
        sampler.draw_bernoulli(config.quiet * strength, *per_example) & (source_index == speaker_count - 1),
        sampler.draw_uniform(*config.quiet_db, *per_example),
        sampler.draw_uniform(*config.level_db, spec.batch_size, speaker_count, 1),
    )
    levels = 10 ** (
        (relative_db * (source_index > 0) + sampler.draw_uniform(*LEVEL_RANGE_DB, *per_example)) / 20
    )
    present_count = torch.where(
        sampler.draw_bernoulli(config.fewer * strength, *per_example),
        sampler.draw_integers(1, max(speaker_count, 2), *per_example),
        speaker_count,
    )
    has_speech = ~sampler.draw_bernoulli(config.no_speech * strength, *per_example)
    return levels * ((source_index < present_count) & has_speech)
