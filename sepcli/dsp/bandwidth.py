"""Resample to a model's rate and back, restoring the band above the model's Nyquist frequency."""

from collections.abc import Iterable

import numpy as np

from sepcli.dsp.blocks import Blocks, Resampler, SampleQueue, pad_or_trim
from sepcli.dsp.streaming_resampler import StreamingResampler

FRAMES_PER_SECOND = 200
PREEMPHASIS_ORDER = 4
"""The order of the difference filter that selects the top of the model's band."""


class BandwidthExtender:
    """`downsample` takes the mixture, and `extend_bandwidth` takes the tracks separated from its result.

    With `restores_high_band`, the mixture's high band is distributed over the tracks, in proportion to each
    track's mask at the top of the model's band.
    """

    def __init__(
        self,
        input_rate: int,
        model_rate: int,
        track_count: int,
        restores_high_band: bool,
        is_streaming: bool = False,
    ) -> None:
        self.input_rate, self.model_rate, self.track_count = input_rate, model_rate, track_count
        self.restores_high_band = restores_high_band and input_rate > model_rate
        row_count = track_count + 1 if self.restores_high_band else track_count  # the mixture is the last row
        resampler_class = StreamingResampler if is_streaming and input_rate != model_rate else Resampler
        self._downsampler = resampler_class(input_rate, model_rate)
        self._upsampler = resampler_class(model_rate, input_rate, row_count)
        self._mixture, self._downsampled = SampleQueue(), SampleQueue()
        self._upsampled, self._gains = SampleQueue(row_count), SampleQueue(track_count)
        self._unframed = SampleQueue(row_count)
        self._unframed.put(np.zeros((row_count, PREEMPHASIS_ORDER), np.float32))
        self._frame_index = 0
        self._last_mask = np.zeros((track_count, 1), np.float32)

    @property
    def pending_sample_count(self) -> int:
        """The number of input samples whose output has not been returned yet."""
        return len(self._mixture)

    @property
    def downsampling_latency(self) -> int:
        """The streaming downsampler's latency in samples at the model's rate, or 0 if there is none."""
        return self._downsampler.latency_samples if isinstance(self._downsampler, StreamingResampler) else 0

    def downsample(self, block: np.ndarray, is_last: bool = False) -> np.ndarray:
        self._mixture.put(block)
        block = self._downsampler.push(block)
        if is_last:
            block = np.concatenate([block, self._downsampler.flush()])
        self._downsampled.put(block)
        return block

    def extend_bandwidth(self, tracks: np.ndarray, is_last: bool = False) -> np.ndarray:
        """Return the next samples of each track. Their total length equals the mixture's."""
        downsampled = pad_or_trim(self._downsampled.take(tracks.shape[1]), tracks.shape[1])
        if self.restores_high_band:
            tracks = np.vstack([tracks, downsampled])
            end_padding = self.model_rate // 50 if is_last else 0
            self._append_gains(pad_or_trim(tracks, tracks.shape[1] + end_padding))
        self._upsampled.put(self._upsampler.push(tracks))
        if is_last:
            self._upsampled.put(self._upsampler.flush())
            count = len(self._mixture)
        else:
            count = min(len(self._mixture), len(self._upsampled))
            if self.restores_high_band:
                count = min(count, len(self._gains))
        upsampled, mixture = pad_or_trim(self._upsampled.take(count), count), self._mixture.take(count)
        if not self.restores_high_band:
            return upsampled
        return upsampled[:-1] + self._gains.take(count) * (mixture - upsampled[-1])

    def extend_stream(self, tracks: Iterable[np.ndarray], mixture: Iterable[np.ndarray]) -> Blocks:
        """Apply `extend_bandwidth` to all of `tracks`, which were separated from `mixture`."""
        mixture_blocks, has_ended = iter(mixture), False
        for block in tracks:
            while len(self._downsampled) < block.shape[1] and not has_ended:
                has_ended = (mixture_block := next(mixture_blocks, None)) is None
                self.downsample(
                    np.zeros(0, np.float32) if mixture_block is None else mixture_block, has_ended
                )
            if (output := self.extend_bandwidth(block)).size:
                yield output
        self._mixture.put(*mixture_blocks)
        if (output := self.extend_bandwidth(np.zeros((self.track_count, 0), np.float32), is_last=True)).size:
            yield output

    def _append_gains(self, rows: np.ndarray) -> None:
        """Compute each track's mask in every complete frame, and interpolate it at the input's rate."""
        self._unframed.put(rows)
        samples = self._unframed.samples
        frame_indices = self._frame_index + np.arange(
            samples.shape[1] * FRAMES_PER_SECOND // self.model_rate + 2
        )
        edges = frame_indices * self.model_rate // FRAMES_PER_SECOND
        edges = edges[edges - edges[0] <= samples.shape[1] - PREEMPHASIS_ORDER] - edges[0]
        if len(edges) < 2:
            return
        samples = samples[:, : edges[-1] + PREEMPHASIS_ORDER]
        emphasized, samples = np.diff(samples, PREEMPHASIS_ORDER), samples[:, PREEMPHASIS_ORDER:]
        # The small full-band term determines the mask where the top of the band is empty.
        products = emphasized * emphasized[-1] + 1e-4 * samples * samples[-1]
        correlations = np.add.reduceat(products, edges[:-1], axis=1)
        masks = (correlations[:-1] / np.maximum(correlations[-1], 1e-30)).clip(0, 1)
        knots = np.hstack([self._last_mask, masks / np.maximum(masks.sum(0), 1)])
        lengths = np.diff(frame_indices[: len(edges)] * self.input_rate // FRAMES_PER_SECOND)
        offsets = (np.arange(lengths.sum()) + 1 - (lengths.cumsum() - lengths).repeat(lengths)).astype(
            np.float32
        )
        slopes = np.diff(knots) / lengths.astype(np.float32)
        self._gains.put(knots[:, :-1].repeat(lengths, axis=1) + slopes.repeat(lengths, axis=1) * offsets)
        self._unframed.take(edges[-1])
        self._frame_index, self._last_mask = self._frame_index + len(lengths), knots[:, -1:]


def limit_attenuation(
    tracks: np.ndarray, mixture: np.ndarray, max_attenuation_db: float | None
) -> np.ndarray:
    """Add back the removed signal, attenuated by `max_attenuation_db`."""
    if max_attenuation_db is None:
        return tracks
    return tracks + 10 ** (-max_attenuation_db / 20) * (mixture - tracks)
