"""Find where an MPEG transport or program stream continues with other elementary streams.

libavformat selects its streams and decoders once, so each such section is decoded as a recording of its own.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from sepcli.audio.chunks import READ_BYTES
from sepcli.audio.crc import CRC32_POLYNOMIAL, compute_crc
from sepcli.audio.signatures import TRANSPORT_PACKETS

type ByteReader = Callable[[int, int], bytes]
"""Takes an offset and a byte count."""
type StartPredicate = Callable[[int], bool]
"""Whether a recording starts at an offset."""

PACKET_BYTES, SYNC_BYTE, UNIT_START_FLAG, PID_MASK = 188, 0x47, 0x40, 0x1FFF
SYNC_SEARCH_BYTES = 1024
PRIVATE_STREAM_TYPE = 6
AUDIO_STREAM_TYPES = frozenset(
    {3, 4, PRIVATE_STREAM_TYPE, 0x0F, 0x11, 0x80, 0x81, 0x82, 0x83, 0x84, 0x85, 0x87}
)
VIDEO_STREAM_TYPES = frozenset({1, 2, 0x10, 0x1B, 0x24, 0x33, 0xEA})
TEXT_DESCRIPTOR_TAGS = frozenset({0x45, 0x46, 0x56, 0x59})
"""Teletext and subtitles, which share `PRIVATE_STREAM_TYPE` with DVB's AC-3."""
CODEC_DESCRIPTOR_TAGS = frozenset({0x6A, 0x7A, 0x7B, 0x7C})

START_CODE = b"\0\0\1"
END_CODE_ID, PACK_ID, PRIVATE_STREAM_ID = 0xB9, 0xBA, 0xBD
AUDIO_STREAM_IDS, AUDIO_SUBSTREAM_IDS = range(0xC0, 0xE0), range(0x80, 0xD0)
PES_HEADER_BYTES = 9 + 255
MPEG1_PES_HEADER = re.compile(rb"(?s)\xff*(?:[\x40-\x7f].)?(?:[\x20-\x2f].{4}|[\x30-\x3f].{9}|.)")


@dataclass(frozen=True)
class Section:
    end: int
    is_truncated: bool = False
    """Whether the file ends inside a packet."""


@dataclass(frozen=True)
class ElementaryStream:
    pid: int
    stream_type: int
    codec_tags: frozenset[int]


def find_packet_grid(data: bytes) -> tuple[int, int] | None:
    """Return the offset of the first whole transport packet and the packet size: 188, or 192 in M2TS."""
    if not (match := TRANSPORT_PACKETS.search(data)):
        return None
    stride = len(match[0]) // 3
    offset = match.start() - (stride - PACKET_BYTES)
    return offset if offset >= 0 else offset + stride, stride


class TransportScanner:
    """Parses the first program's PMT until it replaces its first audio or video stream."""

    def __init__(self, read_bytes: ByteReader, file_size: int, is_recording_start: StartPredicate) -> None:
        self._read_bytes, self._file_size, self._is_recording_start = (
            read_bytes,
            file_size,
            is_recording_start,
        )
        self._program_number: int | None = None
        self._streams: list[ElementaryStream] = []
        self._selected_streams: list[ElementaryStream] = []
        self._pat_offset = self._map_change_offset = 0

    def measure_section(self, start: int) -> Section:
        offset, first_stride = start, None
        while offset < self._file_size:
            has_packets = find_packet_grid(self._read_bytes(offset, SYNC_SEARCH_BYTES))
            if not has_packets and self._is_recording_start(offset):
                return Section(offset)
            if (grid := find_packet_grid(self._read_bytes(offset, READ_BYTES))) is None:
                offset += READ_BYTES - SYNC_SEARCH_BYTES
                continue
            skipped_count, stride = grid
            if stride != (first_stride := first_stride or stride):
                return Section(offset + skipped_count)
            offset += skipped_count
            while len(data := self._read_bytes(offset, READ_BYTES // stride * stride)) >= stride:
                packets = np.frombuffer(data, np.uint8, len(data) // stride * stride).reshape(-1, stride)
                packets = packets[:, -PACKET_BYTES:]
                synchronized_count = int(np.append(packets[:, 0] == SYNC_BYTE, False).argmin())
                for index in np.flatnonzero(packets[:synchronized_count, 1] & UNIT_START_FLAG).tolist():
                    if self._starts_other_audio(packets[index].tobytes(), offset + index * stride):
                        return Section(self._map_change_offset)
                offset += synchronized_count * stride
                if synchronized_count < len(packets):
                    break
            else:
                return Section(self._file_size, is_truncated=SYNC_BYTE in data[:5])
        return Section(self._file_size)

    def _starts_other_audio(self, packet: bytes, offset: int) -> bool:
        """Parse a packet that starts a table or a PES packet. A PMT applies from its first audio packet."""
        pid = int.from_bytes(packet[1:3]) & PID_MASK
        payload = packet[5 + packet[4] :] if packet[3] & 0x20 else packet[4:]
        if not payload.startswith(START_CODE):
            self._parse_table(pid, payload[1 + payload[0] :] if payload else b"", offset)
            return False
        audio = _find_first_stream(self._streams, AUDIO_STREAM_TYPES)
        if not audio or pid != audio[0].pid:
            return False
        self._pat_offset = 0  # a later section must not start before this audio
        if not self._selected_streams:
            self._selected_streams = audio + _find_first_stream(self._streams, VIDEO_STREAM_TYPES)
        return any(stream not in self._streams for stream in self._selected_streams)

    def _parse_table(self, pid: int, table: bytes, offset: int) -> None:
        size = 3 + (int.from_bytes(table[1:3]) & 0xFFF)
        if not 16 <= size <= len(table):  # a table that spans packets is not parsed
            return
        body = table[8 : size - 4]
        if pid == 0 and table[0] == 0:
            numbers = (int.from_bytes(body[index : index + 2]) for index in range(0, len(body), 4))
            self._program_number, self._pat_offset = next(filter(None, numbers), None), offset
        elif table[0] == 2 and int.from_bytes(table[3:5]) == self._program_number:
            streams = list(_parse_program_map(body))
            if streams != self._streams and _has_valid_crc(table[:size]):
                self._streams = streams
                self._map_change_offset = self._pat_offset or offset


def _find_first_stream(streams: list[ElementaryStream], types: frozenset[int]) -> list[ElementaryStream]:
    """Return a list of at most one stream."""
    return [stream for stream in streams if stream.stream_type in types][:1]


def _has_valid_crc(table: bytes) -> bool:
    """The CRC's initial value of all ones is equivalent to inverting the first four bytes."""
    return not compute_crc(bytes(byte ^ 0xFF for byte in table[:4]) + table[4:], CRC32_POLYNOMIAL)


def _parse_program_map(body: bytes) -> Iterator[ElementaryStream]:
    offset = 4 + (int.from_bytes(body[2:4]) & 0xFFF)
    while len(header := body[offset : offset + 5]) == 5:
        offset, end, tags = offset + 5, offset + 5 + (int.from_bytes(header[3:]) & 0xFFF), set()
        while offset + 2 <= min(end, len(body)):
            tags.add(body[offset])
            offset += 2 + body[offset + 1]
        offset = end
        if not tags & TEXT_DESCRIPTOR_TAGS:
            pid = int.from_bytes(header[1:3]) & PID_MASK
            yield ElementaryStream(pid, header[0], CODEC_DESCRIPTOR_TAGS & tags)


def measure_program_section(
    read_bytes: ByteReader, file_size: int, is_recording_start: StartPredicate, start: int
) -> Section:
    """End where the system clock restarts and the packs that follow lack the first audio stream."""
    offset = restart_offset = start
    previous_clock, first_audio_id, audio_ids = bytes(5), None, set[int]()

    def has_other_audio() -> bool:
        return bool(audio_ids) and first_audio_id not in audio_ids

    while offset < file_size:
        header = read_bytes(offset, PES_HEADER_BYTES + 1).ljust(PES_HEADER_BYTES + 1, b"\0")
        if not header.startswith(START_CODE) or header[3] < END_CODE_ID:
            if is_recording_start(offset):
                break
            index = (data := read_bytes(offset + 1, READ_BYTES)).find(START_CODE + bytes([PACK_ID]))
            offset = min(offset + 1 + (index if index >= 0 else max(len(data) - 3, 0)), file_size)
        elif header[3] == PACK_ID:
            # The clock is big-endian, so its bytes compare as its value does. MPEG-1 and -2 differ in bit 6.
            if (clock := header[4:9]) < previous_clock or clock[0] >> 6 != previous_clock[0] >> 6:
                if has_other_audio():
                    break
                restart_offset, audio_ids = offset, set()
            previous_clock = clock
            offset += 14 + (header[13] & 7) if header[4] >> 6 == 1 else 12
        elif header[3] == END_CODE_ID:
            offset += 4
        else:
            if audio_id := _get_audio_id(header):
                first_audio_id = first_audio_id or audio_id
                audio_ids.add(audio_id)
            offset += 6 + int.from_bytes(header[4:6])
    return (
        Section(restart_offset) if has_other_audio() else Section(min(offset, file_size), offset > file_size)
    )


def _get_audio_id(header: bytes) -> int | None:
    """Return the stream ID of an audio PES packet, or its substream ID in the private stream."""
    if header[3] in AUDIO_STREAM_IDS:
        return 0x100 | header[3]
    if header[3] != PRIVATE_STREAM_ID:
        return None
    match = None if header[6] >> 6 == 2 else MPEG1_PES_HEADER.match(header, 6)
    substream_id = header[min(match.end() if match else 9 + header[8], PES_HEADER_BYTES)]
    return substream_id if substream_id in AUDIO_SUBSTREAM_IDS else None
