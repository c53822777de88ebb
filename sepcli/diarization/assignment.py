"""Assign each active stream of each segment to a speaker, by Viterbi decoding.

A state gives a speaker to every active stream of a segment, so a segment with A active streams has K^A
states. The transition penalties are independent between streams, and are applied one axis at a time.
N segments, S streams, K speakers.
"""

from itertools import combinations

import numpy as np

from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.config import DiarizationConfig

NO_SPEAKER = -1
MAX_STATE_COUNT = 20_000
"""In a segment with more states, the streams with the least speech get their best speaker independently."""


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / (np.linalg.norm(vectors, axis=-1, keepdims=True) + 1e-12)


def assign_speakers(
    activity: SpeechActivity, centroids: np.ndarray, config: DiarizationConfig, bias: np.ndarray | float = 0.0
) -> np.ndarray:
    """Return (N, S) indices into `centroids`, with `NO_SPEAKER` for an inactive stream.

    `bias`, (N, S, K), is added to each cosine.
    """
    speaker_count = len(centroids)
    if speaker_count < 2:
        return np.where(activity.is_active & (speaker_count == 1), 0, NO_SPEAKER)
    cosines = activity.embeddings @ normalize_rows(centroids).T.astype(np.float32)
    mean_seconds = activity.speech_seconds.sum() / speaker_count
    reliability = mean_seconds / (mean_seconds + config.centroid_prior_seconds + 1e-9)
    scores = activity.speech_seconds[..., None] * (reliability * cosines + bias)
    ranks = (-activity.speech_seconds).argsort(1, kind="stable").argsort(1)
    is_decoded = activity.is_active & (ranks < int(np.log(MAX_STATE_COUNT) / np.log(speaker_count)))
    switch_penalties = config.switch_penalty + config.speech_switch_penalty * activity.boundary_speech
    shared_penalties = config.conflict_penalty * activity.conflict_seconds
    labels = decode_viterbi(scores, is_decoded, switch_penalties, shared_penalties)
    return np.where(activity.is_active & ~is_decoded, scores.argmax(2), labels)


def decode_viterbi(
    scores: np.ndarray, is_active: np.ndarray, switch_penalties: np.ndarray, shared_penalties: np.ndarray
) -> np.ndarray:
    """The (N, S) labels that maximize the sum of the active streams' (N, S, K) `scores`, minus

    - `switch_penalties[n, s]` where stream s is active in segments n - 1 and n, with different labels;
    - `shared_penalties[n, s, t]` where streams s < t are active in segment n, with the same label.
    """
    _, stream_count, speaker_count = scores.shape
    # A table has one axis per stream, of length K if the stream is active and else of length 1.
    speakers = [
        np.arange(speaker_count).reshape(-1, *[1] * (stream_count - 1 - axis)) for axis in range(stream_count)
    ]
    active_streams = [np.flatnonzero(row).tolist() for row in is_active]
    tables, table = [], np.zeros([1] * stream_count)
    for index, streams in enumerate(active_streams):
        for stream in active_streams[index - 1] if index else ():
            best = table.max(stream, keepdims=True)
            table = np.maximum(table, best - switch_penalties[index, stream]) if stream in streams else best
        for stream in streams:
            table = table + scores[index, stream][speakers[stream]]
        for first, second in combinations(streams, 2):
            table = table - shared_penalties[index, first, second] * (speakers[first] == speakers[second])
        tables.append(table)
    labels = np.full(is_active.shape, NO_SPEAKER)
    for index in reversed(range(len(tables))):
        table, streams = tables[index], active_streams[index]
        for stream in streams:
            if index + 1 < len(tables) and is_active[index + 1, stream]:
                table = table - switch_penalties[index + 1, stream] * (
                    speakers[stream] != labels[index + 1, stream]
                )
        labels[index, streams] = np.array(np.unravel_index(table.argmax(), table.shape))[streams]
    return labels
