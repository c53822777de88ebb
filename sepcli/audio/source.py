"""A recording that is read block by block, independent of its decoder."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np

from sepcli.dsp.blocks import Blocks
from sepcli.errors import SepcliError

MIN_RATE, MAX_RATE = 4_000, 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 1e12
BLOCK_SAMPLES = 1 << 16


@dataclass
class AudioSource:
    sample_rate: int
    channel_count: int
    decode: Callable[[], Blocks]
    """Yields (channels, samples) blocks, from the start on each call if `is_seekable`."""
    duration_seconds: float | None = None
    """The declared duration, for progress bars only."""
    subtype: str = "PCM_16"
    is_seekable: bool = True
    warnings: list[str] = field(default_factory=list)
    max_padding_samples: int = 0
    """An upper bound on the samples that the encoder appended."""

    def __post_init__(self) -> None:
        check_limits(self.sample_rate, self.channel_count)

    def read_blocks(self) -> Blocks:
        """Yield the non-empty blocks of `decode`, after checking that their samples are finite."""
        is_empty = True
        for block in self.decode():
            if not block.size:
                continue
            if not (peak := np.abs(block).max()) < MAX_AMPLITUDE:
                found = "NaN" if np.isnan(peak) else f"{peak:g}"
                raise SepcliError(f"samples must be finite and below {MAX_AMPLITUDE:g}, got {found}")
            is_empty = False
            yield block
        if is_empty:
            raise SepcliError("no audio samples: expected at least one, decoded 0")

    def add_warnings(self, warnings: Iterable[str]) -> None:
        """Append the `warnings` that an earlier pass has not already reported."""
        self.warnings[:] = dict.fromkeys([*self.warnings, *warnings])


def check_limits(sample_rate: int, channel_count: int) -> None:
    if not MIN_RATE <= sample_rate <= MAX_RATE:
        raise SepcliError(f"sample rate must be between {MIN_RATE} and {MAX_RATE} Hz, got {sample_rate} Hz")
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise SepcliError(f"expected 1 to {MAX_CHANNELS} channels, got {channel_count} channels")


def convert_to_float32(samples: np.ndarray) -> np.ndarray:
    """Scale signed or unsigned integer PCM to [-1, 1). Floats keep their values."""
    if samples.dtype.kind == "f":
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32) * 2.0 ** (1 - 8 * samples.itemsize)
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def wrap_array(samples: np.ndarray, sample_rate: float) -> AudioSource:
    """Wrap a 1-D array, or a 2-D array with channels on the shorter axis. Integers are full-scale PCM."""
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu" or samples.dtype == np.int64:
        found = f"{samples.dtype} of shape {samples.shape}"
        raise SepcliError(f"expected floats or 8- to 32-bit PCM integers with one or two axes, not {found}")
    samples = np.atleast_2d(samples)
    if len(samples) > samples.shape[1] > 0:
        samples = samples.T

    def decode_blocks() -> Blocks:
        for start in range(0, samples.shape[1], BLOCK_SAMPLES):
            yield convert_to_float32(samples[:, start : start + BLOCK_SAMPLES].copy(order="K"))

    duration = samples.shape[1] / max(sample_rate, 1)
    return AudioSource(round(sample_rate), len(samples), decode_blocks, duration, "FLOAT")
