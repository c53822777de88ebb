"""TIGER's tiling, importer and fine-tuning. `test_checkpoints.py` compares it with its authors' output."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from sepcli import SepcliError
from sepcli.checkpoints import registry
from sepcli.models import tiger_layers
from tests.small_configs import TIGER, build_perturbed_network
from tests.support import CHECKPOINTS, compute_snr_db, generate_noise, run_cli, write_corpus


@pytest.fixture
def checkpoint():
    return Path(shutil.copytree(CHECKPOINTS / "tiger", "checkpoint"))


@pytest.mark.parametrize("seed", range(4))
def test_streams_sum_to_the_mixture_and_do_not_depend_on_the_tile_size(seed, monkeypatch):
    network = build_perturbed_network("tiger", TIGER)
    mixture = generate_noise((2, 700 + 1111 * seed), seed)
    monkeypatch.setattr(tiger_layers, "TILE_POSITIONS", 10**9)
    expected = network(torch.from_numpy(mixture)).numpy()
    monkeypatch.setattr(tiger_layers, "TILE_POSITIONS", 300 * (seed + 1))
    assert compute_snr_db(network(torch.from_numpy(mixture)).numpy(), expected) > 90
    assert compute_snr_db(expected.sum(1), mixture) > 90


def test_network_runs_under_bfloat16_autocast():
    network, mixture = build_perturbed_network("tiger", TIGER), torch.from_numpy(generate_noise((1, 2000)))
    optimized = network.copy_for_inference(torch.device("cpu"), torch.bfloat16)
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        streams = optimized(mixture)
    assert streams.dtype == torch.float32 and compute_snr_db(streams.numpy(), network(mixture).numpy()) > 20


def test_config_beside_the_weights_is_one_of_the_model_files(checkpoint):
    expected = (checkpoint / "model.safetensors", checkpoint / "config.json")
    assert registry.locate_model(str(checkpoint)).files == expected
    assert registry.locate_model(str(expected[0])).files == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"win": 512}, "zones must cover"),
        ({"in_channels": 20}, "has the shape"),
        ({"upsampling_depth": 4}, "is unexpected"),
        ({"att_n_head": 4}, "is missing"),
        ({"num_blocks": "many"}, "repeats"),
    ],
)
def test_config_that_contradicts_the_weights_is_rejected(checkpoint, change, message):
    path = checkpoint / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(SepcliError, match=message):
        registry.load_model(checkpoint)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "config.json is not valid JSON"),
        ("config.json", b"{}", "lacks the key"),
        ("model.safetensors", b"\0" * 20, "damaged or truncated"),
        ("model.safetensors", safetensors.torch.save({"other": torch.ones(1)}), "unknown architecture"),
    ],
    ids=["invalid config", "empty config", "damaged weights", "other architecture"],
)
def test_invalid_file_is_named(checkpoint, name, content, message):
    (checkpoint / name).write_bytes(content)
    with pytest.raises(SepcliError, match=message):
        registry.load_model(checkpoint)


def test_fine_tuning_starts_from_the_imported_weights_and_updates_them(checkpoint):
    write_corpus()
    Path("recipe.toml").write_text(
        f'start_from = "{checkpoint}"\n[data]\nspeech = ["speech"]\n'
        "[train]\nsteps = 2\nbatch = 2\nseconds = 0.5\n"
    )
    run_cli("train", "recipe.toml", "-o", "run")
    before, after = (
        torch.nn.utils.parameters_to_vector(registry.load_model(path).network.parameters())
        for path in (checkpoint, "run")
    )
    assert 0 < (after - before).norm() < 0.1 * before.norm()
