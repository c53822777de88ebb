"""Decode the first audio stream of a container with PyAV."""

import io
from collections.abc import Iterator
from functools import partial
from itertools import batched, chain, groupby, islice, pairwise

import av
import numpy as np
from av.audio.frame import format_dtypes
from av.container import InputContainer

from sepcli.audio import containers
from sepcli.audio.clock import DISCONTINUITY_SECONDS, MAX_GAP_SECONDS, MIN_GAP_SECONDS, AudioClock
from sepcli.audio.concatenate import convert_source
from sepcli.audio.containers import StreamDecoder, open_container
from sepcli.audio.parts import Part
from sepcli.audio.source import BLOCK_SAMPLES, AudioSource, convert_to_float32
from sepcli.dsp.blocks import Blocks
from sepcli.errors import SepcliError

TIMESTAMPED_FORMATS = ("asf", "avi", "flv", "matroska", "mov", "mpeg", "mpegts", "mxf", "ogg")
"""The other formats store no timestamps; libavformat derives them from the first frame's parameters."""
SAMPLE_COUNT_FORMATS = ("aiff", "ape", "flac", "mp3", "nistsphere", "tta", "wv")
"""Formats whose declared duration is a count of samples."""
MP3_PADDING_SAMPLES, AAC_PADDING_SAMPLES = 2400, 1023
DURATION_TOLERANCE_SECONDS = 0.05
MIN_SHORTFALL_SECONDS = 0.5
FRAMES_PER_BLOCK = 32
MAX_OGG_PAGE_PACKETS = 255


class AudioDecoder:
    """One pass over the first audio stream of `container`."""

    def __init__(self, container: InputContainer) -> None:
        if not container.streams.audio:
            found = ", ".join(stream.type for stream in container.streams) or "none"
            raise SepcliError(f"no audio stream: expected at least one, found {found}")
        self.container, self.stream = container, container.streams.audio[0]
        self.decoder = StreamDecoder(container, self.stream)
        if (containers.get_format_name(container), self.stream.cctx.name) == ("caf", "alac"):
            # The last ALAC packet is already short, so discarding CAF's remainder frames would drop audio.
            self.stream.cctx.flags2 |= av.codec.context.Flags2.skip_manual
        video = containers.find_video_stream(container)
        max_gap = DISCONTINUITY_SECONDS if containers.allows_discontinuities(container) else MAX_GAP_SECONDS
        self.clock = AudioClock(containers.get_start_seconds(video) if video else None, max_gap)

    def decode_frames(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yield each frame's sample rate and (channels, samples) array, with silence for gaps."""
        has_timestamps = containers.get_format_name(self.container) in TIMESTAMPED_FORMATS
        trimmed_count, pre_skip = 0, self._get_opus_pre_skip()
        frames = self.decoder.decode_frames()
        if containers.get_format_name(self.container) == "ogg" and self.clock.video_start is not None:
            frames = _correct_first_ogg_page(frames)
        for frame in frames:
            samples, sample_rate = _get_samples(frame), frame.sample_rate
            timestamp = frame.time if has_timestamps else None
            if (excess := pre_skip - self.decoder.skipped_samples - trimmed_count) > 0:
                trimmed_count += (excess := min(excess, frame.samples))
                samples = samples[:, excess:]
                timestamp = None if timestamp is None else timestamp + excess / sample_rate
            gap = round(self.clock.add_frame(timestamp, samples.shape[1] / sample_rate) * sample_rate)
            for start in range(0, gap, BLOCK_SAMPLES):
                yield sample_rate, np.zeros((len(samples), min(BLOCK_SAMPLES, gap - start)), np.float32)
            yield sample_rate, convert_to_float32(samples)

    def check_codec(self) -> None:
        """After the last frame, raise if the rejected packets are intact audio of another codec."""
        if not (data := self.decoder.undecodable_data):
            return
        expected, found = (
            containers.get_codec_name(self.stream),
            containers.probe_audio_codec(io.BytesIO(data)),
        )
        if found not in (None, expected):
            raise SepcliError(
                f"the codec changes inside the stream: expected only {expected}, found {found} too; "
                "pass the files that were joined as separate inputs"
            )

    def check_duration(self, sample_rate: int) -> None:
        """After the last frame, raise if the header counts more samples than were decoded."""
        container, found = self.container, self.clock.elapsed_seconds
        format_name = containers.get_format_name(container)
        if format_name in SAMPLE_COUNT_FORMATS and container.duration_estimation_method == "stream":
            declared = (container.duration or 0) / av.time_base
            if found < declared - DURATION_TOLERANCE_SECONDS - MP3_PADDING_SAMPLES / sample_rate:
                raise SepcliError(
                    f"truncated file: the header declares {declared:.1f} s, found {found:.1f} s"
                )

    def get_warnings(self) -> list[str]:
        warnings = self.decoder.get_warnings()
        if not warnings and (missing := self._measure_missing_seconds()):
            warnings.append(f"the timestamps cover {missing:.1f} s that have no audio packets")
        if (stream_count := len(self.container.streams.audio)) > 1:
            warnings.append(f"the file has {stream_count} audio streams, and only the first was read")
        return warnings

    def get_subtype(self) -> str:
        """Return the libsndfile subtype that preserves the stream's bit depth."""
        context = self.stream.cctx
        if not context.codec.lossless or context.format is None:
            return "PCM_16"
        match context.format.packed.name:
            case "s32":
                bit_depth = context.bits_per_raw_sample or (24 if "24" in context.name else 32)
                return "PCM_24" if bit_depth <= 24 else "PCM_32"
            case "flt" if not context.codec.lossy or context.name == "wavpack":
                return "FLOAT"
            case "dbl" | "s64":
                return "DOUBLE"
        return "PCM_16"

    def _measure_missing_seconds(self) -> float:
        """The Matroska and ASF demuxers skip damaged data without an error, so only timestamps reveal it."""
        container, clock = self.container, self.clock
        if containers.get_format_name(container) not in ("asf", "matroska") or not clock.offsets:
            return 0.0
        is_declared = len(container.streams) == 1 and container.duration_estimation_method == "stream"
        declared = (container.duration or 0) / av.time_base if is_declared else 0.0
        shortfall = declared - (clock.elapsed_seconds - clock.offsets[-1])
        return clock.gap_seconds + (shortfall if shortfall > MIN_SHORTFALL_SECONDS else 0.0)

    def _get_opus_pre_skip(self) -> int:
        """Return the delay in the Opus header, which muxers understate in the container unless at 48 kHz."""
        context = self.stream.cctx
        if context.name != "opus" or containers.allows_discontinuities(self.container):
            return 0
        return int.from_bytes((context.extradata or b"")[10:12], "little")


def open_with_pyav(part: Part) -> AudioSource:
    """Probe `part`. The source has the sample rate and channel count of the first frame."""

    def decode_blocks() -> Blocks:
        with part.open() as file, open_container(file) as container:
            decoder = AudioDecoder(container)
            for section in _split_at_format_changes(decoder.decode_frames()):
                yield from convert_source(section, source.sample_rate, source.channel_count)
            decoder.check_codec()
            decoder.check_duration(source.sample_rate)
            source.add_warnings(decoder.get_warnings())

    with part.open() as file, open_container(file) as container:
        decoder = AudioDecoder(container)
        if (first_frame := next(decoder.decode_frames(), None)) is None:
            raise SepcliError("no audio samples: expected at least one, decoded 0")
        duration = container.duration / av.time_base if container.duration else None
        source = AudioSource(
            first_frame[0], len(first_frame[1]), decode_blocks, duration, decoder.get_subtype()
        )
        if decoder.stream.cctx.name == "aac":
            source.max_padding_samples = AAC_PADDING_SAMPLES
    return source


def measure_clock(part: Part, is_start_only: bool = False) -> AudioClock | None:
    """Decode the audio for its timeline, or only up to time zero's offset. None if there is no audio."""
    with part.open() as file, open_container(file) as container:
        if not container.streams.audio:
            return None
        decoder = AudioDecoder(container)
        for _ in decoder.decode_frames():
            if is_start_only and decoder.clock.offsets:
                break
        return decoder.clock


def _correct_first_ogg_page(frames: Iterator[av.AudioFrame]) -> Iterator[av.AudioFrame]:
    """libavformat starts Vorbis and FLAC at 0, so a late start appears as a gap after the first page."""
    head = list(islice(frames, MAX_OGG_PAGE_PACKETS + 1))
    for index, (frame, next_frame) in enumerate(pairwise(head), 1):
        # An Ogg timestamp counts samples.
        gap = (next_frame.pts or 0) - (frame.pts or 0) - frame.samples
        if gap > MIN_GAP_SECONDS * frame.sample_rate:
            for early_frame in head[:index]:
                early_frame.pts = (early_frame.pts or 0) + gap
            break
    return chain(head, frames)


def _get_samples(frame: av.AudioFrame) -> np.ndarray:
    """Return the (channels, samples) array of `frame` in its own sample format."""
    if (sample_format := frame.format).is_planar:
        return frame.to_ndarray()
    dtype = "i8" if sample_format.name == "s64" else format_dtypes[sample_format.name]  # PyAV lacks s64
    interleaved = np.frombuffer(frame.planes[0], dtype, frame.samples * frame.layout.nb_channels)
    return interleaved.reshape(frame.samples, -1).T


def _split_at_format_changes(frames: Iterator[tuple[int, np.ndarray]]) -> Iterator[AudioSource]:
    for (sample_rate, channel_count), run in groupby(frames, lambda frame: (frame[0], len(frame[1]))):
        yield AudioSource(sample_rate, channel_count, partial(_join_frames, run), is_seekable=False)


def _join_frames(frames: Iterator[tuple[int, np.ndarray]]) -> Blocks:
    for batch in batched(frames, FRAMES_PER_BLOCK):
        yield np.concatenate([samples for _, samples in batch], axis=1)
