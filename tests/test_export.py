"""`sepcli models export`: ONNX graphs and fixed-point weights."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import safetensors
import torch

from sepcli.checkpoints import registry
from sepcli.data.layouts import find_items
from sepcli.export.fixed_point import measure_si_snri
from tests.support import CHECKPOINTS, EXAMPLE, compute_snr_db, list_files, read_audio, run_cli, write_audio

CLIP = read_audio(EXAMPLE / "mix.wav")[8000:24000]


@pytest.mark.parametrize(
    "model", ["conv-tasnet-causal", "denoiser", "sandglasset", "conv-tasnet", CHECKPOINTS / "sepformer"]
)
def test_onnx_runtime_gives_the_same_tracks(model):
    import onnxruntime

    network = registry.load_model(model).network
    is_causal = network.capabilities.is_causal
    run_cli("models", "export", model, "-o", "x.onnx", *([] if is_causal else ["--seconds", 0.5]))
    assert b"site-packages" not in Path("x.onnx").read_bytes()
    session = onnxruntime.InferenceSession("x.onnx")
    audio_input, *state_inputs = session.get_inputs()
    state = [
        np.zeros(item.shape, np.float64 if "double" in item.type else np.float32) for item in state_inputs
    ]
    clip, blocks = CLIP if is_causal else CLIP[: audio_input.shape[1]], []
    for block in clip.reshape(-1, *audio_input.shape):
        state_feed = {item.name: tensor for item, tensor in zip(state_inputs, state, strict=True)}
        tracks, *state = session.run(None, {"audio": block} | state_feed)
        blocks.append(tracks[0])
    actual = np.hstack(blocks)[:, int(session.get_modelmeta().custom_metadata_map["lag_samples"]) :]
    expected = network(torch.from_numpy(clip)[None])[0].numpy()
    assert compute_snr_db(actual, expected[:, : actual.shape[1]]) > 50


@pytest.mark.parametrize(
    ("bits", "max_bytes", "min_weight_snr_db", "max_loss_db"), [(16, 400_000, 60, 0.1), (8, 200_000, 20, 0.5)]
)
def test_fixed_point_export_is_small_and_accurate(bits, max_bytes, min_weight_snr_db, max_loss_db):
    speech, path = read_audio(EXAMPLE / "cards.wav"), Path("x.safetensors")
    write_audio("set/mix/x.wav", speech + np.random.default_rng(0).normal(0, 0.03, len(speech)))
    write_audio("set/s1/x.wav", speech)
    result = run_cli("models", "export", "denoiser", "--format", f"int{bits}", "-o", path, "--measure", "set")
    assert path.stat().st_size <= max_bytes
    model = registry.load_model("denoiser")
    with safetensors.safe_open(path, "numpy") as file:
        scale = json.loads(file.metadata()["fixed_point"])["scales"]["head.weight"]
        integers = file.get_tensor("head.weight")
    assert integers.dtype == f"int{bits}"
    assert compute_snr_db(integers * scale, model.network.head.weight.numpy()) > min_weight_snr_db
    float_db, integer_db = measure_si_snri(model, path, find_items(Path("set")))
    assert 0 < abs(float_db - integer_db) < max_loss_db
    assert re.search(rf"float32\W+{float_db:.3f}\W+int{bits}\W+{integer_db:.3f}", result.stdout)


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["sandglasset", "--format", "int16"], 2, "int16 needs the denoiser architecture, got sandglasset"),
        (["av"], 2, "needs an audio-only separator or denoiser, got av"),
        (["denoiser", "--format", "int8", "--measure", "absent"], 1, "absent"),
    ],
)
def test_rejected_export_writes_nothing(arguments, status, message):
    assert message in run_cli("models", "export", *arguments, "-o", "x", status=status).stderr
    assert list_files(".") == []
