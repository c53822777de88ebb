"""Find the recordings in a directory tree."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from sepcli.audio.probe import is_recording
from sepcli.errors import SepcliError

AUDIO_EXTENSIONS = (
    "wav wave w64 rf64 bwf flac mp3 mp2 mpa ogg oga opus spx m4a m4b m4r aac adts ac3 eac3 ec3 dts aif aiff "
    "aifc au snd caf sph nist wv1 wv2 shn amr awb gsm wma wv ape tta voc mka weba 3ga"
)
VIDEO_EXTENSIONS = "mp4 m4v mov qt mkv webm avi wmv asf flv f4v mpg mpeg vob m2ts m2t mxf ogv 3gp 3g2 3gpp"
AMBIGUOUS_VIDEO_EXTENSIONS = "ts mts mod"
"""MPEG streams share these extensions with source code, so only the content identifies a recording."""
VIDEO_SUFFIXES = frozenset(f".{name}" for name in f"{VIDEO_EXTENSIONS} {AMBIGUOUS_VIDEO_EXTENSIONS}".split())
RECORDING_SUFFIXES = frozenset(f".{name}" for name in f"{AUDIO_EXTENSIONS} {VIDEO_EXTENSIONS}".split())


def _raise_scan_error(error: OSError) -> None:
    raise SepcliError(f"{error.filename}: {error.strerror}")


def find_recordings(
    directory: Path,
    on_error: Callable[[OSError], None] = _raise_scan_error,
    on_skip: Callable[[Path], None] = lambda path: None,
) -> Iterator[Path]:
    """Yield the audio and video files at any depth, sorted by name, ignoring hidden names.

    A file counts by its extension, so that a damaged recording is reported, or else by its content.
    `on_error` receives the error of each unreadable directory, and `on_skip` each file that is no recording.
    """
    visited: set[str] = set()
    for parent, subdirectories, names in os.walk(directory, onerror=on_error, followlinks=True):
        if (real_path := os.path.realpath(parent)) in visited:  # a symlink cycle
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not name.startswith("."))
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in RECORDING_SUFFIXES or (os.access(path, os.R_OK) and is_recording(path)):
                yield path
            else:
                on_skip(path)
