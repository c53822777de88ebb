"""Which streams have speech in which segment.

N segments, S streams, F frames of the whole recording, E embedding dimensions.
"""

from collections.abc import Sequence

import numpy as np

from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum
from sepcli.diarization.segmentation import Segment

BOUNDARY_FRAMES = 3
MIXTURE_RADIUS = 8


class SpeechActivity:
    """The features of consecutive segments as arrays. An active stream of a segment is an *observation*."""

    def __init__(self, segments: Sequence[Segment], config: DiarizationConfig) -> None:
        self.frame_counts = np.array([segment.frame_count for segment in segments])
        starts = self.frame_counts.cumsum() - self.frame_counts
        self.powers = np.hstack([segment.powers for segment in segments])
        """(S + 1, F)"""
        self.primary_streams = np.array([segment.primary_streams for segment in segments])
        """(N, S)"""
        self.embeddings = np.array([segment.embeddings for segment in segments], np.float32)
        """(N, S, E)"""
        probabilities = np.hstack([segment.speech_probabilities for segment in segments])
        mixture_probabilities = np.hstack([segment.mixture_probabilities for segment in segments])

        def sum_seconds(mask: np.ndarray) -> np.ndarray:
            """(..., F) to (N, ...)."""
            return np.moveaxis(np.add.reduceat(mask, starts, -1, np.int32), -1, 0) * FRAME_SECONDS

        is_near_speech = (
            compute_moving_sum(mixture_probabilities > config.mixture_speech_threshold, MIXTURE_RADIUS) > 0
        )
        is_speech = (probabilities > config.speech_threshold) & is_near_speech
        self.is_active = (sum_seconds(is_speech) >= config.min_stream_speech_seconds) & self.embeddings.any(2)
        """(N, S)"""
        self.is_speech = is_speech & self.expand_to_frames(self.is_active)
        """(S, F)"""
        self.speech_seconds = sum_seconds(self.is_speech)
        """(N, S)"""
        self.confident_seconds = sum_seconds(
            self.is_speech & (mixture_probabilities > config.confident_speech_threshold)
        )
        """(N, S)"""
        overlap_seconds = sum_seconds(self.is_speech[:, None] & self.is_speech) * (1 - np.eye(len(is_speech)))
        coherence = np.array([segment.coherence for segment in segments], np.float32)
        self.conflict_seconds = overlap_seconds * (1 - coherence / config.conflict_coherence).clip(0, 1)
        """(N, S, S): how long two streams have speech at once, times how much their content differs."""
        boundary_frames = (starts[:, None] + np.arange(-BOUNDARY_FRAMES, BOUNDARY_FRAMES)).clip(
            0, is_speech.shape[1] - 1
        )
        self.boundary_speech = self.is_speech[:, boundary_frames].mean(2).T
        """(N, S): the fraction of the frames around a segment's start that are speech."""

    def expand_to_frames(self, values: np.ndarray) -> np.ndarray:
        """(N, S) to (S, F)."""
        return values.T.repeat(self.frame_counts, 1)
