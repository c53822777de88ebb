"""The second pass: its windows, its corrections, and the flag."""

import shutil
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import scipy.signal
import soxr
import torch

from sepcli import Separator
from sepcli.audio.source import wrap_array
from sepcli.checkpoints.format import Model, save_weights
from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum, get_frame_length
from sepcli.diarization.overlaps import SecondPassConfig, match_streams, plan_windows
from sepcli.dsp.blocks import resize_blocks
from sepcli.errors import UsageError
from sepcli.inference.recording import Recording
from sepcli.metrics.si_snr import score_estimates
from tests.small_configs import TIGER, build_perturbed_network
from tests.support import (
    EXAMPLE,
    IDENTITY_MODEL,
    RATE,
    compute_snr_db,
    generate_noise,
    load_test_speech,
    make_oracle_model,
    make_stub_model,
    read_audio,
    run_cli,
    run_cli_json,
    write_audio,
)

FRAME_LENGTH = get_frame_length(RATE)
CONFIG = SecondPassConfig()
LEAKAGE = np.array([[0.8, 0.2], [0.2, 0.8]], np.float32)


def generate_activity(rng):
    """(tracks, frames), with runs of random lengths."""
    shape, toggle_probability = (rng.integers(2, 6), rng.integers(1, 900)), rng.choice([0.005, 0.03, 0.3])
    return (rng.integers(2, size=(shape[0], 1)) + (rng.random(shape) < toggle_probability).cumsum(1)) % 2 == 1


def correct_tracks(model, tracks, is_speech, block_length=7001):
    second_pass = Separator(second_pass=model).load().second_pass
    with closing(Recording(wrap_array(tracks[0], RATE))) as recording:
        corrections = second_pass.compute_corrections(
            resize_blocks([tracks], block_length), is_speech, recording
        )
        return np.hstack(list(corrections.apply_to_tracks(resize_blocks([tracks.copy()], block_length))))


def mark_overlap(track_count, frame_count, rows, frames):
    is_speech = np.zeros((track_count, frame_count), bool)
    is_speech[rows, frames] = True
    return is_speech


@pytest.mark.parametrize("seed", range(40))
def test_windows_replace_each_separable_overlap_once(seed):
    rng = np.random.default_rng(seed)
    is_speech, max_count, chunk_seconds = generate_activity(rng), rng.integers(2, 4), rng.choice([0.5, 4])
    windows = plan_windows(is_speech, max_count, chunk_seconds, CONFIG)
    speaker_counts = is_speech.sum(0)
    is_overlap = (speaker_counts >= 2) & (speaker_counts <= max_count)
    replacement_counts, weights = np.zeros(len(is_overlap), int), np.zeros((len(is_overlap), 4))
    for window in windows:
        frames = slice(window.start_frame, window.start_frame + len(window.is_replaced))
        replacement_counts[frames] += window.is_replaced
        weights[frames] += window.compute_weights(4).reshape(-1, 4)
        speakers = np.flatnonzero(is_speech[:, frames][:, window.is_replaced & is_overlap[frames]].any(1))
        assert set(speakers) <= set(window.track_indices) and 2 <= len(window.track_indices) <= max_count
        assert len(window.is_replaced) * FRAME_SECONDS < chunk_seconds + 2 * CONFIG.context_seconds + 0.1
    assert replacement_counts.max() <= 1 and replacement_counts[is_overlap].all()
    is_near_overlap = compute_moving_sum(is_overlap, round(CONFIG.margin_seconds / FRAME_SECONDS)) > 0
    assert not replacement_counts[~is_near_overlap | (speaker_counts > max_count)].any()
    assert np.allclose(weights[compute_moving_sum(replacement_counts, 2) == 5], 1)
    assert weights.max() < 1.001 and np.abs(np.diff(weights.ravel())).max() < 0.1


@pytest.mark.parametrize("seed", range(5))
def test_streams_are_matched_in_any_order_and_a_surplus_stream_joins_its_track(seed):
    first, second, fragment = generate_noise((3, 4000), seed) * np.array([[1], [0.1], [0.3]])
    tracks = np.stack([first + fragment, second])
    streams = np.random.default_rng(seed).permutation(np.stack([first, second, fragment]))
    assert np.allclose(match_streams(tracks, streams), tracks)


@pytest.mark.parametrize("overlap", [slice(0, 30), slice(100, 110), slice(40, 400), slice(400, 438)])
def test_overlap_is_replaced_and_all_other_samples_are_unchanged(overlap):
    sources = generate_noise((2, 14 * RATE))
    tracks = np.insert(LEAKAGE @ sources, 1, generate_noise(14 * RATE, seed=1), axis=0)
    corrected = correct_tracks(make_oracle_model(sources), tracks, mark_overlap(3, 438, [0, 2], overlap))
    inside = slice(overlap.start * FRAME_LENGTH, overlap.stop * FRAME_LENGTH)
    assert compute_snr_db(corrected[[0, 2], inside], sources[:, inside]) > 50
    changed = np.flatnonzero((corrected != tracks).any(0))
    assert inside.start - 0.3 * RATE < changed[0] and changed[-1] < inside.stop + 0.3 * RATE
    assert np.array_equal(corrected[1], tracks[1])
    assert compute_snr_db(corrected.sum(0), tracks.sum(0)) > 50  # no join adds or removes a signal


def test_model_at_a_lower_rate_corrects_its_band_and_keeps_the_first_pass_above_it():
    sources = soxr.resample(generate_noise((2, 3 * 8000)).T, 8000, RATE).T
    low_rate_sources = soxr.resample(sources.T, RATE, 8000).T  # as the model receives them
    tone = np.outer([0.02, 0], np.sin(np.arange(3 * RATE) * 2 * np.pi * 6000 / RATE)).astype(np.float32)
    model = Model(make_oracle_model(low_rate_sources).network, 8000)
    corrected = correct_tracks(model, LEAKAGE @ sources + tone, mark_overlap(2, 94, [0, 1], slice(30, 60)))
    inside = slice(30 * FRAME_LENGTH, 60 * FRAME_LENGTH)
    # The resampler's transition band, just below 4 kHz, is only partly corrected.
    band_stop = scipy.signal.butter(8, [3300, 4300], "bandstop", fs=RATE, output="sos")
    actual, expected = scipy.signal.sosfilt(band_stop, [corrected, sources + tone])[..., inside]
    assert compute_snr_db(actual, expected) > 30


@pytest.mark.parametrize(
    ("track_count", "separate_chunk"),
    [
        (2, lambda chunk: torch.stack([chunk, 0 * chunk])),
        (2, lambda chunk: torch.stack([chunk / 2, chunk / 2])),
        (2, lambda chunk: torch.from_numpy(generate_noise((2, len(chunk)), seed=5))),
        (3, lambda chunk: pytest.fail("a model with 2 outputs ran on 3 speakers")),
    ],
    ids=["one stream", "unseparated", "unrelated", "too few outputs"],
)
def test_first_pass_is_kept_where_the_second_fails(track_count, separate_chunk):
    tracks = generate_noise((track_count, 2 * RATE))
    corrected = correct_tracks(make_stub_model(separate_chunk), tracks, np.ones((track_count, 63), bool))
    assert np.array_equal(corrected, tracks)


def test_model_with_a_variable_stream_count_is_asked_for_each_overlap_s_count(monkeypatch):
    network, stream_counts = build_perturbed_network("tf-splitnet", {}), []
    separate = type(network).separate

    def record_stream_count(self, mixture, stream_count):
        stream_counts.append(stream_count)
        return separate(self, mixture, stream_count)

    monkeypatch.setattr(type(network), "separate", record_stream_count)
    is_speech = mark_overlap(3, 250, [0, 2], slice(10, 20)) | mark_overlap(3, 250, [0, 1, 2], slice(200, 210))
    tracks = generate_noise((3, 8 * RATE))
    corrected = correct_tracks(Model.from_native_network(network, RATE, True), tracks, is_speech)
    assert stream_counts == [2, 3] and corrected.shape == tracks.shape and np.isfinite(corrected).all()


def test_pipeline_improves_a_leaky_first_pass_and_reports_progress_for_both_passes():
    sources, fractions = load_test_speech("reader", "cards", samples=5 * RATE), []
    mixture, first_model = sources.sum(0), make_oracle_model(sources, leak=0.15)
    separator = Separator(first_model, speakers=2, second_pass=make_oracle_model(sources))
    path = write_audio("mix.wav", mixture, subtype="FLOAT")
    with separator.open_recording(path, progress=lambda _, fraction: fractions.append(fraction)) as recording:
        result = separator.separate_offline(recording)
        tracks = np.hstack(list(result.render_blocks()))
        assert np.array_equal(np.hstack(list(result.render_blocks())), tracks)
    first_tracks = Separator(first_model, speakers=2)(path).audio
    before, after = (score_estimates(each, sources, mixture).si_snri for each in (first_tracks, tracks))
    assert (after > before + 3).all()
    assert sum(fractions) == pytest.approx(1) and np.isclose(np.cumsum(fractions), 0.5).any()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"second_pass": "conv-tasnet", "raw": True}, "cannot be combined with raw"),
        ({"second_pass": "conv-tasnet", "denoise": True}, "a denoiser"),
        ({"second_pass": "conv-tasnet", "model": "av"}, "audio-visual"),
        ({"second_pass": "av"}, "audio-only model"),
        ({"second_pass": IDENTITY_MODEL}, "2 or more outputs"),
    ],
)
def test_unusable_combination_is_a_usage_error(keywords, message):
    with pytest.raises(UsageError, match=message):
        Separator(**keywords)


def test_flag_is_rejected_between_two_pipes():
    arguments = ("separate", "-", "-o", "-", "--second-pass", "conv-tasnet")
    result = run_cli(*arguments, stdin=(EXAMPLE / "mix.wav").read_bytes(), status=2)
    assert "needs the whole recording" in result.stderr and not result.stdout_bytes


def test_rerun_depends_on_the_content_of_the_second_pass_weights():
    def get_status(*arguments):
        return run_cli_json("separate", EXAMPLE / "mix.wav", *arguments)[0]["status"]

    def write_weights(noise_std):
        save_weights(Model(build_perturbed_network("tiger", TIGER, noise_std), RATE), Path("a.safetensors"))

    write_weights(0.05)
    shutil.copy("a.safetensors", "b.safetensors")
    fresh_status = get_status()
    assert get_status("--second-pass", "a.safetensors") == fresh_status
    assert get_status("--second-pass", "b.safetensors") != fresh_status
    write_weights(0.1)
    assert get_status("--second-pass", "a.safetensors") == fresh_status


def test_second_pass_weights_are_never_overwritten():
    save_weights(Model(build_perturbed_network("tiger", TIGER), RATE), Path("weights.wav"))
    arguments = ("--second-pass", "weights.wav", "-o", "weights.wav", "--overwrite")
    assert "got an input" in run_cli("separate", EXAMPLE / "mix.wav", *arguments, status=2).stderr


def test_evaluate_scores_the_second_pass():
    for directory, name in (("mix", "mix"), ("s1", "cards"), ("s2", "caller")):
        write_audio(f"test/{directory}/x.wav", read_audio(EXAMPLE / f"{name}.wav"))
    (first,), (second,) = (
        run_cli_json("evaluate", "test", "--model", "conv-tasnet-causal", *arguments)
        for arguments in ((), ("--second-pass", "sandglasset"))
    )
    assert second["system"] == "conv-tasnet-causal + sandglasset" and second["si_snri"] > first["si_snri"]
