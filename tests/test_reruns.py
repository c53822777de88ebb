"""The rerun cache: what is skipped, what is redone, and which stale files are removed."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sepcli.batch import cache_key
from sepcli.batch.metadata import read_metadata
from sepcli.checkpoints import registry
from tests.batch_support import edit_samples, read_files, run_separate
from tests.support import CHECKPOINTS, EXAMPLE, imports_torch, list_files, read_audio, run_cli, run_cli_json

CARDS, CALLER = EXAMPLE / "cards.wav", EXAMPLE / "caller.wav"


def test_rerun_redoes_only_missing_or_stale_outputs(write_clip):
    for name in "abcd":
        write_clip(f"in/{name}.wav")
    assert run_separate("in") == ["ok"] * 4
    assert run_separate("in") == ["skipped"] * 4 and not imports_torch("separate", "in")
    os.remove("separated/a_s2.wav")
    status = os.stat("in/b.wav")
    os.utime(write_clip("in/b.wav"), ns=(status.st_atime_ns, status.st_mtime_ns))
    os.utime("in/c.wav")
    os.truncate("separated/d_s1.wav", 9000)
    assert run_separate("in") == ["ok", "ok", "skipped", "ok"]
    shutil.move("in", "moved")
    assert run_separate("moved", "--threads", 1) == ["skipped"] * 4


@pytest.mark.parametrize(
    "flags",
    [
        ["--raw"],
        ["--model", "conv-tasnet"],
        ["--subtype", "float"],
        ["--rttm"],
        ["--residual"],
        ["--chunk", 0.5],
        ["--overlap", 0],
        ["--precision", "plain"],
        ["--model-rate", 8000],
        ["--channel", 1],
    ],
    ids=lambda flags: flags[0],
)
def test_changed_option_is_redone_once(write_clip, flags):
    run_separate(write_clip("x.wav"))
    assert run_separate("x.wav", *flags) + run_separate("x.wav", *flags) == ["ok", "skipped"]


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_truncated_track_is_rewritten(write_clip, format):
    run_separate(write_clip("x.wav"), "--format", format)
    expected = read_files()
    os.truncate(f"separated/x_s1.{format}", len(expected[f"x_s1.{format}"]) // 2)
    assert run_separate("x.wav", "--format", format) == ["ok"] and read_files() == expected


def test_swapped_voice_names_swap_the_tracks():
    run_separate(EXAMPLE / "mix.wav", "--voice", f"ann={CARDS}", "--voice", f"bob={CALLER}")
    first_ann = read_audio("separated/mix_ann.wav")
    swapped = (EXAMPLE / "mix.wav", "--voice", f"bob={CARDS}", "--voice", f"ann={CALLER}")
    assert run_separate(*swapped) + run_separate(*swapped) == ["ok", "skipped"]
    assert np.array_equal(read_audio("separated/mix_bob.wav"), first_ann)


def test_changed_voice_sample_makes_tracks_stale(write_clip):
    write_clip("x.wav")
    for sample in (CARDS, CALLER):
        assert run_separate("x.wav", "--voice", shutil.copy(sample, "ann.wav")) == ["ok"]


def test_changed_weights_make_tracks_stale(write_clip):
    write_clip("x.wav")
    for variant in ("plain", "odd-stride"):
        shutil.copy(CHECKPOINTS / f"asteroid-{variant}.pth", "model.pth")
        assert run_separate("x.wav", "--model", "model.pth") == ["ok"]


def test_changed_speaker_encoder_makes_only_separated_tracks_stale(write_clip, monkeypatch):
    shutil.copytree(registry.WEIGHTS_DIRECTORY, "weights")
    monkeypatch.setattr(registry, "WEIGHTS_DIRECTORY", Path("weights").absolute())
    run_separate(write_clip("x.wav")), run_cli("denoise", "x.wav")
    run_cli("models", "convert", "voiceprint", "-o", "float32.safetensors")
    os.replace("float32.safetensors", "weights/voiceprint.safetensors")
    assert run_separate("x.wav") == ["ok"] and run_cli_json("denoise", "x.wav")[0]["status"] == "skipped"


def test_new_pipeline_version_makes_tracks_stale(write_clip, monkeypatch):
    run_separate(write_clip("x.wav"))
    monkeypatch.setattr(cache_key, "PIPELINE_VERSION", cache_key.PIPELINE_VERSION + 1)
    assert run_separate("x.wav") + run_separate("x.wav") == ["ok", "skipped"]


@pytest.mark.parametrize("output", [".", "in", "in/out"])
def test_rerun_does_not_separate_its_own_tracks(write_clip, output):
    write_clip("in/x.wav")
    assert run_separate(".", "-o", output) + run_separate(".", "-o", output) == ["ok", "skipped"]
    assert run_separate(".", "-o", "elsewhere") == ["ok"]


def test_rerun_in_a_moved_directory_is_skipped(write_clip):
    write_clip("a/x.wav")
    run_separate("a", "-o", "a", "--residual"), run_cli("denoise", "a", "-o", "a", "--format", "flac")
    shutil.move("a", "b")
    assert run_separate("b", "-o", "b") == ["skipped"]


def test_new_sidecar_keeps_current_files(write_clip):
    run_separate(write_clip("x.wav"), "--rttm", "--residual")
    run_separate("x.wav", "--plot")
    assert len(list_files()) == 5 and run_separate("x.wav", "--rttm", "--plot", "--residual") == ["skipped"]
    run_separate("x.wav", "--raw")
    assert list_files() == ["x_s1.wav", "x_s2.wav"]


def test_stale_tracks_and_sidecars_are_removed(write_clip):
    run_separate(write_clip("x.wav"), "--speakers", 3, "--rttm", "--residual")
    run_separate("x.wav")
    assert list_files() == ["x_s1.wav", "x_s2.wav"]


@pytest.mark.parametrize(
    "template", ["{stem}_{track}", "{track}/{stem}", "{track}-{stem}", "{track}/{track}"]
)
def test_old_content_is_removed_across_voices_formats_and_commands(write_clip, template):
    voices = ("--voice", f"ann={CARDS}", "--voice", f"bob={CALLER}")
    run_separate(write_clip("x[1].wav"), "--name", template, "--rttm", *voices)
    run_cli("denoise", "x[1].wav", "--name", template, "--plot")
    for format in ("wav", "flac"):
        run_separate(write_clip("x[1].wav"), "--name", template, "--format", format)
        assert list_files() == [
            f"{template.format(stem='x[1]', track=name)}.{format}" for name in ("s1", "s2")
        ]


def test_same_separation_in_another_format_is_kept(write_clip):
    run_separate(write_clip("x.wav"), "--subtype", "FLOAT")
    run_separate("x.wav", "--format", "flac")
    assert list_files() == ["x_s1.flac", "x_s1.wav", "x_s2.flac", "x_s2.wav"]


@pytest.mark.parametrize("flags", [[], ["--overwrite"]])
def test_edited_copied_and_differently_named_stale_tracks_are_kept(write_clip, flags):
    run_separate(write_clip("x.wav"), "--name", "{stem}_{track}_monday")
    run_separate("x.wav", "--residual")
    edit_samples("separated/x_s1.wav")
    shutil.copy("separated/x_s2.wav", "separated/x_best.wav")
    expected = {
        name: data for name, data in read_files().items() if name not in ("x_s2.wav", "x_residual.wav")
    }
    (result,) = run_cli_json("separate", write_clip("x.wav"), "--format", "flac", *flags)
    assert {name: data for name, data in read_files().items() if name.endswith(".wav")} == expected
    assert (
        "kept the stale track separated/x_s1.wav, which was edited after sepcli wrote it"
        in result["warnings"]
    )


@pytest.mark.parametrize(
    ("commands", "plots"),
    [
        (("separate", "denoise"), ["x.png", "x_speech.png"]),
        (("denoise", "separate"), ["x.png", "x_speakers.png"]),
    ],
)
def test_separate_and_denoise_both_keep_their_plot(write_clip, commands, plots):
    write_clip("x.wav")
    for status in ("ok", "skipped"):
        results = [run_cli_json(command, "x.wav", "--plot")[0] for command in commands]
        assert [(result["status"], result["plot"]) for result in results] == [
            (status, f"separated/{plot}") for plot in plots
        ]
    assert len({read_files()[plot] for plot in plots}) == 2


@pytest.mark.parametrize("format", ["wav", "flac"])
def test_tag_records_the_run_and_no_directory(write_clip, format):
    model = CHECKPOINTS / "torchaudio.pt"
    run_separate(write_clip("private/x.wav").absolute(), "--format", format, "--model", model, "--chunk", 2)
    metadata = read_metadata(path := Path(f"separated/x_s1.{format}"))
    assert (metadata.input, metadata.model, metadata.options["chunk"]) == ("x.wav", "torchaudio.pt", 2)
    with soundfile.SoundFile(path) as sound:
        assert sound.comment == metadata.to_json() and "/" not in sound.comment
