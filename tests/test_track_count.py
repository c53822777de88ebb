"""A batch in which the number of tracks is known only after separation."""

import os
from dataclasses import replace

import numpy as np
import pytest

from sepcli import Separator
from sepcli.batch.metadata import read_metadata
from sepcli.inference.offline import OfflineResult
from tests.batch_support import edit_samples, read_files, run_separate
from tests.support import list_files, read_audio, run_cli, run_cli_json, write_audio

SAMPLES_PER_SPEAKER = 100


@pytest.fixture(autouse=True)
def stub_speaker_count(monkeypatch):
    """Give each input one speaker per `SAMPLES_PER_SPEAKER`; track i holds the constant (i + 1) / 1024."""
    separate_offline = Separator.separate_offline

    def separate_with_count(separator, recording):
        result = separate_offline(separator, recording)
        count = result.sample_count // SAMPLES_PER_SPEAKER
        return replace(
            result,
            stored=replace(result.stored, track_indices=list(range(count))),
            speech_intervals=[[]] * count,
        )

    def render_blocks(result):
        yield np.arange(1, result.source_count + 1)[:, None] * np.full(result.sample_count, 1 / 1024)

    monkeypatch.setattr(Separator, "separate_offline", separate_with_count)
    monkeypatch.setattr(OfflineResult, "render_blocks", render_blocks)


def write_input(speaker_count, path="x.wav"):
    return write_audio(path, np.random.default_rng(0).normal(0, 0.1, speaker_count * SAMPLES_PER_SPEAKER))


def list_track_names(speaker_count):
    return [f"x_s{number}.wav" for number in range(1, speaker_count + 1)]


@pytest.mark.parametrize("speaker_count", [2, 12, 200])
def test_any_count_is_written_and_cached(speaker_count):
    (result,) = run_cli_json("separate", write_input(speaker_count))
    assert result["outputs"] == [f"separated/{name}" for name in list_track_names(speaker_count)]
    assert read_audio(result["outputs"][-1])[0] == speaker_count / 1024
    assert run_cli_json("separate", "x.wav") == [result | {"status": "skipped"}]
    os.remove(result["outputs"][-1])
    assert run_cli_json("separate", "x.wav") == [result]


def test_lower_count_removes_the_extra_tracks_unless_edited():
    run_separate(write_input(12))
    edit_samples("separated/x_s11.wav")
    os.remove("separated/x_s1.wav"), os.remove("separated/x_s2.wav")
    run_separate(write_input(3))
    assert list_files() == sorted([*list_track_names(3), "x_s11.wav"])


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_input_named_like_a_later_track_is_protected(flags):
    write_input(7, "in/x.wav"), write_input(2, "in/x_s7.wav")
    expected = read_files("in")["x_s7.wav"]
    assert run_separate("in", "-o", "in", *flags, status=1) == ["failed", "ok"]
    assert list_files("in") == ["x.wav", "x_s7.wav", "x_s7_s1.wav", "x_s7_s2.wav"]
    assert read_files("in")["x_s7.wav"] == expected


def test_single_file_has_one_channel_per_track(tmp_path):
    arguments = (write_input(9), "-o", "all.wav")
    assert run_separate(*arguments) + run_separate(*arguments) == ["ok", "skipped"]
    assert (1024 * read_audio("all.wav")[0]).tolist() == list(range(1, 10))
    assert read_metadata(tmp_path / "all.wav").source_count == 9
    assert "at most 8 channels, got 9" in run_cli("separate", "x.wav", "-o", "all.flac", status=1).stderr
