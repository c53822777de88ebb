"""Join audio of different sample rates and channel counts into one source."""

from collections.abc import Sequence

import numpy as np

from sepcli.audio.channels import downmix_to_mono
from sepcli.audio.source import AudioSource
from sepcli.dsp.blocks import Blocks, Resampler, pad_or_trim

SUBTYPES_BY_DEPTH = ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")


def concatenate_sources(sources: Sequence[AudioSource]) -> AudioSource:
    """Concatenate `sources` at their highest sample rate, channel count and bit depth."""
    if len(sources) == 1:
        return sources[0]

    def decode_blocks() -> Blocks:
        for source in sources:
            yield from convert_source(source, joined.sample_rate, joined.channel_count)
            joined.add_warnings(source.warnings)

    subtypes = {source.subtype for source in sources}
    joined = AudioSource(
        max(source.sample_rate for source in sources),
        max(source.channel_count for source in sources),
        decode_blocks,
        sum(source.duration_seconds or 0 for source in sources) or None,
        next((name for name in reversed(SUBTYPES_BY_DEPTH) if name in subtypes), sources[0].subtype),
        max_padding_samples=sources[-1].max_padding_samples,
    )
    return joined


def convert_source(source: AudioSource, sample_rate: int, channel_count: int) -> Blocks:
    """Yield the same duration in another format. Other channel counts are downmixed and then duplicated."""
    if source.channel_count == channel_count:
        blocks = source.decode()
    else:
        blocks = (np.tile(block, (channel_count, 1)) for block in downmix_to_mono(source))
    if source.sample_rate == sample_rate:
        yield from blocks
        return
    resampler = Resampler(source.sample_rate, sample_rate, channel_count)
    input_count = output_count = 0
    for block in blocks:
        resampled = resampler.push(block)
        input_count, output_count = input_count + block.shape[1], output_count + resampled.shape[1]
        yield resampled
    expected_count = round(input_count * sample_rate / source.sample_rate)
    yield pad_or_trim(resampler.flush(), max(expected_count - output_count, 0))
