"""The README's simulated meeting, from three speakers of tests/data/speech.

    python -m tests.example_meeting

rewrites docs/example/meeting.flac and its plot, docs/meeting.png.
"""

import shutil
import tempfile

import numpy as np

from tests.support import EXAMPLE, RATE, load_test_speech, run_cli, write_audio

SPEAKERS = ("reader", "allison", "caller")
DURATION_SECONDS = 15
TURNS = (
    # speaker, start in the meeting, start and end in the speaker's recording
    ("reader", 0.3, 10.1, 15.3),
    ("allison", 4.6, 0.0, 3.0),
    ("caller", 7.0, 0.0, 3.2),
    ("reader", 9.6, 7.1, 10.1),
    ("caller", 12.2, 3.2, 5.25),
)


def render_sources():
    """Return (speakers, samples), in order of first speech."""
    sources = np.zeros((len(SPEAKERS), DURATION_SECONDS * RATE), np.float32)
    for speaker, *times in TURNS:
        offset, start, end = (round(seconds * RATE) for seconds in times)
        sources[SPEAKERS.index(speaker), offset : offset + end - start] = load_test_speech(speaker)[start:end]
    return sources


if __name__ == "__main__":
    write_audio(EXAMPLE / "meeting.flac", render_sources().sum(0))
    with tempfile.TemporaryDirectory() as directory:
        run_cli("separate", EXAMPLE / "meeting.flac", "--plot", "-o", directory)
        shutil.copy(f"{directory}/meeting.png", EXAMPLE.parent)
