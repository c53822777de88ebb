"""The contract that every registered architecture meets, according to the capabilities that it declares."""

from dataclasses import asdict
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch

from sepcli import Separator
from sepcli.checkpoints import registry
from sepcli.checkpoints.format import Model, load_weights, save_weights
from sepcli.inference.backends.stateful import StatefulRunner
from sepcli.inference.optimize import optimize_for_inference
from sepcli.models import ARCHITECTURES, build_network, get_architecture_name, parse_config
from sepcli.models.base import EmbeddingNetwork, SeparatorNetwork
from sepcli.models.causal_refiner import CausalRefiner
from sepcli.models.denoiser import Denoiser
from sepcli.models.framed import FramedSeparator
from sepcli.models.refiner import Refiner
from sepcli.video.faces import make_invisible_features
from tests.small_configs import SMALL_CONFIGS, build_perturbed_network
from tests.support import RATE, compute_snr_db, generate_noise

CPU = torch.device("cpu")
CASES = {
    f"{name}-{index}": (name, config)
    for name in ARCHITECTURES
    for index, config in enumerate(SMALL_CONFIGS.get(name, [{}]))
}
"""An architecture with no entry in `SMALL_CONFIGS` is tested with its default config."""


def parametrize_cases(predicate):
    cases = [case for case in CASES if predicate(parse_config(*CASES[case]).capabilities)]
    return pytest.mark.parametrize("case", cases)


every_network = parametrize_cases(lambda capabilities: True)
every_separator = parametrize_cases(lambda capabilities: capabilities.stream_counts)
every_audio_separator = parametrize_cases(
    lambda capabilities: capabilities.stream_counts and not capabilities.needs_video
)
every_causal_separator = parametrize_cases(lambda capabilities: capabilities.is_causal)
every_encoder = parametrize_cases(lambda capabilities: capabilities.embedding_size)


@cache
def get_network(case):
    return build_perturbed_network(*CASES[case])


def run_network(network, audio):
    """Call the interface that the capabilities imply on (batch, samples)."""
    capabilities = network.capabilities
    if capabilities.embedding_size:
        return network.require_interface(EmbeddingNetwork).embed_clips(list(audio))
    if not capabilities.needs_video:
        return network.require_interface(SeparatorNetwork).separate(audio, capabilities.max_stream_count)
    features = make_invisible_features(-(-audio.shape[1] // 640))
    features.visibility_mask[:] = True
    return network(audio, *(torch.from_numpy(np.array([[field] * 2] * len(audio))) for field in features))


def generate_batch(batch_size, length):
    return torch.from_numpy(generate_noise((batch_size, length)))


@every_network
def test_network_is_either_a_separator_or_an_encoder(case):
    network = get_network(case)
    assert bool(network.capabilities.stream_counts) != bool(network.capabilities.embedding_size)
    assert get_architecture_name(network) == CASES[case][0]
    assert parse_config(CASES[case][0], asdict(network.config)) == network.config


@every_network
def test_declared_refiner_and_mask_match_the_modules(case):
    network = get_network(case)
    refiner_kinds = {Refiner: "offline", CausalRefiner: "causal"}
    actual_kinds = [
        refiner_kinds[type(child)] for child in network.children() if type(child) in refiner_kinds
    ]
    assert network.capabilities.refiner_kind == next(iter(actual_kinds), None)
    assert network.capabilities.has_learned_stft_mask == isinstance(network, Denoiser)


@every_network
def test_weights_file_round_trips_and_declares_the_capabilities(case):
    network, path, audio = get_network(case), Path("weights.safetensors"), generate_batch(1, 4000)
    save_weights(Model(network, RATE), path, torch.float32)
    assert registry.read_capabilities(registry.locate_model(str(path))) == network.capabilities
    assert torch.equal(run_network(load_weights(path).network, audio), run_network(network, audio))


@every_network
def test_examples_of_a_batch_are_independent(case):
    network, audio = get_network(case), generate_batch(2, 4000) * torch.tensor([[1], [0.3]])
    separate_results = torch.cat([run_network(network, example[None]) for example in audio])
    assert compute_snr_db(separate_results.numpy(), run_network(network, audio).numpy()) > 70


@every_network
@pytest.mark.parametrize(("precision", "min_snr_db"), [("float32", 70), ("auto", 20)])
def test_optimized_inference_matches_the_definition(case, precision, min_snr_db):
    network, audio = get_network(case), generate_batch(1, 4000)
    expected = run_network(network, audio)
    optimized = optimize_for_inference(network, CPU, precision)
    with torch.inference_mode(), optimized.autocast():
        actual = run_network(optimized.network, audio)
    assert actual.dtype == torch.float32 and compute_snr_db(actual.numpy(), expected.numpy()) > min_snr_db
    assert torch.equal(run_network(network, audio), expected)


@every_separator
@pytest.mark.parametrize("length", [1, 255, 1601])
def test_separator_keeps_any_length_and_is_finite_on_silence(case, length):
    network = get_network(case)
    streams = run_network(network, generate_batch(2, length) * torch.tensor([[1], [0]]))
    assert streams.shape == (2, network.capabilities.max_stream_count, length) and streams.isfinite().all()


@every_audio_separator
def test_separator_trains_with_the_function_that_inference_computes(case):
    network, audio = build_perturbed_network(*CASES[case]), generate_batch(2, 1500)
    expected = network(audio)
    streams = network.requires_grad_()(audio)
    assert compute_snr_db(streams.detach().numpy(), expected.numpy()) > 70
    if parameters := list(network.parameters()):
        streams.square().sum().backward()
        gradients = torch.cat([p.grad.flatten() for p in parameters if p.grad is not None])
        assert gradients.isfinite().all() and gradients.any()


@every_audio_separator
def test_separator_runs_in_the_pipeline_with_each_declared_stream_count(case):
    model, samples = Model.from_native_network(get_network(case), RATE, False), generate_noise(9001)
    for stream_count in model.capabilities.stream_counts:
        tracks = Separator(model, speakers=stream_count, chunk=0.5, raw=True)(samples, 8000)
        assert tracks.shape == (stream_count, 9001) and np.isfinite(tracks.audio).all()


@every_causal_separator
def test_causal_separator_gives_the_same_result_block_by_block(case):
    network, audio = get_network(case).require_interface(FramedSeparator), generate_batch(1, 3001)
    runner = StatefulRunner(network, True, CPU)
    blocks = [runner.push(block) for block in np.split(audio[0].numpy(), [1, 700, 700, 2200])]
    actual = np.hstack([*blocks, runner.push(np.zeros(0, np.float32), is_last=True)])
    assert compute_snr_db(actual, network(audio)[0].numpy()) > 60


@every_encoder
def test_encoder_returns_unit_vectors_independent_of_level_and_other_clips(case):
    network = get_network(case).require_interface(EmbeddingNetwork)
    clips = [generate_batch(1, length)[0] for length in (8000, 12345, 20000)]
    vectors = network.embed_clips(clips)
    assert vectors.shape == (3, network.capabilities.embedding_size)
    assert torch.allclose(vectors.norm(dim=1), torch.ones(3))
    assert torch.allclose(network.embed_clips([0.01 * clips[1]])[0], vectors[1], atol=1e-3)


def test_unknown_architecture_lists_the_registered_ones():
    with pytest.raises(ValueError, match=r"unknown architecture 'x'; expected one of .*conv-tasnet"):
        build_network("x", {})
