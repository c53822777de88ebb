"""Training examples with faces."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from sepcli.data import acoustics, corpus
from sepcli.data.augmentation import AcousticAugmentation, move_to_device
from sepcli.data.batch import Batch, BatchSource, BatchSpec
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.data.mixer import MIN_CROP_RMS, DynamicMixer, draw_levels
from sepcli.data.sampling import Sampler
from sepcli.data.video_augmentation import augment_video
from sepcli.data.video_clips import VideoClip, get_cache_directory, load_clips
from sepcli.dsp.blocks import pad_or_trim
from sepcli.errors import SepcliError
from sepcli.models.audio_visual import HOP, SAMPLES_PER_VIDEO_FRAME
from sepcli.models.configs import AUDIO_VISUAL_SAMPLE_RATE
from sepcli.video.faces import VisualFeatures, make_invisible_features

SILENT_FACE_FRAMES = 8
LOW_FRAME_RATE_PROBABILITY = 0.1
SYNC_JITTER_FRAMES = 0.6


class AudioVisualMixer(BatchSource):
    """Mixes speakers on video with each other, with themselves, and with speakers that have no face."""

    def __init__(self, data: DataConfig, specs: Sequence[BatchSpec], device: torch.device) -> None:
        self.device, self.sampler = device, Sampler(device)
        self.speaker_clips = _load_speaker_clips(data)
        weights = np.sqrt([sum(clip.frame_count for clip in clips) for clips in self.speaker_clips])
        self.speaker_probabilities = weights / weights.sum()
        self.audio_mixer = (
            DynamicMixer(data, specs, AUDIO_VISUAL_SAMPLE_RATE, device) if data.speech else None
        )
        self.augmentation = (
            self.audio_mixer.augmentation
            if self.audio_mixer
            else AcousticAugmentation(
                data, specs[0].augmentation.synthetic_rooms, 2, None, AUDIO_VISUAL_SAMPLE_RATE, device
            )
        )

    def draw_batch(self, spec: BatchSpec, strength: Tensor | float, rng: np.random.Generator) -> Batch:
        config, length = spec.augmentation, spec.length
        frame_count = -(-(length + HOP) // SAMPLES_PER_VIDEO_FRAME)
        levels = rng.permuted(draw_levels(spec, strength, self.sampler).cpu().numpy(), axis=1)
        sources, faces = torch.zeros(spec.batch_size, 2, length, device=self.device), []
        for example_sources, example_levels in zip(sources, levels, strict=True):
            speaker_indices = rng.choice(len(self.speaker_clips), 2, p=self.speaker_probabilities)
            speeds = 1 + rng.uniform(-config.speed, config.speed, 2)
            if rng.random() < config.same_speaker:
                speaker_indices[1], speeds[1] = speaker_indices[0], speeds[0]
            for source, level, speaker_index, speed in zip(
                example_sources, example_levels, speaker_indices, speeds, strict=True
            ):
                is_off_screen = rng.random() < config.hidden
                if is_off_screen and self.audio_mixer and rng.random() < config.from_speech:
                    source.copy_(_draw_audio_only_source(self.audio_mixer, length, config))
                    faces.append(make_invisible_features(frame_count))
                    continue
                clips = self.speaker_clips[speaker_index]
                clip = clips[rng.integers(len(clips))]
                samples, features = self._draw_crop(clip, length, frame_count, speed, config, rng)
                source.copy_(samples)
                if is_off_screen:
                    features = make_invisible_features(frame_count)
                elif not level.any():
                    features = _make_silent_face(clip, frame_count)
                if rng.random() < config.lost:
                    features.visibility_mask[
                        slice(*np.sort(rng.integers(-5, frame_count + 5, 2).clip(0)))
                    ] = False
                faces.append(features)
        device_levels = move_to_device(levels, self.device)
        mixture, targets = self.augmentation.mix_sources(sources * device_levels, config, strength)
        stacked = VisualFeatures._make(
            move_to_device(np.stack(part), self.device) for part in zip(*faces, strict=True)
        )
        augmented = VisualFeatures._make(part.unflatten(0, (-1, 2)) for part in augment_video(stacked, rng))
        return Batch(mixture, targets, device_levels, visual_features=augmented)

    def _draw_crop(
        self,
        clip: VideoClip,
        length: int,
        frame_count: int,
        speed: float,
        config: AugmentationConfig,
        rng: np.random.Generator,
    ) -> tuple[Tensor, VisualFeatures]:
        """A crop at unit RMS, played at `speed`, which changes its pitch, formants and lips together."""
        input_length = math.ceil((length + 2 * acoustics.EDGE_SAMPLES) * speed)
        input_frame_count = -(-input_length // SAMPLES_PER_VIDEO_FRAME)
        start = int(rng.integers(max(clip.frame_count - input_frame_count, 0) + 1))
        stop = min(start + input_frame_count + 2, clip.frame_count)
        crop = pad_or_trim(clip.read_samples(start, stop), acoustics.round_up_fft_size(input_length))
        samples = acoustics.apply_speed_and_eq(
            move_to_device(crop / corpus.NORMALIZED_RMS, self.device),
            length,
            torch.full((1,), speed, device=self.device),
            self.sampler.draw_normal(config.equaliser_db, acoustics.EQ_KNOT_COUNT),
        )
        times = np.arange(frame_count) + 0.5
        if rng.random() < LOW_FRAME_RATE_PROBABILITY:
            times -= times % (period := rng.uniform(1, 2.2)) - period / 2
        frame_indices = (
            (times * speed + rng.normal(0, SYNC_JITTER_FRAMES)).astype(int).clip(0, stop - start - 1)
        )
        features = _select_frames(clip.read_features(clip.main_face_index, start, stop), frame_indices)
        return samples / acoustics.compute_rms(samples).clamp(min=MIN_CROP_RMS), features


def _draw_audio_only_source(mixer: DynamicMixer, length: int, config: AugmentationConfig) -> Tensor:
    config, speaker_indices = replace(config, speed=config.speed / 2), mixer.speech.draw_indices(1, 1)
    speeds, _ = mixer.draw_speeds(speaker_indices, config)
    return mixer.draw_sources(speaker_indices, length, speeds, torch.ones_like(speeds), config)[0, 0]


def _load_speaker_clips(data: DataConfig) -> list[list[VideoClip]]:
    """Each speaker's clips. A large corpus has some videos with no face; those are skipped and counted."""
    videos = corpus.find_speakers(data.videos, min_count=1, videos=True)
    results = load_clips(
        [path for paths in videos.values() for path in paths],
        AUDIO_VISUAL_SAMPLE_RATE,
        get_cache_directory(data),
    )
    remaining = iter(results)
    speaker_clips = [
        [clip for clip in islice(remaining, len(paths)) if isinstance(clip, VideoClip)]
        for paths in videos.values()
    ]
    if errors := [error for error in results if isinstance(error, SepcliError)]:
        if not any(speaker_clips):
            raise errors[0]
        logging.warning(
            "%d of %d videos were skipped; the first error is %s", len(errors), len(results), errors[0]
        )
    return [clips for clips in speaker_clips if clips]


def _make_silent_face(clip: VideoClip, frame_count: int) -> VisualFeatures:
    """The clip's quietest `SILENT_FACE_FRAMES` frames, looped forwards and backwards."""
    powers = np.square(clip.read_samples(0, clip.frame_count)).reshape(clip.frame_count, -1).sum(1)
    start = int(np.convolve(powers, np.ones(SILENT_FACE_FRAMES), "valid").argmin())
    features, last_index = (
        clip.read_features(clip.main_face_index, start, start + SILENT_FACE_FRAMES),
        SILENT_FACE_FRAMES - 1,
    )
    return _select_frames(features, abs(np.arange(frame_count) % (2 * last_index) - last_index))


def _select_frames(features: VisualFeatures, frame_indices: np.ndarray) -> VisualFeatures:
    return VisualFeatures._make([*(part[frame_indices] for part in features[:-1]), features.portrait])
