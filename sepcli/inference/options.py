"""The options of a separation. Importing this module does not import torch."""

from dataclasses import dataclass
from numbers import Integral
from pathlib import Path

from sepcli.diarization.config import MAX_SPEAKERS
from sepcli.errors import UsageError

MIN_CHUNK_SECONDS, CHUNK_SECONDS, MAX_CHUNK_SECONDS = 0.5, 4.0, 120.0
MAX_THREADS = 1024
DEVICES = ("auto", "cpu", "cuda", "mps")
PRECISIONS = ("auto", "float32", "plain")
"""`float32` is optimized inference without bfloat16 or int8. `plain` disables optimization and bypass."""


@dataclass(frozen=True, kw_only=True)
class Options:
    """The field names are the keywords of `Separator`, and keys of the outputs' metadata."""

    model: str | None = None
    second_pass: str | None = None
    """The model that separates the overlaps again."""
    speakers: int | None = None
    """The exact number of tracks. None finds the number of speakers."""
    min_speakers: int | None = None
    max_speakers: int | None = None
    denoise: bool = False
    model_rate: int | None = None
    channel: int | None = None
    voices: tuple[tuple[str, Path], ...] = ()
    """The enrollment samples that are files."""
    face: int | None = None
    raw: bool = False
    residual: bool = False
    max_attenuation: float | None = None
    chunk: float = CHUNK_SECONDS
    overlap: float | None = None
    precision: str = "auto"
    device: str = "auto"
    threads: int | None = None

    def __post_init__(self) -> None:
        if not MIN_CHUNK_SECONDS <= self.chunk <= MAX_CHUNK_SECONDS:
            raise UsageError(
                f"chunk must be between {MIN_CHUNK_SECONDS:g} and {MAX_CHUNK_SECONDS:g} s, "
                f"got {self.chunk:g} s"
            )
        if not 0 <= self.overlap_seconds <= self.chunk / 2:
            raise UsageError(
                f"overlap must be between 0 and chunk / 2 ({self.chunk / 2:g} s), "
                f"got {self.overlap_seconds:g} s"
            )
        for name, choice, choices in (
            ("device", self.device, DEVICES),
            ("precision", self.precision, PRECISIONS),
        ):
            if choice not in choices:
                raise UsageError(f"{name} must be one of {', '.join(choices)}, got {choice!r}")
        if self.threads is not None and not 1 <= self.threads <= MAX_THREADS:
            raise UsageError(f"threads must be between 1 and {MAX_THREADS}, got {self.threads}")
        for name, number in ("channel", self.channel), ("face", self.face):
            if number is not None and number < 1:
                raise UsageError(f"{name} must be 1 or more, got {number}")
        self._check_speaker_counts()

    def _check_speaker_counts(self) -> None:
        counts = {
            "speakers": self.speakers,
            "min_speakers": self.min_speakers,
            "max_speakers": self.max_speakers,
        }
        for name, count in counts.items():
            if count is not None and not (isinstance(count, Integral) and 1 <= int(count) <= MAX_SPEAKERS):
                raise UsageError(f"{name} must be an integer between 1 and {MAX_SPEAKERS}, got {count!r}")
        if (self.min_speakers or self.max_speakers) and (self.speakers or self.raw or self.denoise):
            raise UsageError("min_speakers and max_speakers cannot be combined with speakers, raw or denoise")
        if self.min_speakers and self.max_speakers and self.min_speakers > self.max_speakers:
            raise UsageError(
                f"min_speakers must be at most max_speakers ({self.max_speakers}), got {self.min_speakers}"
            )

    @property
    def overlap_seconds(self) -> float:
        return self.chunk / 8 if self.overlap is None else self.overlap

    def get_chunk_size(self, rate: int) -> tuple[int, int]:
        """Return the chunk's length and overlap, in samples or video frames at `rate` per second."""
        length = round(self.chunk * rate)
        return length, min(round(self.overlap_seconds * rate), length // 2)


def check_max_attenuation(max_attenuation_db: float | None, stream_count: int) -> None:
    if max_attenuation_db is None:
        return
    if not max_attenuation_db >= 0:
        raise UsageError(f"max_attenuation must be 0 dB or more, got {max_attenuation_db:g} dB")
    if stream_count != 1:
        raise UsageError(f"max_attenuation needs a model with 1 output, got one with {stream_count}")
