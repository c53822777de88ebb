"""PESQ (ITU-T P.862), guarded against a buffer overflow in its reference implementation.

The C code stores the utterances of the reference in a table of 50 and never checks the index. A few more
corrupt the score, and many more crash the process.
"""

import io
import subprocess
import sys
from importlib import import_module

import numpy as np
import soxr

MAX_SECONDS = 30
SAFE_SECONDS = 18
"""An utterance and its pause take at least 0.388 s, so no signal of this length can fill the table."""
MAX_UTTERANCES = 45
"""Below the table's size, since `_estimate_utterance_count` only approximates PESQ's own detector."""
FRAME_SECONDS = 0.004
MIN_UTTERANCE_FRAMES, MIN_PAUSE_FRAMES = 40, 45
"""Slightly less than PESQ's 46 and 51, so that the estimate is biased upwards."""


def compute_pesq(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float:
    """Wide-band from 16 kHz up, else narrow-band. Raises ValueError for a signal that PESQ cannot score."""
    if (seconds := len(reference) / sample_rate) > MAX_SECONDS:
        raise ValueError(f"expected at most {MAX_SECONDS} s, got {seconds:.1f} s")
    pesq_rate = 16000 if sample_rate >= 16000 else 8000
    if pesq_rate != sample_rate:
        reference, estimate = (
            soxr.resample(signal, sample_rate, pesq_rate) for signal in (reference, estimate)
        )
    if seconds <= SAFE_SECONDS:
        score = _call_library(reference, estimate, pesq_rate)
    elif (utterance_count := _estimate_utterance_count(reference, pesq_rate)) > MAX_UTTERANCES:
        raise ValueError(f"expected at most {MAX_UTTERANCES} utterances, found {utterance_count}")
    else:
        score = _call_library_in_subprocess(reference, estimate, pesq_rate)
    if np.isnan(score):
        raise ValueError("too little speech: PESQ needs 0.25 s and one utterance")
    return score


def _estimate_utterance_count(reference: np.ndarray, sample_rate: int) -> int:
    """Return the largest number of utterances that any energy threshold gives, in steps of 3 dB."""
    frame_length = round(FRAME_SECONDS * sample_rate)
    frames = reference[: len(reference) // frame_length * frame_length].reshape(-1, frame_length)
    powers, counts = frames.var(1), [0]
    for threshold in powers.max() * 0.5 ** np.arange(1, 30):
        if len(indices := np.flatnonzero(powers > threshold)):
            runs = np.split(indices, np.flatnonzero(np.diff(indices) > MIN_PAUSE_FRAMES) + 1)
            counts.append(sum(int(run[-1] - run[0]) >= MIN_UTTERANCE_FRAMES for run in runs))
    return max(counts)


def _call_library(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float:
    pesq = import_module("pesq")
    try:
        return pesq.pesq(sample_rate, reference, estimate, "wb" if sample_rate == 16000 else "nb")
    except pesq.PesqError:
        return np.nan


def _call_library_in_subprocess(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float:
    """Run this file as a script, so that a crash fails one score and not the whole evaluation."""
    np.save(buffer := io.BytesIO(), np.stack([reference, estimate]))
    command = [sys.executable, "-P", __file__, str(sample_rate)]
    process = subprocess.run(command, input=buffer.getvalue(), capture_output=True)
    if process.returncode:
        raise ValueError(f"the PESQ library crashed with status {process.returncode}; it holds 50 utterances")
    return float(process.stdout.split()[-1])


if __name__ == "__main__":
    signals = np.load(io.BytesIO(sys.stdin.buffer.read()))
    print(_call_library(signals[0], signals[1], int(sys.argv[1])))
