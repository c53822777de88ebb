"""The examples that `DynamicMixer` draws under each condition."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from sepcli.data import acoustics, rirs, sampling
from sepcli.data.batch import BatchSpec
from sepcli.data.config import AugmentationConfig, DataConfig
from sepcli.data.mixer import DynamicMixer
from sepcli.data.sampling import Sampler
from sepcli.data.speech_store import SpeechStore
from sepcli.errors import SepcliError
from tests.support import (
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    load_test_speech,
    write_audio,
    write_corpus,
)

CPU = torch.device("cpu")
NO_AUGMENTATION = AugmentationConfig(partial=0, turns=0, fewer=0, quiet=0, noise=0, room=0, telephone=0)
DATA = DataConfig(speech=("speech",), noise=("noise",), rooms=("rooms",))


@pytest.fixture(autouse=True)
def write_seeded_corpus():
    write_corpus()
    torch.manual_seed(0)


def draw_batch(strength=1.0, **changes):
    spec = BatchSpec(12, 2, 2 * RATE, replace(NO_AUGMENTATION, **changes))
    batch = DynamicMixer(DATA, [spec], RATE, CPU).draw_batch(spec, strength, np.random.default_rng(0))
    return batch.mixture.numpy(), batch.targets.numpy()


def test_zero_strength_disables_every_condition():
    mixture, targets = draw_batch(0.0, noise=1, room=1, turns=1, fewer=1, no_speech=1, telephone=1)
    assert compute_snr_db(targets.sum(1), mixture) > 100 and (targets.prod(1) != 0).mean() > 0.99


def test_speaker_activity_conditions():
    assert not draw_batch(fewer=1)[1][:, 1].any()
    assert not draw_batch(turns=1)[1].prod(1).any()
    assert 0.1 < (draw_batch(partial=1)[1].prod(1) != 0).mean() < 0.9
    main_fraction, interjection_fraction = (draw_batch(interjections=1)[1] != 0).mean((0, 2))
    assert main_fraction > 0.7 and 0.1 < interjection_fraction < 0.4
    mixture, targets = draw_batch(no_speech=1)
    assert not targets.any() and mixture.any(1).all()


@pytest.mark.parametrize("can_branch", [False, True])
def test_noise_has_the_requested_snr(monkeypatch, can_branch):
    monkeypatch.setattr(sampling, "can_branch_on_values", lambda device: can_branch)
    mixture, targets = draw_batch(noise=1, snr_db=(7, 7))
    assert compute_snr_db(mixture, targets.sum(1)) == pytest.approx(7, abs=0.01)


@pytest.mark.parametrize("synthetic_rooms", [0, 0.1])
def test_targets_keep_only_the_early_reverberation(synthetic_rooms):
    mixture, targets = draw_batch(room=1, synthetic_rooms=synthetic_rooms)
    assert 0 < compute_snr_db(mixture, targets.sum(1)) < 20
    mixture, targets = draw_batch(room=1, dereverberate=False)
    assert compute_snr_db(mixture, targets.sum(1)) > 100


def test_telephone_band_limits_both_mixture_and_targets():
    mixture, targets = draw_batch(telephone=1)
    spectra = np.abs(np.fft.rfft(mixture * np.hanning(2 * RATE)))
    assert compute_energy_ratio_db(spectra[:, 2 * 4100 :], spectra) < -60
    assert compute_snr_db(targets.sum(1), mixture) > 100


def test_synthetic_rirs_decay_after_a_direct_path():
    responses = rirs.synthesize_rirs(50, 2, RATE, 0.6, Sampler(CPU)).numpy()
    assert responses[..., 32].min() > 0.3 and np.abs(responses[..., :32]).max() < 0.05
    assert -60 < compute_energy_ratio_db(responses[..., 4800:], responses) < -25


@given(st.floats(0.7, 1.3), st.integers(100, 4000))
def test_speed_scales_frequency(speed, frequency):
    signal = torch.sin(2 * torch.pi * frequency / RATE * torch.arange(RATE, dtype=torch.float64)).float()
    speed = round(speed * 1024) / 1024
    actual = acoustics.apply_speed_and_eq(signal, 8000, torch.tensor([speed]), torch.zeros(12)).numpy()
    expected = np.sin(2 * np.pi * frequency * speed / RATE * (np.arange(8000) + acoustics.EDGE_SAMPLES))
    assert compute_snr_db(actual, expected) > 35


def test_mixing_never_reads_a_value_back_to_the_host(monkeypatch):
    """A CUDA graph could not capture these operators."""
    monkeypatch.setattr(sampling, "can_branch_on_values", lambda device: False)
    names = set()

    class OperatorLog(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
            names.add(operator.overloadpacket.__name__)
            return operator(*arguments, **(keywords or {}))

    spec = BatchSpec(2, 3, 4000, AugmentationConfig(alike=0.5, interjections=0.1, low_pass=0.1))
    mixer, strength = DynamicMixer(DATA, [spec], RATE, CPU), torch.ones(())
    mixer.draw_batch(spec, strength, np.random.default_rng(0))
    with OperatorLog():
        mixer.draw_batch(spec, strength, np.random.default_rng(0))
    assert "rand" in names and not names & {"_local_scalar_dense", "nonzero", "lift_fresh"}


@pytest.mark.parametrize("sample_rate", [8000, RATE])
def test_similar_speakers_are_drawn_together(sample_rate):
    """Each voice is stored as two speakers, with a half of its recording each."""
    for index, speech in enumerate(load_test_speech("reader", "caller", "cards", samples=84000)):
        for half_index, half in enumerate(np.split(speech, 2)):
            write_audio(f"halves/{index}{half_index}/x.wav", half)
    store = SpeechStore(DataConfig(speech=("halves",)), 2, True, sample_rate, CPU)

    def measure_same_voice_fraction(probability):
        first, second = store.draw_speakers(200, 2, probability).numpy().T
        assert (first != second).all() and len(set(first)) == 6
        return (first // 2 == second // 2).mean()

    assert (
        measure_same_voice_fraction(0)
        < 0.3
        < measure_same_voice_fraction(0.5)
        < 0.75
        < measure_same_voice_fraction(1)
    )


def test_speaker_group_is_drawn_with_its_probability():
    store = SpeechStore(replace(DATA, speaker_groups={"ca*": 0.6}), 2, False, RATE, CPU)
    in_group = (store.draw_speakers(2000, 2, 0) != store.names.index("reader")).all(1).float().mean()
    assert 0.6 < in_group < 0.75


def test_corpus_parts_are_added_while_the_store_is_in_use():
    def add_part(speaker):
        shutil.copytree(Path("speech", speaker), Path(f"part-{speaker}", speaker))

    add_part("cards")
    store = SpeechStore(DataConfig(speech=("part-*",), reserve_hours=0.003), 1, False, RATE, CPU)
    address = store.samples.data_ptr()
    add_part("caller"), store.load_new_speakers()
    assert store.names == ["cards", "caller"] and store.samples.data_ptr() == address
    assert set(store.draw_indices(100).tolist()) == {0, 1}
    add_part("reader")
    with pytest.raises(SepcliError, match="reserve_hours"):
        store.load_new_speakers()
