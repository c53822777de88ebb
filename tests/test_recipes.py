"""The README's first example and docs/recipes.md, run as written."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sepcli.data.rttm import read_rttm
from sepcli.metrics.si_snr import compute_si_snr
from tests.example_meeting import render_sources
from tests.support import (
    EXAMPLE,
    ROOT,
    compute_snr_db,
    list_files,
    read_audio,
    run_cli,
    run_ffmpeg,
    write_audio,
)

MIN_SI_SNR_DB = 10


@pytest.fixture(autouse=True)
def copy_example(monkeypatch, use_temporary_working_directory):
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    shutil.copytree(EXAMPLE, "docs/example")


def read_code_block(heading, language):
    section = (ROOT / "docs/recipes.md").read_text().partition(f"\n## {heading}")[2]
    return re.search(rf"```{language}\n(.*?)```", section, re.DOTALL)[1]


def run_recipe(heading):
    command = ["bash", "-euo", "pipefail", "-c", read_code_block(heading, "sh")]
    return subprocess.run(command, check=True, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)


def test_readme_meeting_gives_the_printed_files_and_a_track_per_speaker():
    command, expected = re.search(
        r"\$ sepcli (.*?)\n(.*?)```", (ROOT / "README.md").read_text(), re.S
    ).groups()
    assert run_cli(*shlex.split(command)).stdout == expected
    sources = render_sources()
    assert compute_snr_db(read_audio(EXAMPLE / "meeting.flac"), sources.sum(0)) > 60
    for number, source in enumerate(sources, 1):
        assert compute_si_snr(read_audio(f"separated/meeting_s{number}.wav"), source) > MIN_SI_SNR_DB


def test_podcast_tracks_sum_to_the_input_and_have_labels():
    write_audio("source.wav", render_sources()[[0, 2]].sum(0))
    run_ffmpeg("-i", "source.wav", "-ar", 44100, "-ac", 2, "podcast.mp3")
    run_recipe("A podcast")
    paths = [f"project/podcast_{name}.wav" for name in ("s1", "s2", "residual")]
    assert {(info.samplerate, info.subtype) for info in map(soundfile.info, paths)} == {(44100, "PCM_24")}
    assert compute_snr_db(sum(map(read_audio, paths)), read_audio("podcast.mp3").mean(1)) > 60
    labels = [line.split("\t") for line in Path("project/labels.txt").read_text().splitlines()]
    assert [name for _, _, name in labels] == ["s1", "s2", "s1", "s2"]
    for speaker, turns in read_rttm(Path("project/podcast.rttm")).items():
        intervals = [(float(start), float(end)) for start, end, name in labels if name == speaker]
        assert np.allclose(intervals, turns)


def test_transcript_attributes_words_to_their_speakers():
    write_audio("calls/a b;$(c).wav", render_sources()[[0, 2]].sum(0))
    Path("transcribe.py").write_text(read_code_block("Calls", "python"))
    run_recipe("Calls")
    heading, *lines = Path("transcript.txt").read_text().splitlines()
    assert heading == "# calls/a b;$(c).wav"
    expected = (
        r"00:00\] s1: .*selfish",
        r"00:07\] s2: .*92",
        r"00:\d\d\] s1: .*young man",
        r"00:12\] s2: .*something",
    )
    for pattern, line in zip(expected, lines, strict=True):
        assert re.search(pattern, line)


@pytest.mark.skipif(not all(map(shutil.which, ("ffmpeg", "jq"))), reason="needs ffmpeg and jq")
def test_enrolled_speaker_is_extracted_from_the_meeting():
    assert run_recipe("One speaker").stdout == "true\n"
    assert list_files("extracted") == ["meeting_chair.wav", "meeting_s2.wav", "meeting_s3.wav"]
    assert compute_si_snr(read_audio("extracted/meeting_chair.wav"), render_sources()[0]) > MIN_SI_SNR_DB
