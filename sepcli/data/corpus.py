"""Find the recordings of a corpus and decode them."""

import glob
import hashlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from sepcli.atomic import write_atomically
from sepcli.audio.find import VIDEO_SUFFIXES, find_recordings
from sepcli.audio.read import load_audio
from sepcli.errors import SepcliError
from sepcli.machine import get_cpu_count

NORMALIZED_RMS = 0.04
"""The RMS to which each recording is scaled, unless its peak would then clip."""
INT16_SCALE = 32767


def expand_patterns(patterns: Sequence[str]) -> list[Path]:
    paths: list[Path] = []
    for pattern in patterns:
        if not (names := [pattern] if Path(pattern).exists() else sorted(glob.glob(pattern))):
            raise SepcliError(f"{pattern}: no such file or directory")
        paths += map(Path, names)
    return paths


def find_files(patterns: Sequence[str]) -> list[Path]:
    """The files that `patterns` match, and the recordings in the directories that they match."""
    files = [
        file
        for path in expand_patterns(patterns)
        for file in (find_recordings(path) if path.is_dir() else [path])
    ]
    if patterns and not files:
        raise SepcliError(f"{', '.join(patterns)}: expected at least 1 recording, found 0")
    return files


def group_by_speaker(directories: Iterable[Path], videos: bool = False) -> dict[str, list[Path]]:
    """Each speaker's files in directories of `<speaker>/**/<audio>`, sorted by speaker name."""
    speaker_files: dict[str, list[Path]] = {}
    for directory in filter(Path.is_dir, directories):
        for path in find_recordings(directory):
            speaker, *subpath = path.relative_to(directory).parts
            if subpath and (not videos or path.suffix.lower() in VIDEO_SUFFIXES):
                speaker_files.setdefault(speaker, []).append(path)
    return dict(sorted(speaker_files.items()))


def find_speakers(patterns: Sequence[str], min_count: int, videos: bool = False) -> dict[str, list[Path]]:
    """`group_by_speaker` on the directories that `patterns` match."""
    speaker_files = group_by_speaker(expand_patterns(patterns), videos)
    if len(speaker_files) < min_count:
        raise SepcliError(
            f"{', '.join(patterns)}: expected a speaker count of at least {min_count}, found "
            f"{len(speaker_files)}; the layout is <speaker>/**/<{'video' if videos else 'audio'}>"
        )
    return speaker_files


def load_normalized_audio(path: Path, sample_rate: int) -> np.ndarray:
    samples = load_audio(path, sample_rate)[0]
    samples = samples - samples.mean()
    return samples / max(samples.std() / NORMALIZED_RMS, np.abs(samples).max(), 1e-9)


def quantize_to_int16(samples: np.ndarray) -> np.ndarray:
    return np.rint(samples * INT16_SCALE).astype(np.int16)


def decode_clips(groups: Iterable[Sequence[Path]], sample_rate: int, cache: str | None) -> list[np.ndarray]:
    """One int16 clip per group: its files, normalized and concatenated. `cache` keeps them between runs."""

    def decode_group(paths: Sequence[Path]) -> np.ndarray:
        return np.concatenate([quantize_to_int16(load_normalized_audio(path, sample_rate)) for path in paths])

    def load_group(paths: Sequence[Path]) -> np.ndarray:
        if cache is None:
            return decode_group(paths)
        cache_key = (sample_rate, [(str(path.resolve()), path.stat().st_mtime_ns) for path in paths])
        cache_path = Path(cache, "audio", hashlib.sha256(repr(cache_key).encode()).hexdigest()[:24])
        if not cache_path.exists():
            with write_atomically(cache_path) as temp_path:
                decode_group(paths).tofile(temp_path)
        return np.fromfile(cache_path, np.int16)

    with ThreadPoolExecutor(get_cpu_count()) as pool:
        return list(pool.map(load_group, groups))
