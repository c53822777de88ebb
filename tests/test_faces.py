"""Face detection, tracking and mouth crops."""

import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from sepcli import SepcliError
from sepcli.audio.read import load_audio
from sepcli.video.faces import Faces
from sepcli.video.features import OUTLINE_SIZE, RIGHT_LANDMARKS
from sepcli.video.landmarks import RotatedSquare
from tests.support import RATE, run_ffmpeg
from tests.synthetic_video import PANEL_SIZE, SAMPLES_PER_FRAME, identify_face, render_face, write_test_video

OPENING_FRAME = 30
LOWER_LIP_INDEX = OUTLINE_SIZE // 2 + RIGHT_LANDMARKS.index(17)


def render_still_panel(name, frame_count):
    return np.stack(
        [render_face(name) if name else np.full((PANEL_SIZE, PANEL_SIZE, 3), 90, np.uint8)] * frame_count
    )


def read_face_tracks(path):
    """Return the name and the visibility mask of each face track."""
    with closing(Faces(Path(path))) as faces:
        return [
            (
                identify_face(faces.read_portrait(n)),
                faces.read_features(n, 0, faces.frame_count).visibility_mask,
            )
            for n in range(len(faces))
        ]


def track_scene(*panels):
    """Each panel is a list of (name, frame_count)."""
    frames = [np.concatenate([render_still_panel(*part) for part in panel]) for panel in panels]
    return read_face_tracks(
        write_test_video("scene.mkv", frames, np.zeros(len(frames[0]) * SAMPLES_PER_FRAME))
    )


@pytest.fixture(scope="module")
def sync_video(tmp_path_factory):
    """The left mouth opens at the time of a click."""
    samples = np.zeros(50 * SAMPLES_PER_FRAME)
    samples[OPENING_FRAME * SAMPLES_PER_FRAME :][:80] = 0.8 * np.hanning(80)
    left = np.stack([render_face("hopper", 10 * (frame >= OPENING_FRAME)) for frame in range(50)])
    return write_test_video(
        tmp_path_factory.mktemp("sync_video") / "click.mkv",
        [left, render_still_panel("collins", 50)],
        samples,
    )


LATE_AUDIO = ["-af", "atrim=start=0.6"]
LATE_VIDEO = ["-vf", "trim=start=0.4", "-fps_mode", "passthrough"]
ENCODINGS = {
    "plain.mp4": [],
    "60fps.mp4": ["-r", 60],
    "ntsc.mov": ["-r", "30000/1001"],
    "15fps.mkv": ["-vf", "fps=15"],
    "variable.mp4": ["-vf", "select='gt(n,24)+not(mod(n,4))'", "-fps_mode", "vfr"],
    "late-audio.mp4": LATE_AUDIO,
    "late-audio.mkv": LATE_AUDIO,
    "late-audio.ts": LATE_AUDIO,
    "late-video.mkv": LATE_VIDEO,
    "late-video.ts": LATE_VIDEO,
    "anamorphic.mp4": ["-vf", "scale=iw/2:ih"],
    "4k.mp4": ["-vf", "scale=2880:-2", "-r", 25],
    "ten-bit.mkv": ["-pix_fmt", "yuv420p10le"],
    "a b;$(x)[1].webm": ["-c:v", "libvpx", "-deadline", "realtime", "-b:v", "1M"],
}


def assert_synchronised(path):
    with closing(Faces(Path(path))) as faces:
        assert [identify_face(faces.read_portrait(index)) for index in range(len(faces))] == [
            "hopper",
            "collins",
        ]
        lip = faces.read_features(0, 0, faces.frame_count).outlines[:, LOWER_LIP_INDEX]
    click = np.abs(load_audio(Path(path), RATE)[0]).argmax() / SAMPLES_PER_FRAME
    assert abs(np.argmax(lip > (lip[5] + lip[-1]) / 2) - click) < 1.2


@pytest.mark.parametrize("name", ENCODINGS)
def test_lip_features_are_synchronised_with_the_audio(sync_video, name):
    run_ffmpeg("-i", sync_video, "-preset", "ultrafast", *ENCODINGS[name], name)
    assert_synchronised(name)


def test_rotation_metadata_is_applied(sync_video):
    run_ffmpeg("-i", sync_video, "-vf", "transpose=1", "-preset", "ultrafast", "side.mp4")
    # Write the track header's rotation matrix as a phone does.
    data, unit = Path("side.mp4").read_bytes(), 1 << 16
    upright, rotated = (
        np.array([*matrix, 0, 0, 1 << 30], ">i4").tobytes()
        for matrix in ([unit, 0, 0, 0, unit, 0], [0, -unit, 0, unit, 0, 0])
    )
    offset = data.rindex(b"moov")
    offset = data.index(b"tkhd", offset)
    Path("phone.mp4").write_bytes(data[:offset] + data[offset:].replace(upright, rotated, 1))
    assert_synchronised("phone.mp4")


def test_face_keeps_its_track_after_an_absence():
    (left, left_mask), (right, right_mask) = track_scene(
        [("hopper", 20), (None, 20), ("hopper", 20)], [("collins", 60)]
    )
    assert (left, right) == ("hopper", "collins") and right_mask.all()
    assert left_mask[:20].all() and not left_mask[20:40].any() and left_mask[40:].all()


def test_faces_keep_their_tracks_after_swapping_positions():
    tracks = track_scene([("hopper", 30), ("collins", 15)], [("collins", 30), ("hopper", 15)])
    assert [(name, mask.all()) for name, mask in tracks] == [("hopper", True), ("collins", True)]


def test_shot_changes_between_two_faces_at_one_position_give_two_tracks():
    tracks = dict(track_scene([("hopper", 17), ("collins", 17)] * 2))
    assert np.array_equal(tracks["hopper"], np.arange(68) // 17 % 2 == 0)
    assert np.array_equal(tracks["collins"], ~tracks["hopper"])


def test_short_tracklet_is_discarded():
    assert [name for name, _ in track_scene([("hopper", 10), (None, 40)], [("collins", 50)])] == ["collins"]


def test_mouth_crop_is_stable_on_a_moving_face():
    frames = np.stack([np.roll(render_face("hopper"), 2 * frame - 25, axis=1) for frame in range(25)])
    with closing(Faces(write_test_video("pan.mkv", [frames], np.zeros(RATE)))) as faces:
        mouths = faces.read_features(0, 0, 25).mouths.astype(float)
    assert np.abs(mouths - mouths.mean(0)).mean() < np.abs(mouths - np.roll(mouths, 3, axis=2)).mean() / 2


def test_missing_face_video_stream_or_extra_is_named(sync_video, monkeypatch):
    with pytest.raises(SepcliError, match="no face was found"):
        track_scene([(None, 10)])
    Image.fromarray(render_face("hopper")).save("cover.jpg")
    cover = ["-map", "0:a", "-map", 1, "-c:v", "copy", "-disposition:v", "attached_pic"]
    run_ffmpeg("-i", sync_video, "-i", "cover.jpg", *cover, "song.m4a")
    with pytest.raises(SepcliError, match="no video stream"):
        read_face_tracks("song.m4a")
    monkeypatch.setitem(sys.modules, "ai_edge_litert.interpreter", None)
    with pytest.raises(SepcliError, match="video extra"):
        read_face_tracks(sync_video)


@given(st.floats(30, 400), st.floats(-3, 3), st.floats(-0.35, 0.35), st.floats(-0.35, 0.35))
def test_crop_maps_points_to_box_coordinates(size, angle, x, y):
    square = RotatedSquare(300 + 290j, size * np.exp(1j * angle))
    point = square.centre + square.x_axis * complex(x, y)
    rows, columns = np.mgrid[:600, :600] + 0.5
    blob = 255 * np.exp(-(abs(columns + 1j * rows - point) ** 2) / (size / 20) ** 2)
    crop = np.asarray(square.crop_image(Image.fromarray(blob.astype(np.uint8)), 64), float)
    centroid = [np.average(coordinates + 0.5, weights=crop) / 64 - 0.5 for coordinates in np.mgrid[:64, :64]]
    assert centroid == pytest.approx([y, x], abs=0.01)
