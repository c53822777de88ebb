"""Every threshold for assigning voices to faces. Scores are log odds unless a field says otherwise."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class FaceAssignmentConfig:
    # Lip synchrony
    cue_weights: tuple[float, ...] = (0.8, 0.14, 0.06)
    """Synchrony is the weighted sum of three correlations with a stream: the lip matcher's encodings, the
    mouth's opening and the mouth's darkness."""
    synchrony_variance: float = 0.014
    """The variance of the synchrony of unrelated lips over one second."""
    synchrony_levels: tuple[float, ...] = (0.04, 0.1, 0.2, 0.35)
    """The mean synchrony of a speaker's own lips, from a small or turned face to a clear one."""
    segment_synchrony: float = 0.15
    """The level that is assumed within one segment."""
    coarse_offset_deviations: float = 6.0
    """An offset of up to 3 s needs a correlation this many standard deviations above the other offsets'."""
    offset_penalty: float = 0.6
    """For each frame by which the video's audio leads or lags."""
    face_offset_penalty: float = 2.0
    """For each frame by which one face's offset differs from the video's, as that of a remote guest can."""

    # Mouth motion, which is the lip matcher's log odds against silence
    motion_levels: tuple[float, ...] = (0.0, 0.45, 0.9, 1.8)
    motion_scores: tuple[float, ...] = (-3.0, 0.0, 0.7, 1.2)
    """The score per second of speech at each of the levels: from a still mouth to a clearly speaking one."""
    max_motion_seconds: float = 4.0
    """A moving mouth may be laughing or talking to someone else, so it counts for at most this long."""
    min_mouth_movement: float = 0.004
    """In eye distances. A short clip has several speakers if two mouths' openings vary by this at once."""

    # Grouping
    split_penalty: float = 4.0
    """For each change of face within one voice cluster."""
    voice_weight: float = 20.0
    """Converts a merge score's margin over `DiarizationConfig.merge_threshold` to log odds."""
    max_lip_score: float = 10.0
    min_lip_score: float = -6.0
    """The limits on the lips' score where voice or appearance also contributes to the merge score."""
    max_speech_score: float = 6.0
    """The limit on lips plus voice between two face tracks, since two people can sound alike."""
    face_voice_margin: float = 0.1
    """Added to `DiarizationConfig.merge_threshold` between two face tracks."""
    concurrent_fraction: float = 0.15
    """Two clusters whose conflict exceeds this fraction of the shorter one's speech are not merged while
    either matches a face that has no voice."""
    face_merge_penalty: float = 1.5
    """Subtracted from the link score of two face tracks."""
    min_voice_seconds: float = 0.8
    """A voice with no face and less speech is assigned to another person."""
    min_listener_fraction: float = 0.3
    """A face that never speaks gets a silent track if it is visible for this fraction of the video."""

    # Assignment
    lip_weight: float = 0.06
    """Converts the lips' score to the units of a segment's score, `speech seconds * cosine`."""
    talking_motion: float = 1.0
    """A mouth whose mean motion in a segment exceeds this is speaking."""
    conflict_scale: float = 4.0
    """Multiplies `DiarizationConfig.conflict_penalty` where two speakers' mouths exceed `talking_motion`."""

    # The network's second stage
    margin_seconds: float = 1.0
    """The seconds that are replaced on each side of an overlap."""
    evidence_scale: float = 0.4
    """Multiplies the lip matcher's evidence, which is overconfident on faces that it was not trained on."""
