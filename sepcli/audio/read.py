"""Open a recording, choosing the decoder by the file's content."""

import io
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, cast

import numpy as np
import soundfile
import soxr

from sepcli.audio import wav
from sepcli.audio.channels import downmix_to_mono
from sepcli.audio.chunks import READ_BYTES
from sepcli.audio.concatenate import concatenate_sources, convert_source
from sepcli.audio.framing import describe_ignored_bytes
from sepcli.audio.libsndfile import open_with_libsndfile
from sepcli.audio.parts import Part, split_file, split_into_parts
from sepcli.audio.probe import is_recording_head
from sepcli.audio.source import AudioSource
from sepcli.dsp.blocks import Blocks
from sepcli.errors import SepcliError, prefix_errors


@contextmanager
def open_audio(recording: Path | io.BufferedIOBase) -> Iterator[AudioSource]:
    """Open a file or a pipe. A piped uncompressed WAV is decoded as it arrives, other formats at EOF."""
    try:
        if isinstance(recording, Path) and recording.is_file():
            yield _open_parts(split_file(recording))
        elif isinstance(recording, Path):
            with recording.open("rb") as pipe, _open_pipe(pipe) as source:
                yield source
        else:
            with _open_pipe(cast(io.BufferedReader, recording)) as source:
                yield source
    except soundfile.LibsndfileError as error:
        raise SepcliError(f"truncated or damaged file: {error.error_string}") from error


def load_audio(
    path: Path, sample_rate: int | None = None, channel: int | None = None
) -> tuple[np.ndarray, int]:
    """Return a whole recording as mono float32 and its sample rate, resampled if `sample_rate` is given."""
    with prefix_errors(path), open_audio(path) as source:
        samples = np.concatenate(list(downmix_to_mono(source, channel)))
    if sample_rate is None or sample_rate == source.sample_rate:
        return samples, source.sample_rate
    return soxr.resample(samples, source.sample_rate, sample_rate), sample_rate


def _open_parts(parts: list[Part]) -> AudioSource:
    return concatenate_sources([_open_part(part) for part in parts])


def _open_part(part: Part) -> AudioSource:
    if (source := open_with_libsndfile(part)) is None:
        from sepcli.audio.pyav import open_with_pyav  # training runs on hosts without PyAV

        source = open_with_pyav(part)
    source.add_warnings(part.extent.warnings)
    return source


@contextmanager
def _open_pipe(pipe: io.BufferedReader) -> Iterator[AudioSource]:
    if wav.is_wav(head := pipe.read(wav.RIFF_HEADER_BYTES)):
        header = wav.read_header(pipe)
        if header.is_uncompressed:
            yield _open_piped_wav(pipe, header)
            return
        head = header.encode()
    with _open_spooled(head, pipe) as source:
        yield source


def _open_piped_wav(pipe: io.BufferedReader, header: wav.WavHeader) -> AudioSource:
    def decode_blocks() -> Blocks:
        payload = wav.PipedPayload(pipe, header)
        yield from wav.decode_payload(iter(payload), header)
        if is_recording_head(payload.remainder):
            with _open_spooled(payload.remainder, pipe) as next_source:
                yield from convert_source(next_source, header.sample_rate, header.channel_count)
                source.add_warnings(next_source.warnings)
        elif payload.remainder:
            unread_count = sum(map(len, iter(lambda: pipe.read(READ_BYTES), b"")))
            source.add_warnings([describe_ignored_bytes(len(payload.remainder) + unread_count)])

    source = AudioSource(
        header.sample_rate,
        header.channel_count,
        decode_blocks,
        subtype=header.get_subtype(),
        is_seekable=False,
    )
    return source


@contextmanager
def _open_spooled(head: bytes, pipe: BinaryIO) -> Iterator[AudioSource]:
    """Copy `head` and the rest of `pipe` to an unnamed file, which is freed even after SIGKILL."""
    with tempfile.TemporaryFile() as copy:
        copy.write(head)
        shutil.copyfileobj(pipe, copy)
        copy.flush()
        yield _open_parts(split_into_parts(lambda: io.FileIO(os.dup(copy.fileno()))))
