"""These run only where torch finds a CUDA device."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from sepcli import Separator
from sepcli.audio.read import load_audio
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.metrics.si_snr import compute_si_snr
from sepcli.training import cuda_graph
from sepcli.training.loop import train_recipe
from sepcli.training.recipe import Recipe, TrainingConfig

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
MIX = Path(__file__).parents[1] / "docs/example/mix.wav"


@pytest.mark.parametrize(("precision", "min_si_snr_db"), [("float32", 40), ("auto", 25)])
@pytest.mark.parametrize(
    "model", ["sandglasset", "sandglasset-3", "tf-splitnet", "conv-tasnet", "conv-tasnet-causal", "denoiser"]
)
def test_cuda_matches_cpu(model, precision, min_si_snr_db):
    samples, sample_rate = load_audio(MIX)
    samples = np.tile(samples, 3)
    expected = np.array(Separator(model, device="cpu", precision="float32")(samples, sample_rate), float)
    actual = np.array(Separator(model, device="cuda", precision=precision)(samples, sample_rate), float)
    is_audible = expected.std(1) > 0.1 * samples.std()
    si_snr_db = compute_si_snr(actual[is_audible], expected[is_audible]).min()
    print(f"{model}, {precision}: {si_snr_db:.1f} dB")
    assert si_snr_db > min_si_snr_db


@pytest.mark.parametrize(
    "model",
    [
        {"architecture": "sandglasset", "refiner": 8},
        {"architecture": "tf-splitnet", "band_channels": 16, "frame_channels": 16},
        {"architecture": "speaker-encoder", "channels": 16},
    ],
    ids=lambda model: model["architecture"],
)
def test_graph_steps_match_eager_steps(model, monkeypatch):
    """The graph holds the mixer and the optimizer, so each replay must draw a new batch and update."""
    for speaker in ("cards", "caller"):
        Path("speech", speaker).mkdir(parents=True)
        shutil.copy(MIX.with_stem(speaker), Path("speech", speaker))
    config = TrainingConfig(
        steps=8, seconds=1, speakers=2, optimiser="adamw", mixed_precision=False, save_minutes=1e-9
    )
    recipe = Recipe(
        DataConfig(("speech",)), model, conditions=AugmentationConfig(plain_steps=4), train=config
    )
    graph_rows, eager_rows = [], []
    train_recipe(recipe, Path("graph"), "cuda", on_save=graph_rows.append)
    monkeypatch.setattr(cuda_graph, "WARMUP_ITERATIONS", config.steps)
    train_recipe(recipe, Path("eager"), "cuda", on_save=eager_rows.append)
    graph_losses, eager_losses = ([row["loss"] for row in rows] for rows in (graph_rows, eager_rows))
    assert len(set(graph_losses)) == config.steps
    assert graph_losses == pytest.approx(eager_losses, abs=0.3)
