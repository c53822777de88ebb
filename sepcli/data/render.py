"""Render mixture specs as the files of a dataset, with the acoustics that training uses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch

from sepcli.atomic import write_atomically
from sepcli.audio.read import load_audio
from sepcli.audio.write import write_tracks
from sepcli.data import acoustics, corpus, rirs
from sepcli.data.mixture_specs import NOISE_SOURCE, MixtureSpec
from sepcli.data.rttm import SpeakerTurns, format_rttm
from sepcli.errors import SepcliError, UsageError, prefix_errors

RIR_SECONDS = 2.0
DATASET_PATTERNS = ("mix/*.wav", "mix/*.mkv", "s[0-9]/*.wav", "s[0-9][0-9]/*.wav")


@dataclass(frozen=True, kw_only=True)
class MixingConfig:
    sample_rate: int = 16000
    pad_to_longest: bool = False
    """If false, a mixture that is not a conversation is trimmed to its shortest source."""
    max_speakers: int | None = None
    """Sources with a higher number are omitted."""
    noise: Sequence[str] = ()
    snr_db: tuple[float, float] = (5.0, 25.0)
    rooms: Sequence[str] = ()
    room_probability: float = 1.0
    seed: int = 0
    video: bool = False
    """Write each mixture as a video of its sources side by side."""


def write_dataset(
    specs: Sequence[MixtureSpec], config: MixingConfig, output_directory: Path, overwrite: bool
) -> Iterator[None]:
    """Write float WAVs into `mix/`, `s1/`, `s2/`…, and conversations' turns into `rttm/`; yield per spec."""
    source_count = max(spec.speaker_count for spec in specs)
    if (config.max_speakers or 0) > source_count:
        raise SepcliError(
            f"--speakers must be at most the source count ({source_count}), got {config.max_speakers}"
        )
    if config.video and any(spec.is_conversation for spec in specs):
        raise UsageError("--video needs a CSV with a row per mixture, got one with a row per utterance")
    audio_paths = [_get_audio_paths(spec, config, output_directory) for spec in specs]
    rttm_paths = {
        spec.name: output_directory / "rttm" / f"{spec.name}.rttm" for spec in specs if spec.is_conversation
    }
    expected_paths = [*(path for paths in audio_paths for path in paths), *rttm_paths.values()]
    _check_output_directory(output_directory, expected_paths, overwrite)
    noise_paths = corpus.find_files(config.noise)
    room_rirs = rirs.load_rirs(corpus.find_files(config.rooms), config.sample_rate, RIR_SECONDS)
    load_noise = lru_cache(32)(corpus.load_normalized_audio)
    for index, (spec, (mixture_path, *reference_paths)) in enumerate(zip(specs, audio_paths, strict=True)):
        rng, speaker_count = np.random.default_rng([config.seed, index]), len(reference_paths)
        sources, turns = _render_sources(spec, speaker_count, config)
        images = targets = sources[1:]
        if len(room_rirs) and rng.spawn(1)[0].random() < config.room_probability:
            rir_indices = rirs.draw_rir_indices(len(room_rirs), 1, speaker_count, rng)[0]
            images, targets = acoustics.convolve_with_rirs(
                targets, room_rirs[rir_indices], config.sample_rate
            )
        mixture = images.sum(0) + sources[NOISE_SOURCE]
        if noise_paths:
            noise = load_noise(noise_paths[rng.integers(len(noise_paths))], config.sample_rate)
            noise = noise.take(rng.integers(len(noise)) + np.arange(len(mixture)), mode="wrap")
            mixture = mixture + acoustics.scale_to_snr(
                torch.from_numpy(noise), mixture, rng.uniform(*config.snr_db)
            )
        if spec.is_conversation:
            with write_atomically(rttm_paths[spec.name]) as temp_path:
                temp_path.write_text(format_rttm(spec.name, turns), encoding="utf-8")
        for path, target in zip(reference_paths, targets, strict=True):
            _write_wav(path, target.numpy(), config.sample_rate)
        # The mixture is written last, so that one on disk always has its references.
        if config.video:
            _write_video(mixture_path, spec, speaker_count, mixture.numpy(), config.sample_rate)
        else:
            _write_wav(mixture_path, mixture.numpy(), config.sample_rate)
        yield


def _get_audio_paths(spec: MixtureSpec, config: MixingConfig, output_directory: Path) -> list[Path]:
    """The mixture's path, then each reference's."""
    speaker_count = min(spec.speaker_count, config.max_speakers or spec.speaker_count)
    mixture_path = output_directory / "mix" / f"{spec.name}{'.mkv' if config.video else '.wav'}"
    return [
        mixture_path,
        *(output_directory / f"s{index + 1}" / f"{spec.name}.wav" for index in range(speaker_count)),
    ]


def _check_output_directory(output_directory: Path, expected_paths: Sequence[Path], overwrite: bool) -> None:
    if not overwrite and (existing := next(filter(Path.exists, expected_paths), None)):
        raise SepcliError(f"{existing} exists; --overwrite replaces it")
    found_paths = {path for pattern in DATASET_PATTERNS for path in output_directory.glob(pattern)}
    if unexpected := found_paths.difference(expected_paths):
        raise SepcliError(
            f"{min(unexpected)} is from another dataset, and would be scored with this one; choose another -o"
        )


def _render_sources(
    spec: MixtureSpec, speaker_count: int, config: MixingConfig
) -> tuple[torch.Tensor, SpeakerTurns]:
    """(1 + speakers, samples) with the spec's own noise first, and each speaker's turns."""
    sample_rate, excerpts = config.sample_rate, []
    turns: SpeakerTurns = {}
    for placement in spec.placements:
        if placement.source <= speaker_count:
            samples = load_audio(placement.path, sample_rate)[0][round(placement.offset * sample_rate) :]
            samples = samples[: round(placement.seconds * sample_rate) if placement.seconds else None]
            excerpts.append(
                (placement.source, round(placement.start * sample_rate), samples * placement.gain)
            )
            if placement.source != NOISE_SOURCE:
                interval = (placement.start, placement.start + len(samples) / sample_rate)
                turns.setdefault(f"s{placement.source}", []).append(interval)
    ends = [start + len(samples) for source, start, samples in excerpts if source != NOISE_SOURCE] or [1]
    length = max(ends) if spec.is_conversation or config.pad_to_longest else min(ends)
    sources = np.zeros((1 + speaker_count, length), np.float32)
    for source, start, samples in excerpts:
        destination = sources[source, start : start + len(samples)]
        destination += samples[: len(destination)]
    return torch.from_numpy(sources), turns


def _write_wav(path: Path, samples: np.ndarray, sample_rate: int) -> None:
    with write_atomically(path) as temp_path:
        write_tracks([samples[None]], [temp_path], sample_rate, len(samples))


def _write_video(
    path: Path, spec: MixtureSpec, speaker_count: int, mixture: np.ndarray, sample_rate: int
) -> None:
    from sepcli.video.writing import write_side_by_side

    videos = [
        (placement.path, placement.offset)
        for placement in spec.placements
        if 0 < placement.source <= speaker_count
    ]
    with write_atomically(path) as temp_path, prefix_errors(" and ".join(str(video) for video, _ in videos)):
        write_side_by_side(videos, mixture, sample_rate, temp_path)
