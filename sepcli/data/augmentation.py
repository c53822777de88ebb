"""Mix dry sources with reverberation, noise and a limited bandwidth, with static shapes."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from sepcli.data import acoustics, corpus, rirs, synthetic_noise
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.data.sampling import Sampler, replace_rows
from sepcli.data.waveform_store import WaveformStore

RIR_SECONDS = 0.6
ROOM_COUNT = 2048
SYNTHETIC_NOISE_SECONDS, SYNTHETIC_CLIP_COUNT = 12, 24
RECORDED_NOISE_WEIGHT, BABBLE_WEIGHT = 0.7, 0.08
SYNTHETIC_NOISE_WEIGHTS = {
    synthetic_noise.synthesize_coloured_noise: 0.13,
    synthetic_noise.synthesize_hum: 0.04,
    synthetic_noise.synthesize_tones: 0.05,
}
BABBLE_SPEAKER_COUNTS = range(7, 15)
MIN_CORPUS_SPEAKERS_FOR_BABBLE = 60
NOISE_SPEED_RANGE, NOISE_EQ_DB = (0.8, 1.2), 4.0
GATED_NOISE_PROBABILITY = 0.15
"""The fraction of noises that start or stop inside the example, as a jingle does."""


def move_to_device(values: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(values.astype(np.float32) if values.dtype == float else values)
    # A copy from pageable memory may wait for all queued kernels.
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class AcousticAugmentation:
    def __init__(
        self,
        data: DataConfig,
        synthetic_room_fraction: float,
        source_count: int,
        speech: WaveformStore | None,
        sample_rate: int,
        device: torch.device,
    ) -> None:
        """`speech` supplies babble. A room has positions for `source_count` sources."""
        self.sample_rate, self.sampler = sample_rate, Sampler(device)
        self.noises = _build_noise_store(data, speech, sample_rate, device)
        measured = rirs.load_rirs(corpus.find_files(data.rooms), sample_rate, RIR_SECONDS).to(device)
        synthetic_count = round(ROOM_COUNT * synthetic_room_fraction)
        rooms = [measured.new_zeros(0, source_count, measured.shape[1])]
        if len(measured):
            rng = np.random.default_rng(0)
            indices = rirs.draw_rir_indices(len(measured), ROOM_COUNT - synthetic_count, source_count, rng)
            rooms.append(measured[move_to_device(indices, device)])
        if synthetic_count:
            rooms.append(
                rirs.synthesize_rirs(synthetic_count, source_count, sample_rate, RIR_SECONDS, self.sampler)
            )
        self.rooms = torch.cat(rooms)

    def mix_sources(
        self, sources: Tensor, config: AugmentationConfig, strength: Tensor | float
    ) -> tuple[Tensor, Tensor]:
        """(batch, sources, samples) to the (batch, samples) mixture and its targets.

        `strength` multiplies each probability in `config`. An example with no speech always gets noise.
        """
        sampler, batch_size = self.sampler, len(sources)
        signals = torch.cat([sources.sum(1, keepdim=True), sources], 1)  # the mixture, then its targets
        if config.room and len(self.rooms):
            has_reverberation = sampler.draw_bernoulli(config.room * strength, batch_size)
            signals = replace_rows(
                signals, has_reverberation, partial(self._add_reverberation, config.dereverberate), sources
            )
        if config.noise or config.no_speech:
            is_silent = acoustics.compute_rms(signals[:, 0])[:, 0] == 0
            has_noise = sampler.draw_bernoulli(config.noise * strength, batch_size) | is_silent
            signals[:, 0] = replace_rows(
                signals[:, 0], has_noise, partial(self._add_noise, config.snr_db), signals[:, 0]
            )
        if config.telephone or config.low_pass:
            choice = sampler.draw_uniform(0, 1, batch_size)
            is_limited, is_telephone = (
                choice < (config.telephone + config.low_pass) * strength,
                choice < config.telephone,
            )
            signals = replace_rows(
                signals, is_limited, self._limit_bandwidth, signals, is_telephone.view(-1, 1, 1)
            )
        return signals[:, 0].contiguous(), signals[:, 1:]

    def _add_reverberation(self, dereverberates_targets: bool, sources: Tensor) -> Tensor:
        room_rirs = self.rooms[
            self.sampler.draw_integers(0, len(self.rooms), len(sources)), : sources.shape[1]
        ]
        reverberant, early = acoustics.convolve_with_rirs(sources, room_rirs, self.sample_rate)
        return torch.cat(
            [reverberant.sum(1, keepdim=True), early if dereverberates_targets else reverberant], 1
        )

    def _add_noise(self, snr_range_db: tuple[float, float], mixture: Tensor) -> Tensor:
        noise = self._draw_noise(*mixture.shape)
        scaled = acoustics.scale_to_snr(
            noise, mixture, self.sampler.draw_uniform(*snr_range_db, len(mixture), 1)
        )
        return torch.where(
            acoustics.compute_rms(mixture) > 0, mixture + scaled, corpus.NORMALIZED_RMS * noise
        )

    def _draw_noise(self, batch_size: int, length: int) -> Tensor:
        sampler = self.sampler
        speeds = sampler.draw_uniform(*NOISE_SPEED_RANGE, batch_size, 1)
        gains_db = sampler.draw_normal(NOISE_EQ_DB, batch_size, acoustics.EQ_KNOT_COUNT)
        indices = self.noises.draw_indices(batch_size)
        noise = self.noises.draw_perturbed_crops(indices, length, speeds, NOISE_SPEED_RANGE[1], gains_db)
        time = torch.linspace(0, 1, length, device=sampler.device)
        boundary, slope = (
            sampler.draw_uniform(0.2, 0.8, batch_size, 1),
            sampler.draw_normal(50, batch_size, 1),
        )
        gate = ((time - boundary) * slope + 0.5).clamp(0.01, 1)
        return torch.where(
            sampler.draw_bernoulli(GATED_NOISE_PROBABILITY, batch_size, 1), noise * gate, noise
        )

    def _limit_bandwidth(self, signals: Tensor, is_telephone: Tensor) -> Tensor:
        sampler, shape = self.sampler, is_telephone.shape
        low_hz = sampler.draw_uniform(150, 400, *shape) * (is_telephone & sampler.draw_bernoulli(0.6, *shape))
        edge_hz = sampler.draw_uniform(100, 600, *shape)
        stop_hz = torch.where(
            is_telephone, sampler.draw_uniform(3600, 4050, *shape), sampler.draw_uniform(4000, 7800, *shape)
        )
        return acoustics.apply_band_pass(signals, low_hz, stop_hz - edge_hz, edge_hz, self.sample_rate)


def _build_noise_store(
    data: DataConfig, speech: WaveformStore | None, sample_rate: int, device: torch.device
) -> WaveformStore:
    """Recorded noise, babble and synthetic noise. In a category, a clip's weight is sqrt(length)."""
    length, rng = SYNTHETIC_NOISE_SECONDS * sample_rate, np.random.default_rng(0)

    def normalize_clip(samples: np.ndarray) -> np.ndarray:
        return corpus.quantize_to_int16(samples * (corpus.NORMALIZED_RMS / samples.std()))

    categories = [
        ([normalize_clip(synthesize(length, sample_rate, rng)) for _ in range(SYNTHETIC_CLIP_COUNT)], weight)
        for synthesize, weight in SYNTHETIC_NOISE_WEIGHTS.items()
    ]
    if paths := corpus.find_files(data.noise):
        categories.append((corpus.decode_clips(zip(paths), sample_rate, data.cache), RECORDED_NOISE_WEIGHT))
    if speech and speech.clip_count >= MIN_CORPUS_SPEAKERS_FOR_BABBLE:
        counts = rng.choice(BABBLE_SPEAKER_COUNTS, SYNTHETIC_CLIP_COUNT).tolist()
        babbles = (speech.draw_crops(speech.draw_indices(count), length).sum(0) for count in counts)
        categories.append(([normalize_clip(babble.cpu().numpy()) for babble in babbles], BABBLE_WEIGHT))
    all_lengths = [len(clip) for clips, _ in categories for clip in clips]
    store = WaveformStore(sum(all_lengths), len(all_lengths), device)
    for clips, weight in categories:
        sqrt_lengths = np.sqrt([len(clip) for clip in clips])
        store.append(clips, weight * sqrt_lengths / sqrt_lengths.sum())
    return store
