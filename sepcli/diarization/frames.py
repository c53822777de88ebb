"""The time grid of diarization, and operations along it. The last axis of every array is time."""

import numpy as np

from sepcli.dsp.blocks import pad_to_multiple

FRAME_SECONDS = 0.032

type SpeechInterval = tuple[float, float]
"""(start, end) in seconds."""


def get_frame_length(sample_rate: int) -> int:
    return round(FRAME_SECONDS * sample_rate)


def split_frames(samples: np.ndarray, frame_length: int) -> np.ndarray:
    """(..., samples) to (..., frames, frame_length). The last frame is padded with zeros."""
    return pad_to_multiple(samples, frame_length).reshape(*samples.shape[:-1], -1, frame_length)


def compute_frame_powers(samples: np.ndarray, frame_length: int) -> np.ndarray:
    frames = split_frames(samples, frame_length)
    return np.vecdot(frames, frames) / frame_length


def compute_moving_sum(values: np.ndarray, radius: int) -> np.ndarray:
    """The sum over the `radius` frames on each side of a frame, and the frame itself."""
    frame_count = values.shape[-1]
    padded = np.zeros((*values.shape[:-1], frame_count + 2 * radius), np.result_type(values, np.float32))
    padded[..., radius : radius + frame_count] = values
    return sum(
        (padded[..., offset : offset + frame_count] for offset in range(1, 2 * radius + 1)),
        padded[..., :frame_count],
    )


def find_runs(mask: np.ndarray) -> np.ndarray:
    """(runs, 2): the start and stop index of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)


def find_neighbors(mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, the index of the closest true frame at or before it, and at or after it.

    Where one side has none, the other side's is returned. `mask` must have a true value.
    """
    true_indices, indices = np.flatnonzero(mask), np.arange(len(mask))
    before, after = (
        np.searchsorted(true_indices, indices, "right") - 1,
        np.searchsorted(true_indices, indices),
    )
    return true_indices[before.clip(0)], true_indices[after.clip(max=len(true_indices) - 1)]
