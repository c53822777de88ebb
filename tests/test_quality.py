"""The bundled weights, on speech that they were not trained on."""

import numpy as np
import pytest
import scipy.signal

from sepcli import Separator
from sepcli.metrics.si_snr import compute_si_snr, score_estimates
from tests.quality_set import (
    MIXTURES,
    MODEL_NAMES,
    compute_scores,
    read_scores,
    render_mixture,
    select_mixtures,
)
from tests.support import EXAMPLE, RATE, compute_snr_db, read_audio, run_cli, run_cli_json

TOLERANCE_DB = 0.4
"""bfloat16 moves a score by up to 0.2 dB. A higher score fails too, which keeps the table current."""


@pytest.mark.parametrize("model", MODEL_NAMES)
def test_scores_match_the_table(model):
    expected = read_scores().get(model, {})
    message = f"if the change is intended, run: python -m tests.quality_set {model}"
    assert compute_scores(model) == pytest.approx(expected, abs=TOLERANCE_DB), message


def test_table_covers_every_bundled_model_and_every_mixture():
    table = read_scores()
    assert {model: list(scores) for model, scores in table.items()} == {
        model: select_mixtures(model) for model in MODEL_NAMES
    }
    assert set().union(*table.values()) == set(MIXTURES)


def test_default_model_separates_the_documented_example():
    paths = [EXAMPLE / "cards.wav", EXAMPLE / "caller.wav"]
    arguments = ("separate", EXAMPLE / "mix.wav", "--ref", paths[0], "--ref", paths[1])
    (record,) = run_cli_json(*arguments)
    assert record["outputs"] == ["separated/mix_s1.wav", "separated/mix_s2.wav"]
    assert record["si_snri"] > 9 and record["active"] == [True, True] and not record["warnings"]
    tracks, references = (np.stack(list(map(read_audio, files))) for files in (record["outputs"], paths))
    expected = score_estimates(tracks, references, read_audio(EXAMPLE / "mix.wav")).si_snri.mean()
    assert record["si_snri"] == pytest.approx(expected, abs=0.01)
    assert f"{record['si_snri']:.2f}" in run_cli(*arguments).stdout


def test_unsupported_speaker_count_is_a_usage_error():
    arguments = ("separate", EXAMPLE / "mix.wav", "--speakers")
    assert "between 1 and 32, got 33" in run_cli(*arguments, 33, status=2).stderr
    assert (
        "has 2 outputs, expected 3"
        in run_cli(*arguments, 3, "--model", "conv-tasnet", "--raw", status=2).stderr
    )


@pytest.mark.parametrize("model", ["sandglasset", "conv-tasnet"])
def test_optimized_inference_scores_as_plain_float32(voices, mixture, model):
    optimized, plain = (
        score_estimates(
            Separator(model, precision=precision)(mixture, RATE).audio, voices, mixture
        ).si_snri.mean()
        for precision in ("auto", "plain")
    )
    assert abs(optimized - plain) < 0.05


def test_samples_are_independent_of_thread_count(mixture):
    samples = np.tile(mixture, 3)
    assert np.array_equal(Separator()(samples, RATE), Separator(threads=1)(samples, RATE))


@pytest.mark.parametrize("model", ["sandglasset", "denoiser"])
@pytest.mark.parametrize(("scale", "offset"), [(1e-3, 0), (1e-6, 0), (1, 0.2)])
def test_result_is_independent_of_level_and_dc_offset(mixture, model, scale, offset):
    separator = Separator(model)
    actual = separator(mixture * scale + offset, RATE).audio / scale
    assert compute_snr_db(actual, separator(mixture, RATE).audio) > 33


def test_speaker_attenuated_by_15_db_is_reported_active(voices):
    mixture = voices[0] + 10 ** (-15 / 20) * voices[1]
    assert Separator()(mixture, RATE).active == [True, True]


def test_denoiser_outperforms_the_classical_methods_on_impulsive_noise():
    mixture, references = render_mixture("noisy-impulsive")
    denoiser_db, *classical_db = (
        score_estimates(Separator(model)(mixture, RATE).audio, references, mixture).si_snri[0]
        for model in ("denoiser", "wiener", "spectral-subtraction")
    )
    assert denoiser_db > 3 + max(classical_db)


@pytest.mark.parametrize("is_telephone_band", [False, True])
def test_denoiser_preserves_clean_speech(is_telephone_band):
    speech = read_audio(EXAMPLE / "cards.wav").astype(float)
    if is_telephone_band:
        band_pass = scipy.signal.butter(8, (300, 3400), "band", fs=RATE, output="sos")
        speech = scipy.signal.sosfiltfilt(band_pass, speech)
    assert compute_si_snr(Separator("denoiser")(speech, RATE)[0].astype(float), speech) > 25
