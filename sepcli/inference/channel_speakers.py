"""Find the speaker of each channel of a call or a multitrack recording, and give each a track."""

from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from sepcli.diarization import segmentation
from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER
from sepcli.diarization.clustering import SpeakerBounds, cluster_speakers
from sepcli.diarization.crosstalk import (
    ChannelFeatures,
    ChannelSpeaker,
    CrosstalkAnalysis,
    CrosstalkConfig,
    extract_channel_features,
)
from sepcli.diarization.diagnostics import list_speaker_warnings
from sepcli.diarization.speakers import TrackLabels, VoiceMatch, match_enrolled_speakers
from sepcli.dsp.blocks import Blocks, Resampler, Spool
from sepcli.inference.recording import Recording
from sepcli.inference.tracking import OFFLINE_BATCH_SEGMENTS, SpeakerTracker

if TYPE_CHECKING:
    from sepcli.inference.engine import Engine

MIN_SECOND_SPEAKER_SECONDS = 8.0
"""A channel holds several speakers if its second largest cluster has this much speech."""


@dataclass(frozen=True)
class ChannelAssignment:
    speakers: list[ChannelSpeaker | None]
    """For each track; None for a silent one."""
    voice_matches: list[VoiceMatch]
    mixed_tracks: list[int]
    """The tracks whose channel seems to hold more than one speaker."""

    def list_warnings(self, track_names: tuple[str, ...]) -> list[str]:
        labels = TrackLabels(
            np.zeros((0, 0), int), len(self.speakers), self.voice_matches, mixed_tracks=self.mixed_tracks
        )
        return list_speaker_warnings(labels, track_names)


def can_split_channels(engine: "Engine", recording: Recording) -> bool:
    """Whether the options allow a track per channel. More speakers than channels need the separator."""
    return (
        engine.tracker is not None
        and engine.options.channel is None
        and not recording.face_count
        and recording.source.channel_count >= max(engine.tracker.bounds.min_count, 2)
    )


def assign_channels(
    engine: "Engine", recording: Recording, blocks: Iterable[np.ndarray]
) -> ChannelAssignment | None:
    """Return None unless the (channels, samples) `blocks` have one speaker per channel.

    Enrolled speakers get the first tracks, and the others follow in the order of their channels.
    """
    tracker, source = engine.tracker, recording.source
    assert tracker is not None
    with closing(recording.create_spool()) as spool:
        resampled = _resample_channels(blocks, source.sample_rate, engine.sample_rate, source.channel_count)
        features = extract_channel_features(spool.record_blocks(resampled), tracker.frame_length)
        analysis = CrosstalkAnalysis(features, CrosstalkConfig(), tracker.config)
        if not analysis.has_isolated_channels():
            return None
        speakers = analysis.find_speakers(detect_channel_speech(tracker, spool, features))
        if not 0 < len(speakers) <= tracker.bounds.max_count:
            return None
        clusters = [_cluster_channel(tracker, spool, speaker) for speaker in speakers]
    enrolled = tracker.enrollment.get_embeddings(source.sample_rate)
    centroids = np.array([embedding for embedding, _ in clusters])
    matched_indices, matches = match_enrolled_speakers(centroids, enrolled, tracker.config)
    indices = [*matched_indices, *(index for index in range(len(speakers)) if index not in matched_indices)]
    if len(indices) > tracker.bounds.max_count > len(enrolled):
        return None  # an absent voice took a track, so the other speakers must be merged
    indices = (indices + [NO_SPEAKER] * (tracker.min_track_count - len(indices)))[: tracker.bounds.max_count]
    is_count_confirmed = len(speakers) == tracker.bounds.min_count == tracker.bounds.max_count
    mixed_indices = (
        [] if is_count_confirmed else [index for index, (_, is_mixed) in enumerate(clusters) if is_mixed]
    )
    return ChannelAssignment(
        [None if index == NO_SPEAKER else speakers[index] for index in indices],
        matches,
        [track for track, index in enumerate(indices) if index in mixed_indices],
    )


def detect_channel_speech(
    tracker: SpeakerTracker, blocks: Iterable[np.ndarray], features: ChannelFeatures
) -> np.ndarray:
    """(channels, frames) probabilities, each channel at its own gain. `blocks` is read once per channel."""
    probabilities = np.zeros(features.powers.shape, np.float16)
    for index in np.flatnonzero(np.ptp(features.powers, axis=1)).tolist():
        channel = (_subtract_mean(block[index : index + 1]) for block in blocks)
        # Copy each block at once: keeping thousands of the detector's small tensors fragments the heap.
        remaining = probabilities[index]
        for (row,) in tracker.detector.detect_speech(channel, tracker.embedder.sample_rate):
            remaining[: len(row)] = row[: len(remaining)]
            remaining = remaining[len(row) :]
    return probabilities


def _cluster_channel(
    tracker: SpeakerTracker, spool: Spool, speaker: ChannelSpeaker
) -> tuple[np.ndarray, bool]:
    """Return the sum of the channel's embeddings, and whether they seem to come from several speakers."""
    blocks = (_subtract_mean(block[[speaker.channel_index] * 2]) for block in spool)
    probabilities = np.tile(speaker.speech_probabilities.astype(np.float32), (2, 1))
    parts = segmentation.split_at_pauses(blocks, [probabilities], tracker.frame_length)
    segments = segmentation.extract_segments(
        parts, tracker.frame_length, tracker.embedder.embed_clips, tracker.config, OFFLINE_BATCH_SEGMENTS
    )
    activity = SpeechActivity(list(segments), tracker.config)
    no_voices = np.zeros((0, tracker.embedder.embedding_size))
    labels = cluster_speakers(activity, SpeakerBounds(), no_voices, tracker.config).labels
    seconds = np.bincount(labels[labels != NO_SPEAKER], activity.speech_seconds[labels != NO_SPEAKER], 2)
    embedding_sum = activity.speech_seconds[:, 0] @ activity.embeddings[:, 0]
    return embedding_sum, bool(np.sort(seconds)[-2] >= MIN_SECOND_SPEAKER_SECONDS)


def _resample_channels(
    blocks: Iterable[np.ndarray], input_rate: int, output_rate: int, channel_count: int
) -> Blocks:
    resampler = Resampler(input_rate, output_rate, channel_count)
    yield from (resampled for block in blocks if (resampled := resampler.push(block)).size)
    if (resampled := resampler.flush()).size:
        yield resampled


def _subtract_mean(block: np.ndarray) -> np.ndarray:
    return block - block.mean(1, keepdims=True)
