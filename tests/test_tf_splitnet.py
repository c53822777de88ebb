"""TF-SplitNet's speaker count, and its use by each command, mostly on a small, random network."""

from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator
from sepcli.checkpoints.format import Model, save_weights
from sepcli.models import build_network
from sepcli.models.band_filters import Stft
from tests.support import (
    RATE,
    compute_snr_db,
    load_test_speech,
    read_audio,
    run_cli,
    run_cli_json,
    write_audio,
)

SMALL_CONFIG = {"band_channels": 8, "frame_channels": 8, "encoder_layers": 1, "decoder_layers": [1, 1]}
LARGE_CONFIG = {
    "band_channels": 96,
    "frame_channels": 192,
    "bottleneck_channels": 16,
    "heads": 3,
    "encoder_layers": 4,
    "decoder_layers": [3, 2],
}


def build_counting_network(speaker_count):
    """A network that predicts `speaker_count` for every chunk."""
    torch.manual_seed(0)
    network = build_network("tf-splitnet", SMALL_CONFIG).eval().requires_grad_(False)
    network.counter.chunk_head.bias[speaker_count] = 100
    return network


def save_counting_network(speaker_count):
    save_weights(Model(build_counting_network(speaker_count), RATE, True), Path("net.safetensors"))
    return "net.safetensors"


@pytest.mark.parametrize(("config", "expected_millions"), [({}, 2.0), (LARGE_CONFIG, 7.5)])
def test_parameter_counts(config, expected_millions):
    assert (
        round(sum(tensor.numel() for tensor in build_network("tf-splitnet", config).parameters()) / 1e6, 1)
        == expected_millions
    )


@given(st.integers(1000, 5000))
def test_stft_inverts_speech_of_any_length(length):
    stft, speech = Stft(768, 256), torch.from_numpy(load_test_speech("reader")[RATE : RATE + length])
    assert compute_snr_db(stft.invert(stft(speech), length).numpy(), speech.numpy()) > 40


@pytest.mark.parametrize("speaker_count", range(4))
@pytest.mark.parametrize("stream_count", [2, 3])
def test_the_count_decides_how_many_streams_are_decoded(speaker_count, stream_count):
    network, mixture = build_counting_network(speaker_count), torch.randn(2, 3000)
    streams, decoded_count = network.separate(mixture, stream_count), min(speaker_count, stream_count)
    assert streams.shape == (2, stream_count, 3000) and not streams[:, decoded_count:].any()
    if decoded_count:
        torch.testing.assert_close(streams[:, :decoded_count], network(mixture, decoded_count))


def test_denoising_keeps_both_of_two_speakers(mixture):
    (speech,) = Separator("tf-splitnet", denoise=True)(mixture, RATE)
    assert compute_snr_db(speech, mixture) > 15


def test_denoising_preserves_one_speaker_who_is_counted_as_three():
    model, speech = Separator("tf-splitnet").model, load_test_speech("reader")[: 4 * RATE]
    model.network.counter.chunk_head.bias[3] = 100
    single = model.network(torch.from_numpy(speech)[None], 1)[0, 0].numpy()
    actual = model.network.separate(torch.from_numpy(speech)[None], 1)[0, 0].numpy()
    assert compute_snr_db(actual, speech) >= compute_snr_db(single, speech) > 25


def test_each_example_of_a_batch_gets_its_own_count():
    network, mixture = build_counting_network(0), torch.randn(3, 3000)
    network.counter.register_forward_hook(
        lambda module, inputs, logits: (logits[0], 100 * torch.eye(4)[[3, 1, 2]])
    )
    for streams, samples, count in zip(network.separate(mixture, 3), mixture, (3, 1, 2), strict=True):
        torch.testing.assert_close(streams[:count], network(samples[None], count)[0], atol=1e-4, rtol=1e-3)
        assert not streams[count:].any()


def test_separate_denoise_and_evaluate_run_the_model(voices, mixture):
    model = save_counting_network(2)
    for name, samples in zip(("mix", "s1", "s2"), (mixture, *voices), strict=True):
        write_audio(f"set/{name}/x.wav", samples, subtype="FLOAT")
    (record,) = run_cli_json(
        "separate",
        "set/mix/x.wav",
        "--model",
        model,
        "--raw",
        "--ref",
        "set/s1/x.wav",
        "--ref",
        "set/s2/x.wav",
    )
    (report,) = run_cli_json("evaluate", "set", "--model", model, "--raw")
    assert report["si_snri"] == pytest.approx(record["si_snri"], abs=0.01)
    (record,) = run_cli_json("denoise", "set/mix/x.wav", "--model", model)
    assert record["outputs"] == ["separated/x_speech.wav"]
    assert (
        compute_snr_db(read_audio(record["outputs"][0]), Separator(model, denoise=True)(mixture, RATE)[0])
        > 60
    )


def test_a_chunk_with_no_speakers_is_silent(mixture):
    tracks = Separator(save_counting_network(0))(mixture, RATE)
    assert tracks.shape == (2, len(mixture)) and not np.any(tracks)


def test_onnx_export_matches_torch():
    import onnxruntime

    run_cli("models", "export", save_counting_network(3), "-o", "net.onnx", "--seconds", 0.32)
    mixture = 0.05 * torch.randn(1, 5120)
    (actual,) = onnxruntime.InferenceSession("net.onnx").run(None, {"audio": mixture.numpy()})
    assert compute_snr_db(actual, Separator("net.safetensors").model.network(mixture).numpy()) > 50
