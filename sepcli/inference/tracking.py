"""The diarization stage of both pipelines: from a model's local streams to one track per speaker.

A block has the model's input in its first row, and the local streams in the others.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from sepcli.diarization import segmentation
from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.clustering import SpeakerBounds
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.diagnostics import SeparationCheck
from sepcli.diarization.frame_assignment import assign_frames, mix_tracks
from sepcli.diarization.frames import get_frame_length
from sepcli.diarization.online import OnlineDiarizer
from sepcli.diarization.segmentation import Segment
from sepcli.diarization.speakers import TrackLabels, label_by_voice
from sepcli.dsp.blocks import Blocks, tee_blocks
from sepcli.inference.enrollment import Enrollment
from sepcli.inference.recording import Recording

if TYPE_CHECKING:
    from sepcli.inference.embedder import SpeakerEmbedder
    from sepcli.inference.speech_detector import SpeechDetector

OFFLINE_BATCH_SEGMENTS, OFFLINE_BLOCK_SECONDS = 12, 4
MIXING_BLOCK_FRAMES = 128


class StreamLabeler(NamedTuple):
    """An alternative to labelling by voice."""

    label_streams: Callable[[SpeechActivity, SpeakerBounds, DiarizationConfig], TrackLabels]
    min_speaker_count: int
    """A lower bound on the speaker count, known before clustering."""


@dataclass(frozen=True)
class SpeakerAssignment:
    """The offline result, which can be applied to the stored streams any number of times."""

    track_labels: TrackLabels
    track_count: int
    """At least `track_labels.track_count`. The other tracks are silent."""
    frame_tracks: np.ndarray
    """(streams + 1, frames), from `assign_frames`."""
    is_speech: np.ndarray
    """(tracks, frames)"""
    frame_length: int
    warnings: list[str]

    def mix_streams(self, blocks: Iterable[np.ndarray]) -> Blocks:
        """Return (tracks, samples) blocks."""
        starts = range(0, self.frame_tracks.shape[1], MIXING_BLOCK_FRAMES)
        frame_track_blocks = (self.frame_tracks[:, start : start + MIXING_BLOCK_FRAMES] for start in starts)
        return mix_tracks(blocks, frame_track_blocks, self.track_count, self.frame_length)


class SpeakerTracker:
    def __init__(
        self,
        embedder: "SpeakerEmbedder",
        detector: "SpeechDetector",
        enrollment: Enrollment,
        bounds: SpeakerBounds,
        min_track_count: int,
        config: DiarizationConfig,
    ) -> None:
        self.embedder, self.detector, self.enrollment = embedder, detector, enrollment
        self.bounds, self.min_track_count, self.config = bounds, min_track_count, config
        self.frame_length = get_frame_length(embedder.sample_rate)

    def extract_segments(
        self, blocks: Blocks, config: DiarizationConfig, is_online: bool = False
    ) -> Iterator[Segment]:
        batch_size, block_seconds = (1, 1) if is_online else (OFFLINE_BATCH_SEGMENTS, OFFLINE_BLOCK_SECONDS)
        blocks, detector_blocks = tee_blocks(blocks)
        probabilities = self.detector.detect_speech(detector_blocks, self.embedder.sample_rate, block_seconds)
        parts = segmentation.split_at_pauses(blocks, probabilities, self.frame_length)
        return segmentation.extract_segments(
            parts, self.frame_length, self.embedder.embed_clips, config, batch_size
        )

    def assign_offline(
        self, blocks: Blocks, recording: Recording, labeler: StreamLabeler | None = None
    ) -> SpeakerAssignment:
        """Read all of `blocks`, then cluster their segments."""
        min_count = max(self.bounds.min_count, labeler.min_speaker_count if labeler else 1)
        config = self.config.adapt_to_recording(recording.source.duration_seconds, min_count)
        segments = list(self.extract_segments(blocks, config))
        activity, check = SpeechActivity(segments, config), SeparationCheck()
        if labeler:
            track_labels = labeler.label_streams(activity, self.bounds, config)
        else:
            enrolled = self.enrollment.get_embeddings(recording.source.sample_rate)
            track_labels = label_by_voice(activity, self.bounds, enrolled, config)
        for segment in segments:
            check.add_segment(segment)
        track_count = max(track_labels.track_count, self.min_track_count)
        frame_labels = activity.expand_to_frames(track_labels.labels)
        is_speech = np.array(
            [(activity.is_speech & (frame_labels == track)).any(0) for track in range(track_count)]
        )
        frame_tracks = assign_frames(activity, track_labels.labels, config)
        return SpeakerAssignment(
            track_labels, track_count, frame_tracks, is_speech, self.frame_length, check.warnings
        )

    def assign_online(
        self, blocks: Blocks, recording: Recording, track_count: int, check: SeparationCheck
    ) -> Blocks:
        """Return (tracks, samples) blocks a few seconds behind `blocks`, updating `check`."""
        diarizer = OnlineDiarizer(
            track_count, self.enrollment.get_embeddings(recording.source.sample_rate), self.config
        )
        blocks, analysis_blocks = tee_blocks(blocks)
        frame_track_blocks = diarizer.assign_segments(
            map(check.add_segment, self.extract_segments(analysis_blocks, self.config, is_online=True))
        )
        return mix_tracks(blocks, frame_track_blocks, track_count, self.frame_length)
