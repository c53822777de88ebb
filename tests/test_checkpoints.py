"""sepcli's weights format, and files written by the real Asteroid, torchaudio, SpeechBrain and TIGER."""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator, SepcliError
from sepcli.checkpoints import catalogue, registry
from sepcli.checkpoints.importers.tensors import read_pickle
from sepcli.metrics.si_snr import compute_si_snr
from tests.support import CHECKPOINTS, DATA, EXAMPLE, compute_snr_db, run_cli, run_cli_json

THIRD_PARTY_CHECKPOINTS = [
    *sorted(CHECKPOINTS.glob("asteroid-*.pth")),
    CHECKPOINTS / "tiger",
    CHECKPOINTS / "torchaudio.pt",
    CHECKPOINTS / "sepformer",
]
ASTEROID = CHECKPOINTS / "asteroid-odd-stride.pth"
INPUT = np.load(CHECKPOINTS / "input.npy")


def run_network(model):
    return registry.load_model(model).network(torch.from_numpy(INPUT)[None])[0].numpy()


def get_load_error(model):
    error = run_cli("separate", EXAMPLE / "mix.wav", "--model", model, status=1).stderr
    assert error.count("\n") == 1 and str(model) in error
    return error


def write_modified_checkpoint(modify):
    checkpoint = dict(read_pickle(ASTEROID))
    modify(checkpoint)
    torch.save(checkpoint, "model.pth")
    return "model.pth"


@pytest.mark.parametrize("path", THIRD_PARTY_CHECKPOINTS, ids=lambda path: path.stem)
def test_imported_output_matches_the_original_package_and_survives_conversion(path):
    expected = np.load(path.with_suffix(".npy"))
    assert compute_snr_db(run_network(path), expected) > 60
    run_cli("models", "convert", path, "-o", "converted.safetensors")
    assert np.array_equal(run_network("converted.safetensors"), run_network(path))
    run_cli("models", "convert", path, "-o", "converted.safetensors", status=1)


@pytest.mark.parametrize(
    "path", [CHECKPOINTS / "asteroid-plain.pth", *THIRD_PARTY_CHECKPOINTS[-2:]], ids=lambda path: path.stem
)
def test_raw_output_matches_the_original_package_up_to_scale(path):
    separator = Separator(path, raw=True)
    assert (
        compute_si_snr(
            separator(INPUT, separator.model.sample_rate).audio, np.load(path.with_suffix(".npy"))
        ).min()
        > 30
    )


def test_model_rate_overrides_the_recipe_rate_which_overrides_the_stored_rate():
    path = CHECKPOINTS / "asteroid-plain.pth"
    assert (
        registry.load_model(path).sample_rate == 16000 and registry.load_model(path, 8000).sample_rate == 8000
    )
    assert "--model-rate" in get_load_error(
        write_modified_checkpoint(lambda checkpoint: checkpoint["model_args"].pop("sample_rate"))
    )
    assert run_cli_json("models", "show", "model.pth", "--model-rate", 16000)[0]["rate"] == 16000


def test_catalogue_rate_overrides_the_stored_rate_of_a_local_copy(monkeypatch):
    name = "hf:JorisCos/ConvTasNet_Libri2Mix_sepclean_16k"
    assert registry.load_model(shutil.copy(ASTEROID, "copy.bin")).sample_rate == 8000
    sha256 = hashlib.sha256(ASTEROID.read_bytes()).hexdigest()
    monkeypatch.setitem(catalogue.CATALOGUE, name, replace(catalogue.CATALOGUE[name], sha256=sha256))
    run_cli("models", "convert", "copy.bin", "-o", "converted.safetensors")
    assert [registry.load_model(path).sample_rate for path in ("copy.bin", "converted.safetensors")] == [
        16000
    ] * 2
    assert registry.load_model("copy.bin", 22050).sample_rate == 22050


def test_directory_with_cuda_tensors_loads_on_the_cpu(monkeypatch):
    Path("exp").mkdir()
    checkpoint = read_pickle(ASTEROID)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(checkpoint, "exp/best_model.pth")
    assert np.array_equal(run_network("exp"), run_network(ASTEROID))


class CodeExecutingObject:
    def __reduce__(self):
        return os.mkdir, ("ran",)


def test_checkpoint_cannot_execute_code():
    assert "mkdir" in get_load_error(
        write_modified_checkpoint(lambda checkpoint: checkpoint.update(infos=CodeExecutingObject()))
    )
    shutil.copytree(CHECKPOINTS / "sepformer", "sepformer")
    with open("sepformer/hyperparams.yaml", "a") as file:
        file.write("trap: !apply:os.mkdir [ran]\nother: !!python/object/apply:os.mkdir [ran]\n")
    assert registry.load_model("sepformer").sample_rate == 8000 and not Path("ran").exists()


def test_invalid_checkpoint_error_names_the_cause():
    name = "masker.TCN.1.res_conv.bias"
    assert f"{name} is missing" in get_load_error(
        write_modified_checkpoint(lambda checkpoint: checkpoint["state_dict"].pop(name))
    )
    assert "extra is unexpected" in get_load_error(
        write_modified_checkpoint(lambda checkpoint: checkpoint["state_dict"].update(extra=torch.ones(1)))
    )
    assert "NaN" in get_load_error(
        write_modified_checkpoint(lambda checkpoint: checkpoint["state_dict"][name].fill_(torch.nan))
    )
    assert "shape" in get_load_error(
        write_modified_checkpoint(
            lambda checkpoint: checkpoint["model_args"].update(hid_chan=16000, bn_chan=16000)
        )
    )
    assert "unknown architecture DPRNNTasNet" in get_load_error(CHECKPOINTS / "dprnn.pth")
    assert "sandglasset" in get_load_error("no-such-model")
    assert "not a checkpoint" in get_load_error(EXAMPLE / "mix.wav")
    shutil.copytree(CHECKPOINTS / "sepformer", "sepformer")
    yaml = Path("sepformer/hyperparams.yaml")
    os.rename("sepformer/decoder.ckpt", "decoder.ckpt")
    assert "decoder.ckpt" in get_load_error("sepformer")
    yaml.write_text(yaml.read_text().replace("norm_before: True", "norm_before: False"))
    assert "norm_before" in get_load_error("sepformer")


@given(
    st.sampled_from([ASTEROID, registry.WEIGHTS_DIRECTORY / "sandglasset.safetensors"]), st.floats(0, 0.999)
)
def test_truncated_checkpoint_is_rejected(path, fraction):
    Path("truncated").write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(SepcliError, match=r"^truncated: "):
        registry.load_model("truncated")


def test_invalid_native_weights_are_rejected():
    location = registry.locate_model("conv-tasnet")
    tensors, header = safetensors.torch.load_file(location.files[0]), registry.read_header(location)
    safetensors.torch.save_file(tensors, "new.safetensors", {"sepcli": json.dumps(header | {"format": 99})})
    assert "newer sepcli" in get_load_error("new.safetensors")
    safetensors.torch.save_file(tensors, "bare.safetensors")
    assert "not a sepcli weights file" in get_load_error("bare.safetensors")
    del tensors["head.bias"]
    safetensors.torch.save_file(tensors, "part.safetensors", {"sepcli": json.dumps(header)})
    assert "head.bias is missing" in get_load_error("part.safetensors")


@pytest.mark.parametrize("path", sorted(DATA.glob("formats/*/*.safetensors")), ids=str)
def test_every_format_version_reproduces_its_recorded_output(path):
    actual = registry.load_model(path).network(torch.from_numpy(INPUT)[None])[0].numpy()
    assert compute_snr_db(actual, np.load(path.with_suffix(".npy"))) > 60


def test_model_list_attributes_each_score():
    (entries,) = run_cli_json("models")
    scored_by = {entry["name"]: entry["scored_by"] for entry in entries}
    assert (
        scored_by["sandglasset"] == "sepcli"
        and scored_by["hf:speechbrain/sepformer-wsj02mix"] == "its authors"
    )
    assert all(entry["name"] in run_cli("models", "list").stdout for entry in entries)
    assert "LibriSpeech" in run_cli("models", "show", "sandglasset").stdout
    assert run_cli_json("models", "show", THIRD_PARTY_CHECKPOINTS[-1])[0]["architecture"] == "sepformer"
