"""`Separator` as a library user calls it: arguments, errors, processes and global state."""

import inspect
import pickle
import subprocess
import sys
from dataclasses import fields

import numpy as np
import pytest
import soxr
import torch

from sepcli import Separator, SepcliError, UsageError
from sepcli.inference.options import Options
from tests.support import (
    EXAMPLE,
    IDENTITY_MODEL,
    RATE,
    compute_snr_db,
    generate_noise,
    make_oracle_model,
    write_audio,
)


def run_python(script):
    """Run `script` in a new interpreter, whose torch state no other test has changed. Return its output."""
    command = [sys.executable, "-c", script, EXAMPLE / "mix.wav"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    return result.stdout.strip()


def test_every_option_is_a_keyword_with_the_same_default():
    parameters = inspect.signature(Separator).parameters
    assert set(parameters) == {field.name for field in fields(Options)}
    assert Separator().options == Options()
    values = {"speakers": 1, "model_rate": 8000, "channel": 2, "raw": True, "residual": True, "threads": 3}
    values |= {"max_attenuation": 9, "chunk": 2, "overlap": 0.1, "precision": "plain", "device": "cpu"}
    assert Separator("denoiser", **values).options == Options(model="denoiser", **values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"chunk": 0.1}, "chunk must be between 0.5 and 120 s, got 0.1 s"),
        ({"chunk": 1e9}, "chunk must be between 0.5 and 120 s, got 1e+09 s"),
        ({"chunk": float("nan")}, "chunk must be between 0.5 and 120 s, got nan s"),
        ({"overlap": 3}, "overlap must be between 0 and chunk / 2 (2 s), got 3 s"),
        ({"device": "tpu"}, "device must be one of auto, cpu, cuda, mps, got 'tpu'"),
        ({"precision": "half"}, "precision must be one of auto, float32, plain, got 'half'"),
        ({"threads": 0}, "threads must be between 1 and 1024, got 0"),
        ({"channel": 0}, "channel must be 1 or more, got 0"),
        ({"face": 1}, "face needs the audio-visual model, av, got conv-tasnet"),
        ({"max_attenuation": -1}, "max_attenuation must be 0 dB or more, got -1 dB"),
        ({"max_attenuation": 6}, "max_attenuation needs a model with 1 output, got one with 2"),
        ({"voices": {"a/b": "x.wav"}}, "a voice's name must be non-empty and contain no slash, got 'a/b'"),
        ({"voices": {"s2": "x.wav"}}, "two tracks could have the same name: a voice is named s2"),
    ],
)
def test_invalid_option_error_names_expected_and_actual_value(options, message):
    with pytest.raises(UsageError) as raised:
        Separator("conv-tasnet", **options)
    assert str(raised.value) == message


def test_arrays_of_any_common_layout_are_accepted(mixture):
    separator = Separator(IDENTITY_MODEL)
    pcm = np.rint(mixture * 32768).astype(np.int16)
    stereo = np.stack([mixture] * 2)
    for array in pcm, mixture.astype(float), stereo, stereo.T, torch.tensor(mixture):
        assert compute_snr_db(separator(array, RATE)["speech"], mixture) > 35


@pytest.mark.parametrize(
    ("array", "rate", "message"),
    [
        (np.ones(9), None, "needs its sample rate"),
        (np.zeros(0), RATE, "no audio samples"),
        (np.full(9, np.nan), RATE, "NaN"),
        (np.zeros((2, 2, 2)), RATE, r"shape \(2, 2, 2\)"),
    ],
)
def test_invalid_arrays_are_rejected(array, rate, message):
    with pytest.raises(SepcliError, match=message):
        Separator(IDENTITY_MODEL)(array, rate)


def test_unknown_track_name_and_wrong_file_rate_are_reported():
    separator, path = Separator(IDENTITY_MODEL, residual=True), write_audio("x.wav", generate_noise(RATE))
    with pytest.raises(UsageError, match="one of speech, noise, got 'alice'"):
        separator(path, RATE)["alice"]
    with pytest.raises(SepcliError, match="file's 16000 Hz, got 8000"):
        separator(path, 8000)


@pytest.mark.parametrize("speaker_index", [0, 1])
def test_voice_array_selects_the_same_track_as_a_file(voices, mixture, speaker_index):
    model, sample = make_oracle_model(voices), voices[speaker_index]
    path = write_audio("ann.wav", sample, subtype="FLOAT")
    expected = Separator(model, voices={"ann": path})(mixture, RATE)
    assert compute_snr_db(expected["ann"], sample) > 15
    stereo_pcm = np.rint(np.stack([sample, sample], 1) * 32767).astype(np.int16)
    for voice in sample, torch.tensor(sample), stereo_pcm, (soxr.resample(sample, RATE, 44100), 44100):
        actual = Separator(model, voices={"ann": voice})(mixture, RATE)
        assert actual.names == ("ann", "s2") and np.array_equal(actual.audio, expected.audio)


def test_voice_array_without_a_rate_has_the_rate_of_each_recording():
    separator = Separator(voices={"ann": generate_noise(6000)})
    assert separator(np.zeros(100), 8000).names == ("ann", "s2")
    with pytest.raises(SepcliError, match=r"voices\['ann'\]: .* at least 0.5 s of speech, got 0.38 s"):
        separator(np.zeros(100), 16000)


@pytest.mark.parametrize(
    "voice", [(np.zeros((2, 2, 2)), RATE), (np.zeros(RATE), RATE), (np.ones(9), 0), None]
)
def test_invalid_voice_array_is_named(voice):
    with pytest.raises(SepcliError, match=r"voices\['ann'\]"):
        Separator(voices={"ann": voice})(np.zeros(100), RATE)


@pytest.mark.parametrize("model", ["sandglasset", "conv-tasnet", "denoiser"])
def test_used_separator_survives_pickling(mixture, model):
    separator = Separator(model, residual=True)
    expected = separator(mixture[:RATE], RATE)
    actual = pickle.loads(pickle.dumps(separator))(mixture[:RATE], RATE)
    assert actual.names == expected.names and np.array_equal(actual.audio, expected.audio)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only on Linux")
def test_used_separator_gives_the_same_samples_in_child_processes():
    script = """
import multiprocessing, sys, numpy, soundfile, torch
from sepcli import Separator

torch.set_num_threads(4)
torch.ones(1 << 22).exp()  # starts OpenMP's threads, which a forked child does not have
samples = soundfile.read(sys.argv[1], frames=16000)[0]
separator = Separator(device="cpu")
expected = separator(samples, 16000).audio

def use_inherited_separator():
    return separator(samples, 16000)

def create_separator():
    return Separator(device="cpu")(samples, 16000)

tasks = [(use_inherited_separator, ()), (create_separator, ()), (separator, (samples, 16000))]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print([numpy.array_equal(pool.apply_async(*task).get(120).audio, expected) for task in tasks])
"""
    assert run_python(script) == "[True, True, True]"


def test_separator_and_streamer_leave_torch_global_state_unchanged():
    script = """
import sys, soundfile, torch
from concurrent.futures import ThreadPoolExecutor
from sepcli import Separator, Streamer

torch.set_num_threads(3)
rng_state = torch.get_rng_state()
samples = soundfile.read(sys.argv[1], frames=16000)[0]
for model in "sandglasset", "denoiser":
    Separator(model, threads=2)(samples, 16000)
Streamer(rate=16000).push(samples[:999])
new_thread_count = ThreadPoolExecutor(1).submit(torch.get_num_threads).result()
print(torch.get_num_threads(), new_thread_count, torch.equal(torch.get_rng_state(), rng_state))
"""
    assert run_python(script) == "3 3 True"


def test_capabilities_of_bundled_models_are_read_without_torch():
    script = """
import sys
from sepcli import Separator
print([Separator(name).names for name in ("conv-tasnet", "av", "denoiser", "wiener")], "torch" in sys.modules)
"""
    assert run_python(script) == "[('s1', 's2'), ('face1',), ('speech',), ('speech',)] False"
