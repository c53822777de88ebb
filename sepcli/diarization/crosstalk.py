"""Decide whether a recording has one speaker per channel, from the channels' levels and coherence.

C channels, F frames. A speech frame is *exclusive* if one channel is much louder than all others. It is
*shared* if another channel has the same sound at a similar level, as in a stereo pair or a panned mix.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum
from sepcli.dsp.blocks import pad_to_multiple, resize_blocks

WINDOW_FRAMES = 16
"""Coherence is estimated over this many frames."""
LOW_HZ, HIGH_HZ = 250, 3600
COPY_CORRELATION = 0.97
"""Two channels that correlate above this with no delay are copies. Acoustic bleed correlates less."""
MIN_POWER = 1e-20
EQUALIZATION_EXPONENTS = (0.0, 0.5, 1.0)
"""Each exponent is the fraction of a channel's level in dB that is attributed to gain, not to its speaker."""


@dataclass(frozen=True, kw_only=True)
class CrosstalkConfig:
    """`tests/benchmarks/channels.py` fits the first four fields."""

    isolation_db: float = 10.0
    """A frame is exclusive if its loudest channel exceeds every other by this much."""
    coherence_threshold: float = 0.6
    """Two channels whose coherence exceeds this have the same sound."""
    max_shared_fraction: float = 0.1
    """Of the speech frames."""
    min_exclusive_fraction: float = 0.35
    """Of the speech frames."""
    panned_isolation_db: float = 16.0
    """Replaces `isolation_db` for a channel that is a copy of another, as in a panned mix."""
    dynamic_range_db: float = 25.0
    """Frames this far below their channel's peak are mostly noise or reverberation, and are not counted."""
    bleed_margin_db: float = 8.0
    """A channel's frame is its own speaker's if it exceeds the predicted bleed by this much."""
    bleed_decay_db: float = 2.0
    """The predicted bleed decays by this much per frame, like reverberation."""


@dataclass(frozen=True)
class ChannelFeatures:
    powers: np.ndarray
    """(C, F) in the speech band."""
    partners: np.ndarray
    """(C, F): the other channel with which each channel is most coherent."""
    coherences: np.ndarray
    """(C, F): that coherence, from 0 to 1."""
    is_copy: np.ndarray
    """(C, F): whether some other channel is a scaled copy."""


@dataclass(frozen=True)
class ChannelSpeaker:
    channel_index: int
    speech_probabilities: np.ndarray
    """(F,), zero where the channel holds only other speakers' bleed."""
    is_kept: np.ndarray | None
    """(F,): the frames that belong on the speaker's track. None keeps all, for a channel with no bleed."""


def extract_channel_features(blocks: Iterable[np.ndarray], frame_length: int) -> ChannelFeatures:
    """`blocks` are (C, samples)."""
    window = np.hanning(2 * frame_length).astype(np.float32)
    band = slice(round(LOW_HZ * 2 * FRAME_SECONDS), round(HIGH_HZ * 2 * FRAME_SECONDS))
    powers, partners, coherences, copy_flags = [], [], [], []
    for block in resize_blocks(blocks, WINDOW_FRAMES * frame_length):
        block = pad_to_multiple(block - block.mean(1, keepdims=True), frame_length)
        block = np.pad(block, ((0, 0), (frame_length // 2, frame_length - frame_length // 2)))
        frames = np.lib.stride_tricks.sliding_window_view(block, len(window), 1)[:, ::frame_length]
        spectra = np.fft.rfft(frames * window, norm="forward")[..., band]
        powers.append(np.vecdot(spectra, spectra).real + MIN_POWER)
        by_bin = np.ascontiguousarray(spectra.transpose(2, 0, 1))
        cross_spectra = by_bin @ by_bin.conj().swapaxes(1, 2)
        amplitudes = np.sqrt(powers[-1].sum(1))
        scales = (1 - np.eye(len(block))) / np.outer(amplitudes, amplitudes)
        coherence = np.abs(cross_spectra).sum(0) * scales
        copy_flags.append((np.abs(cross_spectra.real.sum(0)) * scales).max(1) > COPY_CORRELATION)
        partners.append(coherence.argmax(1).astype(np.uint8))
        coherences.append(coherence.max(1).astype(np.float16))
    frame_counts = [block_powers.shape[1] for block_powers in powers]
    by_frame = (np.transpose(rows).repeat(frame_counts, 1) for rows in (partners, coherences, copy_flags))
    return ChannelFeatures(np.hstack(powers), *by_frame)


class CrosstalkAnalysis:
    def __init__(
        self, features: ChannelFeatures, config: CrosstalkConfig, speech_config: DiarizationConfig
    ) -> None:
        self._features, self._config, self._speech_config = features, config, speech_config
        self._powers = compute_moving_sum(features.powers, 1)
        self._min_frame_count = max(round(speech_config.min_confident_speech_seconds / FRAME_SECONDS), 1)

    def has_isolated_channels(self) -> bool:
        """A necessary condition that needs no speech detector: two channels each have exclusive frames."""
        # Some gains make both channels of a pair exclusive only if their level difference spans this range.
        min_range_db = 2 * self._config.isolation_db
        levels_db = 10 * np.log10(self._powers)
        return any(np.ptp(levels_db - row, axis=1).max() > min_range_db for row in levels_db)

    def find_speakers(self, probabilities: np.ndarray) -> list[ChannelSpeaker]:
        """Return two or more speakers in channel order, or none. `probabilities` of speech are (C, F)."""
        is_speech = probabilities > self._speech_config.speech_threshold
        # The level that the shortest acceptable speech reaches: a click or a long silence has no effect.
        rank = min(self._min_frame_count, is_speech.shape[1])
        peaks = np.sort(self._powers * is_speech, 1)[:, -rank, None]
        peaks = np.where(peaks > 0, peaks, peaks.max() or 1)
        is_loud = is_speech & (self._powers > peaks * 10 ** (-self._config.dynamic_range_db / 10))
        is_confident = probabilities > self._speech_config.confident_speech_threshold
        candidates = [
            self._find_exclusive_frames(self._powers / peaks**exponent, is_loud, is_confident)
            for exponent in EQUALIZATION_EXPONENTS
        ]
        is_exclusive = max(candidates, key=lambda mask: (mask.any(1).sum(), mask.sum()))
        indices = np.flatnonzero(is_exclusive.any(1)).tolist()
        return [self._create_channel_speaker(index, is_exclusive, probabilities[index]) for index in indices]

    def _find_exclusive_frames(
        self, levels: np.ndarray, is_loud: np.ndarray, is_confident: np.ndarray
    ) -> np.ndarray:
        """(C, F): each speaker's exclusive frames. All false unless there is a speaker per channel."""
        config, features = self._config, self._features
        limits = levels / 10 ** (
            np.where(features.is_copy, config.panned_isolation_db, config.isolation_db) / 10
        )
        is_loudest = is_loud & (levels.argmax(0) == np.arange(len(levels))[:, None])
        is_exclusive = is_loudest & (np.partition(levels, -2, 0)[-2] < limits)
        is_shared = (
            is_loudest
            & (features.coherences > config.coherence_threshold)
            & (np.take_along_axis(levels, features.partners, 0) > limits)
        )
        is_speaker = (is_exclusive & is_confident).sum(1) >= self._min_frame_count
        is_accepted = (
            is_speaker.sum() >= 2
            and is_shared.sum() <= config.max_shared_fraction * is_loudest.sum()
            and is_exclusive.sum() >= config.min_exclusive_fraction * is_loudest.sum()
        )
        return is_exclusive & is_speaker[:, None] & is_accepted

    def _create_channel_speaker(
        self, index: int, is_exclusive: np.ndarray, probabilities: np.ndarray
    ) -> ChannelSpeaker:
        config, powers = self._config, self._powers
        bleed = np.zeros_like(powers[index])
        for other, frames in enumerate(is_exclusive):
            if other == index or not frames.any():
                continue
            if np.median(self._features.coherences[index, frames]) > config.coherence_threshold:
                coupling = np.median(powers[index, frames] / powers[other, frames])
                bleed += coupling * _add_decay(powers[other], config.bleed_decay_db)
        if not bleed.any():
            return ChannelSpeaker(index, probabilities, None)
        is_own = (powers[index] > bleed * 10 ** (config.bleed_margin_db / 10)) | is_exclusive[index]
        is_own_speech = is_own & (probabilities > self._speech_config.speech_threshold)
        # Laughter and other sounds that only this channel has at the level of its speech.
        floor = np.median(powers[index, is_exclusive[index]]) * 10 ** (-config.dynamic_range_db / 20)
        radius = round(self._speech_config.hangover_seconds / FRAME_SECONDS)
        is_kept = compute_moving_sum(is_own_speech | (is_own & (powers[index] > floor)), radius) > 0
        return ChannelSpeaker(index, probabilities * is_own, is_kept)


def _add_decay(powers: np.ndarray, decay_db: float) -> np.ndarray:
    """The peak envelope of (F,) `powers` that falls by at most `decay_db` per frame."""
    ramp_db = decay_db * np.arange(len(powers), dtype=np.float64)
    return 10 ** ((np.maximum.accumulate(10 * np.log10(powers) + ramp_db) - ramp_db) / 10)
