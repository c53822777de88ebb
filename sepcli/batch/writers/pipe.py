"""All tracks as one float WAV stream, for `-o -`."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from sepcli.audio import wav
from sepcli.batch.job import resolve_input
from sepcli.dsp.blocks import Blocks
from sepcli.errors import prefix_errors
from sepcli.inference.layout import SpeakerLayout
from sepcli.inference.separator import Separator


def separate_to_wav_stream(
    separator: Separator, input_name: str, on_warning: Callable[[str], None]
) -> Iterator[bytes]:
    """Yield a WAV with one channel per track. For a piped input, output starts before the input ends.

    The number of speaker channels depends only on the options, so it is the same for a file and a pipe.
    A video, which cannot be piped, has one channel per track.
    """
    with prefix_errors(input_name), separator.open_recording(resolve_input(input_name)) as recording:
        source, layout = recording.source, separator.layout
        if source.is_seekable:
            result = separator.separate_offline(recording)
            blocks, warnings = result.render_blocks(), result.warnings
            if isinstance(layout, SpeakerLayout):
                channel_count = separator.options.max_speakers or layout.min_source_count
                names = result.track_names[: result.source_count]
                routing, routing_warnings = _route_tracks(names, channel_count, layout)
                blocks, warnings = _apply_routing(blocks, routing), warnings + routing_warnings
            yield from wav.encode_float_stream(blocks, source.sample_rate)
        else:
            pipeline = separator.separate_online(recording)
            yield from wav.encode_float_stream(pipeline.render_blocks(), source.sample_rate)
            warnings = pipeline.warnings
        for warning in warnings:
            on_warning(f"{input_name}: {warning}")


def _route_tracks(
    names: Sequence[str], channel_count: int, layout: SpeakerLayout
) -> tuple[np.ndarray, list[str]]:
    """Return a (channels, tracks) matrix, with any residual last on both axes, and warnings.

    The speakers beyond `channel_count` share the last channel, or the residual if an enrolled speaker
    has that channel.
    """
    routing = np.zeros((channel_count + 1, len(names) + 1), np.float32)
    routing[:-1, :-1], routing[-1, -1] = np.eye(channel_count, len(names)), 1
    warnings = []
    if extra_names := names[channel_count:]:
        is_shared = channel_count > len(layout.voice_names)
        routing[channel_count - 1 if is_shared else -1, channel_count:-1] = 1
        outcome = f"channel {channel_count} also holds" if is_shared else "no speaker's channel holds"
        warnings.append(f"{outcome} {', '.join(extra_names)}; --speakers sets the channel count")
    return routing if layout.has_residual else routing[:-1, :-1], warnings


def _apply_routing(blocks: Blocks, routing: np.ndarray) -> Blocks:
    return (routing @ block for block in blocks)
