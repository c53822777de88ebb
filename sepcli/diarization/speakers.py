"""Decide which track each stream of each segment belongs to.

N segments, S streams, K clusters, V enrolled speakers, E embedding dimensions.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, normalize_rows
from sepcli.diarization.clustering import Clustering, SpeakerBounds, cluster_speakers
from sepcli.diarization.config import DiarizationConfig
from sepcli.dsp.permutation import find_best_permutation


@dataclass(frozen=True)
class VoiceMatch:
    is_found: bool
    similarity: float
    """The cosine to the matched speaker, or else to the most similar one that no other voice matched."""


@dataclass(frozen=True)
class TrackLabels:
    labels: np.ndarray
    """(N, S) track indices, with `NO_SPEAKER` for an inactive stream."""
    track_count: int
    voice_matches: list[VoiceMatch] = field(default_factory=list)
    similar_pairs: list[tuple[int, int]] = field(default_factory=list)
    """The tracks that may hold the same speaker."""
    mixed_tracks: list[int] = field(default_factory=list)
    """The tracks that may hold two speakers."""
    has_speech: bool = True


def label_by_voice(
    activity: SpeechActivity, bounds: SpeakerBounds, enrolled: np.ndarray, config: DiarizationConfig
) -> TrackLabels:
    """The (V, E) `enrolled` speakers get the first tracks, and the others follow in order of first speech.

    An enrolled speaker who is absent keeps their track, so it counts against `bounds.max_count`.
    """
    track_limit = bounds.max_count
    while True:
        clustering = cluster_speakers(activity, bounds, enrolled, config)
        matched_clusters, matches = match_enrolled_speakers(clustering.embedding_sums, enrolled, config)
        other_clusters = [
            cluster for cluster in sort_by_first_speech(clustering) if cluster not in matched_clusters
        ]
        if len(enrolled) + len(other_clusters) <= track_limit or track_limit <= len(enrolled):
            break
        max_count = len(clustering.embedding_sums) - 1
        bounds = replace(bounds, min_count=min(bounds.min_count, max_count), max_count=max_count)
    # If every track is an enrolled speaker's, the other speakers get none.
    track_clusters = [*matched_clusters, *other_clusters][:track_limit]
    tracks = {cluster: track for track, cluster in enumerate(track_clusters) if cluster != NO_SPEAKER}
    lookup = np.array(
        [tracks.get(cluster, NO_SPEAKER) for cluster in range(len(clustering.embedding_sums) + 1)]
    )
    return TrackLabels(
        lookup[clustering.labels],
        len(track_clusters),
        matches,
        [
            (min(tracks[first], tracks[second]), max(tracks[first], tracks[second]))
            for first, second in clustering.similar_pairs
            if first in tracks and second in tracks
        ],
        sorted(tracks[cluster] for cluster in clustering.mixed_clusters if cluster in tracks),
        has_speech=len(clustering.embedding_sums) > 0,
    )


def match_enrolled_speakers(
    centroids: np.ndarray, enrolled: np.ndarray, config: DiarizationConfig
) -> tuple[list[int], list[VoiceMatch]]:
    """Each enrolled speaker's row of `centroids`, or `NO_SPEAKER`; no row is matched twice."""
    cosines = enrolled @ normalize_rows(centroids).T
    absent = np.full((len(enrolled), len(enrolled)), config.enrollment_threshold)
    columns = find_best_permutation(np.hstack([cosines, absent])) if len(enrolled) else ()
    clusters = [column if column < len(centroids) else NO_SPEAKER for column in columns]
    is_unmatched = ~np.isin(np.arange(len(centroids)), clusters)
    return clusters, [
        VoiceMatch(
            cluster != NO_SPEAKER,
            float(row[is_unmatched].max(initial=0) if cluster == NO_SPEAKER else row[cluster]),
        )
        for cluster, row in zip(clusters, cosines, strict=True)
    ]


def sort_by_first_speech(clustering: Clustering) -> list[int]:
    clusters, first_indices = np.unique(clustering.labels, return_index=True)
    return [cluster for cluster in clusters[first_indices.argsort()].tolist() if cluster != NO_SPEAKER]
