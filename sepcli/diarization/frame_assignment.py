"""From the speakers of segments to the track of each frame, and from streams to tracks.

S streams, F frames of the whole recording. The S + 1 rows are the streams and then the residual.
"""

from collections.abc import Iterable

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import FRAME_SECONDS, compute_moving_sum, find_neighbors
from sepcli.dsp.blocks import BlockReader, Blocks

LEAKAGE_RADIUS, LEAKAGE_RATIO = 3, 0.03
"""A stream with no speech within this many frames is leakage below this fraction of the loudest's power."""
CROSSFADE_FRACTION = 0.5
"""The part of a frame over which a change of track is faded in."""


def assign_frames(activity: SpeechActivity, labels: np.ndarray, config: DiarizationConfig) -> np.ndarray:
    """Return the (S + 1, F) track of each row, from the (segments, S) track `labels`."""
    speakers = np.where(activity.is_speech, activity.expand_to_frames(labels), NO_SPEAKER)
    is_speech, frame_indices = speakers != NO_SPEAKER, np.arange(speakers.shape[1])
    powers = compute_moving_sum(activity.powers, LEAKAGE_RADIUS)
    dominant_streams = (is_speech * (powers[:-1] + 1e-30)).argmax(0)
    dominant_speakers = _extend_speech(speakers[dominant_streams, frame_indices], config)
    frame_tracks = np.array([_extend_speech(row, config) for row in speakers])
    is_near_speech = compute_moving_sum(is_speech, LEAKAGE_RADIUS) > 0
    is_leakage = ~is_near_speech & (powers[:-1] <= LEAKAGE_RATIO * powers[:-1].max(0))
    # In a speaker's pause, the model may put their breath or room tone on any stream.
    is_unassigned = (frame_tracks == NO_SPEAKER) & ~is_speech.any(0)
    frame_tracks = np.where(is_leakage | is_unassigned, dominant_speakers, frame_tracks)
    frame_tracks = np.take_along_axis(frame_tracks, activity.expand_to_frames(activity.primary_streams), 0)
    has_speaker = dominant_speakers != NO_SPEAKER
    residual_energies, stream_energies = (
        np.bincount(dominant_speakers[has_speaker], row_powers[has_speaker], 1)
        for row_powers in (activity.powers[-1], activity.powers[:-1].sum(0))
    )
    is_clean = residual_energies < 10 ** (config.clean_residual_db / 10) * stream_energies
    return np.vstack(
        [frame_tracks, np.where(is_clean[dominant_speakers], dominant_speakers, NO_SPEAKER)]
    ).astype(np.int8)


def _extend_speech(speakers: np.ndarray, config: DiarizationConfig) -> np.ndarray:
    """Assign the frames near speech, and those in a short gap in one speaker's speech, to that speaker."""
    if (speakers == NO_SPEAKER).all():
        return speakers
    indices, (before, after) = np.arange(len(speakers)), find_neighbors(speakers != NO_SPEAKER)
    nearest = np.where(abs(indices - before) <= abs(after - indices), before, after)
    is_short_gap = (before < after) & ((after - before) * FRAME_SECONDS <= config.max_gap_seconds)
    is_near = abs(nearest - indices) * FRAME_SECONDS <= config.hangover_seconds
    return np.where(
        is_near | (is_short_gap & (speakers[before] == speakers[after])), speakers[nearest], NO_SPEAKER
    )


def mix_tracks(
    blocks: Iterable[np.ndarray],
    frame_track_blocks: Iterable[np.ndarray],
    track_count: int,
    frame_length: int,
) -> Blocks:
    """Map blocks of the mixture and its streams to (tracks, samples), given `assign_frames` in blocks."""
    reader, previous_tracks = BlockReader(blocks), None
    fade_out = np.linspace(1, 0, round(CROSSFADE_FRACTION * frame_length), dtype=np.float32)
    for frame_tracks in frame_track_blocks:
        block = reader.read(frame_tracks.shape[1] * frame_length)
        rows = [*block[1:], block[0] - block[1:].sum(0)]
        extended = np.hstack(
            [frame_tracks[:, :1] if previous_tracks is None else previous_tracks, frame_tracks]
        )
        tracks = np.zeros((track_count + 1, block.shape[1]), np.float32)  # the last row is NO_SPEAKER's
        for samples, row_tracks in zip(rows, extended, strict=True):
            changes = np.flatnonzero(np.diff(row_tracks)).tolist()
            for start, stop in zip([0, *changes], [*changes, frame_tracks.shape[1]], strict=True):
                span = slice(start * frame_length, stop * frame_length)
                tracks[row_tracks[start + 1], span] += samples[span]
            for change in changes:
                span = slice(change * frame_length, change * frame_length + len(fade_out))
                faded = samples[span] * fade_out[: len(samples[span])]
                tracks[row_tracks[change], span] += faded
                tracks[row_tracks[change + 1], span] -= faded
        previous_tracks = frame_tracks[:, -1:]
        yield tracks[:-1]
