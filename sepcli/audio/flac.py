"""Detect a FLAC header that declares fewer samples than the file holds."""

import re

from sepcli.audio.crc import compute_crc

HEAD_BYTES = 26
"""The signature and STREAMINFO, up to the end of the 36-bit sample count."""
TAIL_BYTES = 1 << 16
SAMPLE_COUNT_MASK = (1 << 36) - 1
HEADER_CRC_POLYNOMIAL = 0x107
FRAME_SYNC = re.compile(rb"\xff[\xf8\xf9]")


def has_undeclared_frames(head: bytes, first_frame: bytes, tail: bytes) -> bool:
    """Whether the last frame in `tail` starts at or after the sample count that `head` declares."""
    declared_count = int.from_bytes(head) & SAMPLE_COUNT_MASK
    if not declared_count or len(first_frame) < 4:
        return False
    samples_per_index = 1 if first_frame[1] & 1 else int.from_bytes(head[10:12])
    for match in reversed(list(FRAME_SYNC.finditer(tail))):
        frame = tail[match.start() : match.start() + 16].ljust(16, b"\0")
        # All frames share the blocking strategy, the sample rate code and the bit depth.
        if int.from_bytes(frame[:4]) & 0x010F0F != int.from_bytes(first_frame) & 0x010F0F:
            continue
        if (index := _parse_frame_index(frame)) is not None:
            return index * samples_per_index >= declared_count
    return False


def clear_sample_count(head: bytes) -> bytes:
    """Return `head` with a sample count of 0, which means unknown."""
    return (int.from_bytes(head) & ~SAMPLE_COUNT_MASK).to_bytes(len(head))


def _parse_frame_index(frame: bytes) -> int | None:
    """Return the UTF-8 coded frame or sample index, or None if the header's CRC-8 is wrong."""
    prefix_bits = 8 - (frame[4] ^ 0xFF).bit_length()
    index, end = frame[4] & 0x7F >> prefix_bits, 4 + max(prefix_bits, 1)
    for byte in frame[5:end]:
        index = index << 6 | byte & 0x3F
    end += {6: 1, 7: 2}.get(frame[2] >> 4, 0) + {12: 1, 13: 2, 14: 2}.get(frame[2] & 0xF, 0)
    return None if compute_crc(frame[: end + 1], HEADER_CRC_POLYNOMIAL) else index
