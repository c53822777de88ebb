"""One input of a batch, and the result of processing it."""

import sys
from dataclasses import dataclass, field
from io import BufferedIOBase
from pathlib import Path
from typing import Literal, cast

STDIN = "-"


@dataclass(frozen=True)
class Job:
    input: str
    """The path as the user wrote it, or `STDIN`."""
    stem: Path
    """The outputs' subdirectory and base name, relative to the output directory."""
    error: str | None = None
    """Set if planning already found that the job cannot run."""


@dataclass(frozen=True)
class VoiceResult:
    """The field names are public keys of `--json`, and are stored in the tracks' metadata."""

    found: bool
    similarity: float


@dataclass
class JobResult:
    """The field names are the public keys of `--json`."""

    input: str
    status: Literal["ok", "skipped", "failed"]
    outputs: list[str] = field(default_factory=list)
    error: str | None = None
    warnings: list[str] = field(default_factory=list)
    active: list[bool] | None = None
    speaker_count: int | None = None
    speech_seconds: list[float] | None = None
    overlap_seconds: float | None = None
    voices: dict[str, VoiceResult] = field(default_factory=dict)
    gain_db: float | None = None
    rttm: str | None = None
    plot: str | None = None
    thumbnails: list[str] = field(default_factory=list)
    videos: list[str] = field(default_factory=list)

    def list_paths(self) -> list[str]:
        paths = (*self.outputs, self.rttm, self.plot, *self.thumbnails, *self.videos)
        return [path for path in paths if path]


def resolve_input(name: str) -> Path | BufferedIOBase:
    return cast(BufferedIOBase, sys.stdin.buffer) if name == STDIN else Path(name)
