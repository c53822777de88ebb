"""Files that continue in another container, codec or elementary stream, and truncated MPEG streams."""

from functools import cache

import numpy as np
import pytest

from sepcli import SepcliError
from sepcli.audio.parts import split_file
from sepcli.audio.read import load_audio
from tests.encoders import BLANK_VIDEO, decode_file_and_pipe, decode_recording, encode_file, write_bytes

ENCODINGS = {
    "aac.ts": ("-c:a", "aac"),
    "ac3.ts": ("-c:a", "ac3"),
    "pid.ts": ("-mpegts_start_pid", 0x200),
    "video.ts": BLANK_VIDEO,
    "program.ts": (*BLANK_VIDEO, "-mpegts_start_pid", 0x200, "-mpegts_service_id", 7),
    "second-stream.ts": ("-map", 0, "-map", 0),
    "aac.m2ts": ("-c:a", "aac"),
    "ac3.m2ts": ("-c:a", "ac3"),
    "ac3.vob": ("-c:a", "ac3"),
    "ac3.mpg": ("-c:a", "ac3"),
    "untagged.mp3": ("-write_xing", 0, "-id3v2_version", 0),
    "x.flv": ("-c:a", "aac"),
}


@cache
def encode_bytes(name):
    return encode_file(name, *ENCODINGS.get(name, ()), "-ar", 48000).read_bytes()


def join_files(names):
    return write_bytes("joined", *map(encode_bytes, names.split()))


@pytest.mark.parametrize(
    "names",
    [
        "x.ts aac.ts ac3.ts",
        "x.ts pid.ts x.ts",
        "x.ts video.ts program.ts",
        "ac3.m2ts x.m2ts x.ts",
        "x.mpg ac3.vob x.vob",
        "x.mpg ac3.mpg",
        "x.ts x.mpg x.ts x.wav",
        "x.wav x.mp3 x.aac",
        "x.wav x.ts",
        "x.flac x.m4a untagged.mp3 x.wav",
        "x.flac x.mp3",
        "x.ogg x.mp3",
        "x.flv x.ts",
    ],
)
def test_joined_file_equals_its_parts(names):
    expected = np.hstack([decode_recording(encode_bytes(name))[0][0] for name in names.split()])
    assert np.array_equal(decode_file_and_pipe(join_files(names)), expected)


@pytest.mark.parametrize("names", ["x.ts x.ts", "x.ts second-stream.ts", "x.vob x.vob"])
def test_mpeg_stream_that_keeps_its_first_audio_stream_is_not_split(names):
    assert len(split_file(join_files(names))) == 1


def test_transport_stream_after_an_incomplete_packet_is_read():
    first, second = encode_bytes("x.ts")[:30001], encode_bytes("aac.ts")
    expected = decode_recording(second)[0]
    samples = decode_recording(first + second)[0]
    assert np.array_equal(samples[:, -expected.shape[1] :], expected)


@pytest.mark.parametrize(
    ("names", "codecs"),
    [
        ("untagged.mp3 x.aac", "mp3, found aac"),
        ("x.ac3 untagged.mp3", "ac3, found mp3"),
        ("x.m2ts aac.m2ts", "mp2, found aac"),
    ],
)
def test_undeclared_codec_change_fails_with_both_codecs(names, codecs):
    with pytest.raises(SepcliError, match=f"codec changes inside the stream: expected only {codecs}"):
        load_audio(join_files(names))


@pytest.mark.parametrize("name", ["x.mpg", "ac3.vob", "video.ts", "ac3.m2ts"])
def test_truncated_mpeg_stream_gives_a_warning(name):
    complete, source = decode_recording(data := encode_bytes(name))
    assert not source.warnings
    samples, source = decode_recording(data[: len(data) // 2 + 50])
    assert source.warnings[0].startswith("truncated file")
    assert samples.shape[1] == pytest.approx(complete.shape[1] / 2, rel=0.2)


def test_transport_stream_is_read_past_a_run_of_zeros():
    data, zeros = encode_bytes("x.ts"), bytes(188 * 1000)
    expected = decode_recording(data)[0]
    assert np.array_equal(decode_recording(data + zeros)[0], expected)
    samples, source = decode_recording(data[: 188 * 500] + zeros + data[188 * 500 :])
    # The demuxer drops the rest of the interrupted PES packet.
    assert np.allclose(samples[:, -48000:], expected[:, -48000:], atol=1e-4)
    assert 0 <= expected.size - samples.size < 4800 and "packets are damaged" in source.warnings[0]
