"""`--mux` copies none of the input video's tags."""

from pathlib import Path

import pytest

from tests.support import run_cli_json, run_ffmpeg
from tests.synthetic_video import render_talking_face, write_test_video


def read_tags(path):
    return run_ffmpeg("-i", path, "-map", 0, "-c", "copy", "-f", "ffmetadata", "-")


@pytest.mark.parametrize("name", ["phone.mp4", "phone.mov", "phone.mkv"])
def test_muxed_video_has_no_location_or_other_tag(voices, name):
    speech = voices[0, :32000]
    source = write_test_video("source.mp4", [render_talking_face("hopper", speech)], speech)
    tags = ("-metadata", "location=+48.8577+002.2950/", "-metadata", "title=Private")
    run_ffmpeg("-i", source, "-c", "copy", *tags, "-metadata:s:v", "handler_name=Private", name)
    assert b"+48.8577" in read_tags(name) and b"Private" in Path(name).read_bytes()
    (video,) = run_cli_json("separate", name, "--model", "av", "--mux")[0]["videos"]
    assert b"location" not in read_tags(video).lower() and b"Private" not in Path(video).read_bytes()
