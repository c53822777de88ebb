"""Recordings with one speaker per channel, and those that only resemble them."""

import io
from pathlib import Path

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.signal import fftconvolve

from sepcli import Separator
from sepcli.data.rttm import read_rttm
from sepcli.inference import per_channel
from tests.support import (
    RATE,
    compute_snr_db,
    generate_noise,
    load_test_speech,
    make_stub_model,
    read_audio,
    run_cli,
    run_cli_json,
    write_audio,
)

TURN_SAMPLES = 3 * RATE


class SeparatorCalledError(Exception):
    pass


def raise_on_chunk(chunk):
    raise SeparatorCalledError


def create_separator(**options):
    return Separator(make_stub_model(raise_on_chunk), **options)


@pytest.fixture(scope="module")
def separator():
    return create_separator()


@pytest.fixture(scope="module")
def turns():
    """(3, samples): three speakers at one level, who talk for 3 s each in turn."""
    clips = load_test_speech("cards", "caller", "reader", samples=TURN_SAMPLES)
    clips = (clips - clips.mean(1, keepdims=True)) * 0.05 / clips.std(1, keepdims=True)
    return (np.eye(3, dtype=np.float32)[:, :, None] * clips[:, None]).reshape(3, -1)


def add_reverberation(samples, seed):
    """A delayed direct path and an equally strong 0.3 s tail, with the level unchanged."""
    tail = generate_noise(RATE * 3 // 10, seed) * np.logspace(0, -3, RATE * 3 // 10)
    output = fftconvolve(samples, np.r_[np.zeros(40 + seed), np.linalg.norm(tail), tail])[: len(samples)]
    return output * samples.std() / output.std()


def generate_chords(length, seed):
    frequencies = 220 * 2 ** (np.random.default_rng(seed).integers(24, size=(4, length // 8000 + 1)) / 12)
    return 0.01 * np.sin(2 * np.pi / RATE * frequencies.repeat(8000, 1)[:, :length].cumsum(1)).sum(0)


def read_stdout(*arguments, **keywords):
    output = run_cli("separate", *arguments, "-o", "-", **keywords).stdout_bytes
    return soundfile.read(io.BytesIO(output), dtype="float32")[0].T


@pytest.mark.parametrize("gain", [1, 0.2, 0.1])
def test_channels_with_simultaneous_speech_are_returned_unchanged(separator, voices, gain):
    channels = voices * np.float32([[1], [gain]])
    tracks = separator(channels, RATE)
    assert np.array_equal(tracks.audio, channels) and tracks.active == [True, True] and not tracks.warnings


@settings(max_examples=6)
@given(st.permutations(range(5)), st.lists(st.floats(0.1, 1), min_size=5, max_size=5))
def test_speech_channels_keep_their_order_at_any_gain(separator, turns, order, gains):
    sources = np.vstack([turns, np.zeros_like(turns[0]), generate_noise(turns.shape[1]) / 100])
    channels = sources[order] * np.float32(gains)[:, None]
    assert np.array_equal(separator(channels, RATE).audio, channels[np.array(order) < 3])


def test_channel_with_one_second_of_speech_gets_a_track(separator, turns):
    channels = np.zeros((2, 10 * TURN_SAMPLES), np.float32)
    channels[0, 2 * RATE :] = np.resize(turns[0, :TURN_SAMPLES], 28 * RATE)
    channels[1, :RATE] = turns[2, -2 * RATE : -RATE] / 5
    tracks = separator(channels, RATE)
    assert np.array_equal(tracks.audio, channels) and 0.7 < tracks.speech_seconds[1] < 1.3


@pytest.mark.parametrize(("speaker_gain", "channel_gain"), [(1, 1), (0.2, 1), (1, 0.2)])
def test_bleed_is_muted_and_makes_no_turn(turns, speaker_gain, channel_gain):
    sources = turns[:2] * [[1], [speaker_gain]]
    bleed = 0.12 * np.array([add_reverberation(sources[1], 1), add_reverberation(sources[0], 2)])
    channels, expected = (x * [[1], [channel_gain]] for x in (sources + bleed, sources))
    tracks = create_separator(residual=True)(channels, RATE)
    for index in range(2):
        own_turn = slice(index * TURN_SAMPLES + RATE // 2, (index + 1) * TURN_SAMPLES - RATE // 2)
        assert compute_snr_db(tracks[index][own_turn], expected[index, own_turn]) > 40
        assert not tracks[1 - index][own_turn.start + RATE // 2 : own_turn.stop - RATE // 2].any()
    assert tracks.overlap_seconds < 0.4 and min(tracks.speech_seconds) > 2
    assert compute_snr_db(tracks.audio.sum(0), channels.sum(0)) > 100


MIXED_LAYOUTS = {
    "dual mono": lambda a, b, c: [a + b, a + b],
    "opposite phase": lambda a, b, c: [a + b, -a - b],
    "left only": lambda a, b, c: [a + b, 0 * a],
    "left only, with crosstalk": lambda a, b, c: [a + b, 0.03 * add_reverberation(a + b, 1)],
    "speech and music": lambda a, b, c: [a + b, generate_chords(len(a), 0)],
    "panned": lambda a, b, c: [0.8 * a + 0.2 * b, 0.2 * a + 0.8 * b],
    "left, right and centre": lambda a, b, c: [a + 0.7 * c, b + 0.7 * c],
    "stereo pair": lambda a, b, c: [
        add_reverberation(a, 1) + 0.6 * add_reverberation(b, 2),
        0.6 * add_reverberation(a, 3) + add_reverberation(b, 4),
    ],
    "music bed": lambda a, b, c: [a + b + generate_chords(len(a), seed) for seed in (0, 1)],
    "5.1": lambda a, b, c: [
        *(generate_chords(len(a), seed) for seed in (0, 1)),
        a + b,
        0 * a,
        *(0.1 * add_reverberation(a + b, seed) for seed in (1, 2)),
    ],
}


@pytest.mark.parametrize("layout", MIXED_LAYOUTS)
def test_other_layouts_are_separated(separator, turns, layout):
    with pytest.raises(SeparatorCalledError):
        separator(np.array(MIXED_LAYOUTS[layout](*turns)), RATE)


@pytest.mark.parametrize(
    "options", [{"channel": 1}, {"raw": True}, {"speakers": 2}, {"max_speakers": 2}, {"speakers": 4}], ids=str
)
def test_options_that_exclude_a_track_per_channel_run_the_separator(turns, options):
    with pytest.raises(SeparatorCalledError):
        create_separator(**options)(turns, RATE)


def test_denoising_still_gives_one_track(turns):
    tracks = Separator(make_stub_model(lambda chunk: chunk[None], speakers=1))(turns, RATE)
    assert tracks.names == ("speech",) and compute_snr_db(tracks[0], turns.sum(0)) > 25


def test_known_count_adds_a_silent_track_for_a_silent_channel(turns):
    channels = turns * np.float32([[0], [1], [1]])
    assert np.array_equal(create_separator(speakers=3)(channels, RATE).audio, channels[[1, 2, 0]])


def test_channel_with_two_speakers_gets_a_warning_unless_the_count_is_given(separator):
    first, second, third = load_test_speech("reader", "june", "cards", samples=14 * RATE)
    channels = np.array([np.r_[first, second], np.r_[0 * third, third]])
    assert separator(channels, RATE).warnings == ["s1 may hold two speakers; --speakers sets the count"]
    assert not create_separator(speakers=2)(channels, RATE).warnings


def test_voices_name_their_channels_and_an_absent_one_is_silent(turns):
    samples = {"reader": load_test_speech("reader")[TURN_SAMPLES:], "absent": load_test_speech("june")}
    tracks = create_separator(voices=samples)(turns[[0, 2]], RATE)
    assert tracks.names == ("reader", "absent", "s3")
    assert np.array_equal(tracks.audio, [turns[2], 0 * turns[0], turns[0]])
    assert [match.is_found for match in tracks.voices.values()] == [True, False]
    assert len(tracks.warnings) == 1 and "absent was not found" in tracks.warnings[0]


@pytest.mark.parametrize("sample_rate", [8000, 44100])
def test_command_writes_the_channels_their_turns_and_a_plot(turns, sample_rate):

    write_audio("x.wav", soxr.resample(turns.T, RATE, sample_rate).T, sample_rate)
    (result,) = run_cli_json("separate", "x.wav", "--rttm", "--plot", "--residual")
    *tracks, residual = map(read_audio, result["outputs"])
    assert np.array_equal(tracks, read_audio("x.wav").T) and not residual.any()
    assert result["speaker_count"] == 3 and Path(result["plot"]).stat().st_size
    for index, intervals in enumerate(read_rttm(Path(result["rttm"])).values()):
        assert 3 * index - 0.3 < np.min(intervals) < np.max(intervals) < 3 * index + 3.3
        assert np.diff(intervals).sum() == pytest.approx(result["speech_seconds"][index], abs=0.01)
        assert result["speech_seconds"][index] > 2


def test_piped_channels_are_returned_unchanged(turns, monkeypatch):
    monkeypatch.setattr(per_channel, "ONLINE_LOOKAHEAD_SECONDS", 5)
    data = write_audio("x.wav", turns[:2], subtype="FLOAT").read_bytes()
    assert np.array_equal(read_stdout("x.wav"), turns[:2])
    assert np.array_equal(read_stdout("-", stdin=data), turns[:2])
    (result,) = run_cli_json("separate", "-", stdin=data)
    assert np.array_equal(list(map(read_audio, result["outputs"])), turns[:2])


def test_piped_dual_mono_loses_no_sample_to_the_detection(mixture):
    mono, stereo = (write_audio("x.wav", samples).read_bytes() for samples in (mixture, [mixture, mixture]))
    assert compute_snr_db(read_stdout("-", stdin=stereo), read_stdout("-", stdin=mono)) > 35
    (result,) = run_cli_json("separate", "-", "--residual", stdin=stereo)
    assert compute_snr_db(sum(map(read_audio, result["outputs"])), mixture) > 50
