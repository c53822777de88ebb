"""The equal error rate of speaker encoders, on pairs of 2 s crops.

    python -m tests.benchmarks.speaker_encoder data voiceprint [MODEL ...]

Dev trials pair different utterances. The calls do not name their speakers, so those trials pair
crops within a call. A separated crop is the default separator's estimate of it, from its sum with
another speaker's crop.
"""

import sys
from pathlib import Path

import numpy as np
import torch

from sepcli import Separator
from sepcli.audio.read import load_audio
from sepcli.checkpoints.registry import load_model
from sepcli.data.rttm import read_rttm
from sepcli.metrics.equal_error import compute_equal_error_rate
from sepcli.metrics.si_snr import compute_si_snr

SAMPLE_RATE, CROP_LENGTH, CROPS_PER_RECORDING = 16000, 32000, 3


def cut_crops(speaker, path, samples):
    starts = range(0, len(samples) - CROP_LENGTH + 1, CROP_LENGTH)[:CROPS_PER_RECORDING]
    return [(speaker, str(path), samples[start : start + CROP_LENGTH] / samples.std()) for start in starts]


def load_dev_crops(data_directory):
    paths = sorted(data_directory.glob("speech/dev/*/*"))
    return [crop for path in paths for crop in cut_crops(path.parent.name, path, load_audio(path)[0])]


def load_call_crops(data_directory):
    crops = []
    for rttm_path in sorted(data_directory.glob("calls/rttm/*.rttm")):
        channels = [
            load_audio(path, SAMPLE_RATE)[0]
            for path in sorted(data_directory.glob(f"calls/s?/{rttm_path.stem}.*"))
        ]
        for speaker, turns in read_rttm(rttm_path).items():
            spans = [slice(round(start * SAMPLE_RATE), round(end * SAMPLE_RATE)) for start, end in turns]
            channel = max(
                channels,
                key=lambda samples: (
                    sum(np.abs(samples[span]).sum() for span in spans) / np.abs(samples).sum()
                ),
            )
            crops += cut_crops(speaker, rttm_path, np.concatenate([channel[span] for span in spans]))
    return crops


def separate_crops(crops):
    separator, rng, separated = Separator(raw=True), np.random.default_rng(0), []
    for speaker, path, samples in crops:
        others = [other for name, _, other in crops if name != speaker]
        tracks = separator(samples + others[rng.integers(len(others))], SAMPLE_RATE).audio
        separated.append((speaker, path, tracks[compute_si_snr(tracks, samples).argmax()]))
    return separated


def score_trials(network, crops, within_recording):
    speakers, paths, waveforms = zip(*crops, strict=True)
    embeddings = network.embed_batch(torch.from_numpy(np.stack(waveforms))).numpy()
    is_trial = (np.equal.outer(paths, paths) == within_recording) & ~np.eye(len(paths), dtype=bool)
    return 100 * compute_equal_error_rate(
        (embeddings @ embeddings.T)[is_trial], np.equal.outer(speakers, speakers)[is_trial]
    )


if __name__ == "__main__":
    sets = {"dev": load_dev_crops(Path(sys.argv[1])), "calls": load_call_crops(Path(sys.argv[1]))}
    sets |= {f"{name}, separated": separate_crops(crops) for name, crops in sets.items()}
    for model_name in sys.argv[2:]:
        network = load_model(model_name).network
        print(
            model_name,
            *(f"{name} {score_trials(network, crops, 'calls' in name):.1f}%" for name, crops in sets.items()),
            sep="  ",
        )
