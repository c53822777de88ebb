"""The signal processing stages that the offline and online pipelines share."""

import numpy as np

from sepcli.dsp.bandwidth import BandwidthExtender, limit_attenuation
from sepcli.dsp.blocks import BlockReader, Blocks, resample_blocks, tee_blocks
from sepcli.dsp.chunks import remove_dc_offset
from sepcli.inference.backends import Backend
from sepcli.inference.options import Options
from sepcli.inference.recording import Recording

DC_WINDOW_SECONDS = 2


def prepare_model_input(mixture: Blocks, input_rate: int, model_rate: int, options: Options) -> Blocks:
    """Remove the DC offset from (samples,) blocks, and resample them to `model_rate`."""
    return resample_blocks(_remove_dc_unless_raw(mixture, input_rate, options), input_rate, model_rate)


def separate_streams(
    backend: Backend, model_input: Blocks, recording: Recording, *, read_ahead: bool
) -> Blocks:
    """Return (1 + streams, samples) blocks: `model_input`, then the streams that `backend` separates."""
    model_input, delayed_input = tee_blocks(model_input)
    reader = BlockReader(delayed_input)
    for streams in backend.separate(model_input, recording, read_ahead=read_ahead):
        yield np.vstack([reader.read(streams.shape[1]), streams])


def render_tracks(
    tracks: Blocks, track_count: int, mixture: Blocks, input_rate: int, model_rate: int, options: Options
) -> Blocks:
    """Convert (tracks, samples) blocks at `model_rate` to the rate, bandwidth and length of `mixture`.

    With `options.residual`, a last row is the mixture minus all tracks.
    """
    mixture, high_band_mixture = tee_blocks(mixture)
    mixture_reader = BlockReader(mixture)
    extender = BandwidthExtender(input_rate, model_rate, track_count, restores_high_band=not options.raw)
    for block in extender.extend_stream(
        tracks, _remove_dc_unless_raw(high_band_mixture, input_rate, options)
    ):
        mixture_block = mixture_reader.read(block.shape[1])
        block = limit_attenuation(block, mixture_block, options.max_attenuation)
        yield np.vstack([block, mixture_block - block.sum(0)]) if options.residual else block


def _remove_dc_unless_raw(mixture: Blocks, sample_rate: int, options: Options) -> Blocks:
    return mixture if options.raw else remove_dc_offset(mixture, DC_WINDOW_SECONDS * sample_rate)
