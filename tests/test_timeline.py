"""Decoded audio has the length and the offset of its source."""

import shutil
import struct
import subprocess
from pathlib import Path

import av
import numpy as np
import pytest
import scipy.signal
import soundfile
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from sepcli.audio import containers, wav
from sepcli.audio.read import load_audio, open_audio
from sepcli.dsp.blocks import pad_or_trim
from tests.encoders import (
    BLANK_VIDEO,
    MIX,
    MIX_LENGTH,
    decode_file_and_pipe,
    decode_recording,
    encode_file,
    write_bytes,
)
from tests.support import RATE, ROOT, compute_snr_db, read_audio, run_ffmpeg, write_audio

ALL_RATES, BROADCAST_RATES = (8000, 16000, 22050, 44100, 48000), (32000, 44100, 48000)
CODECS = {
    # Codec: (containers that store the exact length, sample rates, channel counts, minimum SNR in dB).
    "pcm_s16le": (("wav", "w64", "caf", "mka", "mov", "avi"), ALL_RATES, (1, 2, 3, 6, 8), 80),
    "pcm_s24be": (("aiff", "au", "caf", "mov"), ALL_RATES, (1, 2, 6), 80),
    "pcm_f64le": (("wav", "mka"), ALL_RATES, (1, 2, 6), 80),
    "pcm_s64le": (("wav",), ALL_RATES, (1, 2), 80),
    "flac": (("flac", "ogg", "mka", "mp4"), ALL_RATES, (1, 2, 6, 8), 80),
    "alac": (("m4a", "caf", "mka"), ALL_RATES, (1, 2), 80),
    "wavpack": (("wv", "mka"), ALL_RATES, (1, 2, 6, 8), 80),
    "aac": (("m4a", "mov", "3gp"), ALL_RATES, (1, 2, 6), 6),
    "libmp3lame": (("mp3", "mka"), ALL_RATES, (1, 2), 6),
    "libopus": (("opus", "webm"), (8000, 16000, 48000), (1, 2), 6),
    "libvorbis": (("ogg", "webm"), ALL_RATES, (1, 2), 6),
    "ac3": (("mka", "mp4"), BROADCAST_RATES, (1, 2), 6),
}


def measure_lag(samples, reference):
    return scipy.signal.correlate(samples, reference).argmax() - len(reference) + 1


def read_stored_length(path, codec, source_length, channel_count):
    """Return the sample count in the file, which ffmpeg makes differ from `source_length` in three cases."""
    if path.suffix == ".w64":  # the data size includes the padding to 8 bytes
        data = path.read_bytes()
        return (struct.unpack_from("<Q", data, data.index(b"data") + 16)[0] - 24) // (2 * channel_count)
    if path.suffix == ".mp3":  # the LAME tag declares up to 46 samples too many
        return soundfile.info(path).frames
    if codec == "ac3":  # the encoder does not flush its delay of 256 samples
        with av.open(path) as container:
            return min(source_length, 1536 * sum(packet.size > 0 for packet in container.demux()) - 256)
    return source_length


@settings(max_examples=150)
@given(st.data())
def test_decoded_length_and_offset_equal_the_source(draws):
    codec = draws.draw(st.sampled_from(list(CODECS)))
    *choices, min_snr_db = CODECS[codec]
    suffix, sample_rate, channel_count = (draws.draw(st.sampled_from(values)) for values in choices)
    length = draws.draw(st.integers(sample_rate // 4, 2 * sample_rate))
    speech = soxr.resample(read_audio(MIX)[RATE:], RATE, sample_rate)[:length]
    expected = np.outer(np.linspace(0.8, 0.3, channel_count), speech)
    source_path = write_audio("source.wav", expected, sample_rate, "PCM_16")
    expected = np.atleast_2d(read_audio(source_path).T)
    path = encode_file(f"x.{suffix}", "-c:a", codec, source=source_path)
    samples, source = decode_recording(path)
    stored_length = read_stored_length(path, codec, length, channel_count)
    assert -256 <= stored_length - length <= 46
    expected = pad_or_trim(expected, stored_length)
    if source.sample_rate != sample_rate:  # Opus in WebM is always decoded at 48 kHz
        assert (codec, source.sample_rate) == ("libopus", 48000)
        assert samples.shape[1] * sample_rate == length * source.sample_rate
        samples = soxr.resample(samples.T, source.sample_rate, sample_rate).T
    assert samples.shape == expected.shape and not source.warnings
    assert measure_lag(samples[0], expected[0]) == 0
    assert compute_snr_db(samples, expected) > min_snr_db


@pytest.mark.parametrize("has_video", [False, True])
@pytest.mark.parametrize("codec_delay_ns", [6_500_000, 2_166_667])
def test_webm_opus_has_no_offset(codec_delay_ns, has_video):
    """ffmpeg 5.1 stores the second, too short CodecDelay for 16 kHz input."""
    data = encode_file("x.webm", *(BLANK_VIDEO if has_video else ()), "-c:a", "libopus").read_bytes()
    element = b"\x56\xaa\x83"
    assert data.count(element + (6_500_000).to_bytes(3)) == 1
    data = data.replace(element + (6_500_000).to_bytes(3), element + codec_delay_ns.to_bytes(3))
    samples = decode_file_and_pipe(write_bytes("x.webm", data))
    # Beside video, the timestamps decide: the audio then starts 4 ms after the first image.
    expected_lag = 192 if has_video and codec_delay_ns != 6_500_000 else 0
    assert measure_lag(samples, soxr.resample(read_audio(MIX), RATE, 48000)) == pytest.approx(
        expected_lag, abs=expected_lag / 4
    )
    assert len(samples) == pytest.approx(3 * MIX_LENGTH + expected_lag, abs=expected_lag / 4)


def test_frames_without_timestamps_are_contiguous(monkeypatch):
    """The WMA Lossless decoder returns each packet's samples one packet late, with no timestamps."""
    decode_frames = containers.StreamDecoder.decode_frames

    def decode_like_wma_lossless(self):
        for frame in decode_frames(self):
            frame.dts, frame.pts = frame.pts + 1950, None
            yield frame

    monkeypatch.setattr(containers.StreamDecoder, "decode_frames", decode_like_wma_lossless)
    assert np.array_equal(load_audio(encode_file("x.asf", "-c:a", "pcm_s16le"))[0], read_audio(MIX))


def test_gap_and_late_start_become_silence():
    options = ("-af", "aselect='not(between(t,2,4))'", "-c:a", "pcm_s16le")
    run_ffmpeg(*BLANK_VIDEO, "-itsoffset", 1, "-i", MIX, *options, "x.mkv")
    samples = load_audio(Path("x.mkv"))[0]
    assert abs(len(samples) - MIX_LENGTH - RATE) < 50
    assert not samples[: RATE - 50].any() and not samples[40000:60000].any()
    assert np.array_equal(samples[-RATE:], read_audio(MIX)[-RATE:])


def test_transport_stream_with_late_video_keeps_all_audio(mixture):
    source = write_audio("x.wav", np.tile(mixture, 2))
    video = ["-itsoffset", 9, "-f", "lavfi", "-i", "color=s=64x64:d=1", "-fps_mode", "passthrough"]
    samples = load_audio(encode_file("x.ts", *video, "-c:v", "libx264", source=source))[0]
    assert 0 <= len(samples) - 2 * len(mixture) < 2000


@pytest.mark.parametrize(
    ("suffix", "container", "formats"),
    [
        ("ac3", "mkv", [(48000, 2), (48000, 6), (48000, 2)]),
        ("ac3", "ts", [(48000, 1), (48000, 6)]),
        ("mp3", None, [(44100, 1), (48000, 1)]),
        ("mp3", None, [(48000, 2), (32000, 1)]),
        ("aac", None, [(16000, 1), (44100, 2), (16000, 1)]),
        ("ts", None, [(48000, 2), (32000, 1)]),
    ],
)
def test_format_change_inside_a_stream_keeps_length_and_level(suffix, container, formats):
    parts = []
    for sample_rate, channel_count in formats:
        options = ["-ar", sample_rate, "-af", f"pan={channel_count}c|c0=c0"]
        options += ["-write_xing", 0, "-id3v2_version", 0] if suffix == "mp3" else []
        parts.append(encode_file(f"part.{suffix}", *options).read_bytes())
    path = write_bytes(f"joined.{suffix}", *parts)
    if container:
        path = encode_file(f"joined.{container}", "-c", "copy", source=path)
    sample_rate = 96000  # resolves the encoders' delays, which are not whole samples at RATE
    samples, expected = load_audio(path, sample_rate, channel=1)[0], load_audio(MIX, sample_rate)[0]
    assert 0 <= len(samples) / len(parts) - len(expected) < 0.13 * sample_rate  # encoder delay and padding
    for section in np.array_split(samples, len(parts)):
        excerpt = section[sample_rate : 4 * sample_rate]
        assert compute_snr_db(excerpt, expected[-measure_lag(excerpt, expected) :][: len(excerpt)]) > 10


CONCATENATED_ENCODINGS = {
    **dict.fromkeys(("wav", "flac", "aiff", "caf", "w64", "au", "ogg", "opus", "webm", "mp3"), ()),
    **dict.fromkeys(("m4a", "wma", "wv", "tta", "mka", "voc"), ()),
    "adpcm.wav": ("-c:a", "adpcm_ms"),
    "live.webm": ("-live", 1),
    "avi": ("-c:a", "pcm_s16le"),
    "flv": ("-c:a", "aac"),
}


@pytest.mark.parametrize("suffix", CONCATENATED_ENCODINGS)
def test_concatenated_files_are_all_decoded(suffix):
    paths = [encode_file(f"{n}.{suffix}", "-t", n, *CONCATENATED_ENCODINGS[suffix]) for n in (2, 1)]
    paths.append(paths[1])  # in Ogg, a copy repeats the serial number
    joined = write_bytes(f"joined.{suffix}", *(path.read_bytes() for path in paths))
    assert np.array_equal(decode_file_and_pipe(joined), np.hstack([load_audio(path)[0] for path in paths]))


@pytest.mark.parametrize("format", ["wav", "flac", "webm"])
def test_concatenated_files_of_unknown_length_are_all_decoded(format):
    data = run_ffmpeg("-i", MIX, "-f", format, "-")
    expected = np.tile(decode_recording(data)[0][0], 2)
    assert np.array_equal(decode_file_and_pipe(write_bytes("joined", data, data)), expected)


def test_concatenated_files_take_the_highest_rate_and_channel_count(voices):
    first = write_audio("first.wav", soxr.resample(voices[0], RATE, 8000), 8000)
    second = write_audio("second.flac", voices, subtype="PCM_24")
    samples, source = decode_recording(write_bytes("joined", first.read_bytes(), second.read_bytes()))
    assert (source.sample_rate, source.subtype, samples.shape) == (RATE, "PCM_24", (2, 2 * MIX_LENGTH))
    assert compute_snr_db(samples[1, :MIX_LENGTH], soxr.resample(read_audio(first), 8000, RATE)) > 60
    assert np.array_equal(samples[:, MIX_LENGTH:], read_audio(second).T)


@pytest.mark.parametrize(
    "size", [0, 32000, 168036, 168044, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF], ids=hex
)
def test_wav_with_wrong_data_size_is_read_to_the_end(size):
    data = MIX.read_bytes()
    path = write_bytes("x.wav", data[:40], struct.pack("<I", size), data[44:])
    assert np.array_equal(decode_file_and_pipe(path), read_audio(MIX))


@pytest.mark.parametrize("pause_length", [0, 8000, 300000])
@pytest.mark.parametrize("format", ["WAV", "RF64", "AIFF", "CAF", "W64", "AU", "NIST"])
def test_audio_after_a_stale_header_is_read(format, pause_length):
    speech = read_audio(MIX)
    expected = np.concatenate([speech[: 2 * RATE], np.zeros(pause_length), speech[2 * RATE :]])
    stale, complete = (
        write_audio("x", samples, subtype="PCM_16", format=format).read_bytes()
        for samples in (expected[: 2 * RATE], expected)
    )
    assert np.array_equal(decode_file_and_pipe(write_bytes("x", stale, complete[len(stale) :])), expected)


def test_audio_after_a_stale_flac_header_is_read():
    data = bytearray(encode_file("x.flac").read_bytes())
    data[22:26] = (2 * RATE).to_bytes(4)
    assert np.array_equal(decode_file_and_pipe(write_bytes("x.flac", data)), read_audio(MIX))


LIST_CHUNK = b"LIST" + struct.pack("<I", 2001) + b"x" * 2001 + b"\0"


@pytest.mark.parametrize(
    "trailer",
    [LIST_CHUNK, 2 * LIST_CHUNK + b"TAG" + b"x" * 125, b"ID3" + b"\3" * 5000, bytes(4096), b"\r\n"],
    ids=["chunk", "chunks and ID3v1", "ID3v2", "zeros", "newline"],
)
def test_metadata_after_wav_audio_is_not_decoded(trailer):
    assert np.array_equal(
        decode_file_and_pipe(write_bytes("x.wav", MIX.read_bytes(), trailer)), read_audio(MIX)
    )


@pytest.mark.parametrize("tag", [b"TAG" + b"x" * 125, b"ID3\3\0\0\0\0\0\x64" + bytes(100)], ids=["v1", "v2"])
@pytest.mark.parametrize("suffix", ["aiff", "caf", "flac", "m4a", "mp3", "ogg", "webm", "wma", "wv"])
def test_appended_id3_tag_is_ignored(suffix, tag):
    path = encode_file(f"x.{suffix}")
    assert np.array_equal(decode_file_and_pipe(write_bytes("y", path.read_bytes(), tag)), load_audio(path)[0])


def test_unidentified_bytes_after_metadata_give_a_warning():
    path = write_bytes("x.wav", MIX.read_bytes(), LIST_CHUNK, b"\x81" * 5000)
    for samples, source in map(decode_recording, (path, path.read_bytes())):
        assert np.array_equal(samples[0], read_audio(MIX))
        assert source.warnings == ["5000 unidentified bytes after the last metadata chunk were not decoded"]


def test_wav_larger_than_4_gib_has_its_true_duration():
    header = next(wav.encode_float_stream(iter([np.zeros((2, 1))]), RATE))
    with open("x.wav", "wb") as file:
        file.write(header)
        file.truncate(len(header) + 40000 * RATE * 8)  # sparse
    with open_audio(Path("x.wav")) as source:
        assert source.duration_seconds == 40000


@pytest.mark.skipif(not shutil.which("sox"), reason="needs sox")
def test_documented_sox_pipeline_ignores_the_declared_length():
    """sox stops at the declared size, 4 GiB for `-o -`; a smaller declared size shows the same effect."""
    (command,) = [
        line.rpartition("|")[2]
        for line in (ROOT / "docs/usage.md").read_text().splitlines()
        if "| sox" in line
    ]
    samples = np.stack([read_audio(MIX)] * 2)
    header, data = wav.encode_float_stream(iter([samples]), RATE)
    subprocess.run(command.split(), input=header[:-4] + struct.pack("<I", 8000) + data, check=True)
    assert np.allclose(read_audio("second.wav"), samples[1], atol=1e-6)
