"""The second pass: another model separates the overlaps again, and corrects the first pass's tracks.

Its input is the sum of the overlapping speakers' tracks. That sum lacks the other speakers and the noise that
the first pass removed, so neither returns at a join.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
import soxr

from sepcli.diarization import overlaps
from sepcli.diarization.frames import get_frame_length
from sepcli.diarization.overlaps import OverlapWindow, SecondPassConfig
from sepcli.dsp.blocks import BlockReader, Blocks, Spool, pad_or_trim
from sepcli.inference.recording import Recording

if TYPE_CHECKING:
    from sepcli.inference.backends.chunk_runner import ChunkRunner

SKIP_BLOCK_SAMPLES = 1 << 16


@dataclass(frozen=True)
class Corrections:
    """The differences between the second pass and the first, which can be applied any number of times."""

    spool: Spool
    """One (len(track indices), samples) block per entry of `positions`."""
    positions: list[tuple[int, list[int]]]
    """(start sample, track indices), sorted by start."""

    def apply_to_tracks(self, blocks: Iterable[np.ndarray]) -> Blocks:
        """Add the corrections to (tracks, samples) blocks, in place."""
        pending, differences = deque(self.positions), iter(self.spool)
        active: list[tuple[int, list[int], np.ndarray]] = []
        block_start = 0
        for block in blocks:
            block_stop = block_start + block.shape[1]
            while pending and pending[0][0] < block_stop:
                active.append((*pending.popleft(), next(differences)))
            for start, track_indices, difference in active:
                part = difference[:, max(block_start - start, 0) : block_stop - start]
                offset = max(start - block_start, 0)
                block[track_indices, offset : offset + part.shape[1]] += part
            active = [entry for entry in active if entry[0] + entry[2].shape[1] > block_stop]
            block_start = block_stop
            yield block


@dataclass(frozen=True)
class SecondPass:
    runners: "dict[int, ChunkRunner]"
    """The second model's runner for each number of overlapping speakers that it can separate."""
    track_rate: int
    model_rate: int
    chunk_seconds: float
    config: SecondPassConfig

    def compute_corrections(self, tracks: Blocks, is_speech: np.ndarray, recording: Recording) -> Corrections:
        """`tracks` are (tracks, samples) blocks at `track_rate`, and `is_speech` is (tracks, frames)."""
        windows = overlaps.plan_windows(is_speech, max(self.runners), self.chunk_seconds, self.config)
        frame_count = sum(len(window.is_replaced) for window in windows)
        corrections, frame_length = (
            Corrections(recording.create_spool(), []),
            get_frame_length(self.track_rate),
        )
        for window, first_tracks, streams in self._separate_windows(self._read_windows(tracks, windows)):
            if (difference := self._compute_difference(window, first_tracks, streams)) is not None:
                corrections.spool.write_block(difference)
                corrections.positions.append((window.start_frame * frame_length, window.track_indices))
            recording.report_pass_progress(len(window.is_replaced) / frame_count)
        if not windows:
            recording.report_pass_progress(1)
        return corrections

    def _read_windows(
        self, tracks: Blocks, windows: Sequence[OverlapWindow]
    ) -> Iterator[tuple[OverlapWindow, np.ndarray]]:
        """Yield each window with its tracks' samples, at `model_rate`."""
        reader, position, frame_length = BlockReader(tracks), 0, get_frame_length(self.track_rate)
        for window in windows:
            while skip_count := min(window.start_frame * frame_length - position, SKIP_BLOCK_SAMPLES):
                reader.read(skip_count)
                position += skip_count
            samples = reader.peek(len(window.is_replaced) * frame_length)[window.track_indices]
            yield window, _resample_rows(samples, self.track_rate, self.model_rate)

    def _separate_windows(
        self, inputs: Iterable[tuple[OverlapWindow, np.ndarray]]
    ) -> Iterator[tuple[OverlapWindow, np.ndarray, np.ndarray]]:
        for track_count, group in groupby(inputs, lambda entry: len(entry[1])):
            jobs = (((window, first_tracks), [(first_tracks.sum(0),)]) for window, first_tracks in group)
            for (window, first_tracks), (streams,) in self.runners[track_count].run_jobs(
                jobs, read_ahead=True
            ):
                yield window, first_tracks, streams

    def _compute_difference(
        self, window: OverlapWindow, first_tracks: np.ndarray, streams: np.ndarray
    ) -> np.ndarray | None:
        """Return what to add to the window's tracks at `track_rate`, or None to keep the first pass.

        Only the difference is resampled, so frequencies that the second model lacks keep the first pass.
        """
        if (second_tracks := self._order_streams(first_tracks, streams)) is None:
            return None
        weights = window.compute_weights(get_frame_length(self.track_rate))
        difference = _resample_rows(second_tracks - first_tracks, self.model_rate, self.track_rate)
        return weights * pad_or_trim(difference, len(weights))

    def _order_streams(self, first_tracks: np.ndarray, streams: np.ndarray) -> np.ndarray | None:
        """Return `streams` in the order of the tracks, or None below `config.min_similarity`."""
        second_tracks = overlaps.match_streams(first_tracks, streams)
        return (
            second_tracks
            if overlaps.compute_min_similarity(first_tracks, second_tracks) >= self.config.min_similarity
            else None
        )


def _resample_rows(rows: np.ndarray, input_rate: int, output_rate: int) -> np.ndarray:
    return rows if input_rate == output_rate else soxr.resample(rows.T, input_rate, output_rate).T
