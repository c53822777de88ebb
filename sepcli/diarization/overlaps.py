"""Plan a second pass over overlapping speech, and match its outputs to the first pass's tracks.

K tracks of a window, S streams of the second model, T samples.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum, find_runs
from sepcli.dsp.permutation import find_best_permutation

FADE_RADIUS = 1
"""A crossfade extends this many frames, and half a frame, to each side of a join."""
MIN_CONTEXT_FRAMES = 8
"""The context on each side of a boundary inside a long overlap. It must contain the crossfade."""


@dataclass(frozen=True, kw_only=True)
class SecondPassConfig:
    margin_seconds: float = 0.1
    """The replaced audio extends this far to each side of an overlap."""
    context_seconds: float = 0.5
    """The model also receives this much on each side of the replaced audio."""
    min_similarity: float = 0.75
    """The first pass is kept if a track's cosine to its replacement is lower. An unseparated pair of equally
    loud speakers has 0.71."""


@dataclass(frozen=True)
class OverlapWindow:
    """One input of the second model."""

    start_frame: int
    track_indices: list[int]
    is_replaced: np.ndarray
    """(frames,): false in the context. No frame is replaced by two windows."""

    def compute_weights(self, frame_length: int) -> np.ndarray:
        """The second pass's weight at each sample. Where two windows meet, their weights sum to 1."""
        extended = np.pad(self.is_replaced, FADE_RADIUS, "edge")  # no fade at either end of the recording
        weights = compute_moving_sum(extended, FADE_RADIUS)[FADE_RADIUS:-FADE_RADIUS] / (2 * FADE_RADIUS + 1)
        positions = (np.arange(len(weights) * frame_length) + 0.5) / frame_length - 0.5
        return np.interp(positions, np.arange(len(weights)), weights).astype(np.float32)


def plan_windows(
    is_speech: np.ndarray, max_track_count: int, chunk_seconds: float, config: SecondPassConfig
) -> list[OverlapWindow]:
    """Cover the frames in which 2 to `max_track_count` rows of (tracks, frames) `is_speech` are true.

    The windows are sorted by their start, and are about `chunk_seconds` long at most.
    """
    speaker_counts = is_speech.sum(0)
    margin = round(config.margin_seconds / FRAME_SECONDS)
    context = max(round(config.context_seconds / FRAME_SECONDS), MIN_CONTEXT_FRAMES)
    chunk_frames = max(round(chunk_seconds / FRAME_SECONDS), 1)
    is_separable = speaker_counts <= max_track_count
    is_overlap = (speaker_counts >= 2) & is_separable
    is_replaced = (compute_moving_sum(is_overlap, margin) > 0) & is_separable
    regions = _group_overlaps(is_speech & is_overlap, 2 * (margin + context))
    windows, previous_stop = [], 0
    for index, (start, stop, track_indices) in enumerate(regions):
        next_start = regions[index + 1][0] if index + 1 < len(regions) else len(is_overlap)
        start, stop = max(start - margin, previous_stop), min(stop + margin, next_start)
        previous_stop = stop
        boundaries = (
            np.linspace(start, stop, math.ceil((stop - start) / chunk_frames) + 1).round().astype(int)
        )
        for part_start, part_stop in pairwise(boundaries.tolist()):
            frames = part_start + np.flatnonzero(is_replaced[part_start:part_stop])
            if not len(frames):
                continue
            before, after = (
                MIN_CONTEXT_FRAMES if start < boundary < stop else context
                for boundary in (frames[0], frames[-1] + 1)
            )
            window_start, window_stop = (
                max(frames[0] - before, 0),
                min(frames[-1] + 1 + after, len(is_overlap)),
            )
            mask = np.isin(np.arange(window_start, window_stop), frames)
            windows.append(OverlapWindow(int(window_start), track_indices, mask))
    return sorted(windows, key=lambda window: window.start_frame)


def _group_overlaps(is_overlapped: np.ndarray, max_gap: int) -> list[tuple[int, int, list[int]]]:
    """Return (start, stop, tracks) regions. Nearby overlaps merge if one has all the tracks of the other."""
    regions: list[tuple[int, int, set[int]]] = []
    for run_start, run_stop in find_runs(is_overlapped.any(0)).tolist():
        changes = 1 + np.flatnonzero(np.diff(is_overlapped[:, run_start:run_stop]).any(0))
        for start, stop in pairwise([run_start, *(run_start + changes).tolist(), run_stop]):
            tracks = set(np.flatnonzero(is_overlapped[:, start]).tolist())
            if regions and start - regions[-1][1] <= max_gap:
                previous_start, _, previous_tracks = regions[-1]
                if tracks <= previous_tracks or previous_tracks <= tracks:
                    regions[-1] = (previous_start, stop, tracks | previous_tracks)
                    continue
            regions.append((start, stop, tracks))
    return [(start, stop, sorted(tracks)) for start, stop, tracks in regions]


def match_streams(tracks: np.ndarray, streams: np.ndarray) -> np.ndarray:
    """Order (S, T) `streams` like (K, T) `tracks`. A surplus stream is added to the most similar track."""
    correlations = tracks.astype(np.float64) @ streams.T
    stream_tracks = correlations.argmax(0)
    stream_tracks[list(find_best_permutation(correlations))] = np.arange(len(tracks))
    return np.stack([streams[stream_tracks == track].sum(0) for track in range(len(tracks))])


def compute_min_similarity(tracks: np.ndarray, replacements: np.ndarray) -> float:
    """The lowest cosine between a track and its replacement, both (K, T). It is 0 for a silent one."""
    tracks, replacements = tracks.astype(np.float64), replacements.astype(np.float64)
    norms = np.linalg.norm(tracks, axis=1) * np.linalg.norm(replacements, axis=1)
    return float((np.vecdot(tracks, replacements) / (norms + (norms == 0))).min())
