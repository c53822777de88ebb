"""Chunking, gain, resampling and memory in the pipelines, with stub networks whose output is known."""

import threading
import tracemalloc
from contextlib import closing
from dataclasses import dataclass, replace

import numpy as np
import pytest
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli import Separator, SepcliError, UsageError
from sepcli.audio.channels import downmix_to_mono
from sepcli.audio.source import AudioSource, wrap_array
from sepcli.checkpoints import registry
from sepcli.checkpoints.format import Model
from sepcli.dsp.bandwidth import BandwidthExtender
from sepcli.dsp.permutation import find_best_permutation
from sepcli.inference.backends.chunk_runner import ChunkRunner
from sepcli.inference.embedder import SpeakerEmbedder
from sepcli.inference.recording import Recording
from sepcli.inference.threads import InferencePool
from sepcli.metrics.si_snr import score_estimates
from sepcli.models.base import EmbeddingNetwork, SeparatorNetwork
from sepcli.models.capabilities import Capabilities
from sepcli.models.configs import NetworkConfig, VoiceprintConfig
from tests.support import (
    IDENTITY_MODEL,
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    generate_noise,
    make_oracle_model,
    make_stub_model,
)

CPU = torch.device("cpu")


@given(st.sampled_from([1, 7999, 8000, 8001, 12000, 12001]) | st.integers(1, 40000), st.floats(0, 0.25))
def test_identity_model_returns_its_input(length, overlap):
    samples = generate_noise(length)
    (track,) = Separator(IDENTITY_MODEL, chunk=0.5, overlap=overlap, raw=True)(samples, RATE)
    assert compute_snr_db(track, samples) > 100


@pytest.mark.parametrize("raw", [False, True])
def test_permutation_gain_and_sign_are_restored(voices, mixture, raw):
    model = make_oracle_model(voices, gains=[1e4, -0.01])
    audio = Separator(model, chunk=1, overlap=0.3, raw=raw)(mixture, RATE).audio
    permutation = score_estimates(audio, voices, mixture).permutation
    assert compute_snr_db(audio[list(permutation)], voices) > (40 if raw else 20)


@given(st.sampled_from([4000, 8000, 11025, 22050, 44100, 48000, 96000]), st.integers(1, 50000), st.booleans())
def test_output_keeps_sample_rate_and_length(sample_rate, length, raw):
    samples, model = generate_noise(length), make_stub_model(lambda x: torch.stack([x, x.roll(9)]))
    tracks = Separator(model, raw=raw, residual=True)(samples, sample_rate)
    assert tracks.shape == (3, length) and tracks.rate == sample_rate
    assert compute_snr_db(tracks.audio.sum(0), samples) > 80


def test_high_band_is_restored_without_lag():
    samples = generate_noise(44101)
    assert compute_snr_db(Separator(IDENTITY_MODEL)(samples, 44100)[0], samples) > 25
    band_limited = Separator(IDENTITY_MODEL, raw=True)(samples, 44100)[0]
    assert compute_energy_ratio_db(band_limited, samples) < -4


def test_high_band_goes_to_the_active_speaker(voices):
    sources = soxr.resample(voices[:, :64000].T, RATE, 48000).T + generate_noise((2, 192000)) / 10
    sources[0, 96000:] = sources[1, :96000] = 0
    downsampled = soxr.resample(sources.T, 48000, RATE).T
    extender = BandwidthExtender(48000, RATE, 2, restores_high_band=True)
    tracks = np.hstack(list(extender.extend_stream([downsampled], [sources.sum(0)])))
    actual, expected = np.fft.rfft([tracks, sources])[..., 36000:]
    assert compute_energy_ratio_db(np.abs(expected), np.abs(actual - expected)) > 18


@pytest.mark.parametrize("samples", [np.zeros(100000), np.array([0.5]), np.full(9000, 0.2)])
def test_constant_input_gives_silence(samples):
    tracks = Separator()(samples, RATE)
    assert not tracks.audio.any() and tracks.active == [False, False]
    assert tracks.warnings == ["no speech was found, so every track is silent"]


def test_silent_chunks_skip_the_network():
    calls = []
    model = make_stub_model(lambda chunk: calls.append(1) or chunk[None], speakers=1)
    Separator(model)(np.concatenate([generate_noise(RATE), np.zeros(120 * RATE)]), RATE)
    assert len(calls) == 1


def test_model_files_omits_an_in_memory_model():
    model = make_stub_model(lambda chunk: chunk[None], speakers=1)
    assert Separator(model).model_files == ()
    assert Separator("sandglasset", second_pass=Separator("conv-tasnet").model).model_files == (
        Separator("sandglasset").model_files
    )


class LengthEncoder(EmbeddingNetwork):
    """Embeds a clip as (sample count, 1), so it uses the default `embed_clips`."""

    def __init__(self):
        super().__init__(VoiceprintConfig(size=2))
        self.bias = torch.nn.Parameter(torch.ones(1))

    def forward(self, clips):
        return torch.tensor([[clips.shape[1], self.bias]])


def test_embedder_resamples_clips_and_skips_silent_ones():
    with InferencePool(1, "test") as pool:
        embedder = SpeakerEmbedder(Model(LengthEncoder(), RATE), 8000, CPU, "float32", pool)
        clips = [np.zeros(500, np.float32), generate_noise(300), generate_noise(400)]
        vectors = embedder.embed_clips(clips)
    assert vectors.tolist() == [[0, 0], [600, 1], [800, 1]]


@dataclass(frozen=True)
class CountingConfig(NetworkConfig):
    capabilities = Capabilities(stream_counts=(1, 2, 3))


class ToneSeparator(SeparatorNetwork):
    """Outputs one stream per tone that is present in a chunk, and zeros in the remaining streams."""

    def separate(self, mixture, stream_count):
        spectrum, streams = torch.fft.rfft(mixture[0]), torch.zeros(1, stream_count, mixture.shape[1])
        bands = torch.arange(len(spectrum)) * 3 // len(spectrum)
        tones = [torch.fft.irfft(spectrum * (bands == band), mixture.shape[1]) for band in range(3)]
        for index, tone in enumerate([tone for tone in tones if tone.std() > 0.03 * mixture.std()]):
            streams[0, index] = tone
        return streams


@pytest.mark.parametrize(("speakers", "tone_count"), [(3, 3), (None, 2), (1, 1)])
def test_stream_count_may_vary_between_chunks(speakers, tone_count):
    seconds = np.arange(6 * RATE) / RATE
    envelopes = [(1 - abs(seconds - center) / radius).clip(0) for center, radius in ((3, 9), (3, 2), (3, 1))]
    tones = 0.1 * np.sin(2 * np.pi * np.outer([7000, 4000, 1000], seconds)) * envelopes
    model = Model(ToneSeparator(CountingConfig()), RATE, preserves_scale=True)
    sources = tones[:tone_count]
    audio = Separator(model, speakers=speakers, chunk=1, raw=True)(sources.sum(0), RATE).audio
    assert len(audio) == tone_count
    assert score_estimates(audio, sources, sources.sum(0)).si_snr.min() > 30
    with pytest.raises(UsageError, match="has 1 or 2 or 3 outputs, expected 4"):
        Separator(model, speakers=4, raw=True)


@pytest.mark.parametrize("preserves_scale", [False, True])
@pytest.mark.parametrize(("length_multiple", "expected_length"), [(1, 2500), (2000, 4000)])
def test_padding_is_independent_of_preserves_scale(preserves_scale, length_multiple, expected_length):
    lengths = []
    model = make_stub_model(lambda chunk: lengths.append(len(chunk)) or chunk[None], speakers=1)
    model = replace(model, preserves_scale=preserves_scale, length_multiple=length_multiple)
    assert Separator(model)(generate_noise(2500), RATE).shape == (1, 2500)
    assert lengths == [expected_length]


def test_stateful_inference_fits_the_gain_of_a_model_that_does_not_preserve_scale(mixture):
    model = registry.load_model("conv-tasnet-causal")
    model.network.decoder.weight *= 0.01
    model.network.refiner = None
    model.network.config = replace(model.network.config, refiner=0)
    model = Model.from_native_network(model.network, RATE, preserves_scale=False)
    short, long = (Separator(model, raw=True, chunk=chunk)(mixture[:32000], RATE).audio for chunk in (0.5, 4))
    assert compute_snr_db(short, long) > 60
    assert abs(compute_energy_ratio_db(long.sum(0), mixture[:32000])) < 6


@pytest.mark.parametrize("is_online", [False, True])
def test_memory_does_not_grow_with_length(is_online):
    separator = Separator(make_stub_model(lambda x: torch.stack([x, 0 * x])), threads=1)
    separator.load()
    separate = separator.separate_online if is_online else separator.separate_offline

    def measure_peak_bytes(minutes):
        source = AudioSource(22050, 1, lambda: (generate_noise((1, 22050)) for _ in range(60 * minutes)))
        tracemalloc.start()
        with closing(Recording(source)) as recording:
            sample_count = sum(block.shape[1] for block in separate(recording).render_blocks())
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sample_count == 60 * minutes * 22050
        return peak_bytes

    assert measure_peak_bytes(8) - measure_peak_bytes(2) < 2e6  # 6 minutes are 30 MB of samples


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        RuntimeError("MPS backend out of memory (MPS allocated: 8.50 GB)"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 1024 bytes"),
        RuntimeError("DefaultCPUAllocator: not enough memory: you tried to allocate 1024 bytes."),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("bad allocation"),
        MemoryError(),
    ],
    ids=repr,
)
def test_batch_size_is_halved_when_memory_runs_out(error):
    batch_sizes, all_submitted = [], threading.Event()
    chunks = [generate_noise(100 + index // 20, seed=index) for index in range(24)]

    def forward(batch):
        all_submitted.wait()
        batch_sizes.append(len(batch))
        if len(batch) > 3:
            raise error
        return batch[:, None]

    def generate_jobs():
        yield from ((index, [(chunk,)]) for index, chunk in enumerate(chunks))
        all_submitted.set()

    with InferencePool(1, "test") as pool:
        runner = ChunkRunner(forward, IDENTITY_MODEL, 1, CPU, pool)
        runner.batch_size, runner.read_ahead_count = 8, 100
        results = list(runner.run_jobs(generate_jobs(), read_ahead=True))
    assert max(batch_sizes) > 3 and 1 < runner.batch_size <= 3
    assert [index for index, _ in results] == list(range(24))
    assert all(compute_snr_db(streams[0], chunks[index]) > 100 for index, (streams,) in results)


def test_only_an_out_of_memory_error_suggests_a_shorter_chunk():
    def separate_with_error(error):
        def forward(chunk):
            raise error

        Separator(make_stub_model(forward), device="cpu")(generate_noise(RATE), RATE)

    with pytest.raises(SepcliError, match=r"chunk of 1 s does not fit in cpu memory; use a shorter --chunk$"):
        separate_with_error(torch.OutOfMemoryError("out of memory"))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        separate_with_error(RuntimeError("shape mismatch"))


@pytest.mark.parametrize("later_gains", [(1, 1), (1, -1), (0, 1), (0.2, 1)])
def test_downmix_and_progress_cover_the_whole_file_when_channels_change_late(later_gains):
    noise = generate_noise(30 * RATE)
    stereo = np.hstack([np.outer((1, 1), noise[: 12 * RATE]), np.outer(later_gains, noise[12 * RATE :])])
    reports = []
    with closing(
        Recording(wrap_array(stereo, RATE), progress=lambda *report: reports.append(report))
    ) as recording:
        (track,) = np.hstack(
            list(Separator(IDENTITY_MODEL, raw=True).separate_offline(recording).render_blocks())
        )
    assert compute_snr_db(track, np.concatenate(list(downmix_to_mono(wrap_array(stereo, RATE))))) > 80
    assert np.sum(reports, axis=0) == pytest.approx([30, 1])


@given(st.integers(0, 4), st.integers(0, 2), st.integers(0, 999))
def test_best_permutation_matches_the_hungarian_algorithm(row_count, extra_column_count, seed):
    from scipy.optimize import linear_sum_assignment

    similarity = np.random.default_rng(seed).normal(size=(row_count, row_count + extra_column_count))
    assert find_best_permutation(similarity) == tuple(linear_sum_assignment(similarity, maximize=True)[1])
    assert find_best_permutation(np.zeros_like(similarity)) == tuple(range(row_count))
