"""How likely each face is to have produced each stream of each segment.

Synchrony is a correlation between lips and audio. Summed over t seconds, it is taken to be Gaussian with the
variance v t, and with the mean m t for a speaker's own lips and else 0. The log likelihood ratio of a sum x
is then (m x - m^2 t / 2) / v.

N segments, S streams, F faces, O offsets, C cues, M pairs of a segment and a face that is visible in it.
"""

from dataclasses import dataclass

import numpy as np

from sepcli.diarization.face_config import FaceAssignmentConfig

MAX_OFFSET_FRAMES = 8
OFFSETS = np.arange(-MAX_OFFSET_FRAMES, MAX_OFFSET_FRAMES + 1)
"""In video frames. With a positive offset, the audio is later than the lips."""


@dataclass(frozen=True)
class LipMeasurements:
    segment_indices: np.ndarray
    face_indices: np.ndarray
    """Both (M,)."""
    seconds: np.ndarray
    """(M, S): for how long the face is visible during the stream's speech."""
    motion: np.ndarray
    """(M, S): the mouth's mean motion in that time."""
    correlations: np.ndarray
    """(M, S, O, C)"""


@dataclass(frozen=True)
class LipEvidence:
    sums: np.ndarray
    """(N, S, F, 3): seconds, and synchrony and motion times seconds. They add over observations and faces."""
    offsets: np.ndarray
    """(F,): each face's entry of `OFFSETS`."""


def compute_lip_evidence(
    measurements: LipMeasurements, segment_count: int, face_count: int, config: FaceAssignmentConfig
) -> LipEvidence:
    seconds, face_indices = measurements.seconds, measurements.face_indices
    synchrony = measurements.correlations @ np.float32(config.cue_weights) * seconds[..., None]
    log_ratios = _compute_log_ratios(seconds[..., None], synchrony, config.segment_synchrony, config)
    # Which streams are a face's own is not yet known, so each is taken to be with a probability of one half.
    offset_scores = np.zeros((face_count, len(OFFSETS)))
    np.add.at(offset_scores, face_indices, np.logaddexp(0, log_ratios).sum(1))
    offset_indices = _choose_offsets(offset_scores, config)
    synchrony = synchrony[np.arange(len(seconds)), :, offset_indices[face_indices]]
    sums = np.zeros((segment_count, seconds.shape[1], face_count, 3), np.float32)
    sums[measurements.segment_indices, :, face_indices] = np.dstack(
        [seconds, synchrony, measurements.motion * seconds]
    )
    return LipEvidence(sums, OFFSETS[offset_indices])


def compute_mean_motion(sums: np.ndarray) -> np.ndarray:
    return sums[..., 2] / (sums[..., 0] + 1e-9)


def score_observations(sums: np.ndarray, config: FaceAssignmentConfig) -> np.ndarray:
    """Map (..., 3) sums of single observations to the log odds that the face speaks. 0 if not visible."""
    seconds, synchrony = sums[..., 0], sums[..., 1]
    log_ratios = _compute_log_ratios(seconds, synchrony, config.segment_synchrony, config)
    return log_ratios + seconds * _score_motion(sums, config)


def score_voices(sums: np.ndarray, config: FaceAssignmentConfig) -> np.ndarray:
    """The same for the sums over a voice's observations, marginalized over `synchrony_levels`."""
    seconds, levels = sums[..., 0], np.array(config.synchrony_levels)
    log_ratios = _compute_log_ratios(seconds[..., None], sums[..., 1:2], levels, config)
    return np.logaddexp.reduce(log_ratios, -1) - np.log(len(levels)) + _score_voice_motion(sums, config)


def score_additional_voices(
    sums: np.ndarray, own_sums: np.ndarray, config: FaceAssignmentConfig
) -> np.ndarray:
    """The same for a face whose synchrony with its own voice is known from `own_sums`.

    Another speaker's stream, into which that voice leaks, matches the lips too, but less.
    """
    levels = np.clip(own_sums[..., 1] / (own_sums[..., 0] + 1e-9), *np.take(config.synchrony_levels, [0, -1]))
    log_ratios = _compute_log_ratios(sums[..., 0], sums[..., 1], levels, config)
    return log_ratios + _score_voice_motion(sums, config)


def _compute_log_ratios(
    seconds: np.ndarray, synchrony: np.ndarray, level: np.ndarray | float, config: FaceAssignmentConfig
) -> np.ndarray:
    return level * (synchrony - level * seconds / 2) / config.synchrony_variance


def _score_motion(sums: np.ndarray, config: FaceAssignmentConfig) -> np.ndarray:
    return np.interp(compute_mean_motion(sums), config.motion_levels, config.motion_scores)


def _score_voice_motion(sums: np.ndarray, config: FaceAssignmentConfig) -> np.ndarray:
    return np.minimum(sums[..., 0], config.max_motion_seconds) * _score_motion(sums, config)


def _choose_offsets(scores: np.ndarray, config: FaceAssignmentConfig) -> np.ndarray:
    """Return (F,) indices into `OFFSETS`, given (F, O) `scores`."""
    joint_scores = scores[:, None] - config.face_offset_penalty * abs(OFFSETS - OFFSETS[:, None])
    video_index = (joint_scores.max(2).sum(0) - config.offset_penalty * abs(OFFSETS)).argmax()
    return joint_scores[:, video_index].argmax(1)
