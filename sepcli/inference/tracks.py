"""The result type of the Python API."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from sepcli.diarization.frames import SpeechInterval
from sepcli.diarization.speakers import VoiceMatch
from sepcli.diarization.turns import compute_overlap_seconds, compute_speech_seconds
from sepcli.errors import UsageError


@dataclass(frozen=True)
class Tracks:
    """A separation's result. It indexes, unpacks and converts like its `audio`."""

    audio: np.ndarray
    """float32 (tracks, samples), at the input's rate, length and level."""
    rate: int
    names: tuple[str, ...]
    segments: list[list[SpeechInterval]]
    """Each speaker's speech intervals, as (start, end) in seconds."""
    warnings: list[str]
    faces: list[np.ndarray] = field(default_factory=list)
    """With the audio-visual model, an RGB image of each track's face."""
    voices: dict[str, VoiceMatch] = field(default_factory=dict)
    """For each enrolled voice, whether it was found, and its similarity."""

    @property
    def speaker_count(self) -> int:
        return sum(self.active)

    @property
    def speech_seconds(self) -> list[float]:
        return list(map(compute_speech_seconds, self.segments))

    @property
    def overlap_seconds(self) -> float:
        return compute_overlap_seconds(self.segments)

    @property
    def active(self) -> list[bool]:
        return [bool(intervals) for intervals in self.segments]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.audio.shape

    def __len__(self) -> int:
        return len(self.audio)

    def __iter__(self) -> Iterator[np.ndarray]:
        return iter(self.audio)

    def __getitem__(self, key: Any) -> np.ndarray:
        if isinstance(key, str) and key not in self.names:
            raise UsageError(f"the track name must be one of {', '.join(self.names)}, got {key!r}")
        return self.audio[self.names.index(key) if isinstance(key, str) else key]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.audio, dtype, copy=copy)
