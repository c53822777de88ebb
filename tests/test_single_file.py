"""`-o FILE.wav`: one file with a channel per track."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.batch_support import edit_samples, read_files, run_separate
from tests.support import EXAMPLE, list_files, read_audio, run_cli, run_cli_json


@pytest.mark.parametrize(("path", "format"), [("clean.wav", "WAV"), ("new/Clean.FLAC", "FLAC")])
@pytest.mark.parametrize("command", ["separate", "denoise"])
def test_channels_equal_the_separate_tracks(write_clip, command, path, format):
    (expected,) = run_cli_json(command, write_clip("x.wav"), "--residual")
    (result,) = run_cli_json(command, "x.wav", "--residual", "-o", path)
    assert result == expected | {"outputs": [path]} and soundfile.info(path).format == format
    assert np.array_equal(read_audio(path).T, [read_audio(track) for track in expected["outputs"]])


def test_rerun_follows_the_cache_rule(write_clip):
    arguments = (write_clip("x.wav"), "-o", "out/both.wav", "--rttm")
    assert run_separate(*arguments) + run_separate(*arguments) == ["ok", "skipped"]
    assert list_files("out") == ["both.rttm", "both.wav"]
    assert run_separate(*arguments, "--residual") == ["ok"] and read_audio("out/both.wav").shape == (12000, 3)
    run_cli("denoise", "x.wav", "-o", "out/both.wav")
    assert list_files("out") == ["both.wav"] and read_audio("out/both.wav").shape == (12000,)
    assert "another input" in run_cli("denoise", write_clip("y.wav"), "-o", "out/both.wav", status=1).stderr
    edit_samples("out/both.wav")
    assert "was edited" in run_cli("denoise", "x.wav", "-o", "out/both.wav", status=1).stderr


def test_references_are_scored_against_the_channels():
    arguments = (
        "separate",
        EXAMPLE / "mix.wav",
        "--ref",
        EXAMPLE / "cards.wav",
        "--ref",
        EXAMPLE / "caller.wav",
    )
    assert run_cli_json(*arguments, "-o", "both.wav")[0]["si_snri"] == run_cli_json(*arguments)[0]["si_snri"]


def test_standard_input_is_written_to_the_file(write_clip):
    run_cli("denoise", "-", "-o", "piped.wav", stdin=write_clip("x.wav").read_bytes())
    run_cli("denoise", "x.wav", "-o", "named.wav")
    assert np.array_equal(read_audio("piped.wav"), read_audio("named.wav"))


def test_trailing_slash_or_existing_directory_means_a_directory(write_clip):
    run_cli("denoise", write_clip("x.wav"), "-o", "out.wav/")
    run_cli("denoise", write_clip("y.wav"), "-o", "out.wav")
    assert sorted(os.listdir("out.wav")) == ["x_speech.wav", "y_speech.wav"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in/x.wav", "in/y.wav", "-o", "a.wav"], "needs one input file, got 2 inputs"),
        (["in", "-o", "a.wav"], "got the directory in"),
        (["in/x.wav", "-o", "a.mp3"], "the extension .wav or .flac, got .mp3"),
        (["in/x.wav", "-o", "a.wav", "--format", "flac"], "needs --format wav, got --format flac"),
        (["in/x.wav", "-o", "a.wav", "--name", "{track}"], "cannot be used with --name"),
        (["in/x.wav", "-o", "in/x.wav", "--overwrite"], "got an input"),
        (["in/x.wav", "-o", "in/y.wav", "--ref", "in/y.wav", "--overwrite"], "got an input"),
    ],
)
def test_conflicting_options_are_usage_errors(write_clip, arguments, message):
    write_clip("in/x.wav"), write_clip("in/y.wav")
    expected = read_files(".")
    assert message in run_cli("denoise", *arguments, status=2).stderr
    assert read_files(".") == expected and list(Path().iterdir()) == [Path("in")]
