"""Properties of individual architectures and their components."""

from dataclasses import asdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli.checkpoints import registry
from sepcli.inference.backends.stateful import StatefulRunner
from sepcli.inference.optimize import optimize_for_inference
from sepcli.models import build_network, configs
from sepcli.models.dual_path import merge_segments, split_segments
from sepcli.models.norms import Norm
from sepcli.models.refiner import Refiner
from sepcli.models.streaming_state import StreamingState
from tests.small_configs import (
    CAUSAL_CONV_TASNET,
    CONV_TASNET,
    REFINED_CAUSAL_CONV_TASNET,
    SMALL_CONFIGS,
    build_perturbed_network,
)
from tests.support import compute_snr_db

CPU = torch.device("cpu")
MASKING_CASES = [
    (name, config) for name in ("conv-tasnet", "sandglasset", "sepformer") for config in SMALL_CONFIGS[name]
]


@pytest.mark.parametrize(
    ("architecture", "config", "expected_millions"),
    [
        ("conv-tasnet", asdict(configs.PAPER_CONV_TASNET), 5.1),
        ("conv-tasnet", asdict(configs.PAPER_CAUSAL_CONV_TASNET), 5.1),
        ("sandglasset", asdict(configs.PAPER_SANDGLASSET), 2.3),
        ("sepformer", {}, 25.7),
    ],
)
def test_parameter_count_matches_the_paper(architecture, config, expected_millions):
    network = build_network(architecture, config)
    assert round(sum(p.numel() for p in network.parameters()) / 1e6, 1) == expected_millions
    assert network(torch.randn(1, 400)).shape == (1, 2, 400)


@given(st.sampled_from(MASKING_CASES), st.integers(1, 5), st.integers(1, 900))
def test_masking_separator_trains_at_any_length_and_speaker_count(case, speaker_count, length):
    architecture, config = case
    network = build_network(architecture, config | {"speakers": speaker_count})
    estimates = network(torch.randn(2, length))
    assert estimates.shape == (2, speaker_count, length)
    estimates.square().sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters())


def test_untrained_refiner_reduces_leakage_and_leaves_the_high_band_unchanged():
    frequencies = torch.tensor([[200.0], [300], [5000]])
    first, second, high = torch.sin(frequencies * torch.arange(9000) / 8000 * torch.pi)
    estimates = torch.stack([0.8 * first + 0.2 * second + high, 0.2 * first + 0.8 * second])
    gain = 0.8 / 2 + 0.64 / 0.68 / 2  # the mean of the estimate's gain and its power ratio mask
    expected = torch.stack([gain * first + (1 - gain) * second + high, (1 - gain) * first + gain * second])
    actual = Refiner(8, 2).requires_grad_(False)(estimates[None], estimates.sum(0)[None])[0]
    assert compute_snr_db(actual[:, 1000:-1000].numpy(), expected[:, 1000:-1000].numpy()) > 50


@given(st.integers(1, 4), st.integers(1, 3000))
def test_refiner_is_scale_and_permutation_equivariant(speaker_count, length):
    torch.manual_seed(length)
    refiner, estimates = Refiner(8, 2).requires_grad_(False), torch.randn(1, speaker_count, length)
    refiner.exit.weight.normal_(0, 0.1)
    transformed = refiner(0.01 * estimates.flip(1), 0.01 * estimates.sum(1)).flip(1)
    assert compute_snr_db(100 * transformed.numpy(), refiner(estimates, estimates.sum(1)).numpy()) > 80


@given(st.integers(1, 100), st.sampled_from([2, 8, 10]))
def test_segments_cover_every_frame_twice(frame_count, segment_length):
    x = torch.randn(1, frame_count, 3)
    assert torch.equal(merge_segments(split_segments(x, segment_length), frame_count), 2 * x)


@pytest.mark.parametrize(
    ("config", "change_index", "max_lookahead"),
    [
        (CAUSAL_CONV_TASNET | {"spectrum": 64, "skip": 0}, 400, 16),  # one window
        (REFINED_CAUSAL_CONV_TASNET | {"padding": 8}, 960, 8),  # to the end of the refiner's block
    ],
)
def test_causal_lookahead_is_bounded(config, change_index, max_lookahead):
    network, mixture = build_perturbed_network("conv-tasnet", config), torch.randn(1, 1500)
    changed = torch.cat([mixture[:, :change_index], torch.randn(1, 1500 - change_index)], dim=1)
    difference = (network(mixture) - network(changed)).abs().amax((0, 1))
    assert not difference[: change_index - max_lookahead].any() and difference[change_index:].all()


@given(
    st.sampled_from([(16, 8), (40, 8), (128, 64), (640, 320)]),
    st.sampled_from([{}, {"refiner": 0}, {"refiner_low_layers": 2}, {"spectrum": 1024}]),
    st.sampled_from([0, 24]),
    st.integers(1, 3000),
    st.lists(st.integers(0, 3000), max_size=5),
)
def test_causal_refiner_is_independent_of_block_boundaries(
    framing, overrides, lead_samples, length, boundaries
):
    config = REFINED_CAUSAL_CONV_TASNET | overrides | {"window": framing[0], "stride": framing[1]}
    network, mixture = build_perturbed_network("conv-tasnet", config), torch.randn(length)
    runner = StatefulRunner(network, True, CPU, lead_samples)
    blocks = [runner.push(block) for block in np.split(mixture.numpy(), sorted(boundaries))]
    actual = np.hstack([*blocks, runner.push(np.zeros(0, np.float32), is_last=True)])
    expected = network(torch.cat([torch.zeros(lead_samples), mixture])[None])[0, :, lead_samples:]
    np.testing.assert_allclose(actual, expected, atol=1e-3 * float(expected.abs().max()))


def test_causal_refiner_has_finite_gradients_after_leading_silence():
    network = build_perturbed_network("conv-tasnet", REFINED_CAUSAL_CONV_TASNET).requires_grad_()
    network(torch.cat([torch.zeros(1, 2000), torch.randn(1, 1000)], dim=1)).square().sum().backward()
    assert all(p.grad.isfinite().all() for p in network.parameters())


def test_cumulative_norm_sums_stay_exact_after_ten_days():
    frame_count = 250 * 86400 * 10
    state = StreamingState([torch.tensor([[[frame_count, 0.0, frame_count]]], dtype=torch.float64)])
    Norm(4, "cumulative")(torch.full((1, 5, 4), 0.5), state)
    assert state.next_tensors[0].flatten().tolist() == [frame_count + 5, 2.5, frame_count + 1.25]


@given(st.integers(1, 600), st.sampled_from([0, 6]))
def test_folded_conv_tasnet_matches_the_definition(length, skip):
    network = build_perturbed_network("conv-tasnet", CONV_TASNET | {"skip": skip}, noise_std=0.2)
    mixture = torch.randn(2, length)
    actual = optimize_for_inference(network, CPU, "float32")(mixture)
    assert compute_snr_db(actual.numpy(), network(mixture).numpy()) > 70


def test_optimized_inference_matches_float32_at_full_size(mixture):
    torch.manual_seed(0)
    network = build_network("conv-tasnet", {"window": 32, "stride": 16}).requires_grad_(False)
    clip = torch.from_numpy(mixture[None, :16000])
    actual = optimize_for_inference(network, CPU, "auto")(clip)
    assert compute_snr_db(actual.numpy(), network(clip).numpy()) > 30


def test_bundled_weights_are_within_their_size_limits():
    megabytes = {
        path.stem: path.stat().st_size / 1e6 for path in registry.WEIGHTS_DIRECTORY.glob("*.safetensors")
    }
    limits = {"conv-tasnet": 10.5, "sandglasset": 5, "sandglasset-3": 5, "conv-tasnet-causal": 3}
    assert all(megabytes[name] <= limit for name, limit in limits.items())
    assert megabytes["voiceprint"] + megabytes["denoiser"] <= 1.5 and sum(megabytes.values()) < 35
    assert all(
        (registry.WEIGHTS_DIRECTORY / f"{name}{suffix}").exists()
        for name in megabytes
        for suffix in (".toml", ".md")
    )


def test_causal_blocks_of_one_dilation_share_their_compiled_graph():
    network, graphs = build_network("conv-tasnet", CAUSAL_CONV_TASNET | {"blocks": 1, "repeats": 3}), []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    for block in network.blocks:
        block.compile(backend=record_graph)
    network(torch.randn(2, 400))
    assert len(graphs) == 1
