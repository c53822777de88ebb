"""`Streamer` and `sepcli stream`."""

import subprocess
from functools import cache

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sepcli import Separator, SepcliError, Streamer
from sepcli.checkpoints import registry
from sepcli.dsp.streaming_resampler import StreamingResampler
from tests.support import (
    CHECKPOINTS,
    EXAMPLE,
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    read_audio,
    run_cli,
    start_cli,
)

CLIP = read_audio(EXAMPLE / "mix.wav")[8000:24000]
IMPORTED_MODEL = CHECKPOINTS / "asteroid-causal.pth"


@cache
def get_streamer(model, sample_rate=RATE, raw=True):
    return Streamer(model, rate=sample_rate, raw=raw)


def stream_samples(streamer, samples, boundaries=()):
    return np.hstack([*map(streamer.push, np.split(samples, boundaries)), streamer.flush()])


@pytest.mark.parametrize("model", registry.list_causal_models())
@pytest.mark.parametrize("block_size", [1, 160, 4001])
def test_any_block_size_gives_the_offline_result(model, block_size):
    actual = stream_samples(get_streamer(model), CLIP, range(block_size, len(CLIP), block_size))
    network_output = registry.load_model(model).network(torch.from_numpy(CLIP)[None])[0].numpy()
    assert compute_snr_db(actual, network_output) > 70
    assert compute_snr_db(actual, Separator(model, raw=True, chunk=0.5)(CLIP, RATE).audio) > 70


@settings(max_examples=40)
@given(
    st.sampled_from(["conv-tasnet-causal", "denoiser", IMPORTED_MODEL]),
    st.sampled_from([8000, 16000, 44100, 48000]),
    st.integers(0, 9000),
    st.lists(st.integers(0, 9000), max_size=6),
)
def test_output_is_independent_of_block_boundaries_at_any_rate(model, sample_rate, length, boundaries):
    streamer = get_streamer(model, sample_rate, raw=False)
    expected = stream_samples(streamer, CLIP[:length])
    assert expected.shape == (streamer.speakers, length)
    assert np.allclose(stream_samples(streamer, CLIP[:length], sorted(boundaries)), expected, atol=2e-4)


@given(
    st.sampled_from([8000, 22050, 44100, 48000, 47999]),
    st.booleans(),
    st.lists(st.integers(0, 3000), max_size=5),
)
def test_streaming_resampler_preserves_the_phase_of_a_tone(other_rate, is_from_model_rate, boundaries):
    input_rate, output_rate = (RATE, other_rate) if is_from_model_rate else (other_rate, RATE)
    resampler = StreamingResampler(input_rate, output_rate)
    tone = np.sin(2 * np.pi * 2900 * np.arange(3000) / input_rate).astype(np.float32)
    actual = np.hstack([*map(resampler.push, np.split(tone, sorted(boundaries))), resampler.flush()])
    assert len(actual) == -(-3000 * output_rate // input_rate)
    expected = np.sin(2 * np.pi * 2900 * np.arange(len(actual)) / output_rate)
    assert compute_snr_db(actual[200:-200], expected[200:-200]) > 55


def test_imported_model_streams_at_the_level_of_the_mixture():
    reference, samples = np.load(IMPORTED_MODEL.with_suffix(".npy")), np.load(CHECKPOINTS / "input.npy")
    actual = stream_samples(Streamer(IMPORTED_MODEL, rate=8000, raw=True), samples, [100, 777])
    expected = reference * (reference @ samples / np.square(reference).sum(1))[:, None]
    assert np.allclose(actual[:, -20:], expected[:, -20:], rtol=0.1, atol=1e-6)


def test_dc_filter_removes_only_the_offset():
    streamer = get_streamer("denoiser", raw=False)
    clip = np.diff(read_audio(EXAMPLE / "cards.wav"), prepend=np.float32(0))  # removes the file's own offset
    expected = stream_samples(streamer, clip)
    assert compute_snr_db(expected, stream_samples(get_streamer("denoiser"), clip)) > 60
    actual = stream_samples(streamer, clip + 0.2, [5, 900])
    assert compute_snr_db(actual[:, 2 * RATE :], expected[:, 2 * RATE :]) > 20


def test_stream_preserves_level_and_high_band():
    total = stream_samples(get_streamer("conv-tasnet-causal"), CLIP).sum(0)
    assert abs(compute_energy_ratio_db(total, CLIP)) < 2
    full_band = soxr.resample(CLIP, RATE, 48000) + np.sin(np.arange(48000) * 1.5, dtype=np.float32) / 100
    actual = stream_samples(get_streamer("denoiser", 48000, raw=False), full_band, range(960, 48000, 960))
    assert compute_snr_db(actual, Separator("denoiser")(full_band, 48000).audio) > 25


@pytest.mark.parametrize("model", ["conv-tasnet-causal", "denoiser"])
@pytest.mark.parametrize("sample_rate", [8000, 16000, 44100, 48000])
def test_reported_latency_equals_the_measured_backlog(model, sample_rate):
    streamer, block_size = Streamer(model, rate=sample_rate), sample_rate // 50
    backlog = np.cumsum([block_size - streamer.push(CLIP[:block_size]).shape[1] for _ in range(150)])
    assert streamer.delay(block_size) == (block_size + backlog.max()) / sample_rate
    assert streamer.delay(block_size) <= (0.04 if sample_rate == RATE or model != "denoiser" else 0.047)


@pytest.mark.parametrize("block_size", [0, 0.02])
def test_delay_requires_a_positive_sample_count(block_size):
    with pytest.raises(SepcliError, match=f"positive integer sample count, got {block_size}"):
        get_streamer("denoiser").delay(block_size)


def test_command_writes_each_block_and_flushes_at_the_end():
    pcm = np.rint(CLIP * 32768).astype("<i2")
    with start_cli("stream", "--rate", RATE, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(pcm[:640].tobytes())
        process.stdin.flush()
        data = process.stdout.read(320 * 4)
        process.stdin.write(pcm[640:].tobytes())
        process.stdin.close()
        data += process.stdout.read()
        assert b" 24.0 ms" in process.stderr.read() and process.wait() == 0
    expected = stream_samples(get_streamer("conv-tasnet-causal"), CLIP)
    assert compute_snr_db(np.frombuffer(data, "<i2").reshape(-1, 2).T / 32768, expected) > 60


def test_command_rejects_a_non_causal_model():
    result = run_cli("stream", "--rate", RATE, "--model", "sandglasset", stdin=bytes(640), status=1)
    assert "(conv-tasnet-causal, denoiser, spectral-subtraction, wiener), got sandglasset" in result.stderr
    assert result.stdout_bytes == b""


def test_command_rejects_a_wav_before_any_output():
    result = run_cli("stream", "--rate", RATE, stdin=(EXAMPLE / "mix.wav").read_bytes(), status=1)
    assert "raw PCM" in result.stderr and result.stdout_bytes == b""


def test_command_writes_every_complete_sample_of_a_truncated_input():
    result = run_cli("stream", "--rate", RATE, stdin=b"abc", status=1)
    assert "middle of a sample" in result.stderr and len(result.stdout_bytes) == 2 * 2


def test_command_rejects_a_rate_below_the_limit():
    assert "--rate" in run_cli("stream", "--rate", 10, status=2).stderr
