"""Batch inputs, output names and output formats."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator, UsageError
from sepcli.audio import write
from sepcli.batch.file_list import parse_file_list
from sepcli.batch.paths import TemplatePaths
from sepcli.batch.plan import plan_batch, select_shard
from sepcli.batch.track_names import get_track_names
from tests.batch_support import read_files, run_separate
from tests.support import (
    RATE,
    compute_snr_db,
    list_files,
    read_audio,
    run_cli,
    run_cli_json,
    run_ffmpeg,
    write_audio,
)

UNUSUAL_NAMES = [
    "a b;$(x).WAV",
    "-x.flac",
    "絆[1].m4a",
    "{x}.wav",
    "a_1.7_b_-1.7.wav",
    "http:x.mp3",
    "%d.m4a",
    "a\nb.wav",
    "caf\udce9.wav",
    "n" * 240 + ".wav",
]


def test_directory_is_mirrored_and_only_the_invalid_file_fails(write_clip):
    write_clip("calls/a/x.flac"), write_clip("calls/z.WAV"), write_clip("calls/.hidden/y.wav")
    Path("calls/b.wav").touch(), Path("calls/notes.txt").write_text("no audio")
    results = run_cli_json("separate", "calls", "-o", "out", status=1)
    assert [(result["input"], result["status"]) for result in results] == [
        ("calls/b.wav", "failed"),
        ("calls/z.WAV", "ok"),
        ("calls/a/x.flac", "ok"),
    ]
    assert "empty" in results[0]["error"]
    assert list_files("out") == ["a/x_s1.wav", "a/x_s2.wav", "z_s1.wav", "z_s2.wav"]


def test_directory_with_no_recordings_fails():
    Path("calls").mkdir()
    assert run_cli("separate", "calls", status=1).stderr.startswith("sepcli: calls: no recordings")


def test_summary_counts_the_files_that_a_scan_ignored(write_clip):
    write_clip("in/x.wav"), write_clip("in/y.dat", format="WAV")
    assert "ignored" not in run_cli("denoise", "in").stderr and len(list_files()) == 2
    Path("in/notes.txt").write_text("no audio")
    summary = run_cli("denoise", "in").stderr
    assert summary.endswith("; ignored 1 file not recognised as audio or video, such as in/notes.txt\n")
    assert "ignored" not in run_cli("denoise", "in", "in/notes.txt", status=1).stderr.splitlines()[-1]
    Path("in/z.json").write_text("{}")
    assert "ignored 2 files" in run_cli("denoise", "in").stderr


def test_batch_results_equal_the_api(write_clip):
    paths = [write_clip(f"in/{index}.wav", subtype="FLOAT") for index in range(8)]
    separator = Separator()
    for path, result in zip(paths, run_cli_json("separate", "in"), strict=True):
        assert compute_snr_db([read_audio(track) for track in result["outputs"]], separator(path).audio) > 35


def test_any_legal_file_name_works(write_clip):
    for name in UNUSUAL_NAMES:
        run_ffmpeg("-i", write_clip("source.wav"), f"file:{name}")
    write_clip("really a wav.mp3", format="WAV")
    names = [*UNUSUAL_NAMES, "really a wav.mp3"]
    assert " 0 up to date" in run_cli("separate", "--rttm", "--", *names).stderr
    assert list_files() == sorted(
        f"{Path(name).stem}{suffix}" for name in names for suffix in ("_s1.wav", "_s2.wav", ".rttm")
    )
    assert f"0 done, {len(names)} up to date" in run_cli("separate", "--rttm", "--", *names).stderr


@pytest.mark.parametrize("delimiter", ["\n", "\r\n", "\0", "  \n", "\t\r\n  "])
def test_file_list_is_mirrored(write_clip, delimiter):
    names = [str(write_clip(name)) for name in ("top/d1/x y.wav", "top/d2/z.wav")]
    run_cli("separate", "--files-from", "-", stdin=delimiter.join([*names, ""]))
    assert list_files() == ["d1/x y_s1.wav", "d1/x y_s2.wav", "d2/z_s1.wav", "d2/z_s2.wav"]


def test_file_list_keeps_spaces_and_quotes_that_are_part_of_a_name():
    Path("a.wav ").touch(), Path('"b.wav"').touch()
    data = b'\xef\xbb\xbfa.wav \n"b.wav" \n \n"c d.wav"\ne.wav \n'
    assert parse_file_list(data) == ["a.wav ", '"b.wav"', "c d.wav", "e.wav"]


def test_equal_stems_in_one_run_are_disambiguated(write_clip):
    paths = map(write_clip, ("d1/x.wav", "d2/x.wav", "d1/x.flac", "d2/y.wav"))
    assert [result["outputs"][0] for result in run_cli_json("separate", *paths, "d2/../d2/y.wav")] == [
        f"separated/{stem}_s1.wav" for stem in ("d1/x.wav", "d2/x", "d1/x.flac", "y")
    ]


def test_equal_stems_in_separate_runs_do_not_overwrite(write_clip):
    run_separate(write_clip("d1/x.wav"), "--residual")
    original = read_files()
    for path in (write_clip("d2/x.wav"), write_clip("d1/x.flac")):
        assert "another input, named x.wav" in run_cli("separate", path, status=1).stderr
    assert read_files() == original
    run_separate("d2/x.wav", "--overwrite")
    assert list_files() == ["x_s1.wav", "x_s2.wav"] and read_files()["x_s1.wav"] != original["x_s1.wav"]
    assert run_cli_json("separate", "d2/x.wav", "--root", ".")[0]["outputs"][0] == "separated/d2/x_s1.wav"


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["a", "b", "a/b", "."]),
            st.sampled_from(["x", "x.wav", "y", "1x", "x_s1"]),
            st.sampled_from([".wav", ".mp3"]),
        ),
        unique=True,
    ),
    st.sampled_from(["{stem}_{track}", "{track}/{stem}", "{track}{stem}"]),
)
def test_planned_outputs_never_collide_for_any_track_count(parts, template):
    paths = TemplatePaths(Path("out"), template, "wav")
    inputs = [f"{directory}/{stem}{suffix}" for directory, stem, suffix in parts]
    try:
        jobs = plan_batch(inputs, [], paths, get_track_names(Separator())).jobs
    except UsageError as error:
        assert "would write the same files" in str(error)
        return
    outputs = {paths.get_track_path(job, f"s{number}") for job in jobs for number in range(1, 31)}
    assert len(outputs) == 30 * len(parts)
    shards = [select_shard(jobs, f"{number}/3") for number in (1, 2, 3)]
    assert sorted(job.input for shard in shards for job in shard) == sorted(job.input for job in jobs)
    assert select_shard(jobs[1:], "1/3") == [job for job in shards[0] if job in jobs[1:]]


def test_track_is_processed_when_requested_without_its_origin(write_clip):
    run_separate(write_clip("x.wav"))
    run_cli("denoise", "separated", "-o", "clean")
    assert list_files("clean") == ["x_s1_speech.wav", "x_s2_speech.wav"]
    assert len(run_cli_json("denoise", "--files-from", "-", stdin="separated/x_s1.wav")) == 1
    assert len(run_cli_json("denoise", "separated", "-o", ".")) == 2


@pytest.mark.parametrize(
    ("subtype", "flags", "expected"),
    [
        ("PCM_24", [], "WAV PCM_24"),
        ("FLOAT", [], "WAV FLOAT"),
        ("ULAW", [], "WAV PCM_16"),
        ("FLOAT", ["--format", "flac"], "FLAC PCM_24"),
        ("PCM_16", ["--subtype", "PCM_32"], "WAV PCM_32"),
    ],
)
def test_sample_rate_length_and_bit_depth_are_kept(mixture, subtype, flags, expected):
    write_audio("x.wav", mixture[:44101], 44100, subtype)
    (result,) = run_cli_json("separate", "x.wav", "--residual", *flags)
    info = soundfile.info(result["outputs"][0])
    assert (f"{info.format} {info.subtype}", info.samplerate, info.frames) == (expected, 44100, 44101)
    assert compute_snr_db(sum(map(read_audio, result["outputs"])), read_audio("x.wav")) > 60


def test_track_too_long_for_riff_is_rf64(write_clip, monkeypatch):
    monkeypatch.setattr(write, "MAX_RIFF_DATA_BYTES", 20000)
    assert run_separate(write_clip("x.wav")) + run_separate("x.wav") == ["ok", "skipped"]
    assert soundfile.info("separated/x_s1.wav").format == "RF64"


def test_tracks_that_would_clip_share_one_reported_gain(mixture):
    (result,) = run_cli_json("separate", write_audio("x.wav", np.clip(20 * mixture, -1, 1)))
    assert result["gain_db"] < 0 and f"attenuated by {-result['gain_db']:.2f} dB" in result["warnings"][-1]
    expected = Separator()("x.wav").audio * 10 ** (result["gain_db"] / 20)
    assert compute_snr_db([read_audio(path) for path in result["outputs"]], expected) > 70


def test_name_template_sets_the_track_paths(write_clip):
    run_separate(write_clip("x.wav"), "--name", "{track}/{stem}")
    assert list_files() == ["s1/x.wav", "s2/x.wav"]
    error = run_cli("separate", "x.wav", write_clip("y.wav"), "--name", "{track}", status=2).stderr
    assert "x.wav and y.wav would write the same files" in error


@pytest.mark.parametrize(
    "flags",
    [
        *(["--name", name] for name in ("{stem}", "../{track}", "{track}{0}", "{track.upper}", "{track")),
        *(["--shard", shard] for shard in ("0/2", "3/2", "x")),
        *([option, ""] for option in ("-o", "--files-from", "--voice")),
        ["--format", "mp3"],
        ["--format", "flac", "--subtype", "FLOAT"],
        ["-o", "-", "--json"],
        ["-o", "x.wav"],
        ["-"],
        [""],
    ],
    ids=" ".join,
)
def test_usage_error_is_one_line_that_names_the_value(write_clip, flags):
    error = run_cli("separate", write_clip("x.wav"), *flags, status=2).stderr
    assert error.count("\n") == 1 and (flags[-1] or "empty string") in error and list_files(".") == ["x.wav"]


def test_denoise_limits_attenuation_and_writes_the_residual():
    noise = np.random.default_rng(0).normal(0, 0.05, 3 * RATE)
    run_cli("denoise", write_audio("x.wav", noise, subtype="FLOAT"), "--max-attenuation", 12, "--residual")
    speech, residual = read_audio("separated/x_speech.wav"), read_audio("separated/x_noise.wav")
    assert 0.25 <= speech.std() / noise.std() < 0.35 and compute_snr_db(speech + residual, noise) > 80


def test_denoise_rejects_a_separation_model(write_clip):
    assert (
        "has 2 outputs" in run_cli("denoise", write_clip("x.wav"), "--model", "sandglasset", status=2).stderr
    )


def test_references_are_scored_against_the_selected_channel(voices, mixture):
    write_audio("mono.wav", mixture), write_audio("stereo.wav", [mixture, voices[0]])
    flags = ("--channel", 1, "--ref", write_audio("a.wav", voices[0]))
    mono, stereo = (run_cli_json("separate", name, *flags)[0] for name in ("mono.wav", "stereo.wav"))
    assert mono["si_snri"] == stereo["si_snri"]


def test_references_may_lack_aac_padding_but_no_other_samples(voices, mixture):
    first, second = (write_audio(f"{index}.wav", voices[index], subtype="FLOAT") for index in (0, 1))
    flags = ("--ref", first, "--ref", second)
    (lossless,) = run_cli_json("separate", write_audio("x.wav", mixture, subtype="FLOAT"), *flags)
    for name, padding in (("aac.m4a", 0), ("padded.mka", 992)):  # only M4A stores the exact length
        run_ffmpeg("-i", "x.wav", "-c:a", "aac", "-b:a", "192k", name)
        (lossy,) = run_cli_json("separate", name, *flags)
        assert len(read_audio(lossy["outputs"][0])) == len(mixture) + padding
        assert abs(lossless["si_snri"] - lossy["si_snri"]) < 1
    longer = write_audio("longer.wav", np.pad(mixture, (0, 100)), subtype="FLOAT")
    error = run_cli("separate", longer, *flags, status=1).stderr
    assert "0.wav: 84000 samples at 16000 Hz, but its mixture has 84100 samples" in error


def test_missing_reference_fails_before_any_work(write_clip):
    error = run_cli("separate", write_clip("x.wav"), "--ref", "absent.wav", status=1).stderr
    assert error == "sepcli: absent.wav: No such file or directory\n" and not list_files()
