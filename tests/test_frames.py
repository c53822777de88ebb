"""Decoded video frames: orientation, size, and synchronisation with the decoded audio."""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from sepcli import SepcliError
from sepcli.audio.read import load_audio
from sepcli.video.frames import read_frames
from sepcli.video.writing import mux_audio, read_origin
from tests.encoders import encode_file, write_bytes
from tests.support import RATE, run_ffmpeg
from tests.synthetic_video import SAMPLES_PER_FRAME, write_test_video

FLASH_INDEX = 30
LATE_AUDIO = ("-af", "atrim=start=0.6")
LATE_VIDEO = ("-vf", "trim=start=0.4", "-fps_mode", "passthrough")


@pytest.fixture(scope="module")
def sync_video(tmp_path_factory):
    """2 s of black frames, with a flash and a click at frame `FLASH_INDEX`."""
    frames, samples = np.zeros((50, 48, 64, 3), np.uint8), np.zeros(50 * SAMPLES_PER_FRAME)
    frames[FLASH_INDEX : FLASH_INDEX + 3] = 255
    samples[FLASH_INDEX * SAMPLES_PER_FRAME :][:80] = 0.8 * np.hanning(80)
    return write_test_video(tmp_path_factory.mktemp("sync") / "sync.mkv", [frames], samples)


def assert_synchronised(path, event_count=1):
    is_bright = np.array([np.mean(image) > 128 for image in read_frames(path, [])])
    flash_indices = np.flatnonzero(is_bright[1:] & ~is_bright[:-1]) + 1
    loud_indices = np.flatnonzero(np.abs(load_audio(path, RATE)[0]) > 0.3)
    click_indices = loud_indices[np.diff(loud_indices, prepend=-RATE) > RATE // 4] / SAMPLES_PER_FRAME
    assert len(flash_indices) == event_count
    assert flash_indices == pytest.approx(click_indices, abs=0.75)


@pytest.mark.parametrize(
    ("suffix", "options"),
    list(product(["mp4", "mkv", "webm", "ts", "mpg", "flv", "ogv"], [(), LATE_AUDIO, LATE_VIDEO])),
)
def test_frames_and_muxed_copy_are_synchronised_with_the_audio(sync_video, suffix, options):
    codecs = {"ogv": ("-c:v", "libvpx", "-c:a", "libvorbis"), "flv": ("-c:v", "libx264", "-c:a", "aac")}
    path = encode_file(f"x.{suffix}", "-ar", 48000, *codecs.get(suffix, ()), *options, source=sync_video)
    assert_synchronised(path)
    samples, sample_rate = load_audio(path)
    mux_audio(path, [samples], sample_rate, Path("muxed"), "0123abcd")
    assert_synchronised(Path("muxed"))
    assert (read_origin(Path("muxed")), read_origin(path)) == ("0123abcd", None)


@pytest.mark.parametrize("options", [(), LATE_AUDIO], ids=["aligned", "late audio"])
@pytest.mark.parametrize("suffix", ["mp4", "webm", "ts"])
def test_concatenated_videos_stay_synchronised(sync_video, suffix, options):
    data = encode_file(f"x.{suffix}", "-ar", 48000, *options, source=sync_video).read_bytes()
    assert_synchronised(write_bytes(f"joined.{suffix}", data * 4), event_count=4)


def test_transport_streams_with_other_pids_and_codecs_stay_synchronised(sync_video):
    encodings = [(), ("-mpegts_start_pid", 0x200), ("-c:v", "libx264"), ("-c:a", "aac")]
    parts = [
        encode_file("x.ts", "-ar", 48000, *options, source=sync_video).read_bytes() for options in encodings
    ]
    assert_synchronised(write_bytes("joined.ts", *parts), event_count=4)


@pytest.mark.parametrize("codec", ["libx264", "mpeg4"])
def test_avi_with_b_frames_yields_every_frame(codec):
    run_ffmpeg(
        "-f",
        "lavfi",
        "-i",
        "color=s=32x32:d=1,geq=20+8*N:128:128",
        "-c:v",
        codec,
        "-bf",
        2,
        "-q:v",
        2,
        "x.avi",
    )
    levels = [round(np.mean(image) * 219 / 255 / 8 - 0.5) for image in read_frames(Path("x.avi"), [])]
    assert list(dict.fromkeys(levels)) == list(range(25))


def test_resolution_change_keeps_the_first_image_size(sync_video):
    parts = [encode_file("x.ts", "-s", size, source=sync_video).read_bytes() for size in ("64x48", "128x96")]
    assert {image.size for image in read_frames(write_bytes("joined.ts", *parts), [])} == {(64, 48)}


@pytest.mark.parametrize("flip", [(), ("-display_hflip",)])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_display_matrix_is_applied_as_ffmpeg_applies_it(degrees, flip):
    run_ffmpeg("-f", "lavfi", "-i", "testsrc2=s=96x64:d=0.04", "source.mp4")
    run_ffmpeg("-display_rotation", degrees, *flip, "-i", "source.mp4", "-c", "copy", "x.mp4")
    (image,) = read_frames(Path("x.mp4"), [])
    expected = np.frombuffer(run_ffmpeg("-i", "x.mp4", "-pix_fmt", "rgb24", "-f", "rawvideo", "-"), np.uint8)
    assert image.size == ((64, 96) if degrees % 180 else (96, 64))
    assert np.abs(np.asarray(image, float).ravel() - expected).mean() < 1


def test_writing_video_without_the_extra_names_it(sync_video, monkeypatch):
    monkeypatch.delitem(sys.modules, "sepcli.video.ffmpeg", raising=False)
    monkeypatch.setitem(sys.modules, "ffmpeg", None)
    assert len(list(read_frames(sync_video, []))) == 50
    with pytest.raises(SepcliError, match=r"pip install 'sepcli\[video\]'"):
        mux_audio(sync_video, [np.zeros(RATE)], RATE, Path("x.mkv"), "0123abcd")
