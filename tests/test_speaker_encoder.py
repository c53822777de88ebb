"""The `speaker-encoder` architecture: its packed inference, its loss and its class centroids."""

import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.data.mixer import SPEED_CLASS_COUNT
from sepcli.training.embedding_tasks import compute_angular_margin_loss
from sepcli.training.recipe import Recipe
from sepcli.training.run import TrainingRun
from tests.small_configs import build_perturbed_network
from tests.support import write_corpus

BATCH_SIZE, CLASS_COUNT, EMBEDDING_SIZE = 256, 2000, 64


@settings(max_examples=10)
@given(st.lists(st.integers(1, 20000), min_size=1, max_size=10))
def test_packed_clips_have_the_embeddings_of_single_clips(lengths):
    network = build_perturbed_network("speaker-encoder", {"stem_channels": (4, 8), "channels": 16})
    clips = [torch.randn(length) * torch.rand(()) for length in lengths]
    expected = torch.cat([network(clip[None]) for clip in clips])
    actual = network.copy_for_inference(torch.device("cpu"), torch.float32).embed_clips(clips)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=0)


def compute_loss(embeddings, centroids, margin=0.0):
    cosines = F.normalize(embeddings) @ F.normalize(centroids).T
    is_valid = torch.ones(len(embeddings), dtype=torch.bool)
    return float(
        compute_angular_margin_loss(cosines, torch.arange(len(embeddings)), is_valid, torch.tensor(margin))
    )


def test_weakly_informative_embeddings_have_a_lower_loss_than_uniform_logits():
    """Otherwise a network would lower its loss by giving every example the same embedding."""
    torch.manual_seed(0)
    centroids = torch.randn(CLASS_COUNT, EMBEDDING_SIZE)
    embeddings = torch.randn(BATCH_SIZE, EMBEDDING_SIZE) + 0.12 * centroids[:BATCH_SIZE]
    assert compute_loss(embeddings, centroids) < math.log(CLASS_COUNT)


@pytest.mark.parametrize("angle", [0.5, 1.5, 3.1])
def test_margin_never_lowers_the_loss(angle):
    embeddings, centroids = torch.tensor([[math.cos(angle), math.sin(angle)]]), torch.eye(2)
    assert compute_loss(embeddings, centroids, 0.2) >= compute_loss(embeddings, centroids)


@pytest.mark.parametrize(("sample_rate", "embedding_size"), [(16000, 192), (8000, 64)])
def test_initial_centroids_are_nearest_to_their_own_speaker(sample_rate, embedding_size):
    write_corpus()
    model = {"architecture": "speaker-encoder", "channels": 16, "embedding_size": embedding_size}
    recipe = Recipe(DataConfig(("speech",)), model, rate=sample_rate, conditions=AugmentationConfig(speed=0))
    centroids = F.normalize(TrainingRun(recipe, Path("run"), torch.device("cpu")).task.centroids.detach())
    nearest_classes = (centroids @ centroids.T).fill_diagonal_(-1).argmax(1)
    assert (nearest_classes // SPEED_CLASS_COUNT).equal(torch.arange(len(centroids)) // SPEED_CLASS_COUNT)
