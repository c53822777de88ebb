"""Every threshold of diarization. `tests/benchmarks/fit_diarization.py` fits them."""

from dataclasses import dataclass, replace

MAX_SPEAKERS = 32


@dataclass(frozen=True, kw_only=True)
class DiarizationConfig:
    # Bypass: a chunk that needs no separation becomes one stream
    bypass_noise_floor_db: float = -25.0
    """A chunk is clean if its quietest frames are this far below its mean power."""
    bypass_overlap_logit: float = -2.5
    """A clean chunk has one speaker at a time if the encoder's overlap logit never exceeds this."""
    bypass_similarity: float = 0.2
    """It has one speaker if the cosine between any two of its windows is also at least this."""
    bypass_speech_threshold: float = 0.3
    """Any other chunk has no speech if the detector's probability stays below this."""

    # Segmentation
    duplicate_coherence: float = 0.96
    """Two equally loud streams whose frames correlate above this hold one speaker, and are summed."""
    duplicate_coherence_per_db: float = 0.04
    """That threshold falls by this for each dB between the streams' levels."""
    leakage_db: float = -22.0
    """A stream's frame that is this far below another stream's is leakage, not speech."""

    # Speech activity
    speech_threshold: float = 0.8
    """A frame is speech if the detector's probability exceeds this."""
    mixture_speech_threshold: float = 0.2
    """The mixture's must also exceed this nearby, since a separator makes speech-like artifacts of music."""
    min_stream_speech_seconds: float = 0.09
    """With less speech in a segment, a stream is inactive there."""
    confident_speech_threshold: float = 0.8
    min_confident_speech_seconds: float = 0.25
    """A speaker needs this much speech in which the mixture's probability exceeds the above."""

    # Clustering
    conflict_coherence: float = 1.44
    """A second of simultaneous speech in two streams counts as `1 - coherence / conflict_coherence`."""
    initial_similarity: float = 0.51
    """The mean cosine at which agglomerative clustering stops, with too many clusters."""
    merge_threshold: float = 0.31
    """Two clusters whose merge score exceeds this are one speaker."""
    cohesion_weight: float = 0.53
    """The score is the mean cosine between the clusters, minus this times (that within them - 0.5),"""
    conflict_weight: float = 1.03
    """minus this times the fraction of the smaller cluster's speech during which the other one speaks,"""
    small_cluster_seconds: float = 0.2
    """plus this divided by the smaller cluster's seconds of speech,"""
    minority_weight: float = 0.01
    """plus this times the logarithm of the ratio of the larger cluster's speech to the smaller's."""
    known_count_margin: float = 0.2
    """Added to `merge_threshold` for a merge that would leave fewer speakers than the user gave."""
    online_count_margin: float = 0.08
    """The same for a pipe, whose channel count is a weaker hint. A late split cannot reclaim speech."""
    uncertainty_margin: float = 0.03
    """A merge score this close to the threshold causes a warning."""
    enrollment_threshold: float = 0.5
    """An enrolled speaker is present if the cosine to a cluster's centroid exceeds this."""

    # Assignment, in the units of a segment's score: `speech seconds * cosine`
    centroid_prior_seconds: float = 21.0
    """With this much speech per speaker, cosines count half, so a short clip keeps the separator's order."""
    switch_penalty: float = 0.05
    """For a stream that changes its speaker at a pause between two segments."""
    speech_switch_penalty: float = 0.125
    """For a stream that changes its speaker in the middle of speech."""
    conflict_penalty: float = 0.35
    """For each second of simultaneous speech in two streams that get the same speaker."""

    # Frame assignment
    hangover_seconds: float = 0.8
    """A speaker's track keeps the stream for this long before and after speech."""
    max_gap_seconds: float = 2.5
    """It also keeps a gap of up to this length between two intervals of that speaker's speech."""
    clean_residual_db: float = -20.0
    """If the residual is this far below a speaker, it is added back to that speaker's track."""

    # Turns
    max_pause_seconds: float = 0.8
    """A shorter pause does not end a turn."""
    turn_padding_seconds: float = 0.06
    min_turn_seconds: float = 0.15

    short_clip_seconds: float = 12.0
    """In a shorter clip, one split speaker is indistinguishable from two unseparated ones."""

    def adapt_to_recording(self, seconds: float | None, min_speaker_count: int) -> "DiarizationConfig":
        """For a short clip that is known to have several speakers, merge and mute fewer streams."""
        if min_speaker_count < 2 or not seconds or seconds >= self.short_clip_seconds:
            return self
        return replace(
            self,
            duplicate_coherence=0.99,
            duplicate_coherence_per_db=0.005,
            known_count_margin=1.0,
            hangover_seconds=2.0,
        )
