"""The speakers of a corpus in device memory, and random draws of them."""

from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sepcli.checkpoints import registry
from sepcli.checkpoints.format import Model
from sepcli.data import acoustics, corpus
from sepcli.data.config import DataConfig
from sepcli.data.waveform_store import WaveformStore
from sepcli.models.base import EmbeddingNetwork

RESERVED_SPEAKERS_PER_HOUR = 400
EMBEDDING_SECONDS, EMBEDDING_BATCH_SIZE = 4, 32
SIMILARITY_SCALE = 30.0
"""Multiplies the cosine to an example's first speaker, which is added to the other speakers' log weights."""
GROUP_LOG_WEIGHT = 100.0
"""Added to the log weights of a speaker group's members, in the examples that are drawn from it."""


class SpeechStore(WaveformStore):
    """One clip per speaker."""

    def __init__(
        self,
        data: DataConfig,
        min_speaker_count: int,
        with_embeddings: bool,
        sample_rate: int,
        device: torch.device,
    ) -> None:
        self.data, self.sample_rate = data, sample_rate
        self.directories = set(corpus.expand_patterns(data.speech))
        speaker_files = corpus.find_speakers(data.speech, min_speaker_count)
        clips = corpus.decode_clips(speaker_files.values(), sample_rate, data.cache)
        capacity = len(clips) + round(data.reserve_hours * RESERVED_SPEAKERS_PER_HOUR)
        super().__init__(
            sum(map(len, clips)) + round(data.reserve_hours * 3600 * sample_rate), capacity, device
        )
        self.names: list[str] = []
        # The last row is for the examples that are drawn from no group.
        self.group_members = torch.zeros(len(data.speaker_groups) + 1, capacity, device=device)
        self.group_boundaries = torch.tensor([*data.speaker_groups.values()], device=device).cumsum(0)
        self.encoder = registry.load_model(registry.SPEAKER_ENCODER) if with_embeddings else None
        self.embeddings = torch.zeros(capacity, 0, device=device)
        self._add_speakers(list(speaker_files), clips)

    def load_new_speakers(self) -> None:
        """Add the unknown speakers of each directory that has started to match `data.speech`."""
        directories: set[Path] = set(corpus.expand_patterns(self.data.speech)) - self.directories
        self.directories |= directories
        speaker_files = corpus.group_by_speaker(sorted(directories))
        if names := sorted(speaker_files.keys() - self.names):
            groups = [speaker_files[name] for name in names]
            self._add_speakers(names, corpus.decode_clips(groups, self.sample_rate, self.data.cache))

    def draw_speakers(
        self, batch_size: int, speaker_count: int, similar_probability: Tensor | float
    ) -> Tensor:
        """(batch_size, speaker_count) indices, distinct within a row."""
        keys = self.sampler.add_gumbel_noise(self.log_weights, batch_size)
        groups = (self.sampler.draw_uniform(0, 1, batch_size, 1) >= self.group_boundaries).sum(1)
        keys = keys + GROUP_LOG_WEIGHT * self.group_members[groups]
        if self.encoder:
            cosines = self.embeddings[keys.argmax(1)] @ self.embeddings.T
            keys = keys + SIMILARITY_SCALE * cosines * self.sampler.draw_bernoulli(
                similar_probability, batch_size, 1
            )
        return keys.topk(speaker_count, 1).indices

    def embed_speakers(
        self, encoder: Model, speaker_indices: Tensor, seconds: int, speeds: Tensor, max_speed: float
    ) -> Tensor:
        """(speakers, embedding size): `encoder` on a clean crop of each, played at (speakers, 1) `speeds`."""
        rate_ratio = self.sample_rate / encoder.sample_rate
        network = encoder.network.require_interface(EmbeddingNetwork).to(speeds.device).eval()
        length, gains_db = seconds * encoder.sample_rate, speeds.new_zeros(acoustics.EQ_KNOT_COUNT)
        batches = zip(
            speaker_indices.split(EMBEDDING_BATCH_SIZE), speeds.split(EMBEDDING_BATCH_SIZE), strict=True
        )
        crops = (
            self.draw_perturbed_crops(
                indices, length, rate_ratio * batch_speeds, rate_ratio * max_speed, gains_db
            )
            for indices, batch_speeds in batches
        )
        return torch.cat([network.embed_batch(batch) for batch in crops])

    def _add_speakers(self, names: list[str], clips: list[np.ndarray]) -> None:
        indices = self.append(clips, np.array([len(clip) for clip in clips]) ** self.data.length_exponent)
        self.names += names
        for members, pattern in zip(self.group_members, self.data.speaker_groups, strict=False):
            members[indices].copy_(torch.tensor([fnmatchcase(name, pattern) for name in names]))
        if self.encoder:
            speaker_indices = torch.arange(indices.start, indices.stop, device=self.sampler.device)
            speeds = torch.ones(len(speaker_indices), 1, device=self.sampler.device)
            embeddings = self.embed_speakers(self.encoder, speaker_indices, EMBEDDING_SECONDS, speeds, 1)
            if not indices.start:
                self.embeddings = embeddings.new_zeros(len(self.lengths), embeddings.shape[1])
            self.embeddings[indices] = embeddings
