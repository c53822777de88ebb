"""The layer of TF-SplitNet: convolutions on band tokens around a transformer layer on full-band frames.

N sequences, T frames, K bands, D band channels, E frame channels.
"""

import torch.nn.functional as F
from torch import Tensor, nn

ATTENTION_GAIN = 1.5
"""Multiplies the attention logits, whose queries and keys have unit RMS."""


def apply_rms_norm(x: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=1e-6).to(x.dtype)


class AxialConvBlock(nn.Module):
    """A gated convolution along one axis of (N, T, K, D), then a convolution along the other."""

    def __init__(self, width: int, first_kernel: tuple[int, int]) -> None:
        super().__init__()
        time_size, band_size = first_kernel
        padding = (time_size // 2, band_size // 2)
        self.expand = nn.Conv2d(width, 2 * width, first_kernel, padding=padding, bias=False)
        self.project = nn.Conv2d(width, width, first_kernel[::-1], padding=padding[::-1], bias=False)

    def forward(self, bands: Tensor) -> Tensor:
        gate, value = self.expand(apply_rms_norm(bands).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).chunk(2, -1)
        return self.project((F.silu(gate) * value).permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class NormalizedAttention(nn.Module):
    """Self-attention over (N, T, E) with normalized queries and keys and no positional encoding."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.scale = head_count, ATTENTION_GAIN * (width / head_count) ** -0.5
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.project = nn.Linear(width, width, bias=False)

    def forward(self, frames: Tensor) -> Tensor:
        heads = self.qkv(apply_rms_norm(frames)).unflatten(-1, (3, self.head_count, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        query, key = apply_rms_norm(query), apply_rms_norm(key)
        attended = F.scaled_dot_product_attention(query, key, value, scale=self.scale)
        return self.project(attended.transpose(1, 2).flatten(2))


class ConvFeedForward(nn.Module):
    """A gated feed-forward layer on (N, T, E) whose gate has a depthwise convolution in time."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.expand = nn.Linear(width, 4 * width, bias=False)
        self.depthwise = nn.Conv1d(2 * width, 2 * width, 9, padding=4, groups=2 * width, bias=False)
        self.project = nn.Linear(2 * width, width, bias=False)

    def forward(self, frames: Tensor) -> Tensor:
        gate, value = self.expand(apply_rms_norm(frames)).chunk(2, -1)
        gate = gate + self.depthwise(gate.mT.contiguous()).mT
        return self.project(F.silu(gate) * value)


def add_speaker_mean(x: Tensor, normalized: Tensor, projection: nn.Module, speaker_count: int) -> Tensor:
    """Add to each stream of `x` the projected mean of `normalized` over the streams of its mixture."""
    mean = normalized.unflatten(0, (-1, speaker_count)).mean(1, keepdim=True)
    return (x.unflatten(0, (-1, speaker_count)) + projection(mean)).flatten(0, 1)


class BandLayer(nn.Module):
    def __init__(
        self,
        band_count: int,
        band_channels: int,
        frame_channels: int,
        bottleneck_channels: int,
        head_count: int,
        cross_speaker: bool,
    ) -> None:
        super().__init__()
        self.conv_in = AxialConvBlock(band_channels, first_kernel=(1, 3))
        self.squeeze = nn.Linear(band_channels, bottleneck_channels, bias=False)
        self.gather = nn.Linear(band_count * bottleneck_channels, frame_channels, bias=False)
        self.feed_forward = ConvFeedForward(frame_channels)
        self.attention = NormalizedAttention(frame_channels, head_count)
        self.scatter = nn.Linear(frame_channels, band_count * bottleneck_channels, bias=False)
        self.unsqueeze = nn.Linear(bottleneck_channels, band_channels, bias=False)
        self.conv_out = AxialConvBlock(band_channels, first_kernel=(3, 1))
        self.cross_speaker = cross_speaker
        if cross_speaker:
            self.cross_bands = nn.Linear(band_channels, band_channels, bias=False)
            self.cross_frames = nn.Linear(frame_channels, frame_channels, bias=False)

    def forward(self, bands: Tensor, frames: Tensor, speaker_count: int = 1) -> tuple[Tensor, Tensor]:
        """(N, T, K, D) and (N, T, E) to the same. `speaker_count` consecutive rows share a mixture."""
        bands = bands + self.conv_in(bands)
        normalized = apply_rms_norm(bands)
        frames = frames + self.gather(self.squeeze(normalized).flatten(2))
        if self.cross_speaker:
            bands = add_speaker_mean(bands, normalized, self.cross_bands, speaker_count)
            frames = add_speaker_mean(frames, apply_rms_norm(frames), self.cross_frames, speaker_count)
        frames = frames + self.feed_forward(frames)
        frames = frames + self.attention(frames)
        bands = bands + self.unsqueeze(
            self.scatter(apply_rms_norm(frames)).unflatten(2, (bands.shape[2], -1))
        )
        return (bands + self.conv_out(bands)).contiguous(), frames
