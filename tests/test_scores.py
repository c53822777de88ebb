"""The metrics' values, compared with other libraries'."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sepcli.metrics import optional, pesq_score
from sepcli.metrics.ideal_masks import apply_ideal_masks
from sepcli.metrics.si_snr import compute_si_snr, score_estimates
from tests.support import RATE, compute_snr_db


@pytest.fixture(scope="module")
def estimates(voices):
    noise = np.random.default_rng(0).normal(0, 0.004, voices.shape)
    return voices + 0.2 * voices[::-1] + noise


def test_si_snr_removes_the_mean():
    assert compute_si_snr(np.array([2.5, 0, 2, 8]), np.array([3, -0.5, 2, 7])) == pytest.approx(
        15.0918, abs=1e-4
    )


@given(st.integers(0, 999), st.floats(0.01, 10), st.sampled_from([1e-12, 1e-5, 1, -1e4]))
def test_si_snr_matches_torchmetrics_at_any_gain(seed, noise, gain):
    from torchmetrics.functional.audio import scale_invariant_signal_noise_ratio

    reference, error = np.random.default_rng(seed).normal(0.3, 1, (2, 4000))
    estimate = reference + noise * error
    expected = float(scale_invariant_signal_noise_ratio(torch.tensor(estimate), torch.tensor(reference)))
    assert compute_si_snr(gain * estimate, reference) == pytest.approx(expected, abs=1e-6)
    assert float(compute_si_snr(torch.tensor(estimate), torch.tensor(reference))) == pytest.approx(
        expected, abs=1e-6
    )


def test_silent_and_exact_estimates_score_the_floor_and_the_ceiling(voices, mixture):
    scores = score_estimates(np.stack([0 * mixture, voices[0]]), voices, mixture)
    assert scores.permutation == (1, 0) and scores.si_snr[0] > 130 and scores.si_snr[1] == -40
    assert np.isnan(score_estimates(voices, voices * [[1], [0]], mixture).si_snr).tolist() == [False, True]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("gain", [1, 1e-5])
def test_bss_eval_matches_mir_eval(voices, estimates, gain):
    from mir_eval.separation import bss_eval_sources

    for permuted in (estimates, estimates[::-1]):  # the given permutation is kept, even if suboptimal
        expected = bss_eval_sources(voices, permuted, compute_permutation=False)[:3]
        actual = optional.compute_metric("sdr", gain * permuted, voices, RATE)
        assert np.allclose([actual[name] for name in ("sdr", "sir", "sar")], expected, atol=0.01)


def test_stoi_and_pesq_match_torchmetrics(voices, estimates):
    from torchmetrics.functional import audio

    pair = torch.tensor(estimates), torch.tensor(voices)
    expected = {
        "stoi": audio.short_time_objective_intelligibility(*pair, RATE),
        "pesq": audio.perceptual_evaluation_speech_quality(*pair, RATE, "wb"),
    }
    for name, values in expected.items():
        assert np.allclose(optional.compute_metric(name, estimates, voices, RATE)[name], values, atol=0.005)
        assert (
            optional.compute_metric(name, 0 * estimates, voices, RATE)[name].tolist()
            == [optional.FLOOR_SCORES[name]] * 2
        )
        with pytest.raises(ValueError, match="too little speech"):
            optional.compute_metric(name, estimates[:, :900], voices[:, :900], RATE)


@pytest.mark.parametrize("kind", ["ibm", "irm", "wfm"])
def test_ideal_mask_outputs_sum_to_the_mixture(voices, mixture, kind):
    tracks = apply_ideal_masks(mixture, voices, RATE, kind)
    assert compute_snr_db(tracks.sum(0), mixture) > 60 and 8 < compute_snr_db(tracks, voices) < 25


def make_bursts(burst_count, period_seconds, sample_rate=RATE):
    """Return a reference of noise bursts that each fill half a period, and a noisy estimate of it."""
    rng, period = np.random.default_rng(0), round(period_seconds * sample_rate)
    reference = rng.normal(0, 0.1, burst_count * period) * (
        np.arange(burst_count * period) % period < period // 2
    )
    return reference, reference + rng.normal(0, 0.002, len(reference))


@pytest.mark.parametrize("sample_rate", [8000, 16000])
@pytest.mark.parametrize("burst_count", [52, 59])
def test_pesq_rejects_more_utterances_than_its_table_holds(burst_count, sample_rate):
    with pytest.raises(ValueError, match=f"at most 45 utterances, found {burst_count}"):
        pesq_score.compute_pesq(*make_bursts(burst_count, 0.5, sample_rate), sample_rate)


def test_pesq_crash_omits_only_that_score(monkeypatch):
    monkeypatch.setattr(pesq_score, "MAX_UTTERANCES", 100)
    with pytest.raises(ValueError, match="crashed"):
        pesq_score.compute_pesq(*make_bursts(69, 0.43), RATE)


def test_pesq_of_long_speech_matches_the_library(voices, estimates):
    from pesq import pesq

    reference, estimate = np.tile(voices[0], 5), np.tile(estimates[0], 5)
    assert pesq_score.compute_pesq(reference, estimate, RATE) == pytest.approx(
        pesq(RATE, reference, estimate)
    )
    with pytest.raises(ValueError, match=r"at most 30 s, got 52\.5 s"):
        pesq_score.compute_pesq(np.tile(reference, 2), np.tile(estimate, 2), RATE)
