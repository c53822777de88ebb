"""Encoded test files, including those that ffmpeg cannot write, and ways to decode them."""

import io
import struct
from pathlib import Path

import numpy as np

from sepcli.audio.crc import compute_crc
from sepcli.audio.read import open_audio
from tests.support import EXAMPLE, RATE, run_ffmpeg

MIX = EXAMPLE / "mix.wav"
MIX_LENGTH = 84000
BLANK_VIDEO = ("-f", "lavfi", "-i", "color=s=32x32:d=6")


def encode_file(name, *options, source=MIX):
    run_ffmpeg("-i", source, *options, f"file:{name}")
    return Path(name)


def write_bytes(name, *parts):
    Path(name).write_bytes(b"".join(parts))
    return Path(name)


def decode_recording(recording):
    """Return the (channels, samples) array and the source of a path, or of bytes read as a pipe."""
    if isinstance(recording, bytes):
        recording = io.BufferedReader(io.BytesIO(recording))
    with open_audio(recording) as source:
        return np.hstack(list(source.read_blocks())), source


def decode_file_and_pipe(path):
    """Return the first channel, after checking that a pipe gives the same and that neither warns."""
    (samples, source), (piped_samples, piped_source) = map(decode_recording, (path, path.read_bytes()))
    assert np.array_equal(samples, piped_samples)
    assert source.warnings == piped_source.warnings == []
    return samples[0]


def clear_ogg_end_flag(data):
    data = bytearray(data)
    page = data.rfind(b"OggS")
    data[page + 5] &= ~4
    data[page + 22 : page + 26] = bytes(4)
    data[page + 22 : page + 26] = struct.pack("<I", compute_crc(data[page:], 0x104C11DB7))
    return bytes(data)


def encode_shorten_sphere(samples, coding="pcm"):
    """Return int16 `samples`, a multiple of 256, as a SPHERE file in the style of WSJ0's `.wv1`."""

    def encode_rice(value, bit_count):
        return "0" * (value >> bit_count) + f"{value & (1 << bit_count) - 1 | 1 << bit_count:b}"

    def encode_header_field(value):
        return encode_rice(value.bit_length(), 2) + encode_rice(value, value.bit_length())

    # Signed 16-bit little-endian, 1 channel, blocks of 256, no LPC, no running mean, no skipped bytes.
    codes = [encode_header_field(value) for value in (5, 1, 256, 0, 0, 0)]
    for block in samples.reshape(-1, 256).tolist():
        codes += [encode_rice(0, 2), encode_rice(12, 3)]  # no prediction; residuals of 12 + 1 bits
        codes += [encode_rice(2 * value if value >= 0 else ~(2 * value), 13) for value in block]
    bits = "".join(codes) + encode_rice(4, 2)  # the end of the stream
    bits += "0" * (-len(bits) % 32)
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\nsample_rate -i {RATE}\n"
        f"sample_n_bytes -i 2\nsample_byte_format -s2 01\n"
        f"sample_coding -s26 {coding},embedded-shorten-v2.00\nend_head\n"
    )
    return header.encode().ljust(1024) + b"ajkg\2" + int(bits, 2).to_bytes(len(bits) // 8)
