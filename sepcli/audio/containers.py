"""Open containers with PyAV, restricted to the one file that was named."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import av
from av.container import InputContainer
from av.stream import Stream

from sepcli.errors import SepcliError

FORMAT_WHITELIST = (
    "aac,ac3,aiff,amr,ape,asf,au,avi,caf,dts,eac3,flac,flv,gsm,matroska,mov,mp3,mpeg,mpegts,mxf,"
    "nistsphere,ogg,shn,tta,voc,w64,wav,wv"
)
"""Formats that hold their own data. Playlists, which refer to other files, are absent."""
MIN_PROBE_SCORE = 25
"""Up to this score, libavformat considers a detected format unreliable."""
MAX_UNDECODABLE_BYTES = 1 << 20


@contextmanager
def open_container(file: BinaryIO) -> Iterator[InputContainer]:
    """Open `file` with every protocol disabled. PyAV's errors in the block become SepcliError."""
    options = {"format_whitelist": FORMAT_WHITELIST, "protocol_whitelist": "none"}
    try:
        container = av.open(file, "r", container_options=options)
    except (av.FFmpegError, OSError) as error:
        raise SepcliError(
            "unsupported format: expected an audio or video file, found a playlist or unrecognised data"
        ) from error
    try:
        with container:
            yield container
    except av.FFmpegError as error:
        raise SepcliError(f"damaged file: {error.strerror}") from error


def probe_audio_codec(file: BinaryIO) -> str | None:
    """Return the first audio codec, if the probe reliably identifies `file` as a supported format."""
    try:
        with open_container(file) as container:
            is_reliable = container.probe_score > MIN_PROBE_SCORE and container.streams.audio
            return get_codec_name(container.streams.audio[0]) if is_reliable else None
    except SepcliError:
        return None


def has_audio_stream(file: BinaryIO) -> bool:
    return probe_audio_codec(file) is not None


def get_codec_name(stream: Stream) -> str:
    return stream.cctx.codec.canonical_name if stream.cctx else "unknown"


def find_video_stream(container: InputContainer) -> av.VideoStream | None:
    """Return the first video stream that is not cover art."""
    streams = container.streams.video
    return next((s for s in streams if not s.disposition & av.stream.Disposition.attached_pic), None)


def get_format_name(container: InputContainer) -> str:
    return container.format.name.partition(",")[0]


def get_start_seconds(stream: Stream) -> float | None:
    return None if stream.start_time is None else float(stream.start_time * stream.time_base)


def allows_discontinuities(container: InputContainer) -> bool:
    """Whether timestamps may restart or jump, as in a broadcast."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


class StreamDecoder:
    """Decodes one stream, skipping and counting damaged packets."""

    def __init__(self, container: InputContainer, stream: Stream) -> None:
        if stream.cctx is None:
            raise SepcliError(f"unsupported codec: no decoder for {stream.type} stream {stream.index}")
        self.container, self.stream = container, stream
        self.packet_count = self.damaged_count = 0
        self.undecodable_data = bytearray()
        """The first `MAX_UNDECODABLE_BYTES` of the packets that the decoder rejected."""
        self.skipped_samples = 0
        """The leading samples that the container tells the decoder to discard."""

    def decode_frames(self) -> Iterator[Any]:
        for other in self.container.streams:
            if other.index != self.stream.index:
                other.discard = av.stream.Discard.all
        for packet in self._demux_packets():
            if not self.packet_count and packet.has_sidedata("skip_samples"):
                self.skipped_samples = int.from_bytes(
                    bytes(packet.get_sidedata("skip_samples"))[:4], "little"
                )
            self.packet_count += bool(packet.size)
            try:
                frames = self.stream.decode(packet)
            except av.FFmpegError:
                self.damaged_count += 1
                self.undecodable_data += bytes(packet)[: MAX_UNDECODABLE_BYTES - len(self.undecodable_data)]
                continue
            self.damaged_count += packet.is_corrupt or any(frame.is_corrupt for frame in frames)
            yield from frames

    def _demux_packets(self) -> Iterator[av.Packet]:
        """The MPEG-TS demuxer returns EAGAIN after each 64 KiB without a packet, and can then continue."""
        while True:
            with suppress(av.BlockingIOError):
                yield from self.container.demux(self.stream)
                return

    def get_warnings(self) -> list[str]:
        if not self.damaged_count:
            return []
        return [
            f"{self.damaged_count} of {self.packet_count} {self.stream.type} packets are damaged or "
            f"truncated, so some {self.stream.type} may be missing"
        ]
