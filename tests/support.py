"""Test audio, stub networks, and helpers that run the command."""

import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import scipy.signal
import soundfile
import torch
from imageio_ffmpeg import get_ffmpeg_exe
from typer.testing import CliRunner

from sepcli.checkpoints.format import Model
from sepcli.cli.app import app
from sepcli.models.base import SeparatorNetwork
from sepcli.models.configs import FramedConfig

ROOT = Path(__file__).parents[1]
DATA, EXAMPLE = ROOT / "tests/data", ROOT / "docs/example"
CHECKPOINTS = DATA / "checkpoints"
RATE = 16000
COMMAND = [sys.executable, "-m", "sepcli"]


def load_test_speech(*names, samples=None):
    clips = [read_audio(DATA / f"speech/{name}.flac") for name in names]
    return np.stack([np.resize(clip, samples) for clip in clips]) if samples else clips[0]


def read_audio(path):
    with open(path, "rb") as file:
        return soundfile.read(file, dtype="float32")[0]


def write_audio(path, samples, sample_rate=RATE, subtype=None, format=None):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path.absolute(), np.transpose(samples), sample_rate, subtype, format=format)
    return path


def generate_noise(shape, seed=0):
    return np.random.default_rng(seed).normal(0, 0.1, shape).astype(np.float32)


def list_files(directory="separated"):
    """Return the relative path of every file under `directory`, including hidden ones."""
    return sorted(str(path.relative_to(directory)) for path in Path(directory).rglob("*") if path.is_file())


def compute_energy_ratio_db(signal, other):
    return 10 * np.log10(
        (np.square(signal, dtype=float).sum() + 1e-30) / (np.square(other, dtype=float).sum() + 1e-30)
    )


def compute_snr_db(actual, expected):
    """Unlike SI-SNR, this penalizes errors in level, sign and offset."""
    assert np.shape(actual) == np.shape(expected)
    return compute_energy_ratio_db(expected, np.subtract(actual, expected))


def run_cli(*arguments, status=0, stdin=None):
    """Run the command in this process, and check its exit status."""
    result = CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def run_cli_json(*arguments, **keywords):
    return [json.loads(line) for line in run_cli(*arguments, "--json", **keywords).stdout.splitlines()]


def start_cli(*arguments, **keywords):
    return subprocess.Popen([*COMMAND, *map(str, arguments)], **{"stderr": subprocess.PIPE, **keywords})


def wait_until(condition, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def run_ffmpeg(*arguments):
    command = [get_ffmpeg_exe(), "-nostdin", "-v", "error", "-y", *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout


def imports_torch(*arguments):
    command = [sys.executable, "-X", "importtime", "-m", "sepcli", *map(str, arguments)]
    log = subprocess.run(command, check=True, capture_output=True, text=True).stderr
    return " torch.nn" in log


class StubSeparator(SeparatorNetwork):
    def __init__(self, function, speakers):
        super().__init__(FramedConfig(speakers=speakers, window=1, stride=1))
        self.function = function

    def forward(self, mixture):
        with torch.autocast("cpu", enabled=False):
            return torch.stack([torch.as_tensor(self.function(row)).float() for row in mixture])


def make_stub_model(function, speakers=2, sample_rate=RATE):
    """Return a model that applies `function` to each chunk."""
    return Model(StubSeparator(function, speakers), sample_rate)


IDENTITY_MODEL = make_stub_model(lambda chunk: chunk[None], speakers=1)


def make_oracle_model(sources, gains=1.0, leak=0.0):
    """Return a model that outputs each chunk's true sources, in a different permutation per chunk."""
    mixture = sources.sum(0).astype(float)
    leakage_matrix = np.eye(len(sources)) * (1 - leak) + np.roll(np.eye(len(sources)), 1, 0) * leak

    def separate_chunk(chunk):
        chunk = chunk.double().numpy()
        energy = np.concatenate([[0], np.cumsum(mixture**2)])
        energy = energy[len(chunk) :] - energy[: -len(chunk)]
        offset = (scipy.signal.correlate(mixture, chunk, "valid") / np.sqrt(energy + 1e-9)).argmax()
        estimates = leakage_matrix @ sources[:, offset : offset + len(chunk)] * np.reshape(gains, (-1, 1))
        return estimates[np.random.default_rng(offset).permutation(len(sources))]

    return make_stub_model(separate_chunk, len(sources))


def write_corpus():
    """Write `speech/` with three speakers, `noise/` and `rooms/`."""
    rng = np.random.default_rng(0)
    for name in ("reader", "caller", "cards"):
        for index, part in enumerate(np.array_split(load_test_speech(name), 2)):
            write_audio(f"speech/{name}/chapter/{index}.flac", part)
    write_audio("noise/hiss.wav", rng.normal(0, 0.1, 9000))
    for index in range(3):
        response = rng.normal(0, 0.02, 4000) * np.linspace(1, 0, 4000)
        response[32] = 0.9
        write_audio(f"rooms/{index}.wav", response)
