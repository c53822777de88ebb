"""The fixed quality set, and each bundled model's scores on it.

    python -m tests.quality_set [MODEL ...]

rewrites the scores of the named models, or of all bundled ones, in tests/data/quality/scores.toml.
"""

import sys
import tempfile
import tomllib
from pathlib import Path

import numpy as np
import scipy.signal

from sepcli import Separator
from sepcli.checkpoints import registry
from sepcli.metrics.si_snr import score_estimates
from tests.support import DATA, RATE, load_test_speech
from tests.synthetic_video import render_talking_face, write_test_video

SAMPLE_COUNT = 3 * RATE
SOURCE_RMS = 0.05
EARLY_REFLECTION_SAMPLES = 800
MIXTURES = tomllib.loads((DATA / "quality/mixtures.toml").read_text())
SCORES_PATH = DATA / "quality/scores.toml"
MODEL_NAMES = (*registry.BUNDLED_MODELS, *registry.CLASSICAL_MODELS)


def generate_background(kind, rng):
    white, indices = rng.standard_normal(SAMPLE_COUNT), np.arange(SAMPLE_COUNT)
    return {
        "white": white,
        "low-pass": scipy.signal.lfilter([1], [1, -0.95], white),
        "impulsive": scipy.signal.lfilter([1], [1, -0.7], white * np.exp(-(indices % 9000) / 400)),
        "hum": 0.1 * white + sum(np.sin(2 * np.pi * 50 * k * indices / RATE) / k for k in range(1, 12)),
    }[kind]


def render_mixture(name):
    """Return the mixture and its (speakers, samples) references. In a room they have early reflections."""
    spec = MIXTURES[name]
    rng = np.random.RandomState(0)  # unlike `default_rng`, its sequence is the same in every NumPy release
    sources = load_test_speech(*spec["speakers"], samples=SAMPLE_COUNT).astype(float)
    gains = 10 ** (np.reshape(spec.get("gains_db", 0), (-1, 1)) / 20)
    references = sources = sources * gains * SOURCE_RMS / sources.std(1, keepdims=True)
    if "rt60_seconds" in spec:
        length = round(spec["rt60_seconds"] * RATE)
        rirs = rng.normal(0, 0.03, (len(sources), length)) * 10 ** (-3 * np.arange(length) / length)
        rirs[:, 0] = 1
        sources, references = (
            scipy.signal.fftconvolve(sources, part, axes=1)[:, :SAMPLE_COUNT]
            for part in (rirs, rirs[:, :EARLY_REFLECTION_SAMPLES])
        )
    mixture = sources.sum(0)
    if "noise" in spec:
        noise = generate_background(spec["noise"], rng)
        mixture = mixture + noise * mixture.std() / noise.std() * 10 ** (-spec["snr_db"] / 20)
    return mixture, references


def select_mixtures(model_name):
    capabilities = Separator(model_name).capabilities
    return [
        name
        for name, spec in MIXTURES.items()
        if len(spec["speakers"]) in capabilities.stream_counts
        and (spec.get("video") or not capabilities.needs_video)
    ]


def compute_scores(model_name, **options):
    """Return the mean SI-SNRi in dB on each mixture that the model supports, given the speaker count."""
    scores = {}
    for name in select_mixtures(model_name):
        mixture, references = render_mixture(name)
        separator = Separator(model_name, **options)
        if separator.capabilities.needs_video:
            panels = list(map(render_talking_face, ("hopper", "collins"), references))
            with tempfile.TemporaryDirectory() as directory:
                tracks = separator(write_test_video(Path(directory, "x.mkv"), panels, mixture))
        else:
            tracks = Separator(model_name, speakers=len(references), **options)(mixture, RATE)
        result = score_estimates(tracks.audio, references, mixture, separator.layout.is_ordered)
        scores[name] = float(result.si_snri.mean())
    return scores


def read_scores():
    return tomllib.loads(SCORES_PATH.read_text())


def rewrite_scores(model_names):
    table = read_scores() | {
        name: compute_scores(name, device="cpu", precision="float32") for name in model_names
    }
    lines = ["# SI-SNRi in dB, in float32. Written by `python -m tests.quality_set`."]
    for model_name in filter(table.__contains__, MODEL_NAMES):
        lines += [
            "",
            f"[{model_name}]",
            *(f"{name} = {score:.2f}" for name, score in table[model_name].items()),
        ]
    SCORES_PATH.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    rewrite_scores(sys.argv[1:] or MODEL_NAMES)
