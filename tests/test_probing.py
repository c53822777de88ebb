"""Recognition of recordings in a directory and of encoded files on a raw PCM stream."""

import io
import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from sepcli import SepcliError
from sepcli.audio.find import find_recordings
from sepcli.audio.probe import read_raw_blocks
from sepcli.audio.read import load_audio
from tests.encoders import BLANK_VIDEO, MIX, encode_file, encode_shorten_sphere, write_bytes
from tests.support import run_cli, run_ffmpeg


def test_scan_finds_every_decodable_file_and_reports_the_others():
    recordings = [
        *(encode_file(name, "-ar", 48000) for name in ("a.ts", "b.eac3", "c.mts", "d.vob")),
        encode_file("e.mxf", *BLANK_VIDEO, "-ar", 48000),
        encode_file("f.3g2", "-c:a", "aac"),
        write_bytes("g.wv1", encode_shorten_sphere(np.zeros(2560, np.int16))),
        *(encode_file(f"h-{format}", "-f", format) for format in ("adts", "mp3", "ogg", "wav", "webm")),
        write_bytes("i.ts", Path("a.ts").read_bytes()[100:]),
    ]
    run_ffmpeg(*BLANK_VIDEO, "-f", "mp4", "silent.dat")
    os.mkfifo("fifo")
    others = [write_bytes(name, b"Greeting.show();\n" * 99) for name in ("code.mts", "code.ts", "notes.txt")]
    write_bytes(".hidden.wav", MIX.read_bytes())
    skipped = []
    assert list(find_recordings(Path(), on_skip=skipped.append)) == recordings
    assert skipped == sorted([*others, Path("fifo"), Path("silent.dat")])
    assert all(len(load_audio(path)[0]) >= 2560 for path in recordings)


@pytest.mark.parametrize("block_bytes", [8, 640])
@pytest.mark.parametrize(
    ("name", "format_name"),
    [
        ("x.wav", "WAV"),
        ("x.flac", "FLAC"),
        ("x.opus", "Ogg"),
        ("x.m4a", "MP4"),
        ("x.webm", "Matroska"),
        ("x.aiff", "AIFF"),
        ("x.mp3", "ID3-tagged audio"),
        *[(f"x.{suffix}", "compressed audio") for suffix in ("mp2", "aac", "ac3", "ts")],
    ],
)
def test_encoded_file_is_not_read_as_raw_pcm(name, format_name, block_bytes):
    stream = io.BytesIO(encode_file(name, "-ar", 48000).read_bytes())
    with pytest.raises(SepcliError, match=f"expected raw PCM, got {format_name};"):
        next(read_raw_blocks(stream, block_bytes))


@pytest.mark.parametrize("block_bytes", [6, 640])
@pytest.mark.parametrize("prefix", [b"", b"\xff\xfb", b"\xff\xf1", b"\x0b\x77"])
def test_raw_pcm_that_starts_with_a_sync_word_is_read(prefix, block_bytes):
    data = prefix + soundfile.read(MIX, dtype="int16")[0].tobytes()
    blocks = list(read_raw_blocks(io.BytesIO(data), block_bytes))
    assert b"".join(blocks) == data and {len(block) for block in blocks[:-1]} == {block_bytes}


def test_stream_command_rejects_flac_before_any_output():
    result = run_cli("stream", "--rate", 16000, "-q", stdin=encode_file("x.flac").read_bytes(), status=1)
    assert result.stderr.startswith("sepcli: standard input: expected raw PCM, got FLAC")
    assert not result.stdout_bytes
