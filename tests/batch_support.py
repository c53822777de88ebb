"""Helpers for the tests of `sepcli.batch`."""

from pathlib import Path

import soundfile

from tests.support import list_files, run_cli_json


def run_separate(*arguments, **keywords):
    """Return each input's status."""
    return [result["status"] for result in run_cli_json("separate", *arguments, **keywords)]


def read_files(directory="separated"):
    return {name: Path(directory, name).read_bytes() for name in list_files(directory)}


def rewrite_track(path, transform=lambda samples: samples, title=""):
    """Save the track again as an audio editor does, keeping its comment tag."""
    with soundfile.SoundFile(path) as sound:
        samples, comment = transform(sound.read(dtype="int16")), sound.comment
        settings = (sound.samplerate, sound.channels, sound.subtype)
    with soundfile.SoundFile(path, "w", *settings) as sound:
        sound.comment, sound.title = comment, title or "untitled"
        sound.write(samples)


def edit_samples(path):
    """Flip the lowest bit of every sample."""
    rewrite_track(path, lambda samples: samples ^ 1)
