"""Find where a recording ends from its container's framing, and compare that with the file's size."""

import os
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from sepcli.audio import chunks, flac, mpeg, wav
from sepcli.audio.chunks import READ_BYTES, ChunkLayout, check_data_size, is_placeholder_size
from sepcli.audio.crc import CRC32_POLYNOMIAL, compute_crc
from sepcli.audio.probe import PROBE_BYTES, is_recording_head
from sepcli.audio.signatures import (
    SIGNATURE_BYTES,
    SYNC_WORD,
    UNAMBIGUOUS_PREFIXES,
    detect_format,
    find_prefixes,
    get_id3_size,
)
from sepcli.errors import SepcliError

OGG_PAGE_HEADER_BYTES, OGG_FIRST_PAGE_FLAG, OGG_LAST_PAGE_FLAG = 27, 2, 4
EBML_HEADER_ID, SEGMENT_ID, CLUSTER_ID = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67", b"\x1f\x43\xb6\x75"
CLUSTER_CHILD_IDS = b"\xa0\xa3\xa7\xab\xbf\xe7\xec"
XING_HEADER = re.compile(rb"(?s)\xff[\xe0-\xff].{11,36}?(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")
"""The first frame of an MP3, up to the byte count of the stream."""
MPEG_AUDIO_SYNC = re.compile(rb"\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]")
SPHERE_FIELD = re.compile(rb"(?m)^(\w+) -\w+ (\S+)")


@dataclass
class Extent:
    """The byte range of one recording in a file."""

    format: str | None
    start: int
    end: int
    patches: dict[int, bytes] = field(default_factory=dict)
    """Corrected header fields, by file offset."""
    warnings: list[str] = field(default_factory=list)
    is_multiplexed: bool = False
    trailing_tag_bytes: int = 0
    """The size of tags before `end` that the demuxer would misread as damaged audio."""


class FileScanner:
    def __init__(self, file: BinaryIO) -> None:
        self.file, self.size = file, file.seek(0, os.SEEK_END)

    def measure_recording(self, start: int) -> Extent:
        """Return the extent of the recording at `start`, which ends where the next one begins."""
        offset = self._skip_id3_tags(start)
        name = detect_format(head := self._read_bytes(offset, SIGNATURE_BYTES))
        extent = Extent(name, offset if name else start, self.size)
        match name:
            case "WAV" if wav.is_wav(head):
                self._measure_wav(extent)
            case "WAV":
                self._measure_chunks(extent, chunks.IFF_LAYOUT, b"data")
            case "AIFF":
                self._measure_chunks(extent, chunks.IFF_LAYOUT, b"SSND")
            case "SVX":
                self._measure_chunks(extent, chunks.IFF_LAYOUT, b"BODY")
            case "W64":
                self._measure_chunks(extent, chunks.W64_LAYOUT, b"data")
            case "CAF":
                self._measure_chunks(extent, chunks.CAF_LAYOUT, b"data")
            case "AU":
                data_offset, size = self._read_integer(offset + 4, 4), self._read_integer(offset + 8, 4)
                self._measure_data(extent, chunks.IFF_LAYOUT, offset + data_offset, size, offset + 8)
            case "SPHERE":
                self._measure_sphere(extent)
            case "FLAC":
                self._measure_flac(extent)
            case "Ogg":
                self._measure_ogg(extent)
            case "MP4":
                self._measure_mp4(extent)
            case "Matroska":
                self._measure_matroska(extent)
            case "ASF":
                self._measure_asf(extent)
            case "AVI":
                self._measure_avi(extent)
            case "WavPack":
                self._measure_wavpack(extent)
            case "AMR" | "APE" | "FLV" | "TTA" | "VOC":
                self._end_at_signature(extent, offset + 1)
            case "MPEG-PS":
                section = mpeg.measure_program_section(
                    self._read_bytes, self.size, self._is_recording_start, offset
                )
                self._end_at_section(extent, section)
            case None if mpeg.find_packet_grid(self._read_bytes(offset, mpeg.SYNC_SEARCH_BYTES)):
                scanner = mpeg.TransportScanner(self._read_bytes, self.size, self._is_recording_start)
                self._end_at_section(extent, scanner.measure_section(offset))
            case None if SYNC_WORD.match(head):
                self._measure_elementary_stream(extent, offset)
        return extent

    def _read_bytes(self, offset: int, size: int) -> bytes:
        self.file.seek(min(offset, self.size))
        return self.file.read(size)

    def _read_integer(self, offset: int, size: int, is_little_endian: bool = False) -> int:
        return int.from_bytes(self._read_bytes(offset, size), "little" if is_little_endian else "big")

    def _skip_id3_tags(self, offset: int) -> int:
        while size := get_id3_size(self._read_bytes(offset, 10)):
            offset += size
        return offset

    def _is_recording_start(self, offset: int) -> bool:
        return is_recording_head(self._read_bytes(self._skip_id3_tags(offset), PROBE_BYTES))

    def _check_end(self, end: int, structure: str) -> None:
        if end > self.size:
            raise SepcliError(f"truncated file: {structure} ends at byte {end}, found {self.size} bytes")

    def _end_at_next_recording(self, extent: Extent, offset: int) -> None:
        """End `extent` at `offset` if any format starts there, else at the next unambiguous signature."""
        offset = max(offset, extent.start + 1)
        if self._is_recording_start(offset):
            extent.end = offset
            return
        self._end_at_signature(extent, offset)

    def _end_at_signature(
        self, extent: Extent, offset: int, prefixes: Sequence[bytes] = UNAMBIGUOUS_PREFIXES
    ) -> None:
        """Search from `offset`, which may lie in samples, for `prefixes` and for the extent's own format."""
        prefixes = [*prefixes, self._read_bytes(extent.start, 4).ljust(4)] if extent.format else prefixes
        for position in range(offset, self.size, READ_BYTES):
            for index in find_prefixes(self._read_bytes(position, READ_BYTES + SIGNATURE_BYTES), prefixes):
                if self._is_recording_start(position + index):
                    extent.end = position + index
                    return

    def _end_at_section(self, extent: Extent, section: mpeg.Section) -> None:
        extent.end = section.end
        if section.is_truncated:
            extent.warnings.append(
                f"truncated file, so audio may be missing: the last packet is incomplete at byte {self.size}"
            )

    def _measure_wav(self, extent: Extent) -> None:
        self.file.seek(extent.start + wav.RIFF_HEADER_BYTES)
        header = wav.read_header(self.file)
        data_start = extent.start + header.data_offset
        self._measure_data(extent, chunks.RIFF_LAYOUT, data_start, header.data_size or 0, data_start - 4)

    def _measure_chunks(self, extent: Extent, layout: ChunkLayout, data_id: bytes) -> None:
        self.file.seek(extent.start + layout.first_offset)
        for chunk_id, size in chunks.read_chunk_headers(self.file, layout):
            offset = self.file.tell()
            if chunk_id == data_id:
                self._measure_data(extent, layout, offset, size, offset - struct.calcsize(layout.size_format))
                return
            self.file.seek(min(offset + size + -size % layout.alignment, self.size))
        raise SepcliError(
            f"damaged or truncated {extent.format} header: expected a {data_id.decode()} chunk, found none"
        )

    def _measure_data(
        self, extent: Extent, layout: ChunkLayout, data_start: int, size: int, size_offset: int
    ) -> None:
        """Check the declared `size` of the samples, and patch the field at `size_offset` if it is wrong."""
        if is_placeholder_size(size):
            self._end_at_signature(extent, data_start)
        elif data_start + size > self.size:
            check_data_size(size, max(self.size - data_start, 0), data_start - extent.start)
        else:
            self.file.seek(data_start + size)
            trailer = chunks.read_trailer(self.file, layout)
            if trailer.data:
                self._end_at_next_recording(extent, offset := self.file.tell() - len(trailer.data))
                if extent.end > offset and not trailer.is_audio:
                    extent.warnings.append(describe_ignored_bytes(extent.end - offset))
            if not trailer.is_audio:
                return
        extent.patches[size_offset] = layout.encode_size(max(extent.end - data_start, 0))
        if layout is not chunks.CAF_LAYOUT and extent.format != "AU":
            outer_size = max(extent.end - extent.start - layout.header_bytes, 0)
            extent.patches[extent.start + layout.id_bytes] = layout.encode_size(outer_size)

    def _measure_sphere(self, extent: Extent) -> None:
        header = self._read_bytes(extent.start, 1024)
        fields = dict(SPHERE_FIELD.findall(header))
        coding = fields.get(b"sample_coding", b"pcm").decode("ascii", "replace")
        if "," in coding and not coding.startswith("pcm,embedded-shorten"):
            raise SepcliError(
                f"unsupported SPHERE sample_coding {coding!r}: expected pcm, ulaw, alaw or pcm with "
                "shorten; convert the file with `sph2pipe -p -f wav IN.sph OUT.wav`"
            )
        self._end_at_signature(extent, extent.start + len(header) + 1)  # + 1 skips shorten's signature
        numbers = [header[8:16].strip(), fields.get(b"sample_count", b""), fields.get(b"channel_count", b"1")]
        numbers.append(fields.get(b"sample_n_bytes", b"1"))
        if "," not in coding and all(number.isdigit() for number in numbers):
            header_size, sample_count, channel_count, sample_bytes = map(int, numbers)
            found_size = max(extent.end - extent.start - header_size, 0)
            if found_size != sample_count * sample_bytes:  # some corpora count the samples of all channels
                check_data_size(sample_count * sample_bytes * channel_count, found_size, header_size)

    def _measure_flac(self, extent: Extent) -> None:
        offset, is_last = extent.start + 4, False
        while not is_last and offset < self.size:
            block_header = self._read_integer(offset, 4)
            offset, is_last = offset + 4 + (block_header & 0xFFFFFF), bool(block_header >> 31)
        self._end_at_signature(extent, offset)
        tail_start = max(offset, extent.end - flac.TAIL_BYTES)
        head, tail = (
            self._read_bytes(extent.start, flac.HEAD_BYTES),
            self._read_bytes(tail_start, flac.TAIL_BYTES),
        )
        if flac.has_undeclared_frames(head, self._read_bytes(offset, 4), tail[: extent.end - tail_start]):
            extent.patches[extent.start] = flac.clear_sample_count(head)

    def _measure_ogg(self, extent: Extent) -> None:
        offset, last_page_start, has_data_page = extent.start, extent.start, False
        while (page := self._read_bytes(offset, OGG_PAGE_HEADER_BYTES + 255)).startswith(b"OggS"):
            self._check_end(offset + OGG_PAGE_HEADER_BYTES, "the last Ogg page header")
            is_first_page, segment_count = page[5] & OGG_FIRST_PAGE_FLAG, page[26]
            if is_first_page and has_data_page:
                break
            extent.is_multiplexed |= bool(is_first_page) and offset > extent.start
            last_page_start, has_data_page = offset, not is_first_page
            offset += OGG_PAGE_HEADER_BYTES + segment_count + sum(page[27 : 27 + segment_count])
            self._check_end(offset, "the last Ogg page")
        last_page = self._read_bytes(last_page_start, offset - last_page_start)
        if not last_page[5] & OGG_LAST_PAGE_FLAG:  # Android's muxer omits the flag
            extent.patches[last_page_start] = _set_last_page_flag(last_page)
        self._end_at_next_recording(extent, offset)

    def _measure_mp4(self, extent: Extent) -> None:
        offset, box_types = extent.start, set[bytes]()
        while len(header := self._read_bytes(offset, 16)) >= 8:
            size, box_type = struct.unpack_from(">I4s", header)
            size = int.from_bytes(header[8:]) if size == 1 else size or self.size - offset
            if size < 8 or not chunks.CHUNK_ID.match(box_type) or box_type in box_types & {b"ftyp"}:
                break
            if box_type in (b"moov", b"moof", b"mdat"):
                self._check_end(offset + size, f"the {box_type.decode()} box")
            elif offset + size > self.size:
                break
            box_types.add(box_type)
            offset += size
        if offset >= self.size and b"mdat" in box_types and not box_types & {b"moov", b"meta"}:
            raise SepcliError("truncated or unfinished MP4 file: expected a moov box (the index), found none")
        # Phones append metadata that can embed another video, so only an adjacent file counts.
        if offset > extent.start and self._is_recording_start(offset):
            extent.end = offset

    def _measure_matroska(self, extent: Extent) -> None:
        """Skip the elements of known size, and descend into those of unknown size from a streaming muxer."""
        offset = extent.start
        while head := self._read_bytes(offset, 12):
            id_size = 9 - head[0].bit_length()
            element_id = head[:id_size]
            if id_size != 4 and head[0] not in CLUSTER_CHILD_IDS:
                break
            if element_id == EBML_HEADER_ID and offset > extent.start:
                break
            length = 9 - (head[id_size].bit_length() if len(head) > id_size else 8)
            unknown_size = (1 << 7 * length) - 1
            size = int.from_bytes(head[id_size : id_size + length]) & unknown_size
            offset += id_size + length
            if size != unknown_size or element_id not in (SEGMENT_ID, CLUSTER_ID):
                offset += size
            self._check_end(offset, "the last Matroska element")
            if element_id == SEGMENT_ID and size not in (0, unknown_size):
                break
        self._end_at_next_recording(extent, offset)

    def _measure_asf(self, extent: Extent) -> None:
        data_start = extent.start + self._read_integer(extent.start + 16, 8, is_little_endian=True)
        data_end = data_start + self._read_integer(data_start + 16, 8, is_little_endian=True)
        self._check_end(data_end, "the ASF data object")
        self._end_at_next_recording(extent, data_end)

    def _measure_avi(self, extent: Extent) -> None:
        size = self._read_integer(extent.start + 4, 4, is_little_endian=True)
        end = extent.start + 8 + (0 if is_placeholder_size(size) else size)
        if end > self.size:
            extent.warnings.append(
                f"truncated file, so audio may be missing: the header declares {end} bytes, found {self.size}"
            )
        self._end_at_next_recording(extent, end)

    def _measure_wavpack(self, extent: Extent) -> None:
        offset, previous_index = extent.start, 0
        while len(header := self._read_bytes(offset, 24)) == 24 and header.startswith(b"wvpk"):
            size, sample_index, sample_count = struct.unpack_from("<I8xII", header, 4)
            if sample_count and sample_index < previous_index:
                break
            offset, previous_index = offset + 8 + size, max(sample_index, previous_index)
            self._check_end(offset, "the last WavPack block")
        self._end_at_next_recording(extent, offset)
        ends_with_ape_tag = self._read_bytes(max(extent.end - chunks.APE_HEADER_BYTES, 0), 8) == b"APETAGEX"
        if header.startswith((b"APETAGEX", b"TAG", b"ID3")) and not ends_with_ape_tag:
            extent.trailing_tag_bytes = extent.end - offset

    def _measure_elementary_stream(self, extent: Extent, offset: int) -> None:
        """Split an MP3 after the byte count of its Xing header, so that each loses its own encoder delay."""
        if not (match := XING_HEADER.match(self._read_bytes(offset, 64))):
            # Segmented MP3 and ADTS streams repeat ID3 tags between frames that depend on each other.
            prefixes = [prefix for prefix in UNAMBIGUOUS_PREFIXES if not prefix.startswith(b"ID3")]
            self._end_at_signature(extent, offset + 1, prefixes)
            return
        end = offset + max(int.from_bytes(match[1]), 1)
        if self._read_bytes(end, 3) == b"TAG":
            end += chunks.ID3V1_BYTES
        head = self._read_bytes(next_offset := self._skip_id3_tags(end), 64)
        is_mp3 = XING_HEADER.match(head) or (next_offset > end and head[:1] == b"\xff")
        if is_mp3 or (not MPEG_AUDIO_SYNC.match(head) and self._is_recording_start(end)):
            extent.end = end
        elif end < self.size <= next_offset:
            extent.trailing_tag_bytes = self.size - end


def _set_last_page_flag(page: bytes) -> bytes:
    patched = bytearray(page)
    patched[5] |= OGG_LAST_PAGE_FLAG
    patched[22:26] = bytes(4)
    patched[22:26] = compute_crc(patched, CRC32_POLYNOMIAL).to_bytes(4, "little")
    return bytes(patched)


def describe_ignored_bytes(byte_count: int) -> str:
    return f"{byte_count} unidentified bytes after the last metadata chunk were not decoded"
