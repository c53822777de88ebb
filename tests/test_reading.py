"""Decoding of complete, truncated and invalid files in each format."""

import io
import os
import struct
import subprocess
import sys
import tempfile
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from sepcli import SepcliError
from sepcli.audio.read import load_audio, open_audio
from tests.encoders import (
    BLANK_VIDEO,
    MIX,
    MIX_LENGTH,
    clear_ogg_end_flag,
    decode_file_and_pipe,
    decode_recording,
    encode_file,
    encode_shorten_sphere,
    write_bytes,
)
from tests.support import (
    COMMAND,
    RATE,
    ROOT,
    compute_snr_db,
    list_files,
    read_audio,
    run_cli,
    run_cli_json,
    run_ffmpeg,
    write_audio,
)

LIBSNDFILE_ENCODINGS = [
    *[("WAV", subtype, 90) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
    *[("WAV", subtype, 15) for subtype in ("PCM_U8", "ULAW", "ALAW", "IMA_ADPCM", "MS_ADPCM")],
    *[(format, "PCM_24", 90) for format in ("WAVEX", "RF64", "W64", "FLAC", "AIFF", "CAF", "AU")],
    ("WAV", "GSM610", 6),  # the codec itself reaches only 7 dB on this clip
    ("SVX", "PCM_16", 90),
    ("NIST", "PCM_16", 90),
    ("NIST", "ULAW", 30),
    ("OGG", "VORBIS", 15),
    ("OGG", "OPUS", 12),
]
PYAV_ENCODINGS = {
    "x.mp3": ("-b:a", "64k"),
    "x.m4a": ("-b:a", "64k", "-movflags", "faststart"),
    "late-index.m4a": ("-b:a", "64k"),
    "alac.m4a": ("-c:a", "alac"),
    "x.mp4": (*BLANK_VIDEO, "-b:a", "64k", "-movflags", "faststart"),
    "x.mkv": (*BLANK_VIDEO, "-c:a", "flac"),
    "live.mkv": ("-c:a", "flac", "-live", 1),
    "x.wv": (),
    "x.tta": (),
}
WIENER = ("--model", "wiener")


def assert_truncation_is_rejected(path):
    path.write_bytes(data := path.read_bytes()[: path.stat().st_size * 2 // 3])
    for recording in (path, data):
        with pytest.raises(SepcliError, match=r"truncated.*(found|decoded) \d+"):
            decode_recording(recording)


@pytest.mark.parametrize(("format", "subtype", "min_snr_db"), LIBSNDFILE_ENCODINGS)
def test_libsndfile_encoding_is_decoded_unless_truncated(format, subtype, min_snr_db):
    path = write_audio("x.raw", read_audio(MIX), subtype=subtype, format=format)
    assert compute_snr_db(decode_file_and_pipe(path)[:MIX_LENGTH], read_audio(MIX)) > min_snr_db
    assert_truncation_is_rejected(path)


@pytest.mark.parametrize("name", PYAV_ENCODINGS)
def test_container_is_decoded_unless_truncated(name, monkeypatch):
    path = encode_file(name, *PYAV_ENCODINGS[name])
    monkeypatch.setenv("PATH", "")
    assert compute_snr_db(decode_file_and_pipe(path), read_audio(MIX)) > 15
    assert_truncation_is_rejected(path)


def test_mp3_without_declared_length_is_read_to_the_end():
    source = write_audio("x.wav", np.concatenate([read_audio(MIX), np.zeros(10 * RATE)]))
    path = encode_file("x.mp3", "-q:a", 0, "-write_xing", 0, source=source)
    assert 0 <= len(load_audio(path)[0]) - MIX_LENGTH - 10 * RATE < 2400


@pytest.mark.parametrize("codec", ["libopus", "libvorbis", "flac"])
def test_ogg_without_end_flag_is_read(codec):
    complete = encode_file("complete.ogg", "-c:a", codec)
    samples = decode_file_and_pipe(write_bytes("android.ogg", clear_ogg_end_flag(complete.read_bytes())))
    assert np.array_equal(samples[:MIX_LENGTH], load_audio(complete)[0]) and len(samples) < MIX_LENGTH + 1024


@pytest.mark.parametrize("suffix", [".wav", ".mp3", ".m4a"])
def test_file_name_need_not_be_utf8(suffix):
    path = encode_file(f"x{suffix}")
    expected = load_audio(path)[0]
    for name in (b"caf\xe9" + suffix.encode(), b"x.\xe9", b"http:x" + suffix.encode()):
        path = path.rename(os.fsdecode(name))
        assert np.array_equal(load_audio(path)[0], expected)


@pytest.mark.parametrize("suffix", [".mp3", ".m4a", ".mka"])
def test_tags_and_names_do_not_affect_decoding(suffix):
    tags = ["-metadata", "title=[error] partial file", "-metadata", "comment=Episode 12\nDuration: 00:42:10"]
    tags += ["-metadata", os.fsdecode(b"artist=Ren\xe9")]
    tagged = encode_file(f"Truncated partial file{suffix}", *tags)
    assert np.array_equal(decode_file_and_pipe(tagged), load_audio(encode_file(f"x{suffix}"))[0])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *[(format, ()) for format in ("caf", "aiff", "w64", "au", "flac")],
        ("wav", ("-c:a", "adpcm_ms")),
        ("wav", ("-c:a", "adpcm_ms", "-ar", 96000)),  # WAVE_FORMAT_EXTENSIBLE
        ("wav", ("-c:a", "adpcm_ima_wav", "-ar", 96000)),
    ],
)
def test_file_written_to_a_pipe_equals_the_seekable_one(format, options):
    path = write_bytes("piped", run_ffmpeg("-i", MIX, *options, "-f", format, "-"))
    expected, sample_rate = load_audio(encode_file(f"x.{format}", *options))
    assert np.array_equal(decode_file_and_pipe(path)[: len(expected)], expected)
    assert len(expected) / sample_rate == pytest.approx(MIX_LENGTH / RATE, abs=0.1)


@pytest.mark.parametrize(
    ("codec", "subtype"),
    [
        (["pcm_s16le"], "PCM_16"),
        (["pcm_s24le"], "PCM_24"),
        (["pcm_s32le"], "PCM_32"),
        (["pcm_f32le"], "FLOAT"),
        (["pcm_f64le"], "DOUBLE"),
        (["flac", "-sample_fmt", "s32"], "PCM_24"),
        (["alac", "-sample_fmt", "s32p"], "PCM_24"),
        (["aac"], "PCM_16"),
    ],
)
def test_output_keeps_the_bit_depth_of_matroska_input(codec, subtype):
    (record,) = run_cli_json("denoise", encode_file("x.mka", "-t", 1, "-c:a", *codec), *WIENER)
    assert soundfile.info(record["outputs"][0]).subtype == subtype


def test_shorten_sphere_is_decoded_or_rejected_with_the_conversion_command():
    samples = soundfile.read(MIX, dtype="int16")[0][: 64 * 256]
    path = write_bytes("x.wv1", encode_shorten_sphere(samples))
    assert np.array_equal(decode_file_and_pipe(path) * 32768, samples)
    with pytest.raises(SepcliError, match=r"x.sph: .*'ulaw,embedded-shorten-v2.00'.*sph2pipe -p -f wav"):
        load_audio(write_bytes("x.sph", encode_shorten_sphere(samples, "ulaw")))


def test_second_audio_stream_and_truncated_avi_give_warnings():
    two_streams = encode_file("two.mkv", "-i", MIX, "-map", 0, "-map", 1, "-c:a", "flac")
    samples, source = decode_recording(two_streams)
    assert np.array_equal(samples[0], read_audio(MIX))
    assert source.warnings == ["the file has 2 audio streams, and only the first was read"]
    data = encode_file("x.avi", "-c:a", "pcm_s16le").read_bytes()
    (record,) = run_cli_json("denoise", write_bytes("x.avi", data[:90001]), *WIENER)
    assert f"the header declares {len(data)} bytes, found 90001" in record["warnings"][0]
    assert 40000 < len(read_audio(record["outputs"][0])) < 45000


def test_damaged_packet_becomes_silence_of_the_same_length():
    data = bytearray(encode_file("x.m4a", "-c:a", "alac").read_bytes())
    data[(start := data.index(b"mdat") + 4) + 20000 : start + 30000] = bytes([255]) * 10000
    samples, source = decode_recording(write_bytes("x.m4a", data))
    assert samples.shape == (1, MIX_LENGTH) and np.array_equal(samples[0, -RATE:], read_audio(MIX)[-RATE:])
    assert "audio packets are damaged" in source.warnings[0]


@pytest.mark.parametrize(("name", "seconds"), [("x.webm", 5.25), ("x.webm", 4), ("x.wma", 5.25)])
def test_damage_that_the_demuxer_skips_gives_a_warning(name, seconds):
    data = bytearray(encode_file(name, "-t", seconds, "-ar", 48000).read_bytes())
    data[len(data) // 2 : len(data) // 2 + 7000] = bytes(7000)
    assert "s that have no audio packets" in decode_recording(write_bytes(name, data))[1].warnings[0]


def test_decoder_failure_does_not_abort_the_batch():
    data = encode_file("good.m4a").read_bytes()
    start, end = data.index(b"mdat") + 4, data.index(b"moov") - 4
    write_bytes("bad.m4a", data[:start], bytes([255]) * (end - start), data[end:])
    bad, good = run_cli_json("denoise", "bad.m4a", "good.m4a", *WIENER, status=1)
    assert bad["error"].startswith("bad.m4a: no audio samples")
    assert len(read_audio(good["outputs"][0])) == MIX_LENGTH


def test_unread_source_leaves_no_open_descriptor():
    path = encode_file("x.mp3")
    descriptor_count = len(os.listdir("/dev/fd"))
    with open_audio(path) as source:
        assert source.duration_seconds == pytest.approx(5.3, abs=0.1)
    assert len(os.listdir("/dev/fd")) <= descriptor_count


def test_piped_input_has_no_name_in_the_temporary_directory(monkeypatch, tmp_path):
    (directory := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(directory))
    with open_audio(io.BytesIO(encode_file("x.flac").read_bytes() * 2)) as source:
        blocks = source.read_blocks()
        first_block = next(blocks)
        assert list(directory.iterdir()) == []
        assert np.array_equal(np.hstack([first_block, *blocks])[0], np.tile(read_audio(MIX), 2))


def test_peak_memory_is_independent_of_duration():
    peaks = []
    for loop_count in (3, 60):
        run_ffmpeg(
            "-stream_loop", loop_count, "-i", encode_file("x.mka", "-c:a", "flac"), "-c", "copy", "y.mka"
        )
        with open_audio(Path("y.mka")) as source:
            tracemalloc.start()
            assert sum(block.size for block in source.read_blocks()) == (loop_count + 1) * MIX_LENGTH
            peaks.append(tracemalloc.get_traced_memory()[1])
            tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_libsndfile_formats_are_read_without_pyav():
    for name in ("in/x.wav", "in/x.flac", "in/x.opus"):
        Path("in").mkdir(exist_ok=True)
        encode_file(name)
    Path("in/notes.txt").write_text("transcript\n")
    script = (
        "import pathlib, sys; sys.modules['av'] = None\n"
        "import sepcli.video.faces\n"
        "from sepcli.audio.find import find_recordings\n"
        "from sepcli.audio.read import load_audio\n"
        "print([len(load_audio(path)[0]) for path in find_recordings(pathlib.Path('in'))])"
    )
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output == f"{[MIX_LENGTH] * 3}\n"


@pytest.mark.parametrize("name", ["x.flac", "x.mp3"])
def test_failure_during_resampling_prints_one_line(name):
    run_ffmpeg("-stream_loop", 3, "-i", MIX, "-ar", 44100, name)
    data = Path(name).read_bytes()
    result = subprocess.run(
        [*COMMAND, "separate", write_bytes(name, data[: len(data) * 3 // 4])], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith(f"sepcli: {name}: truncated") and result.stderr.count("\n") == 1


def patch_header(offset, struct_format, value):
    data = bytearray(MIX.read_bytes())
    struct.pack_into(struct_format, data, offset, value)
    return data


INVALID_INPUTS = {
    "No such file": lambda path: None,
    "empty file": lambda path: path.write_bytes(b""),
    "unsupported format": lambda path: path.write_text("minutes of the meeting\n" * 50),
    "no audio samples": lambda path: write_audio(path, np.zeros(0)),
    "got NaN": lambda path: write_audio(path, np.array([0, np.nan, 0]), subtype="FLOAT"),
    "no audio stream": lambda path: run_ffmpeg(*BLANK_VIDEO, "-f", "mp4", path),
    "truncated WAV header": lambda path: path.write_bytes(MIX.read_bytes()[:30]),
    "declares 168000 bytes of audio, found 167998": lambda path: path.write_bytes(MIX.read_bytes()[:-2]),
    "got 1 Hz": lambda path: path.write_bytes(patch_header(24, "<I", 1)),
    "got 2000000000 Hz": lambda path: path.write_bytes(patch_header(24, "<I", 2_000_000_000)),
    "got 60000 channels": lambda path: path.write_bytes(patch_header(22, "<H", 60000)),
}


@pytest.mark.parametrize("cause", INVALID_INPUTS)
def test_invalid_input_gets_one_line_with_the_cause(cause):
    INVALID_INPUTS[cause](Path("x.wav"))
    result = run_cli("separate", "x.wav", status=1)
    assert cause in result.stderr and "x.wav" in result.stderr and result.stderr.count("\n") == 1
    assert not result.stdout and not list_files()


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile secret.mp3\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\nsecret.mp3\n#EXT-X-ENDLIST\n",
    ],
)
@pytest.mark.parametrize("name", ["list.m3u8", "list.mp3"])
def test_playlist_does_not_open_another_file(playlist, name):
    encode_file("secret.mp3")
    with pytest.raises(SepcliError, match="unsupported format"):
        load_audio(write_bytes(name, playlist.encode()))


@pytest.fixture(scope="module")
def short_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("short")
    suffixes = ("wav", "flac", "aiff", "caf", "w64", "au", "ogg", "mp3", "m4a", "mka", "wma", "avi")
    return [encode_file(directory / f"x.{suffix}", "-t", 0.2).read_bytes() for suffix in suffixes]


@settings(max_examples=400)
@given(st.data(), st.lists(st.tuples(st.integers(0, 120), st.integers(0, 255)), max_size=4), st.booleans())
def test_damaged_header_gives_samples_or_a_one_line_error(short_files, draws, mutations, is_truncated):
    data = bytearray(short_files[draws.draw(st.integers(0, len(short_files) - 1))])
    for offset, value in mutations:
        data[offset] = value
    size = draws.draw(st.integers(0, 120)) if is_truncated else len(data)
    try:
        assert np.isfinite(load_audio(write_bytes("x", data[:size]))[0]).all()
    except SepcliError as error:
        assert str(error).startswith("x: ") and "\n" not in str(error)
