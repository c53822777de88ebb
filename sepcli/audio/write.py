"""Write tracks block by block."""

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soundfile

from sepcli.errors import SepcliError, UsageError

SAMPLE_BYTES = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
SUBTYPES = {"wav": tuple(SAMPLE_BYTES), "flac": ("PCM_16", "PCM_24")}
TARGET_PEAK = 0.99
MAX_RIFF_DATA_BYTES = (1 << 32) - (1 << 17)


@dataclass(frozen=True)
class Encoding:
    format: str = "wav"
    subtype: str | None = None
    """None selects the input's bit depth, or the nearest that `format` supports."""

    def __post_init__(self) -> None:
        if self.format not in SUBTYPES:
            raise UsageError(f"--format must be {' or '.join(SUBTYPES)}, got {self.format!r}")
        if self.subtype not in (None, *SUBTYPES[self.format]):
            choices = ", ".join(SUBTYPES[self.format])
            raise UsageError(f"--subtype for {self.format} must be one of {choices}, got {self.subtype}")

    def choose_subtype(self, input_subtype: str) -> str:
        input_subtype = input_subtype.replace("ALAC", "PCM")
        if self.subtype or input_subtype in SUBTYPES[self.format]:
            return self.subtype or input_subtype
        return "PCM_24" if input_subtype in SAMPLE_BYTES else "PCM_16"


def write_tracks(
    blocks: Iterable[np.ndarray],
    paths: Sequence[Path],
    sample_rate: int,
    length: int,
    format: str = "wav",
    subtype: str = "FLOAT",
    comment: str = "",
    channel_count: int = 1,
) -> float:
    """Write `channel_count` rows of each block to each path. Returns the peak, above 1 if PCM clipped."""
    if format == "wav" and length * channel_count * SAMPLE_BYTES[subtype] > MAX_RIFF_DATA_BYTES:
        format = "rf64"
    peak = 0.0
    try:
        with ExitStack() as stack:
            files = []
            for path in paths:
                handle = stack.enter_context(path.open("w+b", buffering=0))
                sound_file = soundfile.SoundFile(
                    os.dup(handle.fileno()), "w", sample_rate, channel_count, subtype, format=format
                )
                files.append(stack.enter_context(sound_file))
                if comment:
                    sound_file.software, sound_file.comment = "sepcli", comment
            for block in blocks:
                peak = max(peak, float(block.max()), -float(block.min()))
                for sound_file, rows in zip(
                    files, np.split(_round_samples(block, subtype), len(files)), strict=True
                ):
                    sound_file.write(rows.T)
        # libsndfile does not report a failure to write the last frames of a FLAC file.
        for path in paths if format == "flac" else ():
            with (
                path.open("rb", buffering=0) as handle,
                soundfile.SoundFile(os.dup(handle.fileno())) as sound_file,
            ):
                sound_file.seek(length - 1)
                assert len(sound_file.read(2)) == 1
    except (soundfile.LibsndfileError, AssertionError) as error:
        _raise_write_error(paths)
        raise SepcliError(f"cannot write {sample_rate} Hz {subtype} as {format}: {error}") from error
    return peak


def compute_headroom_gain_db(peak: float) -> float:
    """Return the gain that prevents clipping at `peak`, or 0 if `peak` is at most 1."""
    return round(20 * math.log10(TARGET_PEAK / peak), 2) if peak > 1 else 0.0


def _round_samples(block: np.ndarray, subtype: str) -> np.ndarray:
    """Round 16-bit samples here, since libsndfile floors them and turns near-silence into -1."""
    if subtype == "PCM_16":
        return encode_samples(block, np.dtype(np.int16))
    return block


def encode_samples(samples: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`. Integers are rounded and clipped at full scale."""
    if dtype.kind == "i":
        full_scale = 2.0 ** (8 * dtype.itemsize - 1)
        samples = np.rint(samples.astype(f"f{2 * dtype.itemsize}") * full_scale).clip(
            -full_scale, full_scale - 1
        )
    return samples.astype(dtype)


def _raise_write_error(paths: Sequence[Path]) -> None:
    """libsndfile does not expose errno, so repeat a write to raise the underlying OSError."""
    for path in paths:
        with path.open("ab") as file:
            file.write(bytes(1 << 16))
