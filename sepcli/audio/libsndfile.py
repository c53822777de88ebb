"""Decode with libsndfile, which needs no other library."""

import os
from typing import BinaryIO

import soundfile

from sepcli.audio import wav
from sepcli.audio.parts import Part
from sepcli.audio.source import BLOCK_SAMPLES, AudioSource
from sepcli.dsp.blocks import Blocks
from sepcli.errors import SepcliError

FORMATS = ("WAV", "W64", "AIFF", "SVX", "CAF", "AU", "SPHERE", "FLAC", "Ogg")
"""MP3 is absent, because libsndfile stops at a length that is only an estimate."""
UNKNOWN_LENGTH = 1 << 62


def open_sound_file(file: BinaryIO) -> soundfile.SoundFile:
    """Pass libsndfile a duplicate descriptor, so that the file name has no effect."""
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    return soundfile.SoundFile(os.dup(file.fileno()))


def open_with_libsndfile(part: Part) -> AudioSource | None:
    """Return None if libsndfile cannot decode all of `part`."""
    if part.extent.format not in FORMATS or part.extent.is_multiplexed:
        return None
    try:
        if part.extent.patches and (source := _open_unsized_wav(part)):
            return source
        with part.open() as file, open_sound_file(file) as sound_file:
            if not 0 < sound_file.frames < UNKNOWN_LENGTH or sound_file.subtype.startswith("MPEG"):
                return None
            duration = sound_file.frames / sound_file.samplerate
            return AudioSource(
                sound_file.samplerate,
                sound_file.channels,
                lambda: _decode_part(part),
                duration,
                sound_file.subtype,
            )
    except soundfile.LibsndfileError:
        return None


def _open_unsized_wav(part: Part) -> AudioSource | None:
    """Read an uncompressed WAV to the end of `part`, which may exceed the header's limit of 4 GiB."""
    with part.open_file() as file:
        file.seek(part.extent.start)
        if not wav.is_wav(file.read(wav.RIFF_HEADER_BYTES)):
            return None
        header = wav.read_header(file)
    if not header.is_uncompressed:
        return None
    frame_count = (part.extent.end - part.extent.start - header.data_offset) // header.frame_bytes
    return AudioSource(
        header.sample_rate,
        header.channel_count,
        lambda: wav.decode_payload(part.read_bytes(header.data_offset), header),
        frame_count / header.sample_rate,
        header.get_subtype(),
    )


def _decode_part(part: Part) -> Blocks:
    with part.open() as file, open_sound_file(file) as sound_file:
        decoded_count, cause = 0, ""
        try:
            while (remaining := sound_file.frames - decoded_count) and len(
                block := sound_file.read(min(BLOCK_SAMPLES, remaining), "float32", always_2d=True)
            ):
                decoded_count += len(block)
                yield block.T
        except soundfile.LibsndfileError as error:
            cause = f" ({error.error_string})"
        if decoded_count < sound_file.frames:
            raise SepcliError(
                f"truncated or damaged file: the header declares {sound_file.frames} samples, "
                f"decoded {decoded_count}{cause}"
            )
