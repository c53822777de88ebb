"""`sepcli train` on a tiny corpus."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator
from sepcli.checkpoints import registry
from sepcli.models import build_network
from sepcli.training.losses import compute_separation_loss
from sepcli.training.optimizer import Optimizer
from sepcli.training.recipe import TrainingConfig, read_recipe
from tests.support import (
    CHECKPOINTS,
    DATA,
    RATE,
    compute_snr_db,
    run_cli,
    run_cli_json,
    start_cli,
    wait_until,
    write_audio,
    write_corpus,
)

TINY_SANDGLASSET = (
    'architecture = "sandglasset"\nfilters = 32\nwidth = 16\nhidden = 8\nsegment = 16\nfactors = [2, 2]'
)
RECIPES = sorted(registry.WEIGHTS_DIRECTORY.rglob("*.toml"))


@pytest.fixture(autouse=True)
def write_datasets(voices):
    write_corpus()
    for directory, signal in zip(("mix", "s1", "s2"), (voices.sum(0), *voices), strict=True):
        write_audio(f"stored/{directory}/x.wav", signal[:32000])


def write_recipe(
    model=TINY_SANDGLASSET, data='speech = ["speech"]\nnoise = ["noise"]\nrooms = ["rooms"]', dev="stored"
):
    Path("r.toml").write_text(
        f'[model]\n{model}\n[data]\n{data}\ndev = {[dev] if dev else []}\ncache = "cache"\n'
        "[conditions]\nplain_steps = 3\n"
        "[train]\nbatch = 2\nseconds = 0.5\nwarmup_steps = 2\nlearning_rate = 0.01\n"
    )
    return "r.toml"


def run_training(*arguments, steps=6, **keywords):
    return run_cli_json("train", *arguments, "--set", f"train.steps={steps}", **keywords)


def test_training_improves_the_dev_score_and_writes_usable_weights(mixture):
    (before,), (after,) = (run_training(write_recipe(), "-o", steps, steps=steps) for steps in (2, 80))
    assert after["dev_si_snri"] > before["dev_si_snri"] + 10 and after["skipped_steps"] == 0
    assert list(csv.DictReader(Path("80/curve.csv").read_text().splitlines()))[-1]["step"] == "80"
    assert Separator("80")(mixture, RATE).shape == (2, len(mixture))


def test_preserves_scale_is_set_only_for_correctly_scaled_outputs():
    run_training(write_recipe("", dev=None), "--start-from", "sandglasset", "-o", "scaled", steps=1)
    run_training(
        write_recipe("", dev=None), "--start-from", CHECKPOINTS / "torchaudio.pt", "-o", "arbitrary", steps=1
    )
    assert (
        registry.load_model("scaled").preserves_scale and not registry.load_model("arbitrary").preserves_scale
    )


def test_elapsed_time_determines_the_learning_rate():
    rows = run_cli_json(
        "train", write_recipe(dev=None), "--minutes", 0.05, "--set", "train.save_minutes=0.005"
    )
    learning_rates = [row["learning_rate"] for row in rows]
    assert rows[-1]["minutes"] >= 0.05 and learning_rates[-1] < max(learning_rates) <= 0.01
    assert run_cli_json("train", "r.toml", "--minutes", 0.05) == []


def test_killed_run_resumes_to_identical_weights():
    arguments = [write_recipe(dev=None), "--set", "train={steps=60, save_minutes=1e-9}", "--threads", 1]
    with start_cli("train", *arguments, "-o", "killed", "-q") as process:
        wait_until(Path("killed/curve.csv").exists)
        process.kill()
    registry.load_model("killed")
    assert 1 < run_cli_json("train", *arguments, "-o", "killed")[0]["step"] < 60
    run_cli("train", *arguments, "-o", "uninterrupted")
    assert (
        Path("killed/weights.safetensors").read_bytes()
        == Path("uninterrupted/weights.safetensors").read_bytes()
    )
    assert sorted(os.listdir("killed")) == ["checkpoint.pt", "curve.csv", "weights.safetensors"]


def test_quiet_run_prints_only_the_weights_path():
    arguments = [write_recipe(dev=None), "--set", "train.steps=1", "-o", "run", "-q"]
    with start_cli("train", *arguments, stdout=subprocess.PIPE) as process:
        assert process.communicate() == (b"run/weights.safetensors\n", b"")


def test_torchrun_trains_with_two_processes():
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        "2",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    subprocess.run(
        [*launcher, "-m", "sepcli", "train", write_recipe(), "--minutes", "0.05", "--device", "cpu"],
        check=True,
    )
    (row,) = csv.DictReader(Path("runs/r/curve.csv").read_text().splitlines())
    assert float(row["audio_hours"]) == pytest.approx(int(row["step"]) * 2 / 3600, abs=6e-4)
    assert registry.load_model("runs/r").sample_rate == RATE


@pytest.mark.parametrize("optimiser", ["muon", "adamw"])
def test_muon_and_adamw_learn_from_stored_mixtures(optimiser):
    path = write_recipe(data='mixtures = ["stored"]')
    (before,), (after,) = (
        run_training(path, "--set", f'train.optimiser="{optimiser}"', "-o", n, steps=n) for n in (2, 40)
    )
    assert after["dev_si_snri"] > before["dev_si_snri"] + 5


@pytest.mark.parametrize("source", ["sandglasset", CHECKPOINTS / "asteroid-odd-stride.pth"])
def test_fine_tuning_starts_from_the_weights_even_with_more_speakers(source):
    run_training(
        write_recipe("speakers = 3", dev=None),
        "--start-from",
        source,
        "--set",
        "train.learning_rate=1e-6",
        steps=2,
    )
    fine_tuned, original = registry.load_model("runs/r"), registry.load_model(source)
    assert fine_tuned.network.config.speakers == 3 and fine_tuned.sample_rate == original.sample_rate
    assert (
        compute_snr_db(fine_tuned.network.encoder.weight.numpy(), original.network.encoder.weight.numpy())
        > 50
    )


def test_added_refiner_trains_with_a_frozen_separator():
    model = 'architecture = "sandglasset"\nfilters = 16\nwidth = 8\nhidden = 4\nfactors = [2]'
    (before,) = run_training(write_recipe(model), "-o", "first", steps=20)
    refiner_only = ("--start-from", "first", "--set", 'train.target="refiner"')
    assert "model.refiner" in run_cli("train", write_recipe(""), *refiner_only, status=1).stderr
    (after,) = run_training(write_recipe("refiner = 8"), *refiner_only, steps=30)
    first, refined = (registry.load_model(name).network.state_dict() for name in ("first", "runs/r"))
    assert all(first[name].equal(refined[name]) for name in first) and refined["refiner.exit.weight"].any()
    assert after["dev_si_snri"] > before["dev_si_snri"]


@pytest.mark.parametrize("architecture", ["conv-tasnet", "sepformer"])
def test_separator_target_leaves_a_loaded_refiner_unchanged(architecture):
    size = "along_layers = 1\nacross_layers = 1" if architecture == "sepformer" else "repeats = 1"
    path = write_recipe(
        f'architecture = "{architecture}"\nfilters = 16\nblocks = 1\nstride = 16\n{size}', dev=None
    )
    run_training(path, "-o", "first", steps=1)
    arguments = (write_recipe("", 'mixtures = ["stored"]', None), "--start-from", "first")
    run_training(*arguments, "-o", "unrefined", steps=2)
    run_training(
        *arguments, "--set", 'refiner_from="sandglasset"', "--set", 'train.target="separator"', steps=2
    )
    unrefined, source, refined = (
        registry.load_model(name).network.state_dict() for name in ("unrefined", "sandglasset", "runs/r")
    )
    assert len(refined) > len(unrefined)
    for name, tensor in refined.items():
        torch.testing.assert_close(tensor, unrefined.get(name, source.get(name)))


@pytest.mark.parametrize("target", ["irm", "ibm", "waveform"])
def test_denoiser_loss_decreases_for_each_target(target):
    settings = [
        "--set",
        f'train.target="{target}"',
        "--set",
        "train.save_minutes=1e-9",
        "--set",
        "conditions={noise=1, plain_steps=0}",
    ]
    losses = [
        row["loss"]
        for row in run_training(
            write_recipe('architecture = "denoiser"\nhidden = 16', dev=None), *settings, steps=60
        )
    ]
    assert np.mean(losses[-20:]) < np.mean(losses[:10])


def test_voiceprint_architecture_reaches_a_low_equal_error_rate():
    path = write_recipe('architecture = "voiceprint"\nwidth = 16\npooled = 16\nsize = 8', dev="speech")
    (row,) = run_training(
        path, "--set", "train.batch=12", "--set", "conditions={fewer=1, plain_steps=0}", steps=60
    )
    assert row["dev_equal_error_percent"] < 20


@pytest.mark.parametrize(
    "directory", sorted(path.parent for path in DATA.glob("formats/*/checkpoint.pt")), ids=str
)
def test_checkpoint_of_every_format_version_resumes(directory):
    Path("run").mkdir()
    shutil.copy(directory / "checkpoint.pt", "run")
    assert [
        row["step"]
        for row in run_training(directory / "recipe.toml", "-o", "run", "--set", "train.save_minutes=1e-9")
    ] == [5, 6]


@pytest.mark.parametrize("path", [path for path in RECIPES if path.stem not in ("scores", "av")], ids=str)
def test_every_bundled_audio_recipe_runs_a_training_step(path):
    data = "data={speech=['speech'], noise=['noise'], rooms=['rooms'], dev=[], cache='cache'}"
    overrides = [
        "--set",
        data,
        "--set",
        "train={batch=2, seconds=0.3, compile=false, variants=[]}",
        "--set",
        "conditions.plain_steps=0",
    ]
    assert run_training(path, *overrides, steps=2)[0]["skipped_steps"] == 0


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("train.minuets=3", "unknown key `train.minuets`"),
        ("train.batch=0", "train.batch"),
        ("model.width=17", "multiple of heads"),
        ('model.architecture="x"', "unknown architecture"),
        ('data.speech=["absent"]', "absent"),
        ('data.speech=["noise"]', "<speaker>/**/<audio>"),
        ('train.target="irm"', "denoiser"),
        ('train.target="separator"', "model.refiner"),
        ('refiner_from="absent"', "absent"),
        ('refiner_from="denoiser"', "denoiser has no refiner"),
    ],
)
def test_invalid_recipe_reports_the_cause(setting, cause):
    assert cause in run_cli("train", write_recipe(), "--set", setting, status=1).stderr


def test_stride_incompatible_with_a_causal_refiner_is_rejected():
    path = write_recipe('architecture = "conv-tasnet"\ncausal = true\nrefiner = 8\nstride = 7')
    assert "divides 320" in run_cli("train", path, status=1).stderr


def test_causal_model_loads_offline_refiner_weights():
    model = 'architecture = "conv-tasnet"\ncausal = true\nnorm = "cumulative"\nblocks = 1\nrepeats = 1'
    run_training(write_recipe(model, dev=None), "-o", "first", steps=1)
    arguments = (
        "--start-from",
        "first",
        "--set",
        'refiner_from="sandglasset"',
        "--set",
        "train.learning_rate=1e-6",
    )
    run_training(write_recipe("", dev=None), *arguments, steps=1)
    causal, source = (registry.load_model(name).network for name in ("runs/r", "sandglasset"))
    assert causal.capabilities.is_causal
    actual, expected = (
        network.refiner.layers[0].nearby.weight.sum(-1).numpy() for network in (causal, source)
    )
    assert compute_snr_db(actual.ravel(), expected.ravel()) > 50


def test_incompatible_run_directory_is_not_overwritten():
    run_training(write_recipe(), steps=1)
    assert "another model" in run_cli("train", "r.toml", "--set", "model.hidden=4", status=1).stderr
    assert "another start_from" in run_cli("train", "r.toml", "--start-from", "sandglasset", status=1).stderr
    os.remove("runs/r/weights.safetensors")
    assert run_training("r.toml", steps=1) == [] and registry.load_model("runs/r")
    os.truncate("runs/r/checkpoint.pt", 999)
    assert "damaged" in run_cli("train", "r.toml", status=1).stderr
    os.remove("runs/r/checkpoint.pt")
    assert "already exists" in run_cli("train", "r.toml", status=1).stderr


def test_recipe_with_bom_and_crlf_is_parsed():
    expected = read_recipe(Path(write_recipe()))
    Path("r.toml").write_bytes(b"\xef\xbb\xbf" + Path("r.toml").read_bytes().replace(b"\n", b"\r\n"))
    assert read_recipe(Path("r.toml")) == expected


def test_non_finite_gradient_is_dropped_and_counted():
    network = build_network("denoiser", {"hidden": 8})
    optimizer = Optimizer(network, TrainingConfig())
    for loss_factor in (torch.nan, 1, torch.inf, 1):
        (network(torch.randn(1, 900)).sum() * loss_factor).backward()
        optimizer.begin_step(0.01)
        optimizer.update_weights()
        optimizer.end_step()
    assert optimizer.skipped_step_count == 2 and all(p.isfinite().all() for p in network.parameters())


@given(st.permutations(range(3)), st.integers(0, 99))
def test_loss_is_permutation_invariant_and_penalizes_spurious_output(permutation, seed):
    targets = torch.randn(1, 3, 500, generator=torch.Generator().manual_seed(seed)) * torch.tensor(
        [[1], [0.3], [0]]
    )
    mixture = targets.sum(1)
    accurate, spurious = targets + 0.01 * mixture, targets + torch.tensor([[0.01], [0.01], [0.3]]) * mixture
    loss = compute_separation_loss(accurate, targets, mixture)
    assert compute_separation_loss(accurate[:, permutation], targets, mixture) == pytest.approx(
        float(loss), abs=1e-3
    )
    assert loss < compute_separation_loss(spurious, targets, mixture) and loss < compute_separation_loss(
        -accurate, targets, mixture
    )
    assert compute_separation_loss(accurate / 10, targets, mixture) + 0.5 < compute_separation_loss(
        accurate / 100, targets, mixture
    )


def test_loss_penalizes_a_constantly_attenuated_output():
    targets = torch.randn(5, 3, 500, generator=torch.Generator().manual_seed(0))
    targets[0, 1:] = 0
    mixture = targets.sum(1)
    leaky = (targets + 0.3 * mixture[:, None]) / 1.5
    attenuated = leaky * torch.tensor([[1], [1], [0.3]])
    assert compute_separation_loss(leaky, targets, mixture) < compute_separation_loss(
        attenuated, targets, mixture
    )


TINY_SPLITNET = """architecture = "tf-splitnet"
band_channels = 16
frame_channels = 16
encoder_layers = 1
decoder_layers = [1, 1]"""


def test_tf_splitnet_learns_from_batches_of_each_speaker_count():
    variants = "train.variants=[{probability=0.2, speakers=1}, {probability=0.2, speakers=3, seconds=0.25}]"
    settings = ("--set", variants, "--set", "train.speakers=2", "--set", "train.save_minutes=1e-9")
    rows = run_training(write_recipe(TINY_SPLITNET), *settings, steps=80)
    losses = [row["loss"] for row in rows]
    assert np.mean(losses[-20:]) < np.mean(losses[:10]) - 2 and rows[-1]["skipped_steps"] == 0
    assert rows[-1]["audio_hours"] < 80 * 2 * 0.5 / 3600 - 1e-3
    assert (
        "train.speakers must be 1 or 2 or 3"
        in run_cli("train", "r.toml", "-o", "other", "--set", "train.speakers=4", status=1).stderr
    )


def test_speaker_encoder_reaches_a_low_equal_error_rate():
    size = "stem_channels = [8, 8]\nchannels = 16\ndilations = [1]\nembedding_size = 8"
    path = write_recipe(f'architecture = "speaker-encoder"\n{size}', dev="speech")
    (row,) = run_training(
        path, "--set", "train.batch=12", "--set", "conditions={fewer=1, plain_steps=0}", steps=60
    )
    assert row["dev_equal_error_percent"] < 20


def test_final_weights_are_averaged_with_an_earlier_stage():
    path = Path(write_recipe(dev=None))
    path.write_text(path.read_text() + "[[stages]]\n")
    run_training(path, "-o", "plain")
    for _ in range(2):  # resuming a finished run must not average twice
        run_training(path, "--set", "average_with_stage=1", "-o", "mean")
    first, last, mean = (
        registry.load_model(name).network.state_dict() for name in ("plain/stage-1", "plain", "mean")
    )
    assert not first["head.weight"].equal(last["head.weight"])
    torch.testing.assert_close(
        mean, {name: (first[name] + last[name]) / 2 for name in first}, atol=2e-3, rtol=0
    )
    result = run_cli("train", path, "--set", "average_with_stage=2", status=1)
    assert "at most the number of [[stages]], 1, got 2" in result.stderr


def test_each_stage_starts_from_the_previous_stage():
    stage = "[[stages]]\ntrain = {steps = 10}\n"
    stage += "[[stages]]\nmodel = {refiner = 8}\ntrain = {steps = 3, target = 'refiner'}\n"
    path = Path(write_recipe(dev=None))
    path.write_text(
        path.read_text().replace("learning_rate = 0.01", "steps = 2\nlearning_rate = 0.01") + stage
    )
    assert [row["step"] for row in run_cli_json("train", path)] == [10, 3, 2]
    first, second, last = (
        registry.load_model(Path("runs/r", name)).network.state_dict() for name in ("stage-1", "stage-2", "")
    )
    assert (
        all(first[name].equal(second[name]) for name in first) and second.keys() == last.keys() > first.keys()
    )
    assert run_cli_json("train", path) == []
    assert [
        row["step"] for row in run_cli_json("train", path, "--start-from", "runs/r", "-o", "fine_tuned")
    ] == [2]


def test_minutes_are_divided_among_the_stages():
    path = Path(write_recipe())
    path.write_text(path.read_text() + "minutes = 10\n[[stages]]\ntrain = {minutes = 30}\n")
    parsed = read_recipe(path, minutes=8)
    assert (parsed.stages[0].train.minutes, parsed.train.minutes) == (6, 2)
