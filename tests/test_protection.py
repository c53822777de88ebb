"""No run replaces or removes a user's file: edited tracks, other tools' files, and every input."""

import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator
from sepcli.batch import worker
from sepcli.batch.integrity import Integrity, check_integrity
from sepcli.batch.metadata import read_metadata
from tests.batch_support import edit_samples, read_files, rewrite_track, run_separate
from tests.support import CHECKPOINTS, DATA, EXAMPLE, list_files, run_cli, run_cli_json, run_ffmpeg


def trim_with_ffmpeg(path):
    run_ffmpeg("-i", path, "-t", 0.5, trimmed := f"trimmed{path.suffix}")
    os.replace(trimmed, path)


EDITS = {
    "samples": edit_samples,
    "trim": trim_with_ffmpeg,
    "short trim": lambda path: rewrite_track(path, lambda samples: samples[:-1]),
    "copy of the other track": lambda path: shutil.copy(path.with_stem("x_s2"), path),
}


@pytest.mark.parametrize("format", ["wav", "flac"])
@pytest.mark.parametrize("edit", EDITS)
def test_edited_track_is_replaced_only_with_overwrite(write_clip, edit, format):
    run_separate(write_clip("x.wav"), "--format", format)
    original = read_files()
    EDITS[edit](path := Path(f"separated/x_s1.{format}"))
    edited = read_files()
    for flags in ([], ["--raw"]):
        (result,) = run_cli_json("separate", "x.wav", "--format", format, *flags, status=1)
        assert f"{path} exists and was edited" in result["error"] and read_files() == edited
    assert run_separate("x.wav", "--format", format, "--overwrite") == ["ok"] and read_files() == original


def test_any_changed_sample_byte_counts_as_an_edit(write_clip):
    run_separate(write_clip("x.wav"))
    original = (path := Path("separated/x_s1.wav")).read_bytes()
    assert check_integrity(path, "s1", read_metadata(path)) is Integrity.INTACT

    @given(st.integers(-2 * 12000, -1), st.integers(1, 255))
    def check_edit(offset, mask):
        data = bytearray(original)
        data[offset] ^= mask
        path.write_bytes(data)
        assert check_integrity(path, "s1", read_metadata(path)) is Integrity.EDITED

    check_edit()


def test_retagged_track_is_current_but_not_replaced(write_clip):
    run_separate(write_clip("x.wav"))
    rewrite_track("separated/x_s1.wav", title="Ann")
    expected = read_files()
    assert run_separate("x.wav") + run_separate("x.wav", "--raw", status=1) == ["skipped", "failed"]
    assert read_files() == expected


def test_edit_saved_during_a_run_is_kept(write_clip, monkeypatch):
    run_separate(write_clip("x.wav"))
    expected, write_track_files = {}, worker.write_track_files

    def edit_then_write(*arguments):
        edit_samples("separated/x_s2.wav")
        expected.update(read_files())
        return write_track_files(*arguments)

    monkeypatch.setattr(worker, "write_track_files", edit_then_write)
    assert run_separate("x.wav", "--raw", status=1) == ["failed"] and read_files() == expected


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_tracks_of_0_6_1_are_recognised_and_need_overwrite(format):
    shutil.copytree(DATA / "formats/tracks-0.6.1" / format, "in")
    shutil.copy(DATA / "formats/tracks-0.6.1/call.wav", "in")
    expected = read_files("in")
    (result,) = run_cli_json("separate", "in", "-o", "in", "--format", format, "--rttm", status=1)
    assert result["input"] == "in/call.wav" and "may have been edited (sepcli 0.6.1" in result["error"]
    assert read_files("in") == expected
    arguments = ("in/call.wav", "-o", "in", "--format", format, "--rttm")
    assert run_separate(*arguments, "--overwrite") + run_separate(*arguments) == ["ok", "skipped"]


def test_stale_tracks_of_0_6_1_are_not_removed():
    shutil.copytree(DATA / "formats/tracks-0.6.1/flac", "separated")
    expected = read_files()
    run_separate(DATA / "formats/tracks-0.6.1/call.wav", "--overwrite")
    assert {name: data for name, data in read_files().items() if name.endswith(".flac")} == expected


@pytest.mark.parametrize("name", ["x_s2.wav", "x.rttm", "x.png"])
def test_files_of_other_tools_are_kept(write_clip, name):
    Path("separated").mkdir()
    Path("separated", name).write_text("mine")
    error = run_cli("separate", write_clip("x.wav"), "--rttm", "--plot", status=1).stderr
    assert f"separated/{name} exists" in error and "another tool" in error and read_files() == {name: b"mine"}


def test_edited_rttm_is_kept(write_clip):
    run_separate(write_clip("x.wav"), "--rttm")
    Path("separated/x.rttm").write_text("corrected")
    assert "x.rttm exists and was edited" in run_cli("separate", "x.wav", "--rttm", status=1).stderr
    assert run_separate("x.wav", "--raw") == ["ok"] and read_files()["x.rttm"] == b"corrected"


@pytest.mark.parametrize("flags", [[], ["--shard", "1/1"]])
def test_input_is_never_replaced(write_clip, flags):
    expected = write_clip("x_s1.wav").read_bytes()
    statuses = run_separate(write_clip("x.wav"), "x_s1.wav", "-o", ".", "--overwrite", *flags, status=1)
    assert statuses == ["failed", "ok"] and Path("x_s1.wav").read_bytes() == expected


@pytest.mark.parametrize("spelling", ["separated/mix_s1.wav", "link.wav"])
def test_voice_sample_is_not_removed_as_stale(spelling):
    run_separate(EXAMPLE / "mix.wav")
    expected = read_files()["mix_s1.wav"]
    os.symlink("separated/mix_s1.wav", "link.wav")
    run_separate(EXAMPLE / "mix.wav", "--voice", f"ann={spelling}")
    assert (
        list_files() == ["mix_ann.wav", "mix_s1.wav", "mix_s2.wav"] and read_files()["mix_s1.wav"] == expected
    )


@pytest.mark.parametrize("option", ["--voice", "--ref"])
def test_voice_sample_or_reference_is_not_replaced(option):
    run_separate(EXAMPLE / "mix.wav")
    expected = read_files()
    value = "ann=separated/mix_s2.wav" if option == "--voice" else "separated/mix_s2.wav"
    error = run_cli("separate", EXAMPLE / "mix.wav", option, value, "--overwrite", status=1).stderr
    assert "would replace the input separated/mix_s2.wav" in error and read_files() == expected


def test_file_list_and_model_are_not_replaced(write_clip):
    write_clip("x.wav")
    Path("x.rttm").write_text("x.wav")
    shutil.copy(CHECKPOINTS / "torchaudio.pt", "x.png")
    expected = read_files(".")
    for flags in (["--files-from", "x.rttm", "--rttm"], ["x.wav", "--model", "x.png", "--plot"]):
        assert (
            "would replace the input"
            in run_cli("separate", *flags, "-o", ".", "--overwrite", status=1).stderr
        )
    for command in ("convert", "export"):
        error = run_cli("models", command, "x.png", "-o", "x.png", "--overwrite", status=1).stderr
        assert "would replace the input x.png" in error
    assert read_files(".") == expected


@pytest.mark.parametrize(
    ("name", "flags", "byte_count"),
    [
        ("n" * 249, [], 256),
        ("語" * 83, [], 256),
        ("n" * 245, ["--residual"], 258),
        ("n" * 200, ["-o", "d" * 300], 300),
    ],
    ids=["ascii", "utf-8", "residual", "directory"],
)
def test_too_long_output_name_is_rejected_before_the_model_loads(
    write_clip, monkeypatch, name, flags, byte_count
):
    monkeypatch.delattr(Separator, "load")
    error = run_cli("separate", write_clip(f"{name}.wav"), *flags, status=1).stderr
    assert f"has {byte_count} bytes" in error and ".sepcli" not in error and os.listdir() == [f"{name}.wav"]


def test_directory_at_a_track_path_is_rejected(write_clip):
    Path("separated/x_s2.wav").mkdir(parents=True)
    error = run_cli("separate", write_clip("x.wav"), "--overwrite", status=1).stderr
    assert "separated/x_s2.wav: expected a file" in error and not list_files()
