"""The JSON object in a track's comment tag, which records how the track was made."""

import hashlib
import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from sepcli.batch.job import VoiceResult
from sepcli.batch.track_names import SourceCounts, TrackGroup

DIGEST_LENGTH = 16
BLANK_DIGEST = "0" * DIGEST_LENGTH
CONTAINER_MAGICS = (b"RIFF", b"RF64", b"fLaC")
JSON_START = b'{"sepcli":'
SEARCH_BYTES = 1 << 13
MAX_HEADER_BYTES = 1 << 17
MAX_NAME_BYTES = 120


@dataclass(frozen=True, kw_only=True)
class OutputMetadata:
    """The field names are a stored format: tracks written by earlier releases must still parse."""

    sepcli: str
    """The version that wrote the track."""
    input: str
    """The input's file name, without its directory, which a shared track must not disclose."""
    path: str
    """The digest of the input's real path; empty for a pipe, like `stamp` and `content`."""
    stamp: str
    """The input's size and timestamps."""
    content: str
    """The digest of the input's bytes."""
    model: str
    options: dict[str, Any]
    """The cache key: everything but the input that determines the samples."""
    samples: int
    tracks: list[str]
    """The names of the tracks that the run wrote, with any residual last."""
    active: list[bool]
    """For each track but the residual, whether it has speech."""
    speech_seconds: list[float] = field(default_factory=list)
    """For each track but the residual. Releases before 0.7 wrote neither this nor the next two fields."""
    overlap_seconds: float | None = None
    voices: dict[str, VoiceResult] = field(default_factory=dict)
    faces: int = 0
    """The number of faces in the video."""
    offscreen: int = 0
    """The number of its tracks that belong to no face."""
    gain_db: float = 0.0
    warnings: list[str] = field(default_factory=list)
    extras: dict[str, str] = field(default_factory=dict)
    """The digest of each sidecar file, by the suffix that follows the stem in its name."""
    sample_digest: str | None = None
    file_digest: str | None = None
    """Both digests describe this file alone: see `integrity`. Releases before 0.7 wrote neither."""

    @property
    def group(self) -> TrackGroup:
        if self.faces or self.offscreen:
            return TrackGroup.FACES
        is_denoised = len(self.active) == 1 and self.tracks[:1] == ["speech"]
        return TrackGroup.SPEECH if is_denoised else TrackGroup.SPEAKERS

    @property
    def source_count(self) -> int:
        """The number of faces or speakers that the input had."""
        return self.faces + self.offscreen or len(self.active)

    @property
    def counts(self) -> SourceCounts:
        return SourceCounts(self.source_count, self.offscreen)

    def to_json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))


def merge_metadata(records: Sequence[OutputMetadata], track_names: Sequence[str]) -> OutputMetadata:
    """Describe `track_names`, which runs with different `--face` may have written, one record per file.

    The overlap of several tracks is None unless one run wrote all of them.
    """
    active = {name: x for record in records for name, x in zip(record.tracks, record.active, strict=False)}
    seconds = {
        name: x for record in records for name, x in zip(record.tracks, record.speech_seconds, strict=False)
    }
    names = [name for name in track_names if name in active]
    overlaps = (record.overlap_seconds for record in records if record.tracks[: len(record.active)] == names)
    return replace(
        records[0],
        active=[active[name] for name in names],
        speech_seconds=[seconds[name] for name in names if name in seconds],
        overlap_seconds=next(overlaps, None) if len(names) > 1 else 0.0,
    )


def read_metadata(path: Path) -> OutputMetadata | None:
    """Return None unless `path` is a WAV or FLAC file that has sepcli's tag.

    The tag is found by its first bytes, near the start or, where editors move it, near the end. libsndfile
    would drop a WAV comment of over 2 KB, which a job with many tracks needs.
    """
    try:
        if not path.is_file():
            return None
        with path.open("rb") as file:
            if file.read(4) not in CONTAINER_MAGICS:
                return None
            for offset in (0, max(file.seek(0, os.SEEK_END) - SEARCH_BYTES, 0)):
                file.seek(offset)
                if (index := file.read(SEARCH_BYTES).find(JSON_START)) >= 0:
                    file.seek(offset + index)
                    text = file.read(MAX_HEADER_BYTES).partition(b"\0")[0].decode(errors="replace")
                    return msgspec.convert(json.JSONDecoder().raw_decode(text)[0], OutputMetadata)
    except (OSError, ValueError, msgspec.ValidationError):
        pass
    return None


def compute_path_digest(path: Path) -> str:
    return hashlib.sha256(os.fsencode(os.path.realpath(path))).hexdigest()[:DIGEST_LENGTH]


def compute_content_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:DIGEST_LENGTH]


def read_stamp(path: Path) -> str:
    """Return a value that changes whenever the file's content may have, without reading the file."""
    status = path.stat()
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def make_display_name(name: str) -> str:
    """Return the last `MAX_NAME_BYTES` of `name`, as valid Unicode."""
    return os.fsencode(name)[-MAX_NAME_BYTES:].decode(errors="replace")
