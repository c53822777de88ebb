"""The `voiceprint` speaker encoder: log-mel frames, a TDNN and statistics pooling.

A second head (`crowd`) detects overlapping speakers from the same statistics.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.base import EmbeddingNetwork
from sepcli.models.configs import VoiceprintConfig
from sepcli.models.packing import compute_packed_spans
from sepcli.models.spectra import create_mel_filterbank

HOP = 320
"""Samples per frame: 20 ms at 16 kHz."""
WINDOW = 512
FRAME_MULTIPLE, CLIP_MULTIPLE = 128, 16
"""oneDNN compiles and caches kernels per shape, so packed inputs are padded to multiples of these."""


class TdnnLayer(nn.Module):
    """A three-tap convolution over (batch, frames, channels), ReLU and batch norm."""

    def __init__(self, in_channels: int, out_channels: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.linear = nn.Linear(3 * in_channels if dilation else in_channels, out_channels)
        self.norm = nn.BatchNorm1d(out_channels)

    def forward(self, x: Tensor) -> Tensor:
        if dilation := self.dilation:
            padded = F.pad(x, (0, 0, dilation, dilation))
            x = torch.cat([padded[:, : -2 * dilation], x, padded[:, 2 * dilation :]], dim=-1)
        return self.norm(self.linear(x).relu_().flatten(0, 1)).unflatten(0, x.shape[:2])


class Voiceprint(EmbeddingNetwork):
    config: VoiceprintConfig
    window: Tensor
    mel_filterbank: Tensor

    def __init__(self, config: VoiceprintConfig) -> None:
        super().__init__(config)
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)
        self.gap_frames = max(2, *config.dilations)
        # Each row is repeated, for the squares of a bin's real and imaginary parts.
        self.register_buffer(
            "mel_filterbank",
            create_mel_filterbank(config.bands, WINDOW // 2 + 1).repeat_interleave(2, 0),
            False,
        )
        self.stem = TdnnLayer(config.bands, config.width, 1)
        self.layers = nn.ModuleList(TdnnLayer(config.width, config.width, d) for d in config.dilations)
        self.widen = TdnnLayer(config.width, config.pooled, 0)
        self.embed = nn.Linear(2 * config.pooled, config.size)
        self.norm = nn.BatchNorm1d(config.size, affine=False)
        self.crowd = nn.Sequential(nn.Linear(2 * config.pooled, 32), nn.ReLU(), nn.Linear(32, 1))

    def embed_batch(self, waveforms: Tensor) -> Tensor:
        return self(waveforms)[0]

    def embed_clips(self, clips: Sequence[Tensor]) -> Tensor:
        """Pack the clips into one row, which costs a third as much as one call per clip."""
        lengths = [len(clip) // HOP + 1 for clip in clips]
        spans, frame_count = compute_packed_spans(lengths, self.gap_frames, FRAME_MULTIPLE)
        speech = torch.zeros(1, frame_count * HOP - 1)
        clip_masks = torch.zeros(1, len(clips) + -len(clips) % CLIP_MULTIPLE, frame_count)
        for index, (clip, span) in enumerate(zip(clips, spans, strict=True)):
            speech[0, span.start * HOP : span.start * HOP + len(clip)] = clip
            clip_masks[0, index, span] = 1
        vectors, _ = self(speech.to(self.window.device), clip_masks.to(self.window.device))
        return vectors[: len(clips)]

    def forward(self, speech: Tensor, clip_masks: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map (batch, samples) to unit vectors (batch, size) and overlap logits (batch,).

        The result is independent of level and pauses. A row may contain many clips, `gap_frames` apart:
        `clip_masks`, (batch, clips, frames), is then 1 in the frames of each, and each gets a result.
        """
        frames = F.pad(speech, (WINDOW // 2, WINDOW // 2)).unfold(-1, WINDOW, HOP)
        squares = torch.view_as_real(torch.fft.rfft(frames * self.window)).square_().flatten(2)
        mel = (squares @ self.mel_filterbank).float()
        with torch.autocast(speech.device.type, enabled=False):
            frame_power = mel.mean(-1).unsqueeze(1) + 1e-20
            clip_masks = torch.ones_like(frame_power) if clip_masks is None else clip_masks
            power_weights = F.normalize(clip_masks * frame_power, 1, -1, 1e-30)
            level = (frame_power * power_weights).sum(-1, keepdim=True).mT @ clip_masks + 1e-20
            weight = F.normalize(clip_masks * (frame_power / (frame_power + 3e-3 * level)), 1, -1)
            # The floor masks separation artifacts more than 45 dB below the speech.
            x = (mel / level.mT + 3e-5).log() / 3 + 2
            frame_mask = clip_masks.sum(1).unsqueeze(-1)
        x = self.stem(x * frame_mask)
        frame_mask = frame_mask.to(x.dtype)
        for layer in self.layers:
            x = x + layer(x * frame_mask)
        x = self.widen(x)
        mean, mean_square = (weight @ x).float(), (weight @ x.square()).float()
        deviation = (mean_square - mean.square()).clamp(min=1e-4).sqrt()
        statistics = torch.cat([mean, deviation], dim=-1).flatten(0, 1)
        embeddings = F.normalize(self.norm(self.embed(statistics).float()), dim=-1)
        return embeddings, self.crowd(statistics)[:, 0].float()
