"""`--model av` on synthetic interviews: one track per person, and each voice on its own face."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from sepcli import Separator
from sepcli.metrics.si_snr import compute_si_snr
from sepcli.video.faces import Faces
from sepcli.video.frames import FPS
from tests.support import (
    RATE,
    compute_energy_ratio_db,
    compute_snr_db,
    generate_noise,
    list_files,
    load_test_speech,
    read_audio,
    run_cli,
    run_cli_json,
    write_audio,
)
from tests.synthetic_video import identify_face, render_face, render_talking_face, write_test_video
from tests.video_disturbances import BACKGROUND_LEVEL, DISTURBANCES

DURATION_SECONDS = 10
MIN_SI_SNR_DB = 10
"""The mixture scores about 0 dB against each of two speakers, and a swapped turn less than 5 dB."""


def render_turns(name, *turns):
    """Each turn is its start in the interview, and its start and end in the speaker's recording."""
    samples = np.zeros(DURATION_SECONDS * RATE, np.float32)
    for turn in turns:
        offset, start, end = (round(seconds * RATE) for seconds in turn)
        samples[offset : offset + end - start] = load_test_speech(name)[start:end]
    return samples


@pytest.fixture(scope="module")
def sources():
    return np.stack(
        [
            render_turns("reader", (0, 7.1, 10.1), (5.4, 10.1, 12.6)),
            render_turns("caller", (2.4, 0, 3.2), (7.7, 3.2, 5.25)),
        ]
    )


@pytest.fixture
def panels(sources):
    return list(map(render_talking_face, ("hopper", "collins"), sources))


@pytest.fixture(scope="module")
def separator():
    return Separator("av")


def assert_tracks_match(tracks, sources):
    assert compute_si_snr(np.asarray(tracks, float), sources.astype(float)).min() > MIN_SI_SNR_DB


@pytest.mark.parametrize("disturb_panels", DISTURBANCES)
def test_each_person_keeps_one_track(separator, sources, panels, disturb_panels):
    tracks = separator(write_test_video("interview.mkv", [disturb_panels(*panels)], sources.sum(0)))
    assert tracks.names == ("face1", "face2")
    assert list(map(identify_face, tracks.faces)) == ["hopper", "collins"]
    assert_tracks_match(tracks, sources)


@pytest.mark.parametrize("delay_seconds", [-0.2, 0.2, 1.2])
def test_audio_video_offset_is_compensated(separator, sources, panels, delay_seconds):
    panels = [np.roll(panel, -round(delay_seconds * FPS), 0) for panel in panels]
    assert_tracks_match(separator(write_test_video("offset.mkv", panels, sources.sum(0))), sources)


def test_static_face_gets_a_silent_track(separator, sources, panels):
    static_panel = render_talking_face("collins", 0 * sources[0])[:, :, ::-1]
    tracks = separator(write_test_video("poster.mkv", [panels[0], static_panel, panels[1]], sources.sum(0)))
    assert tracks.names == ("face1", "face2", "face3") and not tracks[1].any()
    assert_tracks_match(tracks[::2], sources)


def test_briefly_visible_silent_face_gets_no_track(separator, sources, panels):
    transient_panel = np.full_like(panels[0], BACKGROUND_LEVEL)
    face = render_face("collins")[:, ::-1]
    for index, shift in enumerate(np.linspace(-70, 70, 2 * FPS).astype(int), FPS):
        transient_panel[index] = np.roll(face, shift, 1)
    tracks = separator(write_test_video("street.mkv", [transient_panel, *panels], sources.sum(0)))
    assert tracks.names == ("face1", "face2")
    assert_tracks_match(tracks, sources)


def test_off_screen_speaker_is_not_assigned_to_a_silent_face(sources, panels):
    listener = render_talking_face("collins", 0 * sources[1])
    arguments = (
        "separate",
        write_test_video("talk.mkv", [panels[0], listener], sources.sum(0)),
        "--model",
        "av",
    )
    (record,) = run_cli_json(*arguments)
    assert list_files() == [
        *(f"talk_face{number}.{suffix}" for number in (1, 2) for suffix in ("jpg", "wav")),
        "talk_offscreen1.wav",
    ]
    speaker, listener_track, off_screen = map(read_audio, record["outputs"])
    assert not listener_track.any() and record["speaker_count"] == 2
    assert_tracks_match([speaker, off_screen], sources)
    assert run_cli_json(*arguments) == [record | {"status": "skipped"}]

    (record,) = run_cli_json(*arguments, "--speakers", 2)
    assert list_files() == ["talk_face1.jpg", "talk_face1.wav", "talk_offscreen1.wav"]
    assert identify_face(Image.open(record["thumbnails"][0])) == "hopper"
    assert_tracks_match(list(map(read_audio, record["outputs"])), sources)


def test_voice_over_alone_is_cached_and_scored(sources):
    static_panel = render_talking_face("collins", 0 * sources[0])
    write_audio("set/s1/x.wav", sources[0])
    Path("set/mix").mkdir()
    path = write_test_video(
        "set/mix/x.mkv", [static_panel], sources[0] + 0.02 * generate_noise(sources[0].shape)
    )
    arguments = ("separate", path, "--model", "av", "--speakers", 1)
    (record,) = run_cli_json(*arguments)
    assert list_files() == ["x_offscreen1.wav"] and "no speaker is on screen" in record["warnings"][0]
    assert run_cli_json(*arguments) == [record | {"status": "skipped"}]
    (system,) = json.loads(run_cli("evaluate", "set", "--estimates", "separated", "--json").stdout)["systems"]
    assert system["si_snr"] > MIN_SI_SNR_DB


def test_small_faces_are_detected_at_a_shot_change(panels):
    frames = np.full((2 * FPS, 720, 1280, 3), BACKGROUND_LEVEL, np.uint8)
    frames[:20, 200:488, 500:788] = panels[0][:20]
    frames[20:, 600:696, 900:996] = panels[1][20 : 2 * FPS, ::3, ::3]
    with closing(Faces(write_test_video("cut.mkv", [frames], np.zeros(2 * RATE)))) as faces:
        assert faces.visible_seconds.tolist() == [30 / FPS]


@pytest.mark.parametrize("speaker_count", [1, 2, 3])
def test_speaker_count_sets_the_track_count(sources, panels, speaker_count):
    path = write_test_video("interview.mkv", panels, sources.sum(0))
    tracks = Separator("av", speakers=speaker_count)(path)
    assert len(tracks) == speaker_count and compute_snr_db(tracks.audio.sum(0), sources.sum(0)) > 15


def test_three_speaking_faces_share_no_speech():
    sources = np.stack(
        [
            render_turns("reader", (0, 7.1, 10.1)),
            render_turns("allison", (2.6, 0, 3)),
            render_turns("caller", (4.7, 0, 5.25)),
        ]
    )
    panels = list(map(render_talking_face, ("hopper", "collins", "hopper"), sources))
    tracks = Separator("av", residual=True)(write_test_video("panel.mkv", panels, sources.sum(0)))
    assert tracks.names == ("face1", "face2", "face3", "faces-residual")
    assert_tracks_match(tracks[:3], sources)
    assert compute_snr_db(tracks.audio.sum(0), sources.sum(0)) > 60
    assert compute_energy_ratio_db(tracks[3], sources.sum(0)) < -20


def test_lips_separate_two_people_with_one_voice(separator):
    sources = np.stack(
        [
            render_turns("reader", (0, 0, 2.5), (5, 7.1, 9.6)),
            render_turns("reader", (2.6, 3, 5.3), (7.6, 10.1, 12.5)),
        ]
    )
    panels = list(map(render_talking_face, ("hopper", "collins"), sources))
    assert_tracks_match(separator(write_test_video("twins.mkv", panels, sources.sum(0))), sources)
