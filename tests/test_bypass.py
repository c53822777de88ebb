"""Chunks with no speech or one clean speaker skip the separation model."""

import numpy as np
import pytest

from sepcli import Separator
from sepcli.metrics.si_snr import compute_si_snr
from tests.support import RATE, load_test_speech

CLEAN, CALLER = load_test_speech("cards", "caller", samples=15 * RATE)
NOISE = np.random.default_rng(0).normal(0, CLEAN.std(), len(CLEAN)).astype(np.float32)
CHUNK_COUNT = 4


def separate_and_count_chunks(mixture, **options):
    separator, batches = Separator(device="cpu", **options), []
    runner = separator.load().backend.runner
    forward = runner.forward
    runner.forward = lambda batch: batches.append(batch) or forward(batch)
    return separator(mixture, RATE).audio, len(batches)


def test_clean_speaker_is_mostly_bypassed_and_unaltered():
    tracks, chunk_count = separate_and_count_chunks(CLEAN)
    assert chunk_count <= CHUNK_COUNT // 2
    assert compute_si_snr(tracks[0].astype(float), CLEAN.astype(float)) > 30 and not tracks[1].any()


def test_noise_is_bypassed_and_goes_to_the_residual():
    tracks, chunk_count = separate_and_count_chunks(NOISE, residual=True)
    assert chunk_count == 0
    assert not tracks[:-1].any() and np.allclose(tracks[-1], NOISE)


@pytest.mark.parametrize(
    ("mixture", "options"),
    [
        (CLEAN + CALLER * (CLEAN.std() / CALLER.std()), {}),
        (CLEAN + 0.2 * CALLER * (CLEAN.std() / CALLER.std()), {}),
        (CLEAN + 0.2 * NOISE, {}),
        (CLEAN, {"raw": True}),
        (CLEAN, {"precision": "plain"}),
    ],
    ids=["overlap", "quiet second speaker", "noise", "raw", "plain"],
)
def test_every_chunk_is_separated(mixture, options):
    assert separate_and_count_chunks(mixture, **options)[1] == CHUNK_COUNT


def test_read_ahead_is_bounded_when_jobs_have_no_inputs():
    runner, read_indices = Separator(device="cpu", threads=1).load().backend.runner, []
    jobs = ((read_indices.append(index) or index, []) for index in range(1000))
    assert next(runner.run_jobs(jobs, read_ahead=True)) == (0, [])
    assert len(read_indices) < 20
