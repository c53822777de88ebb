"""Group voice clusters and face tracks into people.

A voice cluster that several faces share is first split by the lips. Then every cluster and every face starts
as a person, and the best pair is merged while its log odds are positive. They are the sum of three terms:
the lips of one with the voice of the other, their voices, and their faces' appearance and position.

N segments, S streams, F faces, K clusters, P = K + F people.
"""

from dataclasses import dataclass

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, decode_viterbi
from sepcli.diarization.clustering import ClusterStatistics, SpeakerBounds
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.face_config import FaceAssignmentConfig
from sepcli.diarization.lip_evidence import (
    LipEvidence,
    score_additional_voices,
    score_observations,
    score_voices,
)

NO_FACE_BIAS = 1e-3
"""Where the lips give no evidence either way, a cluster is not split."""


@dataclass(frozen=True)
class Person:
    face_indices: list[int]
    """Empty for a speaker who is never on screen."""
    embedding_sum: np.ndarray | None
    """None for a face that never speaks."""


def split_clusters(
    activity: SpeechActivity, labels: np.ndarray, evidence: LipEvidence, config: FaceAssignmentConfig
) -> np.ndarray:
    """Return new (N, S) labels, which divide each cluster among the faces that speak it and no face."""
    split_labels, cluster_count = np.full_like(labels, NO_SPEAKER), 0
    for cluster in np.unique(labels[labels != NO_SPEAKER]):
        streams, segments = np.nonzero(cluster == labels.T)
        scores = score_observations(evidence.sums[segments, streams], config)
        scores = np.hstack([scores, np.full((len(scores), 1), NO_FACE_BIAS)])[:, None]
        is_active = np.ones((len(scores), 1), bool)
        penalties = config.split_penalty * (np.diff(streams, prepend=-1) == 0)[:, None]
        face_labels = decode_viterbi(scores, is_active, penalties, np.zeros((len(scores), 1, 1)))[:, 0]
        parts, split_labels[segments, streams] = np.unique(face_labels, return_inverse=True)
        split_labels[segments, streams] += cluster_count
        cluster_count += len(parts)
    return split_labels


class PersonGrouping:
    def __init__(
        self,
        activity: SpeechActivity,
        labels: np.ndarray,
        evidence: LipEvidence,
        link_scores: np.ndarray,
        visible_seconds: np.ndarray,
        voice_config: DiarizationConfig,
        config: FaceAssignmentConfig,
    ) -> None:
        """`link_scores`, (F, F), are the faces' log odds of being one person; -inf if they co-occur."""
        self._voice_config, self._config = voice_config, config
        face_count, cluster_count = len(link_scores), labels.max(initial=NO_SPEAKER) + 1
        person_count = cluster_count + face_count
        self._voices = ClusterStatistics(activity, labels, person_count)
        self._face_weights = np.eye(person_count, face_count, -cluster_count) * visible_seconds
        """(P, F): each person's seconds in each face track."""
        self._link_scores, self._is_concurrent = (
            np.nan_to_num(link_scores, neginf=0),
            np.isneginf(link_scores),
        )
        self._lip_sums = np.zeros((person_count, person_count, 3))
        """The sums of `LipEvidence` for the voice of each row and the faces of each column."""
        is_labeled = labels != NO_SPEAKER
        np.add.at(self._lip_sums[:, cluster_count:], labels[is_labeled], evidence.sums[is_labeled])

    def find_people(self, bounds: SpeakerBounds) -> list[Person]:
        while (scores := self._compute_merge_scores(bounds)).max() > 0:
            self._merge_people(*map(int, np.unravel_index(scores.argmax(), scores.shape)))
        has_face, seconds = self._face_weights.any(1), self._voices.seconds
        while np.count_nonzero(seconds) > 1:
            is_minor = ~has_face & (seconds > 0) & (seconds < self._config.min_voice_seconds)
            is_surplus = np.count_nonzero(seconds) > bounds.max_count
            if not (is_surplus or (is_minor.any() and np.count_nonzero(seconds) > bounds.min_count)):
                break
            self._reassign_voice(seconds > 0 if is_surplus else is_minor)
        return [
            Person(np.flatnonzero(weights).tolist(), embedding_sum if speech_seconds else None)
            for weights, embedding_sum, speech_seconds in zip(
                self._face_weights, self._voices.embedding_sums, seconds, strict=True
            )
            if speech_seconds or weights.any()
        ]

    def _compute_merge_scores(self, bounds: SpeakerBounds) -> np.ndarray:
        """(P, P) log odds."""
        config, weights = self._config, self._face_weights
        has_voice, has_face = self._voices.seconds > 0, weights.any(1)
        both_have_voices, both_have_faces = np.outer(has_voice, has_voice), np.outer(has_face, has_face)
        threshold = self._voice_config.merge_threshold
        if np.count_nonzero(has_voice) <= bounds.min_count:
            threshold += self._voice_config.known_count_margin
        voice_margins = self._voices.compute_merge_scores(self._voice_config) - threshold
        voice_margins -= config.face_voice_margin * both_have_faces
        fractions = weights / (weights.sum(1, keepdims=True) + 1e-9)
        face_scores = fractions @ self._link_scores @ fractions.T - config.face_merge_penalty
        own_sums = self._lip_sums.diagonal().T
        lip_scores = np.where(
            own_sums[:, 0] >= config.max_motion_seconds / 2,
            score_additional_voices(self._lip_sums, own_sums, config),
            score_voices(self._lip_sums, config),
        )
        lip_scores = lip_scores + lip_scores.T
        speech_scores = lip_scores.clip(config.min_lip_score, config.max_lip_score) + np.where(
            both_have_voices, config.voice_weight * voice_margins, 0
        )
        scores = np.select(
            [both_have_faces, both_have_voices],
            [speech_scores.clip(max=config.max_speech_score) + face_scores, speech_scores],
            lip_scores,
        )
        has_evidence = both_have_voices | both_have_faces | (self._lip_sums[..., 0] > 0)
        is_allowed = has_evidence & (weights @ self._is_concurrent @ weights.T == 0)
        scores = np.where(is_allowed & ~np.eye(len(scores), dtype=bool), scores, -np.inf)
        # Two concurrent streams with two moving mouths are two people, regardless of voice similarity.
        has_candidate_face = ~has_face & (scores[:, has_face & ~has_voice] > 0).any(1)
        min_seconds = np.minimum.outer(self._voices.seconds, self._voices.seconds)
        is_concurrent = self._voices.conflict_seconds > config.concurrent_fraction * min_seconds
        return np.where(is_concurrent & (has_candidate_face | has_candidate_face[:, None]), -np.inf, scores)

    def _merge_people(self, target: int, source: int) -> None:
        self._voices.merge_clusters(target, source)
        for array in (self._face_weights, self._lip_sums, self._lip_sums.swapaxes(0, 1)):
            array[target] += array[source]
            array[source] = 0

    def _reassign_voice(self, is_candidate: np.ndarray) -> None:
        """Merge one candidate's voice cluster, but not their face, into the most similar voice cluster."""
        scores = self._voices.compute_merge_scores(self._voice_config)
        scores = np.where(is_candidate[:, None], scores, -np.inf)
        pair = map(int, np.unravel_index(scores.argmax(), scores.shape))
        source, target = sorted(
            pair, key=lambda index: (self._face_weights[index].any(), self._voices.seconds[index])
        )
        self._voices.merge_clusters(target, source)
