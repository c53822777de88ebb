"""Gains over time that turn fully overlapped sources into a conversation."""

import torch
from torch import Tensor

from sepcli.data.config import AugmentationConfig
from sepcli.data.sampling import Sampler

RAMP_SECONDS = (0.01, 0.1)
MIN_INTERJECTION_SECONDS = 0.3


def draw_activity_gates(
    shape: torch.Size,
    sample_rate: int,
    config: AugmentationConfig,
    strength: Tensor | float,
    sampler: Sampler,
) -> Tensor:
    """(batch, speakers, samples) gains from 0 to 1. Each example has partial overlap, turns with no
    overlap, interjections into the first speaker's turn, or full overlap."""
    batch_size, speaker_count, length = shape
    per_example, per_source = (batch_size, 1, 1), (batch_size, speaker_count, 1)
    seconds = length / sample_rate
    time = torch.linspace(0, 1, length, device=sampler.device)  # all times are fractions of the example
    slope = seconds / sampler.draw_uniform(*RAMP_SECONDS, *per_source)
    source_index = torch.arange(speaker_count, device=sampler.device)[:, None]

    def make_gate(start: Tensor, end: Tensor) -> Tensor:
        return (torch.minimum(time - start, end - time) * slope).clamp(0, 1)

    choice = sampler.draw_uniform(0, 1, *per_example)
    has_overlap = choice < config.partial * strength
    has_turns = choice < (config.partial + config.turns) * strength
    has_interjections = ~has_turns & (
        choice < (config.partial + config.turns + config.interjections) * strength
    )

    # A single speaker is shifted further, which leaves intervals with no speech.
    shift = sampler.draw_uniform(-1, 1, *per_example) * (0.35 if speaker_count > 1 else 0.8)
    overlap = sampler.draw_uniform(0, 1, 2, *per_source) ** 2 * 0.55 + 0.04
    pause = sampler.draw_uniform(0, 1, 2, *per_source) ** 2 * 0.3 / speaker_count
    extension = torch.where(has_overlap, overlap if speaker_count > 1 else 0.0, -pause)
    start = (source_index + shift) / speaker_count
    turn_start, turn_end = start - extension[0], start + 1 / speaker_count + extension[1]

    centre = sampler.draw_uniform(0.05, 0.95, *per_source)
    radius = sampler.draw_uniform(0, 1, *per_source) ** 2 * 0.25 + MIN_INTERJECTION_SECONDS / 2 / seconds
    gates = make_gate(
        torch.where(has_turns, turn_start, centre - radius), torch.where(has_turns, turn_end, centre + radius)
    )
    if speaker_count > 1:  # the first speaker continues, or pauses around the last speaker's interjection
        pause_radius = radius[:, -1:] + sampler.draw_uniform(-0.25, 0.1, *per_example)
        interrupted = 1 - make_gate(centre[:, -1:] - pause_radius, centre[:, -1:] + pause_radius)
        gates = torch.where(has_interjections & (source_index == 0), interrupted, gates)
    return torch.where(has_turns | has_interjections, gates, 1)
