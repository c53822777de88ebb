"""The pipelines for a recording with one speaker per channel, which need no separator."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np

from sepcli.diarization.crosstalk import ChannelSpeaker
from sepcli.diarization.frames import SpeechInterval, get_frame_length
from sepcli.diarization.speakers import VoiceMatch
from sepcli.diarization.turns import find_turns
from sepcli.dsp.blocks import Blocks
from sepcli.inference.channel_speakers import ChannelAssignment, assign_channels, can_split_channels
from sepcli.inference.offline import measure_frame_powers
from sepcli.inference.recording import Recording

if TYPE_CHECKING:
    from sepcli.inference.engine import Engine

ONLINE_LOOKAHEAD_SECONDS = 20


@dataclass(frozen=True)
class PerChannelResult:
    """Has the interface of `OfflineResult`. It is valid until `recording` is closed."""

    engine: "Engine"
    recording: Recording
    assignment: ChannelAssignment
    sample_count: int
    offscreen_count = 0

    @property
    def sample_rate(self) -> int:
        return self.recording.source.sample_rate

    @property
    def source_count(self) -> int:
        return len(self.assignment.speakers)

    @property
    def track_names(self) -> tuple[str, ...]:
        return self.engine.layout.get_track_names(self.source_count)

    @property
    def voice_matches(self) -> dict[str, VoiceMatch]:
        return dict(zip(self.track_names, self.assignment.voice_matches, strict=False))

    @property
    def warnings(self) -> list[str]:
        return self.recording.warnings + self.assignment.list_warnings(self.track_names)

    @property
    def speech_intervals(self) -> list[list[SpeechInterval]]:
        config, duration = self.engine.diarization_config, self.sample_count / self.sample_rate
        frame_seconds = _get_frame_seconds(self.engine)
        return [
            find_turns(
                speaker.speech_probabilities > config.speech_threshold, frame_seconds, duration, config
            )
            if speaker
            else []
            for speaker in self.assignment.speakers
        ]

    def render_blocks(self) -> Blocks:
        """Return (tracks, samples) blocks at the input's rate. Each call starts from the beginning."""
        return self._render_blocks(self.engine.options.residual)

    def measure_powers(self) -> np.ndarray:
        """Return (1 + tracks, frames): the power of the mixture and of each track, in equally long frames."""
        blocks = (np.vstack([block.sum(0), block[:-1]]) for block in self._render_blocks(has_residual=True))
        return measure_frame_powers(blocks, self.sample_rate)

    def read_portraits(self) -> list[np.ndarray]:
        return []

    def _render_blocks(self, has_residual: bool) -> Blocks:
        frame_length = _get_frame_seconds(self.engine) * self.sample_rate
        blocks = self.recording.source.read_blocks()
        return _render_tracks(blocks, self.assignment.speakers, frame_length, has_residual)


def split_channels_offline(engine: "Engine", recording: Recording) -> PerChannelResult | None:
    """Return None unless each channel has its own speaker. A pipe that was read is replaced by a spool."""
    if not can_split_channels(engine, recording):
        return None
    source, sample_count = recording.source, 0

    def count_samples(blocks: Blocks) -> Blocks:
        nonlocal sample_count
        for block in blocks:
            sample_count += block.shape[1]
            yield block

    blocks = count_samples(source.read_blocks())
    if not source.is_seekable:
        spool = recording.create_spool()
        blocks = spool.record_blocks(blocks)
        recording.source = replace(source, decode=spool.__iter__, is_seekable=True)
    if (assignment := assign_channels(engine, recording, blocks)) is None:
        return None
    recording.progress(sample_count / source.sample_rate, 1)
    return PerChannelResult(engine, recording, assignment, sample_count)


def split_channels_online(
    engine: "Engine", recording: Recording, track_count: int
) -> tuple[Blocks, list[str]] | None:
    """Return (tracks, samples) blocks and warnings, or None with the input unconsumed.

    The decision uses the first `ONLINE_LOOKAHEAD_SECONDS`. A speaker may start later, so every channel needs
    a track, and no frame is muted.
    """
    source = recording.source
    if not can_split_channels(engine, recording) or source.channel_count > track_count:
        return None
    remainder = source.read_blocks()
    lookahead = _read_at_least(remainder, ONLINE_LOOKAHEAD_SECONDS * source.sample_rate)
    recording.source = replace(source, decode=lambda: chain([lookahead], remainder))
    if (assignment := assign_channels(engine, recording, [lookahead])) is None:
        return None
    voice_count = len(assignment.voice_matches)
    indices = [speaker.channel_index if speaker else None for speaker in assignment.speakers[:voice_count]]
    indices += [index for index in range(source.channel_count) if index not in indices]
    if len(indices) > track_count > voice_count:
        return None
    indices = (indices + [None] * track_count)[:track_count]
    speakers = [None if index is None else ChannelSpeaker(index, np.zeros(0), None) for index in indices]
    tracks = _render_tracks(recording.source.read_blocks(), speakers, 1, engine.options.residual)
    names = engine.layout.get_track_names(track_count)
    return tracks, replace(assignment, mixed_tracks=[]).list_warnings(names)


def _read_at_least(blocks: Blocks, sample_count: int) -> np.ndarray:
    """Consume and join whole blocks, until they have `sample_count` samples or end."""
    head, length = [], 0
    while length < sample_count and (block := next(blocks, None)) is not None:
        head.append(block)
        length += block.shape[1]
    return np.hstack(head)


def _render_tracks(
    blocks: Iterable[np.ndarray],
    speakers: Sequence[ChannelSpeaker | None],
    frame_length: float,
    has_residual: bool,
) -> Blocks:
    """Copy each speaker's channel to a track. The residual is the sum of the channels minus the tracks."""
    position = 0
    for block in blocks:
        tracks = np.zeros((len(speakers), block.shape[1]), np.float32)
        for track, speaker in zip(tracks, speakers, strict=True):
            if speaker:
                track[:] = block[speaker.channel_index]
                if speaker.is_kept is not None:
                    frames = (position + np.arange(block.shape[1])) / frame_length - 0.5
                    track *= _interpolate_mask(speaker.is_kept, frames)
        position += block.shape[1]
        yield np.vstack([tracks, block.sum(0) - tracks.sum(0)]) if has_residual else tracks


def _interpolate_mask(mask: np.ndarray, frames: np.ndarray) -> np.ndarray:
    """Linear fades between the values of `mask`, at the ascending fractional indices `frames`."""
    indices = np.arange(int(frames[0]), int(frames[-1]) + 2)
    return np.interp(frames, indices, mask[indices.clip(0, len(mask) - 1)])


def _get_frame_seconds(engine: "Engine") -> float:
    return get_frame_length(engine.sample_rate) / engine.sample_rate
