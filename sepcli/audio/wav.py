"""Read and write WAV as a stream, where libsndfile would need to seek or would trust a wrong length."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np
import soundfile

from sepcli.audio.chunks import (
    READ_BYTES,
    RIFF_LAYOUT,
    check_data_size,
    is_placeholder_size,
    read_chunk_headers,
    read_trailer,
)
from sepcli.audio.signatures import SIGNATURES
from sepcli.audio.source import check_limits
from sepcli.dsp.blocks import Blocks
from sepcli.errors import SepcliError

UNKNOWN_SIZE = 0xFFFFFFFF
MAX_HEADER_BYTES = 64 << 20
RIFF_HEADER_BYTES = 12
EXTENSIBLE_TAG = 0xFFFE
UNCOMPRESSED_TAGS = (1, 3, 6, 7)
"""PCM, float, A-law and mu-law."""


@dataclass(frozen=True)
class WavHeader:
    format_chunk: bytes
    sample_rate: int
    channel_count: int
    frame_bytes: int
    data_offset: int
    data_size: int | None
    """None if the header holds a placeholder, as pipes and interrupted recorders write."""

    @property
    def is_uncompressed(self) -> bool:
        """Whether each frame can be decoded independently."""
        tag = int.from_bytes(self.format_chunk[:2], "little")
        if tag == EXTENSIBLE_TAG:
            tag = int.from_bytes(self.format_chunk[24:26], "little")
        return tag in UNCOMPRESSED_TAGS

    def get_subtype(self) -> str:
        return soundfile.info(self.wrap_data(bytes(self.frame_bytes))).subtype

    def wrap_data(self, data: bytes) -> io.BytesIO:
        return io.BytesIO(_encode_header(self.format_chunk, len(data)) + data)

    def encode(self) -> bytes:
        return _encode_header(self.format_chunk, min(self.data_size or UNKNOWN_SIZE, UNKNOWN_SIZE))


def is_wav(head: bytes) -> bool:
    """Whether `head` starts a little-endian WAV file."""
    return bool(SIGNATURES["WAV"].match(head)) and not head.startswith(b"RIFX")


def read_header(stream: BinaryIO) -> WavHeader:
    """Read from offset `RIFF_HEADER_BYTES` up to the first sample."""
    chunks: dict[bytes, bytes] = {}
    offset = RIFF_HEADER_BYTES
    for chunk_id, size in read_chunk_headers(stream, RIFF_LAYOUT):
        offset += RIFF_LAYOUT.header_bytes
        if chunk_id == b"data" and len(format_chunk := chunks.get(b"fmt ", b"")) >= 16:
            _, channel_count, sample_rate, _, frame_bytes = struct.unpack_from("<HHIIH", format_chunk)
            check_limits(sample_rate, channel_count)
            if size == UNKNOWN_SIZE and len(chunks.get(b"ds64", b"")) >= 16:
                size = struct.unpack_from("<Q", chunks[b"ds64"], 8)[0]
            data_size = None if is_placeholder_size(size) else size
            return WavHeader(format_chunk, sample_rate, channel_count, max(frame_bytes, 1), offset, data_size)
        if (offset := offset + size + size % 2) > MAX_HEADER_BYTES:
            break
        chunks[chunk_id] = stream.read(size + size % 2)
    raise SepcliError("damaged or truncated WAV header: expected a fmt chunk followed by a data chunk")


def decode_payload(payload: Iterator[bytes], header: WavHeader) -> Blocks:
    """Decode the bytes of an uncompressed data chunk, split at arbitrary offsets."""
    pending = b""
    for data in payload:
        pending += data
        if size := len(pending) - len(pending) % header.frame_bytes:
            yield soundfile.read(header.wrap_data(pending[:size]), dtype="float32", always_2d=True)[0].T
            pending = pending[size:]


class PipedPayload:
    """The audio bytes of a piped WAV, yielded as they arrive."""

    def __init__(self, pipe: io.BufferedReader, header: WavHeader) -> None:
        self._pipe, self._header = pipe, header
        self.remainder = b""
        """After iteration: bytes that were read from the pipe and do not belong to this WAV."""

    def __iter__(self) -> Iterator[bytes]:
        if (declared_size := self._header.data_size) is None:
            yield from self._read_until_next_header(b"")
            return
        found_size = 0
        while data := self._pipe.read1(min(READ_BYTES, declared_size - found_size)):
            found_size += len(data)
            yield data
        check_data_size(declared_size, found_size, self._header.data_offset)
        trailer = read_trailer(self._pipe, RIFF_LAYOUT)
        if not trailer.is_audio:
            self.remainder = trailer.data
            return
        for offset in range(0, trailer.zero_count, READ_BYTES):
            yield bytes(min(READ_BYTES, trailer.zero_count - offset))
        yield from self._read_until_next_header(trailer.data)

    def _read_until_next_header(self, pending: bytes) -> Iterator[bytes]:
        while not (match := SIGNATURES["WAV"].search(pending)):
            if not (data := self._pipe.read1(READ_BYTES)):
                yield pending
                return
            # A signature may span two reads, so the last bytes are buffered until the next read.
            yield pending[:-RIFF_HEADER_BYTES]
            pending = pending[-RIFF_HEADER_BYTES:] + data
        yield pending[: match.start()]
        self.remainder = pending[match.start() :]


def encode_float_stream(blocks: Blocks, sample_rate: int) -> Iterator[bytes]:
    """Encode (channels, samples) blocks as a float32 WAV of unknown length."""
    for index, block in enumerate(blocks):
        if index == 0:
            frame_bytes = 4 * len(block)
            fields = (3, len(block), sample_rate, sample_rate * frame_bytes, frame_bytes, 32, 0)
            yield _encode_header(struct.pack("<HHIIHHH", *fields), UNKNOWN_SIZE)
        yield np.asarray(block.T, "<f4").tobytes()


def _encode_header(format_chunk: bytes, data_size: int) -> bytes:
    riff_size = min(20 + len(format_chunk) + data_size, UNKNOWN_SIZE)
    prefix = struct.pack("<4sI4s4sI", b"RIFF", riff_size, b"WAVE", b"fmt ", len(format_chunk))
    return prefix + format_chunk + struct.pack("<4sI", b"data", data_size)
