"""Room impulse responses (RIRs), measured and synthetic. The early part of each has unit energy."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from sepcli.audio.read import load_audio
from sepcli.data.acoustics import EARLY_SECONDS
from sepcli.data.sampling import Sampler

DIRECT_PATH_SECONDS = 0.002
ADJACENT_COUNT = 6
"""This many RIRs that are adjacent by name are taken to be positions in one room."""


def load_rirs(paths: Sequence[Path], sample_rate: int, seconds: float) -> Tensor:
    """(RIRs, samples), with the direct path at `DIRECT_PATH_SECONDS`."""
    rirs = torch.zeros(len(paths), round(seconds * sample_rate))
    for row, path in zip(rirs, paths, strict=True):
        rir = load_audio(path, sample_rate, channel=1)[0]
        start = max(int(np.abs(rir).argmax()) - round(DIRECT_PATH_SECONDS * sample_rate), 0)
        rir = rir[start : start + len(row)]
        row[: len(rir)] = torch.from_numpy(rir)
    return _normalize_early_energy(rirs, sample_rate)


def draw_rir_indices(
    rir_count: int, room_count: int, source_count: int, rng: np.random.Generator
) -> np.ndarray:
    """(room_count, source_count) indices of measured RIRs, distinct and adjacent within a row."""
    offsets = np.argsort(rng.random((room_count, max(source_count, ADJACENT_COUNT))))[:, :source_count]
    return (rng.integers(rir_count, size=(room_count, 1)) + offsets) % rir_count


def synthesize_rirs(
    room_count: int, source_count: int, sample_rate: int, seconds: float, sampler: Sampler
) -> Tensor:
    """(room_count, source_count, samples): a direct path, then reflections of growing density that decay
    in three bands. T60 is 0.15 to 0.8 s, and the direct-to-reverberant ratio -7 to 16 dB."""
    length, direct_index = round(seconds * sample_rate), round(DIRECT_PATH_SECONDS * sample_rate)
    per_room, per_source = (room_count, 1, 1), (room_count, source_count, 1)
    shape = (room_count, source_count, length)
    time = ((torch.arange(length, device=sampler.device) - direct_index) / sample_rate).clamp(min=0)
    t60 = sampler.draw_uniform(0, 1, *per_room) ** 1.5 * 0.65 + 0.15
    density = ((time / sampler.draw_uniform(0.02, 0.08, *per_room)) ** 2 + 0.02).clamp(max=1)
    reflections = sampler.draw_normal(1, *shape) * sampler.draw_bernoulli(density, *shape) / density.sqrt()
    spectra = torch.fft.rfft(reflections * (time > sampler.draw_uniform(0.001, 0.008, *per_source)))
    frequencies = torch.fft.rfftfreq(length, 1 / sample_rate, device=sampler.device)
    band_position = torch.log(frequencies.clamp(250, 6250) / 250) / math.log(5)
    tails = torch.zeros(shape, device=sampler.device)
    for band, t60_range in enumerate(((0.8, 1.3), (0.9, 1.1), (0.5, 0.9))):
        decay = (-math.log(1000) * time / (t60 * sampler.draw_uniform(*t60_range, *per_room))).exp()
        tails += torch.fft.irfft(spectra * (1 - (band_position - band).abs()).clamp(min=0), length) * decay
    direct_db = sampler.draw_uniform(-4, 13, *per_room) + sampler.draw_uniform(-3, 3, *per_source)
    rirs = tails / tails.norm(dim=-1, keepdim=True) * 10 ** (-direct_db / 20)
    rirs[..., direct_index] += 1
    return _normalize_early_energy(rirs, sample_rate)


def _normalize_early_energy(rirs: Tensor, sample_rate: int) -> Tensor:
    early = rirs[..., : round(EARLY_SECONDS * sample_rate)]
    return rirs / early.norm(dim=-1, keepdim=True).clamp(min=1e-9)
