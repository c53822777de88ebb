"""RTTM, the text format of speaker turns."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from sepcli.errors import SepcliError

type SpeakerTurns = dict[str, list[tuple[float, float]]]
"""Each speaker's (start, end) seconds."""

MAX_FIELD_COUNT = 10
IGNORED_LINE = re.compile(
    r"\s*($|;|#|(SEGMENT|NOSCORE|NO_RT_METADATA|LEXEME|NON-LEX|NON-SPEECH|FILLER|EDIT|IP|SU|CB|A/P"
    r"|SPKR-INFO)\s)"
)
"""A blank line, a comment, or one of RTTM's other record types."""


def format_rttm(recording_name: str, turns: Mapping[str, Iterable[tuple[float, float]]]) -> str:
    """One line per turn, sorted by start. Whitespace in a name becomes `_`, since it separates fields."""

    def escape_whitespace(name: str) -> str:
        return re.sub(r"\s", "_", name)

    rows = sorted((start, end, speaker) for speaker, intervals in turns.items() for start, end in intervals)
    return "".join(
        f"SPEAKER {escape_whitespace(recording_name)} 1 {start:.3f} {end - start:.3f} "
        f"<NA> <NA> {escape_whitespace(speaker)} <NA> <NA>\n"
        for start, end, speaker in rows
    )


def read_rttm(path: Path) -> SpeakerTurns:
    """The `SPEAKER` lines of a file that describes one recording."""
    turns: SpeakerTurns = {}
    recording_names = set()
    for line_number, line in enumerate(path.read_text("utf-8-sig", "surrogateescape").splitlines(), 1):
        if IGNORED_LINE.match(line):
            continue
        fields = line.split()
        try:
            start, duration, speaker = float(fields[3]), float(fields[4]), fields[7]
        except (IndexError, ValueError):
            start = duration = math.nan
        # A space in FILE or NAME adds a field, which would shift the times or merge speakers.
        is_turn = fields[0] == "SPEAKER" and len(fields) <= MAX_FIELD_COUNT
        if not (is_turn and 0 <= start < math.inf and 0 <= duration < math.inf):
            raise SepcliError(
                f"{path}: line {line_number}: expected SPEAKER FILE CHANNEL START DURATION <NA> <NA> NAME "
                f"in UTF-8, with seconds written like 0.5 and no space in a name, got {line[:200]!r}"
            )
        recording_names.add(fields[1])
        turns.setdefault(speaker, []).append((start, start + duration))
    if len(recording_names) > 1:
        raise SepcliError(f"{path}: expected the turns of 1 recording, found {len(recording_names)}")
    return turns
