"""Diarization of a stream: cluster the recent segments, and match those clusters to the tracks so far."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, normalize_rows
from sepcli.diarization.clustering import SpeakerBounds, cluster_speakers
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frame_assignment import assign_frames
from sepcli.diarization.segmentation import Segment
from sepcli.diarization.speakers import sort_by_first_speech
from sepcli.dsp.permutation import find_best_permutation

FIRST_DECISION_SEGMENTS, LOOKAHEAD_SEGMENTS, STEP_SEGMENTS = 8, 2, 2
HISTORY_SEGMENTS = 60
ENROLLMENT_SECONDS = 4.0
"""The weight of an enrolled speaker's sample in their track's centroid."""


class OnlineDiarizer:
    """A decision is final: a speaker who is found late cannot reclaim speech from another track."""

    def __init__(self, track_count: int, enrolled: np.ndarray, config: DiarizationConfig) -> None:
        self._enrolled, self._config = enrolled, config
        self._embedding_sums = np.zeros((track_count, enrolled.shape[1]))
        self._embedding_sums[: len(enrolled)] = ENROLLMENT_SECONDS * enrolled
        self._segments: list[Segment] = []
        self._labels: list[np.ndarray] = []
        """The final track labels of the first of `_segments`."""

    def assign_segments(self, segments: Iterable[Segment]) -> Iterator[np.ndarray]:
        """Yield (streams + 1, frames) track indices, `LOOKAHEAD_SEGMENTS` or more behind the input."""
        for segment in segments:
            self._segments.append(segment)
            pending_count = len(self._segments) - len(self._labels)
            if pending_count >= (
                LOOKAHEAD_SEGMENTS + STEP_SEGMENTS if self._labels else FIRST_DECISION_SEGMENTS
            ):
                yield self._finalize_labels(len(self._segments) - LOOKAHEAD_SEGMENTS)
        if len(self._segments) > len(self._labels):
            yield self._finalize_labels(len(self._segments))

    def _finalize_labels(self, stop: int) -> np.ndarray:
        """Fix the labels of the segments before index `stop`, and return the frame tracks of the new ones."""
        start, activity = len(self._labels), SpeechActivity(self._segments, self._config)
        bounds = SpeakerBounds(len(self._embedding_sums), len(self._embedding_sums))
        config = replace(self._config, known_count_margin=self._config.online_count_margin)
        clustering = cluster_speakers(activity, bounds, self._enrolled, config)
        tracks = np.array([*self._match_tracks(clustering.embedding_sums), NO_SPEAKER])
        # New speakers take the unused tracks in order of first speech, as they do offline.
        unused_tracks = np.flatnonzero(~self._embedding_sums.any(1))
        new_clusters = [index for index in sort_by_first_speech(clustering) if tracks[index] in unused_tracks]
        tracks[new_clusters] = unused_tracks[: len(new_clusters)]
        labels = tracks[clustering.labels]
        labels[:start] = np.reshape(self._labels, (start, labels.shape[1]))
        is_new = labels[start:stop] != NO_SPEAKER
        weighted = activity.embeddings[start:stop] * activity.speech_seconds[start:stop, :, None]
        np.add.at(self._embedding_sums, labels[start:stop][is_new], weighted[is_new])
        first_frame, stop_frame = activity.frame_counts[:start].sum(), activity.frame_counts[:stop].sum()
        frame_tracks = assign_frames(activity, labels, self._config)[:, first_frame:stop_frame]
        dropped_count = max(len(self._segments) - HISTORY_SEGMENTS, 0)
        self._segments, self._labels = self._segments[dropped_count:], list(labels[dropped_count:stop])
        return frame_tracks

    def _match_tracks(self, cluster_sums: np.ndarray) -> list[int]:
        """A track for each cluster. One with a low cosine to every centroid gets the first unused track."""
        if not len(cluster_sums):
            return []
        track_count, threshold = len(self._embedding_sums), self._config.enrollment_threshold
        cosines = normalize_rows(cluster_sums) @ normalize_rows(self._embedding_sums).T
        cosines = np.where(self._embedding_sums.any(1), cosines, threshold - 1e-3 * np.arange(track_count))
        # An enrolled speaker's track accepts no other speaker, so a cluster may be left with no track.
        is_mismatch = (np.arange(track_count) < len(self._enrolled)) & (cosines < threshold)
        scores = np.hstack(
            [np.where(is_mismatch, -3, cosines), np.full((len(cosines), len(self._enrolled)), -2)]
        )
        columns = find_best_permutation(scores * np.linalg.norm(cluster_sums, axis=1, keepdims=True) ** 0.5)
        return [column if column < track_count else NO_SPEAKER for column in columns]
