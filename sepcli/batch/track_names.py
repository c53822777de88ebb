"""The names of a job's tracks, whose count is known only once the input has been analysed."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from sepcli.inference.layout import SpeechLayout
from sepcli.inference.separator import Separator


class TrackGroup(StrEnum):
    """Tracks of different groups are made by different commands or models, and may share a directory."""

    SPEAKERS = "speakers"
    SPEECH = "speech"
    FACES = "faces"


NUMBERED_PREFIXES = {TrackGroup.SPEAKERS: "s", TrackGroup.FACES: "(?:face|offscreen)"}
"""The groups that have any number of tracks, and a pattern for what precedes a track's number."""


class SourceCounts(NamedTuple):
    total: int
    """The number of speakers or faces in an input."""
    offscreen: int = 0
    """How many of them, in a video, are speakers with no face."""


@dataclass(frozen=True)
class TrackNames:
    group: TrackGroup
    min_counts: SourceCounts
    """The smallest number of speakers or faces that an input can have."""
    get_names: Callable[[int, int], Sequence[str]]
    """Maps the fields of `SourceCounts` to the track names, with any residual last."""
    selected_track: str = ""
    """With `--face N`, the only source that is extracted. Other sources' files are left unchanged."""

    @property
    def initial_names(self) -> Sequence[str]:
        """The tracks that every input has."""
        return self.get_names(*self.min_counts)

    def is_selected(self, name: str) -> bool:
        """Whether a track name, or a sidecar suffix, belongs to a source that this run extracts."""
        return not self.selected_track or bool(re.match(rf"_?{self.selected_track}\b", name))

    def can_include(self, name: str) -> bool:
        """Whether some input could have a track with this name."""
        prefix = None if self.selected_track else NUMBERED_PREFIXES.get(self.group)
        return name in self.initial_names or bool(prefix and re.fullmatch(rf"{prefix}[1-9]\d*", name))


def get_track_names(separator: Separator) -> TrackNames:
    group = TrackGroup.SPEECH if isinstance(separator.layout, SpeechLayout) else TrackGroup.SPEAKERS
    if separator.capabilities.needs_video:
        group = TrackGroup.FACES
    layout = separator.layout
    return TrackNames(
        group, SourceCounts(layout.min_source_count), layout.get_track_names, layout.name_prefix
    )
