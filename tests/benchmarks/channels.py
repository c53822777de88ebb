"""Fit and report the detection of one speaker per channel.

    python -m tests.benchmarks.channels DATA

DATA has calls/s1, calls/s2, rooms/train, rooms/dev, and music-* in noise/train and noise/dev-nonspeech. Each
call gives one recording of every kind. Even-indexed calls, with the training rooms and music, fit the
thresholds. Odd-indexed calls, with the other rooms and music, are reported.
"""

import sys
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from scipy.signal import fftconvolve

from sepcli import Separator
from sepcli.audio.read import load_audio
from sepcli.diarization.crosstalk import CrosstalkAnalysis, CrosstalkConfig, extract_channel_features
from sepcli.dsp.blocks import pad_or_trim
from sepcli.inference.channel_speakers import detect_channel_speech

RATE, EXCERPT_SECONDS = 16000, 24
GRID = {
    "isolation_db": (8, 9, 10, 11, 12),
    "coherence_threshold": (0.5, 0.6, 0.7),
    "max_shared_fraction": (0.04, 0.1, 0.15),
    "min_exclusive_fraction": (0.2, 0.35, 0.5),
}


def load_call(data, index):
    paths = sorted((data / "calls/s1").iterdir())
    name = paths[index % len(paths)].name
    sides = [load_audio(data / "calls" / side / name, RATE)[0] for side in ("s1", "s2")]
    return np.stack([pad_or_trim(side, len(sides[0])) for side in sides])


def build_cases(data, index):
    """Yield (kind, (channels, samples), the indices of the channels that have a speaker of their own)."""
    rng, length, is_fitted = np.random.default_rng(index), EXCERPT_SECONDS * RATE, index % 2 == 0
    rooms = sorted((data / ("rooms/train" if is_fitted else "rooms/dev")).glob("*binaural*"))
    songs = sorted((data / ("noise/train" if is_fitted else "noise/dev-nonspeech")).rglob("music-*"))

    def draw_gain(low_db, high_db):
        return 10 ** (rng.uniform(low_db, high_db) / 20)

    def reverberate(samples):
        response = load_audio(rng.choice(rooms), RATE)[0]
        output = fftconvolve(samples, np.pad(response, (rng.integers(80), 0)))[:length]
        return output * samples.std() / output.std()

    def draw_music():
        samples = load_audio(rng.choice(songs), RATE)[0]
        return np.resize(samples, length) * 0.03 / samples.std()

    def add_bleed(sources):
        return np.array(
            [
                own + sum(draw_gain(-25, -15) * reverberate(other) for other in np.delete(sources, row, 0))
                for row, own in enumerate(sources)
            ]
        )

    def pan(samples, low_degrees, high_degrees):
        angle = np.radians(rng.uniform(low_degrees, high_degrees))
        return np.outer([np.cos(angle), np.sin(angle)], samples)

    call = load_call(data, index)
    sources = pad_or_trim(np.vstack([call[:, :length], load_call(data, index + 2)[1:, :length]]), length)
    first, second, third = sources = sources * 0.03 / sources.std(1, keepdims=True)
    third = sources[2] = np.roll(third, length // 2)
    hiss, mixture = rng.normal(0, 1e-4, (6, length)), first + second
    word_start = np.convolve(second[::160] ** 2, np.ones(100), "valid").argmax() * 160
    word = second * (np.abs(np.arange(length) - word_start - RATE / 2) < RATE / 2)
    yield "call", call, [0, 1]
    yield "call, one side 14 dB quieter", np.array([first, second / 5]) + hiss[:2], [0, 1]
    yield "call, one side speaks for 1 s", np.array([first, word]) + hiss[:2], [0, 1]
    yield "bleed", add_bleed(sources[:2]) + hiss[:2], [0, 1]
    yield "bleed, one gain 14 dB lower", add_bleed(sources[:2]) * [[1], [0.2]] + hiss[:2], [0, 1]
    yield "bleed, one speaker 14 dB quieter", add_bleed(np.array([first, second / 5])) + hiss[:2], [0, 1]
    yield "3 of 4 channels, bleed", np.insert(add_bleed(sources), 1, 0, 0) + hiss[:4], [0, 2, 3]
    yield "dual mono", mixture + hiss[:2], []
    yield "one channel and music", [mixture, draw_music()], []
    yield "panned", pan(first, 15, 40) + pan(second, 50, 75) + hiss[:2], []
    yield "panned widely", pan(first, 10, 15) + pan(second, 75, 80) + hiss[:2], []
    yield "electrical crosstalk", sources[:2] + draw_gain(-35, -20) * sources[1::-1] + hiss[:2], [0, 1]
    yield "left, right and centre", sources[:2] + 0.7 * third + hiss[:2], []
    near, far = [reverberate(first), reverberate(second)], [reverberate(second), reverberate(first)]
    yield "stereo pair", near + draw_gain(-8, 0) * np.array(far) + hiss[:2], []
    yield "music bed", mixture + draw_gain(-15, 0) * np.array([draw_music(), draw_music()]), []
    surround = [0.3 * draw_music() + 0.1 * reverberate(mixture) for _ in range(4)]
    yield "5.1", np.array([*surround[:2], mixture, 0 * mixture, *surround[2:]]) + hiss, []


def analyze_cases(data, indices, tracker):
    for index in indices:
        for kind, channels, expected in build_cases(data, index):
            blocks = [np.asarray(channels, np.float32)]
            features = extract_channel_features(blocks, tracker.frame_length)
            yield kind, features, detect_channel_speech(tracker, blocks, features), expected


def count_correct(cases, config, speech_config):
    counts = Counter()
    for kind, features, probabilities, expected in cases:
        speakers = CrosstalkAnalysis(features, config, speech_config).find_speakers(probabilities)
        counts[kind] += [speaker.channel_index for speaker in speakers] == expected
    return counts


def main(data):
    tracker, call_count = Separator().load().tracker, len(list((data / "calls/s1").iterdir()))
    fitted, reported = (list(analyze_cases(data, range(start, call_count, 2), tracker)) for start in (0, 1))
    configs = [
        replace(CrosstalkConfig(), **dict(zip(GRID, values, strict=True)))
        for values in product(*GRID.values())
    ]
    totals = [count_correct(fitted, config, tracker.config).total() for config in configs]
    for index in np.argsort(totals)[-8:]:
        print(f"{totals[index]}/{len(fitted)}", {name: getattr(configs[index], name) for name in GRID})
    for kind, count in count_correct(reported, CrosstalkConfig(), tracker.config).items():
        print(f"| {kind} | {count}/{call_count // 2} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
