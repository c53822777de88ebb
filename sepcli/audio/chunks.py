"""Parse the chunks of WAV, W64, AIFF and CAF files, and the bytes that follow their declared audio."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

from sepcli.audio.probe import PROBE_BYTES, is_recording_head
from sepcli.audio.signatures import SYNC_WORD, detect_format, get_id3_size
from sepcli.errors import SepcliError

CHUNK_ID = re.compile(rb"[A-Za-z_][\w ]{3}")
MAX_METADATA_BYTES = 32 << 20
MIN_UNDECLARED_BYTES = 64
"""Fewer unidentified bytes than this at the end of a file are ignored."""
READ_BYTES = 1 << 18
ID3V1_BYTES, APE_HEADER_BYTES = 128, 32


@dataclass(frozen=True)
class ChunkLayout:
    first_offset: int
    id_bytes: int
    size_format: str
    alignment: int
    size_includes_header: bool = False

    @property
    def header_bytes(self) -> int:
        return self.id_bytes + struct.calcsize(self.size_format)

    def parse_size(self, header: bytes) -> int:
        """Return the size of the chunk's body."""
        size: int = struct.unpack_from(self.size_format, header, self.id_bytes)[0]
        return max(size - self.header_bytes, 0) if self.size_includes_header else size

    def encode_size(self, body_size: int) -> bytes:
        size = body_size + (self.header_bytes if self.size_includes_header else 0)
        return struct.pack(self.size_format, min(size, 256 ** struct.calcsize(self.size_format) - 1))


RIFF_LAYOUT = ChunkLayout(12, 4, "<I", 2)
IFF_LAYOUT = ChunkLayout(12, 4, ">I", 2)
W64_LAYOUT = ChunkLayout(40, 16, "<Q", 8, size_includes_header=True)
CAF_LAYOUT = ChunkLayout(8, 4, ">Q", 1)


@dataclass(frozen=True)
class Trailer:
    """The first bytes after the declared audio that are neither metadata nor zero padding."""

    data: bytes
    """Empty at the end of the stream."""
    zero_count: int
    """The zero bytes directly before `data`."""
    follows_metadata: bool

    @property
    def starts_new_file(self) -> bool:
        return is_recording_head(self.data)

    @property
    def is_audio(self) -> bool:
        """Whether the samples continue, as they do when a recorder stops before it updates the header."""
        return bool(self.data) and not self.starts_new_file and not self.follows_metadata


def read_chunk_headers(stream: BinaryIO, layout: ChunkLayout) -> Iterator[tuple[bytes, int]]:
    """Yield each chunk's ID and body size. The caller consumes the padded body before the next one."""
    while len(header := stream.read(layout.header_bytes)) == layout.header_bytes:
        yield header[:4], layout.parse_size(header)


def is_placeholder_size(size: int) -> bool:
    """On a pipe, sox, arecord, GStreamer and ffmpeg write 0, or just under a power of two."""
    limits = (0x7F000010, 1 << 31, 1 << 32, 1 << 63, 1 << 64)
    return size == 0 or any(0 <= limit - size <= 0x10000 for limit in limits)


def check_data_size(declared_size: int, found_size: int, header_size: int) -> None:
    """Raise for missing audio, unless the writer counted the header into `declared_size`."""
    missing_size = declared_size - found_size
    if missing_size > 0 and missing_size not in (header_size, header_size - 8, 44, 36):
        raise SepcliError(
            f"truncated file: the header declares {declared_size} bytes of audio, found {found_size}"
        )


def read_trailer(stream: BinaryIO, layout: ChunkLayout) -> Trailer:
    """Consume tags, chunks and zeros from the end of the declared audio. `stream` may be a pipe."""
    data, zero_count, follows_metadata = b"", 0, False
    while data := data + stream.read(max(APE_HEADER_BYTES + MIN_UNDECLARED_BYTES - len(data), 0)):
        if detect_format(data) and not data.startswith(b"ID3"):
            break
        if SYNC_WORD.match(data) and is_recording_head(data := data + stream.read(PROBE_BYTES)):
            break
        if data[0] == 0:
            # Stop early enough to keep the leading zeros of an MP4 signature.
            data += b"" if any(data) else stream.read(READ_BYTES)
            count = len(data) - len(data.lstrip(b"\0"))
            count = count - 3 if count > 3 else 1
            data, zero_count = data[count:], zero_count + count
        elif size := _get_metadata_size(data, layout):
            data, size, zero_count, follows_metadata = data[size:], size - len(data), 0, True
            while size > 0 and (skipped := stream.read(min(size, READ_BYTES))):
                size -= len(skipped)
        else:
            if len(data) < MIN_UNDECLARED_BYTES:
                data = b""
            break
    return Trailer(data, zero_count, follows_metadata)


def _get_metadata_size(data: bytes, layout: ChunkLayout) -> int:
    """Return the byte count of the tag or chunk that `data` starts with, or 0."""
    if data.startswith(b"APETAGEX"):
        return APE_HEADER_BYTES + int.from_bytes(data[12:16], "little")
    if data.startswith(b"TAG"):
        return ID3V1_BYTES
    if not data.startswith(b"ID3 ") and (size := get_id3_size(data)):
        return size
    if len(data) < layout.header_bytes or not CHUNK_ID.match(data):
        return 0
    size = layout.parse_size(data)
    return layout.header_bytes + size if size < MAX_METADATA_BYTES else 0
