"""Warnings about a separation or a clustering that is likely to be wrong."""

from collections.abc import Sequence

import numpy as np

from sepcli.diarization.segmentation import Segment
from sepcli.diarization.speakers import TrackLabels

COPY_SIMILARITY = 0.8
MIN_EXPLAINED_ENERGY_FRACTION = 0.25
COPIES_WARNING = "separation seems to have failed: the model's tracks are near copies of the input"
UNEXPLAINED_WARNING = "separation seems to have failed: most of the input's speech is in no track"
NO_SPEECH_WARNING = "no speech was found, so every track is silent"


class SeparationCheck:
    """Accumulates, over the input's speech, how often the streams are copies or miss most of the input."""

    def __init__(self) -> None:
        self._speech_frames = self._copied_frames = self._unexplained_frames = 0

    def add_segment(self, segment: Segment) -> Segment:
        is_speech = segment.mixture_probabilities > 0.5
        energies, frame_count = segment.powers[:, is_speech].sum(1), int(np.count_nonzero(is_speech))
        self._speech_frames += frame_count
        if segment.copy_similarity > COPY_SIMILARITY:
            self._copied_frames += frame_count
        if energies[:-1].sum() < MIN_EXPLAINED_ENERGY_FRACTION * energies.sum():
            self._unexplained_frames += frame_count
        return segment

    @property
    def warnings(self) -> list[str]:
        counts = {COPIES_WARNING: self._copied_frames, UNEXPLAINED_WARNING: self._unexplained_frames}
        return [warning for warning, count in counts.items() if count > self._speech_frames / 2]


def list_speaker_warnings(track_labels: TrackLabels, track_names: Sequence[str]) -> list[str]:
    return [
        *(
            f"the voice {name} was not found, so its track is silent (similarity {match.similarity:.2f})"
            for name, match in zip(track_names, track_labels.voice_matches, strict=False)
            if not match.is_found
        ),
        *(
            f"{track_names[first]} and {track_names[second]} may be one speaker; --speakers sets the count"
            for first, second in track_labels.similar_pairs
        ),
        *(
            f"{track_names[track]} may hold two speakers; --speakers sets the count"
            for track in track_labels.mixed_tracks
        ),
    ]
