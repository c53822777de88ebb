"""One track per speaker, through the whole pipeline."""

from contextlib import closing
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
import scipy.signal
import torch

from sepcli import Separator
from sepcli.audio.source import wrap_array
from sepcli.data import synthetic_noise
from sepcli.diarization.config import DiarizationConfig
from sepcli.inference import engine
from sepcli.inference.embedder import SpeakerEmbedder
from sepcli.inference.recording import Recording
from sepcli.metrics.si_snr import compute_si_snr
from tests.support import (
    DATA,
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    list_files,
    load_test_speech,
    make_oracle_model,
    make_stub_model,
    read_audio,
    run_cli,
    run_cli_json,
    write_audio,
)

TURNS = [
    (0, "reader", 0, 5, 0),
    (1, "caller", 0, 3, 25),
    (0, "reader", 5, 10, 34),
    (1, "caller", 3, 5, 40),
    (0, "reader", 10, 15, 43),
]
"""(track, speaker, start and stop in the source, offset in the conversation), in seconds."""


@pytest.fixture(scope="module")
def conversation():
    sources = np.zeros((2, 49 * RATE), np.float32)
    for track, name, start, stop, offset in TURNS:
        sources[track, offset * RATE : (offset + stop - start) * RATE] = load_test_speech(name)[
            start * RATE : stop * RATE
        ]
    return sources


def separate_mixture(separator, mixture, is_online):
    if not is_online:
        return separator(mixture, RATE).audio
    with closing(Recording(wrap_array(mixture, RATE))) as recording:
        return np.hstack(list(separator.separate_online(recording).render_blocks()))


@pytest.mark.parametrize("is_online", [False, True])
@pytest.mark.parametrize("leak", [0, 0.1])
def test_speakers_keep_their_tracks_over_pauses(conversation, is_online, leak):
    assert (
        compute_snr_db(
            separate_mixture(
                Separator(make_oracle_model(conversation, leak=leak)), conversation.sum(0), is_online
            ),
            conversation,
        )
        > 25
    )


@pytest.mark.parametrize("is_online", [False, True])
def test_track_has_low_energy_while_its_speaker_is_inactive(conversation, is_online):
    tracks = separate_mixture(Separator(), conversation.sum(0), is_online)
    assert compute_energy_ratio_db(tracks[conversation == 0], tracks[conversation != 0]) < -25
    assert compute_snr_db(tracks, conversation) > 15


def test_three_speakers_keep_their_tracks():
    sources = np.zeros((3, 36 * RATE), np.float32)
    for turn, name in enumerate(["reader", "caller", "cards"] * 2):
        sources[turn % 3, turn * 6 * RATE :][:40000] = load_test_speech(name)[turn // 3 * 42000 :][:40000]
    assert (
        compute_snr_db(Separator(make_oracle_model(sources), speakers=3)(sources.sum(0), RATE).audio, sources)
        > 20
    )


@pytest.mark.parametrize("name", ["reader", "caller", "cards"])
def test_one_speaker_leaves_the_other_track_silent(name):
    (speech,) = load_test_speech(name, samples=60 * RATE)
    (record,) = run_cli_json("separate", write_audio("alone.wav", speech))
    first, second = map(read_audio, record["outputs"])
    assert record["active"] == [True, False]
    assert not second.any() and compute_si_snr(first, speech) > 30


def test_duplicate_streams_are_summed_with_a_warning():
    tracks = Separator(make_stub_model(lambda x: torch.stack([x, -3 * x])))(load_test_speech("reader"), RATE)
    assert compute_snr_db(tracks[0], load_test_speech("reader")) > 25 and tracks.active == [True, False]
    assert "near copies" in tracks.warnings[0]


def test_streams_uncorrelated_with_the_input_cause_a_warning(mixture):
    tracks = Separator(make_stub_model(lambda x: torch.randn(2, len(x))))(mixture, RATE)
    assert "in no track" in tracks.warnings[0]


@pytest.mark.parametrize("is_online", [False, True])
def test_an_enrolled_speaker_gets_its_named_track(conversation, is_online):
    separator = Separator(make_oracle_model(conversation), voices={"alice": DATA / "speech/caller.flac"})
    assert separator.names == ("alice", "s2")
    assert (
        compute_snr_db(separate_mixture(separator, conversation.sum(0), is_online), conversation[::-1]) > 25
    )


def test_two_enrolled_speakers_are_not_merged_at_any_similarity(conversation, monkeypatch):
    monkeypatch.setattr(engine, "DiarizationConfig", lambda: DiarizationConfig(merge_threshold=-0.9))
    samples = {name: DATA / f"speech/{name}.flac" for name in ("reader", "caller")}
    assert (
        compute_snr_db(
            Separator(make_oracle_model(conversation), voices=samples)(conversation.sum(0), RATE).audio,
            conversation,
        )
        > 25
    )


def test_an_enrolled_speaker_that_is_absent_stays_silent():
    write_audio("alice.wav", load_test_speech("caller"))
    (record,) = run_cli_json("separate", DATA / "speech/reader.flac", "--voice", "alice.wav")
    assert list_files() == ["reader_alice.wav", "reader_s2.wav"] and record["active"] == [False, True]


def test_invalid_voice_samples_are_rejected(mixture):
    write_audio("x.wav", mixture), write_audio("quiet.wav", np.zeros(RATE))
    assert "at least 0.5 s of speech" in run_cli("separate", "x.wav", "--voice", "quiet.wav", status=1).stderr
    assert "missing.wav" in run_cli("separate", "x.wav", "--voice", "missing.wav", status=1).stderr
    run_cli(
        "separate",
        "x.wav",
        "--voice",
        "a=x.wav",
        "--voice",
        "b=x.wav",
        "--voice",
        "c=x.wav",
        "--speakers",
        2,
        status=2,
    )
    run_cli("separate", "x.wav", "--voice", "s2=x.wav", status=2)


def test_rttm_has_a_low_diarization_error_rate(conversation):
    from pyannote.core import Annotation, Segment, Timeline
    from pyannote.database.util import load_rttm
    from pyannote.metrics.diarization import DiarizationErrorRate

    (record,) = run_cli_json("separate", write_audio("our talk.wav", conversation.sum(0)), "--rttm")
    reference = Annotation()
    for _, name, start, stop, offset in TURNS:
        reference[Segment(offset, offset + stop - start)] = name
    actual = load_rttm(record["rttm"])["our_talk"]
    assert actual.labels() == ["s1", "s2"]
    assert DiarizationErrorRate(collar=0.5)(reference, actual, uem=Timeline([Segment(0, 49)])) < 0.1


@pytest.mark.parametrize("length", [1, 49 * RATE])
def test_the_plot_shows_each_track_in_its_colour(conversation, length):
    (record,) = run_cli_json("separate", write_audio("$x^$ 絆.wav", conversation.sum(0)[:length]), "--plot")
    pixels = np.rint(255 * matplotlib.image.imread(Path(record["plot"]))[..., :3])
    for colour in ((0, 114, 178), (213, 94, 0)):
        assert ((pixels == colour).all(-1).sum() > 500) == (length > 1)


def build_meeting(names, turn_seconds=3, round_count=2):
    """(speakers, samples): each speaks `round_count` times, in order, with pauses of half a second."""
    turn_length, step = turn_seconds * RATE, turn_seconds * RATE + RATE // 2
    sources = np.zeros((len(names), round_count * len(names) * step), np.float32)
    for index, speech in enumerate(load_test_speech(*names, samples=round_count * turn_length)):
        for round_index, turn in enumerate(np.split(speech * 0.05 / speech.std(), round_count)):
            sources[index, (round_index * len(names) + index) * step :][:turn_length] = turn
    return sources


def make_passthrough_model():
    """A perfect two-output separator of speech that never overlaps."""
    return make_stub_model(lambda x: torch.stack([x, 0 * x]))


MEETING_SPEAKERS = ("reader", "allison", "cards", "june", "carlo")


@pytest.fixture(scope="module")
def meeting():
    return build_meeting(MEETING_SPEAKERS)


@pytest.fixture
def oracle_embeddings(monkeypatch):
    """Replaces the speaker encoder by one that looks each clip up in the test recordings."""
    recordings = [load_test_speech(name) for name in (*MEETING_SPEAKERS, "vk5qi")]

    def embed_clips(embedder, clips):
        vectors = np.zeros((len(clips), embedder.embedding_size), np.float32)
        for vector, clip in zip(vectors, clips, strict=True):
            if clip.any():
                excerpt = clip[max(abs(clip).argmax() - 400, 0) :][:800]
                vector[np.argmax([compute_peak_correlation(excerpt, samples) for samples in recordings])] = 1
        return vectors

    monkeypatch.setattr(SpeakerEmbedder, "embed_clips", embed_clips)


def compute_peak_correlation(excerpt, samples):
    energies = scipy.signal.fftconvolve(samples**2, np.ones(len(excerpt)), "valid")
    return (scipy.signal.correlate(samples, excerpt, "valid") / np.sqrt(energies.clip(1e-4))).max()


@pytest.mark.xfail(strict=True, reason="the bundled speaker encoder merges two pairs of these speakers")
def test_the_bundled_speaker_encoder_finds_five_speakers(meeting):
    assert Separator(make_passthrough_model())(meeting.sum(0), RATE).speaker_count == 5


def test_the_default_finds_more_speakers_than_the_model_has_outputs(meeting, oracle_embeddings):
    tracks = Separator()(meeting.sum(0), RATE)
    assert tracks.names == ("s1", "s2", "s3", "s4", "s5") and tracks.speaker_count == 5
    assert min(map(compute_snr_db, tracks, meeting)) > 20
    assert all(4.5 < seconds < 7 for seconds in tracks.speech_seconds) and tracks.overlap_seconds == 0


@pytest.mark.parametrize(
    ("bounds", "track_count", "speaker_count"),
    [
        ({"speakers": 1}, 1, 1),
        ({"speakers": 3}, 3, 3),
        ({"speakers": 7}, 7, 5),
        ({"max_speakers": 4}, 4, 4),
        ({"min_speakers": 6}, 6, 5),
    ],
)
def test_a_count_or_bounds_set_the_number_of_tracks_and_lose_no_speech(
    meeting, oracle_embeddings, bounds, track_count, speaker_count
):
    tracks = Separator(make_passthrough_model(), **bounds)(meeting.sum(0), RATE)
    assert (len(tracks), tracks.speaker_count) == (track_count, speaker_count)
    assert compute_snr_db(tracks.audio.sum(0), meeting.sum(0)) > 30
    assert any("may hold two speakers" in warning for warning in tracks.warnings) == (speaker_count < 5)


def test_an_enrolled_speaker_is_extracted_from_a_group_and_an_absent_one_is_reported(
    meeting, oracle_embeddings
):
    voices = {"ann": load_test_speech("reader")[8 * RATE :], "bob": load_test_speech("vk5qi")}
    tracks = Separator(make_passthrough_model(), voices=voices)(meeting.sum(0), RATE)
    assert tracks.names == ("ann", "bob", "s3", "s4", "s5", "s6")
    assert compute_snr_db(tracks["ann"], meeting[0]) > 25 and not tracks["bob"].any()
    assert tracks.voices["ann"].is_found and tracks.voices["ann"].similarity > tracks.voices["bob"].similarity
    assert not tracks.voices["bob"].is_found and "bob was not found" in tracks.warnings[0]


def synthesize_non_speech(kind, seconds=8):
    rng, time = np.random.default_rng(0), np.arange(seconds * RATE) / RATE
    if kind == "melody":
        pitches = 220 * 2 ** (rng.choice([0, 2, 4, 7, 9, 12], 4 * seconds).repeat(RATE // 4) / 12)
        phases = 2 * np.pi * pitches.cumsum() / RATE
        samples = sum(np.sin(harmonic * phases) / harmonic for harmonic in range(1, 6)) * np.exp(
            -8 * (time % 0.25)
        )
    elif kind == "dither":
        return (rng.integers(-1, 2, len(time)) / 32768).astype(np.float32)
    else:
        samples = {
            "hiss": lambda: synthetic_noise.synthesize_coloured_noise(len(time), RATE, rng),
            "hum": lambda: synthetic_noise.synthesize_hum(len(time), RATE, rng),
            "ring tone": lambda: (
                (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)) * (time % 3 < 2)
            ),
        }[kind]()
    return (0.05 * samples / samples.std()).astype(np.float32)


@pytest.mark.parametrize("kind", ["hiss", "dither", "hum", "ring tone", "melody"])
def test_non_speech_has_no_speaker_and_stays_in_the_residual(kind):
    samples = synthesize_non_speech(kind)
    tracks = Separator(residual=True)(samples, RATE)
    assert tracks.segments == [[], []] and tracks.warnings == [
        "no speech was found, so every track is silent"
    ]
    assert not tracks.audio[:2].any() and np.array_equal(tracks["residual"], samples)


@pytest.mark.parametrize("kind", ["ring tone", "melody"])
def test_non_speech_intro_is_assigned_to_no_track(kind):
    intro, sources = synthesize_non_speech(kind), build_meeting(("reader", "cards"))
    tracks = Separator(speakers=2)(np.concatenate([intro, sources.sum(0)]), RATE)
    assert tracks.active == [True, True] and not tracks.audio[:, : len(intro) - RATE].any()
    assert min(map(compute_snr_db, tracks[:, len(intro) :], sources)) > 20


def test_speaker_attenuated_by_14_db_gets_a_track():
    sources = build_meeting(("reader", "cards")) * np.float32([[1], [0.2]])
    tracks = Separator()(sources.sum(0), RATE)
    assert len(tracks) == 2 and min(map(compute_snr_db, tracks, sources)) > 15


def test_a_clap_does_not_change_the_turns_of_quiet_speech():
    speech = np.pad(0.03 * load_test_speech("reader"), (RATE, 0))
    clap = np.random.default_rng(0).normal(0, 0.3, len(speech)) * np.exp(-np.arange(len(speech)) / 400)
    without_clap, with_clap = (
        Separator()(samples, RATE).speech_seconds for samples in (speech, speech + clap)
    )
    assert with_clap == pytest.approx(without_clap, abs=0.3) and with_clap[0] > 13


@pytest.mark.parametrize(("speakers", "expected_active"), [(None, [True, False]), (2, [True, True])])
def test_a_known_count_keeps_poorly_separated_streams_of_a_short_clip_apart(
    voices, speakers, expected_active
):
    model = make_oracle_model(voices, leak=0.45)
    assert Separator(model, speakers=speakers)(voices.sum(0), RATE).active == expected_active
