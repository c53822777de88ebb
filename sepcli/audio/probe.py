"""Decide from its first bytes whether data is an encoded recording."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from sepcli.audio.signatures import SIGNATURE_BYTES, SYNC_WORD, TRANSPORT_PACKETS, detect_format
from sepcli.errors import SepcliError

PROBE_BYTES = 1 << 15
"""Holds the seven frames that libavformat needs to identify MP3, ADTS or AC-3 at any bit rate."""
STREAMING_PROBE_BYTES = 8192
AUDIO_ONLY_FORMATS = ("WAV", "W64", "AIFF", "SVX", "CAF", "AU", "SPHERE", "FLAC")


def is_recording(path: Path) -> bool:
    """Whether a regular file holds audio. PyAV is imported only for a file that resembles a container."""
    if not path.is_file():
        return False
    with path.open("rb", buffering=0) as file:
        head = file.read(1024)
        if (format_name := detect_format(head)) in AUDIO_ONLY_FORMATS:
            return True
        if not (format_name or SYNC_WORD.match(head) or TRANSPORT_PACKETS.search(head)):
            return False
        from sepcli.audio.containers import has_audio_stream

        file.seek(0)
        with io.FileIO(file.fileno(), closefd=False) as unnamed:
            return has_audio_stream(unnamed)


def is_recording_head(head: bytes) -> bool:
    """Whether a recording starts at the first byte of `head`, which needs `PROBE_BYTES` for a sync word."""
    if detect_format(head):
        return True
    if not SYNC_WORD.match(head):
        return False
    if TRANSPORT_PACKETS.match(head) or TRANSPORT_PACKETS.match(head, 4):
        return True
    from sepcli.audio.containers import has_audio_stream

    return has_audio_stream(io.BytesIO(head))


def read_raw_blocks(stream: BinaryIO, block_bytes: int) -> Iterator[bytes]:
    """Yield raw PCM in blocks of `block_bytes`. Raises SepcliError if `stream` is an encoded file instead."""
    head = stream.read(max(block_bytes, SIGNATURE_BYTES))
    format_name = detect_format(head)
    if not format_name and SYNC_WORD.match(head):
        head += stream.read(max(STREAMING_PROBE_BYTES - len(head), 0))
        format_name = "compressed audio" if is_recording_head(head) else None
    if format_name:
        raise SepcliError(f"expected raw PCM, got {format_name}; `sepcli separate - -o -` reads that format")
    head += stream.read(-len(head) % block_bytes)
    yield from (head[offset : offset + block_bytes] for offset in range(0, len(head), block_bytes))
    yield from iter(lambda: stream.read(block_bytes), b"")
