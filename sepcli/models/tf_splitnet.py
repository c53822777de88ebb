"""TF-SplitNet: a time-frequency separator for one to three speakers that also counts them.

The encoder runs once on the mixture. Its output is split into one stream per speaker, and a decoder with
shared weights runs on each stream. Each decoder stage predicts a complex filter per STFT bin; a later stage
analyses the previous stage's waveform again and corrects it.

B batch, S speakers, L samples, T frames, F bins, K bands, D band channels, E frame channels.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.band_filters import BandEmbedding, FilterHead, Stft, TapStack
from sepcli.models.band_layers import BandLayer, apply_rms_norm
from sepcli.models.base import SeparatorNetwork
from sepcli.models.configs import TFSplitNetConfig

MIN_STREAM_PROBABILITY = 0.25
"""Stream n is decoded if n or more speakers are this probable: a missed speaker is the costlier error."""


class Encoding(NamedTuple):
    length: int
    rms: Tensor
    """(B, 1): the level by which the mixture was divided."""
    spectrum: Tensor
    """(B, T, 2, F)"""
    taps: tuple[Tensor, Tensor]
    bands: Tensor
    """(B, T, K, D)"""
    frames: Tensor
    """(B, T, E)"""

    def select_examples(self, is_selected: Tensor) -> "Encoding":
        if is_selected.all():
            return self
        tensors = (self.rms, self.spectrum, *self.taps, self.bands, self.frames)
        rms, spectrum, real, imag, bands, frames = (tensor[is_selected] for tensor in tensors)
        return Encoding(self.length, rms, spectrum, (real, imag), bands, frames)


class SpeakerSplit(nn.Module):
    """(B, ..., C) to (B * S, ..., C), with one projection per stream."""

    def __init__(self, width: int, max_speakers: int) -> None:
        super().__init__()
        self.projections = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(max_speakers))

    def forward(self, x: Tensor, speaker_count: int) -> Tensor:
        normalized = apply_rms_norm(x)
        streams = [self.projections[index](normalized) for index in range(speaker_count)]
        return torch.stack(streams, 1).flatten(0, 1).to(x.dtype)


class SpeakerCounter(nn.Module):
    """Classifies the number of speakers, from 0 to `max_speakers`."""

    def __init__(self, width: int, max_speakers: int) -> None:
        super().__init__()
        self.hidden = nn.Linear(width, width)
        self.frame_head = nn.Linear(width, max_speakers + 1)
        self.chunk_hidden = nn.Linear(2 * width, width)
        self.chunk_head = nn.Linear(width, max_speakers + 1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, E) to logits of the count that is active in each frame, and present in the whole input."""
        hidden = F.silu(self.hidden(apply_rms_norm(frames)))
        pooled = torch.cat([hidden.mean(1), hidden.amax(1)], -1)
        return self.frame_head(hidden).float(), self.chunk_head(F.silu(self.chunk_hidden(pooled))).float()


class TFSplitNet(SeparatorNetwork):
    config: TFSplitNetConfig

    def __init__(self, config: TFSplitNetConfig) -> None:
        super().__init__(config)
        zones, band_channels, frame_channels = config.zones, config.band_channels, config.frame_channels
        band_count = sum(count for count, _ in zones)

        def build_layers(count: int, cross_speaker: bool) -> nn.ModuleList:
            sizes = (band_count, band_channels, frame_channels, config.bottleneck_channels, config.heads)
            return nn.ModuleList(BandLayer(*sizes, cross_speaker) for _ in range(count))

        self.stft = Stft(config.window, config.hop)
        self.tap_stack = TapStack(config.window, config.hop)
        self.embeddings = nn.ModuleList(BandEmbedding(zones, band_channels) for _ in config.decoder_layers)
        self.encoder = build_layers(config.encoder_layers, cross_speaker=False)
        self.counter = SpeakerCounter(frame_channels, config.speakers)
        self.split_bands = SpeakerSplit(band_channels, config.speakers)
        self.split_frames = SpeakerSplit(frame_channels, config.speakers)
        self.stages = nn.ModuleList(
            build_layers(count, cross_speaker=True) for count in config.decoder_layers
        )
        self.heads = nn.ModuleList(FilterHead(zones, band_channels) for _ in config.decoder_layers)

    @property
    def hop(self) -> int:
        return self.config.hop

    def encode(self, mixture: Tensor) -> Encoding:
        """(B, L) to the input of `decode`. Frame t is centred on sample `(t + 1) * hop - window / 2`."""
        rms = mixture.square().mean(-1, keepdim=True).add(1e-16).sqrt()
        spectrum = self.stft(mixture / rms)
        taps = self.tap_stack(spectrum, torch.zeros_like(spectrum))
        bands = self.embeddings[0](*taps)
        # With `requires_grad`, the first layer shares its compiled code with the others.
        frames = mixture.new_zeros(*bands.shape[:2], self.config.frame_channels)
        frames.requires_grad = bands.requires_grad
        for layer in self.encoder:
            bands, frames = layer(bands, frames)
        return Encoding(mixture.shape[-1], rms, spectrum, taps, bands, frames)

    def decode_stages(self, encoding: Encoding, speaker_count: int) -> list[Tensor]:
        """Each stage's (B, S, L) estimate, at the level of the mixture."""
        bands = self.split_bands(encoding.bands, speaker_count)
        frames = self.split_frames(encoding.frames, speaker_count)
        mixture = encoding.spectrum.unsqueeze(1)
        spectrum, taps = mixture / 2, encoding.taps
        estimates: list[Tensor] = []
        for embedding, layers, head in zip(self.embeddings, self.stages, self.heads, strict=True):
            if estimates:
                spectrum = self.stft(estimates[-1])
                detached = spectrum.detach()
                taps = self.tap_stack(detached.flatten(0, 1), (mixture - detached).flatten(0, 1))
                bands = bands + embedding(*taps)
            for layer in layers.children():
                bands, frames = layer(bands, frames, speaker_count)
            correction = head(bands, *taps).unflatten(0, (-1, speaker_count))
            estimates.append(self.stft.invert(spectrum + correction, encoding.length))
        return [estimate * encoding.rms.unsqueeze(1) for estimate in estimates]

    def decode(self, encoding: Encoding, speaker_count: int) -> Tensor:
        """(B, `speaker_count`, L)."""
        return self.decode_stages(encoding, speaker_count)[-1]

    def separate(self, mixture: Tensor, stream_count: int) -> Tensor:
        """Decode as many streams as each example has speakers, up to `stream_count`; the rest are zeros.

        With a `stream_count` of 1, that stream holds the speech of all speakers.
        """
        encoding = self.encode(mixture)
        probabilities = self.counter(encoding.frames)[1].softmax(1)
        counts = (1 - probabilities.cumsum(1)[:, :-1] > MIN_STREAM_PROBABILITY).sum(1)
        counts = counts if stream_count == 1 else counts.clamp(max=stream_count)
        streams = mixture.new_zeros(len(mixture), stream_count, encoding.length)
        for count in filter(None, counts.unique().tolist()):
            is_selected = counts == count
            selected = encoding.select_examples(is_selected)
            if count <= stream_count:
                streams[is_selected, :count] = self.decode(selected, count)
            else:
                streams[is_selected, 0] = self._decode_all_speech(selected, mixture[is_selected], count)
        return streams

    def _decode_all_speech(self, encoding: Encoding, mixture: Tensor, speaker_count: int) -> Tensor:
        """(B, L): the sum of `speaker_count` streams or a single stream, whichever is closer to `mixture`.

        A single stream loses one of two speakers, and the sum distorts one speaker who was counted as two.
        """
        single, summed = (self.decode(encoding, count).sum(1) for count in (1, speaker_count))
        single_error, summed_error = ((y - mixture).norm(dim=1, keepdim=True) for y in (single, summed))
        return torch.where(single_error < summed_error, single, summed)

    def forward(self, mixture: Tensor, speaker_count: int | None = None) -> Tensor:
        """(B, L) to (B, S, L), by default with the maximum number of streams."""
        return self.decode(self.encode(mixture), speaker_count or self.config.speakers)
