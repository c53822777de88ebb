"""Decide which person each stream of each segment belongs to, and which people get a track.

N segments, S streams, F faces.
"""

from copy import copy

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, assign_speakers
from sepcli.diarization.clustering import SpeakerBounds
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.face_config import FaceAssignmentConfig
from sepcli.diarization.lip_evidence import LipEvidence, compute_mean_motion, score_observations
from sepcli.diarization.people import Person


def assign_people(
    activity: SpeechActivity,
    people: list[Person],
    evidence: LipEvidence,
    voice_config: DiarizationConfig,
    config: FaceAssignmentConfig,
) -> np.ndarray:
    """Return (N, S) indices into `people`, by voice and lips together, with `NO_SPEAKER` where inactive."""
    speaker_indices = [index for index, person in enumerate(people) if person.embedding_sum is not None]
    if not speaker_indices:
        return np.full(activity.is_active.shape, NO_SPEAKER)
    speakers = [people[index] for index in speaker_indices]
    sums = np.stack([evidence.sums[:, :, speaker.face_indices].sum(2) for speaker in speakers], 2)
    bias = config.lip_weight * score_observations(sums, config) / (activity.speech_seconds[..., None] + 1e-9)
    has_two_talkers = (compute_mean_motion(sums.sum(1)) > config.talking_motion).sum(1) >= 2
    activity = copy(activity)
    activity.conflict_seconds = (
        activity.conflict_seconds * np.where(has_two_talkers, config.conflict_scale, 1)[:, None, None]
    )
    centroids = np.array([speaker.embedding_sum for speaker in speakers])
    return np.array([*speaker_indices, NO_SPEAKER])[assign_speakers(activity, centroids, voice_config, bias)]


def select_people(
    people: list[Person],
    labels: np.ndarray,
    visible_fractions: np.ndarray,
    bounds: SpeakerBounds,
    config: FaceAssignmentConfig,
) -> tuple[list[int], list[int]]:
    """Return the indices of the faces that get a track, and of the off-screen speakers by first speech.

    Every speaker gets one. Silent faces follow, those with the largest (F,) `visible_fractions` first.
    """
    speakers = list(dict.fromkeys(labels[labels != NO_SPEAKER].tolist()))
    fractions = [visible_fractions[person.face_indices].sum() for person in people]
    faces = [index for index in speakers if people[index].face_indices]
    offscreen = [index for index in speakers if not people[index].face_indices]
    for index in sorted(range(len(people)), key=fractions.__getitem__, reverse=True):
        track_count = len(faces) + len(offscreen)
        is_expected = (
            fractions[index] >= config.min_listener_fraction or track_count < bounds.min_count or not faces
        )
        if (
            people[index].face_indices
            and index not in faces
            and is_expected
            and track_count < bounds.max_count
        ):
            faces.append(index)
    return faces, offscreen
