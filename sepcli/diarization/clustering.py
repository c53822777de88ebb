"""Find the speakers of a recording.

Agglomerative clustering of the observations gives too many clusters. Then two steps alternate: merge the
clusters that are one speaker, and reassign every observation. N segments, S streams, K clusters.
"""

from dataclasses import dataclass

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, assign_speakers, normalize_rows
from sepcli.diarization.config import MAX_SPEAKERS, DiarizationConfig

MAX_LINKAGE_OBSERVATIONS = 2500
"""Agglomerative clustering takes quadratic time, so a longer recording is subsampled for it."""
MAX_SINGLETON_CLUSTERS = 16
"""With up to this many observations, each starts as a cluster of its own."""
MAX_ITERATIONS = 6
PRIOR_COHESION, PRIOR_COHESION_WEIGHT = 0.5, 4.0
"""The mean cosine within a cluster is shrunk to this prior, whose weight is in squared seconds."""
REPETITION_COHESION = 0.85
"""A cluster with a higher mean cosine is one sound that repeats, and is evidence only for its own length."""
MIN_UNCERTAIN_SECONDS, MIN_FORCED_SECONDS = 4.0, 1.5
"""A cluster with less speech causes no warning when its merge is borderline, or is forced by the bounds."""


@dataclass(frozen=True)
class SpeakerBounds:
    min_count: int = 1
    """Not a guarantee: a single speaker is never split to reach it."""
    max_count: int = MAX_SPEAKERS


@dataclass(frozen=True)
class Clustering:
    labels: np.ndarray
    """(N, S) cluster indices, with `NO_SPEAKER` for an inactive stream."""
    embedding_sums: np.ndarray
    """(K, E), weighted by speech seconds."""
    similar_pairs: list[tuple[int, int]]
    """The clusters that were almost merged."""
    mixed_clusters: list[int]
    """The clusters that were merged with a low score, and so may hold two speakers."""


class ClusterStatistics:
    """The sufficient statistics of the merge score."""

    def __init__(self, activity: SpeechActivity, labels: np.ndarray, cluster_count: int) -> None:
        is_labeled = labels != NO_SPEAKER
        clusters, weights = labels[is_labeled], activity.speech_seconds[is_labeled]
        self.seconds = np.bincount(clusters, weights, cluster_count)
        self.squared_seconds = np.bincount(clusters, weights**2, cluster_count)
        self.confident_seconds = np.bincount(clusters, activity.confident_seconds[is_labeled], cluster_count)
        membership = (clusters == np.arange(cluster_count)[:, None]) * weights.astype(np.float32)
        self.embedding_sums = membership @ activity.embeddings[is_labeled]
        segments, first, second = np.nonzero(
            activity.conflict_seconds * is_labeled[:, None] * is_labeled[..., None]
        )
        self.conflict_seconds = np.zeros((cluster_count, cluster_count))
        pairs = labels[segments, first], labels[segments, second]
        np.add.at(self.conflict_seconds, pairs, activity.conflict_seconds[segments, first, second])

    def compute_merge_scores(self, config: DiarizationConfig) -> np.ndarray:
        """(K, K), as `DiarizationConfig` defines it; -inf on the diagonal and for an empty cluster."""
        seconds = self.seconds + 1e-9
        products = self.embedding_sums @ self.embedding_sums.T
        pair_sums, pair_weights = (
            products.diagonal() - self.squared_seconds,
            seconds**2 - self.squared_seconds,
        )
        is_repetition = pair_sums > REPETITION_COHESION * pair_weights + 1e-3
        cohesion = (pair_sums + PRIOR_COHESION * PRIOR_COHESION_WEIGHT) / (
            pair_weights + PRIOR_COHESION_WEIGHT
        )
        distinct_seconds = np.where(is_repetition, self.squared_seconds / seconds, seconds)
        smaller, larger = np.minimum.outer(seconds, seconds), np.maximum.outer(seconds, seconds)
        scores = (
            products / np.outer(seconds, seconds)
            - config.cohesion_weight * (np.add.outer(cohesion, cohesion) / 2 - PRIOR_COHESION)
            - config.conflict_weight * self.conflict_seconds / smaller
            + config.small_cluster_seconds / np.minimum.outer(distinct_seconds, distinct_seconds)
            + config.minority_weight * np.log(larger / smaller)
        )
        return np.where((smaller > 1e-6) & ~np.eye(len(seconds), dtype=bool), scores, -np.inf)

    def merge_clusters(self, target: int, source: int) -> None:
        arrays = (self.seconds, self.squared_seconds, self.confident_seconds, self.embedding_sums)
        for array in (*arrays, self.conflict_seconds, self.conflict_seconds.T):
            array[target] += array[source]
            array[source] = 0


def cluster_speakers(
    activity: SpeechActivity, bounds: SpeakerBounds, enrolled: np.ndarray, config: DiarizationConfig
) -> Clustering:
    """Clusters that match different rows of `enrolled`, (voices, E), are kept apart."""
    labels = _initialize_labels(activity, bounds, config)
    statistics = ClusterStatistics(activity, labels, labels.max() + 1)
    lowest_scores = np.full(len(statistics.seconds), np.inf)
    for iteration in range(MAX_ITERATIONS):
        cluster_count = len(statistics.seconds)
        _merge_clusters(statistics, lowest_scores, bounds, enrolled, config)
        is_kept = statistics.confident_seconds >= config.min_confident_speech_seconds
        if iteration and is_kept.sum() == cluster_count:
            break
        labels, lowest_scores = (
            assign_speakers(activity, statistics.embedding_sums[is_kept], config),
            lowest_scores[is_kept],
        )
        statistics = ClusterStatistics(activity, labels, int(is_kept.sum()))
    is_similar = statistics.compute_merge_scores(config) > config.merge_threshold - config.uncertainty_margin
    is_large = statistics.seconds >= MIN_UNCERTAIN_SECONDS
    similar_pairs = np.argwhere(np.triu(is_similar & np.outer(is_large, is_large)))
    mixed_clusters = np.flatnonzero(lowest_scores < config.merge_threshold + config.uncertainty_margin)
    return Clustering(
        labels,
        statistics.embedding_sums,
        [(first, second) for first, second in similar_pairs.tolist()],
        mixed_clusters.tolist(),
    )


def _initialize_labels(
    activity: SpeechActivity, bounds: SpeakerBounds, config: DiarizationConfig
) -> np.ndarray:
    """(N, S) labels by average linkage. Observations outside the largest clusters have `NO_SPEAKER`."""
    labels, seconds = np.full(activity.is_active.shape, NO_SPEAKER), activity.speech_seconds.ravel()
    indices = np.flatnonzero(seconds)
    if len(indices) <= MAX_SINGLETON_CLUSTERS:
        labels.flat[indices] = np.arange(len(indices))
        return labels
    from scipy.cluster.hierarchy import fcluster, linkage

    indices = indices[seconds[indices] >= np.quantile(seconds[indices], 0.25)]
    indices = np.sort(np.random.default_rng(0).permutation(indices)[:MAX_LINKAGE_OBSERVATIONS])
    embeddings = activity.embeddings.reshape(len(seconds), -1)[indices]
    tree = linkage((1 - embeddings @ embeddings.T)[np.triu_indices(len(indices), 1)].clip(0), "average")
    clusters = fcluster(tree, 1 - config.initial_similarity, "distance") - 1
    if clusters.max() < 2 * bounds.min_count:
        clusters = fcluster(tree, 2 * bounds.min_count, "maxclust") - 1
    ranks = (-np.bincount(clusters, seconds[indices])).argsort(kind="stable").argsort()[clusters]
    labels.flat[indices] = np.where(ranks < 4 * MAX_SPEAKERS, ranks, NO_SPEAKER)
    return labels


def _merge_clusters(
    statistics: ClusterStatistics,
    lowest_scores: np.ndarray,
    bounds: SpeakerBounds,
    enrolled: np.ndarray,
    config: DiarizationConfig,
) -> None:
    """Merge the best pair while its score is high enough, and update each cluster's `lowest_scores`."""
    while (cluster_count := np.count_nonzero(statistics.seconds)) > 1:
        scores = statistics.compute_merge_scores(config)
        if len(enrolled) > 1:
            cosines = normalize_rows(statistics.embedding_sums) @ enrolled.T
            is_enrolled, voices = cosines.max(1) > config.enrollment_threshold, cosines.argmax(1)
            is_distinct = np.outer(is_enrolled, is_enrolled) & np.not_equal.outer(voices, voices)
            scores = np.where(is_distinct, np.minimum(scores, -1), scores)
        target, source = map(int, np.unravel_index(scores.argmax(), scores.shape))
        margin = config.known_count_margin if cluster_count <= bounds.min_count else 0
        if cluster_count <= bounds.max_count and scores[target, source] <= config.merge_threshold + margin:
            return
        is_forced = scores[target, source] <= config.merge_threshold
        min_seconds = MIN_FORCED_SECONDS if is_forced else MIN_UNCERTAIN_SECONDS
        is_large = statistics.seconds[[target, source]].min() >= min_seconds
        lowest_scores[target] = min(
            *lowest_scores[[target, source]], scores[target, source] if is_large else np.inf
        )
        statistics.merge_clusters(target, source)
