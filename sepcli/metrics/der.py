"""Diarization error, by pyannote.metrics: no collar, and overlapping speech is scored."""

from dataclasses import dataclass
from typing import Any

type SpeakerTurns = dict[str, list[tuple[float, float]]]


@dataclass(frozen=True)
class DiarizationErrors:
    """In seconds. A second in which two speakers talk counts twice."""

    missed: float
    false_alarm: float
    confusion: float
    reference: float


def compute_diarization_errors(hypothesis: SpeakerTurns, reference: SpeakerTurns) -> DiarizationErrors:
    """Score the whole recording, under the best one-to-one mapping of speakers."""
    from pyannote.core import Segment, Timeline
    from pyannote.metrics.diarization import DiarizationErrorRate

    ends = [end for turns in (*hypothesis.values(), *reference.values()) for _, end in turns]
    components = DiarizationErrorRate(collar=0, skip_overlap=False).compute_components(
        _create_annotation(reference),
        _create_annotation(hypothesis),
        uem=Timeline([Segment(0, max(ends, default=0) + 1)]),
    )
    return DiarizationErrors(
        *(float(components[key]) for key in ("missed detection", "false alarm", "confusion", "total"))
    )


def _create_annotation(speaker_turns: SpeakerTurns) -> Any:
    from pyannote.core import Annotation, Segment

    annotation = Annotation()
    for speaker, turns in speaker_turns.items():
        for start, end in turns:
            annotation[Segment(start, end), speaker] = speaker
    return annotation.support()  # merges a speaker's own overlapping turns, which would count twice
