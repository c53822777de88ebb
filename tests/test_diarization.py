"""The stages of diarization, on synthetic embeddings and frames."""

from itertools import combinations, pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sepcli.data.rttm import format_rttm, read_rttm
from sepcli.diarization.activity import SpeechActivity
from sepcli.diarization.assignment import NO_SPEAKER, decode_viterbi, normalize_rows
from sepcli.diarization.clustering import SpeakerBounds
from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frame_assignment import mix_tracks
from sepcli.diarization.frames import get_frame_length
from sepcli.diarization.segmentation import Segment
from sepcli.diarization.speakers import label_by_voice
from sepcli.diarization.turns import compute_overlap_seconds, find_turns
from sepcli.errors import SepcliError
from sepcli.inference.speech_detector import SpeechDetector
from sepcli.inference.threads import InferencePool
from tests.support import RATE, load_test_speech

CONFIG = DiarizationConfig()
EMBEDDING_SIZE, SEGMENT_FRAMES = 128, 40
NO_VOICES = np.zeros((0, EMBEDDING_SIZE))


def make_activity(labels, centroids, rng):
    """Two-stream segments whose embeddings have a cosine of 0.6 within a speaker."""
    segments = []
    for row in labels:
        is_active = (row != NO_SPEAKER)[:, None]
        noise = normalize_rows(rng.standard_normal((2, EMBEDDING_SIZE)))
        segments.append(
            Segment(
                powers=np.vstack([is_active, [0]]) * np.ones(SEGMENT_FRAMES),
                mixture_probabilities=np.ones(SEGMENT_FRAMES),
                speech_probabilities=is_active * np.ones(SEGMENT_FRAMES),
                primary_streams=np.arange(2),
                embeddings=is_active * normalize_rows(0.6**0.5 * centroids[row] + 0.4**0.5 * noise),
                coherence=np.eye(2),
                copy_similarity=0.0,
            )
        )
    return SpeechActivity(segments, CONFIG)


def make_turn_labels(speaker_count, round_count):
    speakers = np.tile(np.arange(speaker_count).repeat(3), round_count)
    return np.stack([speakers, np.full_like(speakers, NO_SPEAKER)], 1)


def draw_centroids(count, rng):
    return np.linalg.qr(rng.standard_normal((EMBEDDING_SIZE, count))).Q.T


@given(st.integers(1, 14), st.integers(1, 6), st.integers(0, 99))
def test_clustering_recovers_the_count_and_the_labels(speaker_count, round_count, seed):
    rng, labels = np.random.default_rng(seed), make_turn_labels(speaker_count, round_count)
    result = label_by_voice(
        make_activity(labels, draw_centroids(speaker_count, rng), rng), SpeakerBounds(), NO_VOICES, CONFIG
    )
    assert result.track_count == speaker_count and np.array_equal(result.labels, labels)


def test_three_hours_of_eight_speakers_are_subsampled_and_still_labeled():
    rng, labels = np.random.default_rng(0), make_turn_labels(8, 350)
    result = label_by_voice(
        make_activity(labels, draw_centroids(8, rng), rng), SpeakerBounds(), NO_VOICES, CONFIG
    )
    assert np.array_equal(result.labels, labels)


def test_simultaneous_speech_keeps_similar_speakers_apart():
    rng = np.random.default_rng(0)
    first, other = draw_centroids(2, rng)
    centroids = np.stack([first, 0.8 * first + 0.6 * other])
    in_turns, overlapped = (
        label_by_voice(make_activity(labels, centroids, rng), SpeakerBounds(), NO_VOICES, CONFIG).track_count
        for labels in (make_turn_labels(2, 3), np.tile([0, 1], (9, 1)))
    )
    assert (in_turns, overlapped) == (1, 2)


def test_an_absent_enrolled_speaker_keeps_a_track_within_the_count():
    rng, labels = np.random.default_rng(0), make_turn_labels(3, 3)
    centroids = draw_centroids(4, rng)
    result = label_by_voice(make_activity(labels, centroids, rng), SpeakerBounds(3, 3), centroids[3:], CONFIG)
    assert (
        result.track_count == 3
        and set(result.labels[:, 0]) == {1, 2}
        and not result.voice_matches[0].is_found
    )


@given(st.integers(1, 3), st.integers(1, 3), st.integers(0, 999))
def test_viterbi_matches_exhaustive_search(segment_count, stream_count, seed):
    rng, speaker_count = np.random.default_rng(seed), 2 if stream_count == 3 else 3
    shape = (segment_count, stream_count)
    scores, is_active = rng.random((*shape, speaker_count)), rng.random(shape) < 0.7
    switch_penalties, shared_penalties = rng.random(shape) / 2, rng.random((*shape, stream_count))

    def score_labels(labels):
        total = sum(scores[index][labels[index]] for index in zip(*is_active.nonzero(), strict=True))
        total -= (switch_penalties[1:] * (is_active[1:] & is_active[:-1]) * (labels[1:] != labels[:-1])).sum()
        for first, second in combinations(range(stream_count), 2):
            is_shared = is_active[:, first] & is_active[:, second] & (labels[:, first] == labels[:, second])
            total -= shared_penalties[is_shared, first, second].sum()
        return total

    best = max(
        score_labels(np.reshape(labels, shape))
        for labels in product(range(speaker_count), repeat=is_active.size)
    )
    actual = decode_viterbi(scores, is_active, switch_penalties, shared_penalties)
    assert score_labels(actual) == pytest.approx(best) and (actual[~is_active] == NO_SPEAKER).all()


@given(st.integers(1, 400), st.integers(0, 99))
def test_tracks_sum_to_the_mixture_for_any_assignment_and_blocks(length, seed):
    rng, frame_length = np.random.default_rng(seed), 16
    block = rng.standard_normal((3, length)).astype(np.float32)
    frame_tracks = rng.integers(4, size=(3, -(-length // frame_length)))
    whole = np.hstack(list(mix_tracks([block], [frame_tracks], 4, frame_length)))
    by_frame = np.hstack(
        list(mix_tracks([block], np.split(frame_tracks, frame_tracks.shape[1], 1), 4, frame_length))
    )
    np.testing.assert_allclose(whole.sum(0), block[0], atol=1e-5)
    np.testing.assert_allclose(by_frame, whole, atol=1e-5)


def test_turns_bridge_short_pauses_and_drop_clicks():
    is_speech = np.zeros(100, bool)
    is_speech[[*range(10, 20), *range(22, 30), 60, *range(90, 100)]] = True
    config = DiarizationConfig(max_pause_seconds=0.5, turn_padding_seconds=0.05, min_turn_seconds=0.15)
    turns = find_turns(is_speech, 0.1, 10.0, config)
    assert turns == [(0.95, 3.05), (8.95, 10.0)]
    assert compute_overlap_seconds([turns, [(3.0, 9.0)], [(2.0, 3.5)], []]) == pytest.approx(1.55)


@given(st.integers(2000, 30000), st.sampled_from([1e-4, 1, 10]))
def test_speech_probabilities_do_not_depend_on_block_size_or_level(block_length, gain):
    samples = np.pad(load_test_speech("reader")[: 2 * RATE], (RATE, 0))[None]
    with InferencePool(1, "test") as pool:
        detector = SpeechDetector(pool)
        expected = np.hstack(list(detector.detect_speech([samples], RATE)))[0]
        blocks = (
            gain * samples[:, start:stop]
            for start, stop in pairwise(range(0, 4 * RATE + block_length, block_length))
        )
        actual = np.hstack(list(detector.detect_speech(blocks, RATE)))[0]
    np.testing.assert_allclose(actual, expected, atol=1e-3)
    silent_frames = RATE // get_frame_length(RATE)
    assert actual[:silent_frames].max() < 0.1 and np.median(actual[silent_frames:]) > 0.9


def test_rttm_round_trips_and_a_bad_line_is_named(tmp_path):
    path = tmp_path / "x.rttm"
    path.write_text(
        "\ufeff;; comment\r\n" + format_rttm("a b", {"ann lee": [(0.5, 2.0)], "s2": [(1.0, 1.25)]}), "utf-8"
    )
    assert read_rttm(path) == {"ann_lee": [(0.5, 2.0)], "s2": [(1.0, 1.25)]}
    path.write_text("SPEAKER x 1 0,5 1 <NA> <NA> s1 <NA> <NA>")
    with pytest.raises(SepcliError, match="line 1: expected SPEAKER"):
        read_rttm(path)
