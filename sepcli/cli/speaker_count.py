"""`--speakers`, `--min-speakers` and `--max-speakers`."""

from dataclasses import dataclass

from sepcli.errors import UsageError


@dataclass(frozen=True)
class SpeakerCount:
    exact: int | None
    minimum: int | None
    maximum: int | None
    is_specified: bool
    """Whether any of the flags was given, including `--speakers auto`."""


def parse_speaker_count(speakers: str | None, minimum: int | None, maximum: int | None) -> SpeakerCount:
    """`Options` checks the ranges."""
    try:
        exact = None if speakers is None or speakers.lower() == "auto" else int(speakers)
    except ValueError as error:
        raise UsageError(f"--speakers must be auto or an integer, got {speakers!r}") from error
    return SpeakerCount(exact, minimum, maximum, (speakers, minimum, maximum) != (None, None, None))
