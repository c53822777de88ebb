"""Detect whether a track was modified after sepcli wrote it.

Editors keep the comment tag, so the tag alone proves nothing. It therefore holds two digests, which are
written as `BLANK_DIGEST` and patched in place once the file is complete:

- `sample_digest` covers the sample rate, the subtype and the samples. It decides whether a track is current.
- `file_digest` covers every byte, with that field blank. It decides whether a track may be replaced, because
  markers and tags that a user added would be lost too.

Both also cover the track's name, so a track that was renamed to another's counts as edited.
"""

import hashlib
import os
from enum import Enum, auto
from pathlib import Path

import soundfile

from sepcli.audio.libsndfile import open_sound_file
from sepcli.audio.write import SAMPLE_BYTES
from sepcli.batch.metadata import BLANK_DIGEST, DIGEST_LENGTH, MAX_HEADER_BYTES, OutputMetadata

BLOCK_FRAMES = 1 << 16


class Integrity(Enum):
    INTACT = auto()
    ANNOTATED = auto()
    """The samples are unchanged, and other bytes differ."""
    TRUNCATED = auto()
    """The header still declares the original length and the data ends early, as after an aborted copy."""
    EDITED = auto()
    UNVERIFIABLE = auto()
    """Written by a release that stored no digest, so it may have been edited."""

    @property
    def has_original_samples(self) -> bool:
        return self in (Integrity.INTACT, Integrity.ANNOTATED)

    @property
    def is_replaceable(self) -> bool:
        return self in (Integrity.INTACT, Integrity.TRUNCATED)


def write_digests(path: Path, track_name: str) -> None:
    """Replace the blank digests in the tag of a complete file."""
    _patch_field(path, "sample_digest", _compute_sample_digest(path, track_name))
    _patch_field(path, "file_digest", _compute_file_digest(path, track_name, BLANK_DIGEST))


def check_integrity(path: Path, track_name: str, metadata: OutputMetadata) -> Integrity:
    if metadata.file_digest is None:
        return Integrity.UNVERIFIABLE
    if _compute_file_digest(path, track_name, metadata.file_digest) == metadata.file_digest:
        return Integrity.INTACT
    try:
        if _is_truncated(path, metadata.samples):
            return Integrity.TRUNCATED
        if _compute_sample_digest(path, track_name) == metadata.sample_digest:
            return Integrity.ANNOTATED
    except soundfile.LibsndfileError:
        pass
    return Integrity.EDITED


def _encode_field(key: str, digest: str) -> bytes:
    return f'"{key}":"{digest}"'.encode(errors="replace")


def _patch_field(path: Path, key: str, digest: str) -> None:
    with path.open("r+b") as file:
        file.seek(file.read(MAX_HEADER_BYTES).index(_encode_field(key, BLANK_DIGEST)))
        file.write(_encode_field(key, digest))


def _compute_file_digest(path: Path, track_name: str, stored_digest: str) -> str:
    digest = hashlib.sha256(os.fsencode(track_name))
    stored_field, blank_field = (
        _encode_field("file_digest", value) for value in (stored_digest, BLANK_DIGEST)
    )
    with path.open("rb") as file:
        digest.update(file.read(MAX_HEADER_BYTES).replace(stored_field, blank_field, 1))
        return hashlib.file_digest(file, lambda: digest).hexdigest()[:DIGEST_LENGTH]


def _compute_sample_digest(path: Path, track_name: str) -> str:
    digest = hashlib.sha256(os.fsencode(track_name))
    with path.open("rb", buffering=0) as file, open_sound_file(file) as sound:
        digest.update(f"{sound.samplerate}:{sound.channels}:{sound.subtype}".encode())
        while len(block := sound.read(BLOCK_FRAMES, "float32")):
            digest.update(block.tobytes())
    return digest.hexdigest()[:DIGEST_LENGTH]


def _is_truncated(path: Path, frame_count: int) -> bool:
    with path.open("rb", buffering=0) as file:
        riff_size = int.from_bytes(file.read(8)[4:], "little")
        with open_sound_file(file) as sound:
            if sound.format != "FLAC":  # libsndfile reports the frames that are present
                data_size = frame_count * sound.channels * SAMPLE_BYTES.get(sound.subtype, 0)
                declares_all_frames = 0 < riff_size - data_size < MAX_HEADER_BYTES
                is_incomplete = sound.frames < frame_count and path.stat().st_size < riff_size
                return declares_all_frames and is_incomplete
            if sound.frames != frame_count:  # libsndfile reports the frames that the header declares
                return False
            try:
                sound.seek(frame_count - 1)
                return not len(sound.read(1))
            except soundfile.LibsndfileError:
                return True
