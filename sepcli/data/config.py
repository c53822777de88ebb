"""The `[data]` and `[conditions]` tables of a recipe. Field names are the recipe's keys."""

from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

Probability = Annotated[float, Meta(ge=0, le=1)]
Range = tuple[float, float]


@dataclass(frozen=True)
class DataConfig:
    """Directories, as paths or glob patterns relative to the working directory."""

    speech: tuple[str, ...] = ()
    mixtures: tuple[str, ...] = ()
    videos: tuple[str, ...] = ()
    noise: tuple[str, ...] = ()
    rooms: tuple[str, ...] = ()
    dev: tuple[str, ...] = ()
    cache: str | None = None
    length_exponent: Annotated[float, Meta(ge=0, le=1)] = 0.5
    """A speaker is drawn with a probability proportional to this power of their duration."""
    speaker_groups: dict[str, Probability] = field(default_factory=dict)
    """For a glob pattern of speaker names, the fraction of examples drawn from those speakers alone."""
    reserve_hours: Annotated[float, Meta(ge=0, le=1e5)] = 0.0
    """Device memory kept for directories that start to match `speech` during the run."""

    def __post_init__(self) -> None:
        if bool(self.speech or self.videos) == bool(self.mixtures):
            found = "both" if self.mixtures else "neither"
            raise ValueError(f"expected data.speech or data.videos, or else data.mixtures; got {found}")
        if (total := sum(self.speaker_groups.values())) > 1:
            raise ValueError(f"the fractions of data.speaker_groups must sum to at most 1, got {total:g}")


@dataclass(frozen=True)
class AugmentationConfig:
    """The probability of each condition per example, and its range. docs/training.md describes each key."""

    level_db: Range = (-5.0, 5.0)
    partial: Probability = 0.12
    turns: Probability = 0.06
    interjections: Probability = 0.0
    fewer: Probability = 0.1
    no_speech: Probability = 0.0
    alike: Probability = 0.0
    quiet: Probability = 0.08
    quiet_db: Range = (-15.0, -5.0)
    noise: Probability = 0.33
    snr_db: Range = (5.0, 25.0)
    room: Probability = 0.25
    synthetic_rooms: Probability = 0.0
    dereverberate: bool = True
    telephone: Probability = 0.1
    low_pass: Probability = 0.0
    speed: Annotated[float, Meta(ge=0, le=0.3)] = 0.12
    equaliser_db: float = 3.0
    shared_equaliser_db: float = 0.0
    plain_steps: int = 600
    same_speaker: Probability = 0.3
    hidden: Probability = 0.25
    from_speech: Probability = 0.7
    lost: Probability = 0.15
