"""A speaker encoder for short segments of separated speech: a ResNet stem, a TDNN and attentive pooling.

It normalizes the level but not the mean spectrum, which discriminates speakers within one recording.
B batch, L samples at 16 kHz, T frames.
"""

from collections.abc import Sequence
from itertools import batched
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from sepcli.models.base import EmbeddingNetwork
from sepcli.models.configs import MEL_BAND_STRIDE, SpeakerEncoderConfig
from sepcli.models.packing import compute_packed_spans
from sepcli.models.spectra import compute_power, create_mel_filterbank

WINDOW, HOP = 512, 160
FRAME_STRIDE = 2
CLIPS_PER_ROW, FRAME_MULTIPLE = 8, 64

type Kernel = tuple[int, int]


class ConvNorm(nn.ModuleList):
    """A convolution over (B, channels, T, bands), dilated in time, and a batch norm."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel: Kernel = (3, 3),
        stride: Kernel = (1, 1),
        dilation: int = 1,
    ) -> None:
        padding = (kernel[0] // 2 * dilation, kernel[1] // 2)
        convolution = nn.Conv2d(in_channels, out_channels, kernel, stride, padding, (dilation, 1), bias=False)
        super().__init__([convolution, nn.BatchNorm2d(out_channels)])

    def fold_norm(self) -> None:
        convolution, norm = self
        assert isinstance(convolution, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d)
        self[0], self[1] = fuse_conv_bn_eval(convolution, norm), nn.Identity()

    def forward(self, x: Tensor, gap_indices: Tensor | None) -> Tensor:
        """The frames at `gap_indices` lie between packed clips, and are zeroed to act as padding."""
        convolution, norm = self
        assert isinstance(convolution, nn.Conv2d)
        x = norm(_convolve_over_time(x, convolution) if x.shape[3] == 1 else convolution(x))
        return x if gap_indices is None else x.index_fill_(2, gap_indices, 0)


class ResidualBlock(nn.Module):
    def __init__(
        self, channels: int, kernels: tuple[Kernel, Kernel] = ((3, 3), (3, 3)), dilation: int = 1
    ) -> None:
        super().__init__()
        self.first, self.second = (
            ConvNorm(channels, channels, kernel, dilation=dilation) for kernel in kernels
        )

    def forward(self, x: Tensor, gap_indices: Tensor | None) -> Tensor:
        return self.second(self.first(x, gap_indices).relu_(), gap_indices).add_(x).relu_()


class SpeakerEncoder(EmbeddingNetwork):
    window: Tensor
    filterbank: Tensor

    def __init__(self, config: SpeakerEncoderConfig) -> None:
        super().__init__(config)
        (first_channels, second_channels), channels = config.stem_channels, config.channels
        self.gap_frames = max(config.dilations, default=1)
        self.register_buffer("window", torch.hann_window(WINDOW), persistent=False)
        filterbank = create_mel_filterbank(config.mel_bands, WINDOW // 2 + 1)
        self.register_buffer("filterbank", filterbank, persistent=False)
        self.stem = nn.Sequential(
            ConvNorm(1, first_channels, (5, 5), (FRAME_STRIDE, 2)),
            nn.ReLU(inplace=True),
            ResidualBlock(first_channels),
            ConvNorm(first_channels, second_channels, stride=(1, 2)),
            nn.ReLU(inplace=True),
            ResidualBlock(second_channels),
            ConvNorm(second_channels, second_channels, stride=(1, 2)),
            nn.ReLU(inplace=True),
            ResidualBlock(second_channels),
        )
        self.tdnn = nn.Sequential(
            ConvNorm(second_channels * config.mel_bands // MEL_BAND_STRIDE, channels, (1, 1)),
            nn.ReLU(inplace=True),
            *(ResidualBlock(channels, ((3, 1), (1, 1)), dilation) for dilation in config.dilations),
            ConvNorm(channels, 2 * channels, (1, 1)),
            nn.ReLU(inplace=True),
        )
        self.attention = nn.Sequential(nn.Linear(2 * channels, 64), nn.Tanh(), nn.Linear(64, 2 * channels))
        self.head = nn.Sequential(
            nn.BatchNorm1d(4 * channels),
            nn.Linear(4 * channels, config.embedding_size, bias=False),
            nn.BatchNorm1d(config.embedding_size, affine=False),
        )

    def copy_for_inference(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Fold each batch norm into the convolution before it."""
        network = super().copy_for_inference(device, dtype)
        for module in list(network.modules()):
            if isinstance(module, ConvNorm):
                module.fold_norm()
        return network

    def forward(self, waveform: Tensor) -> Tensor:
        """(B, L) at any level to (B, embedding_size) unit vectors."""
        frames = self._encode_frames(self._compute_features(waveform), None)
        return self._project_statistics(_pool_statistics(frames, self.attention(frames)))

    def embed_clips(self, clips: Sequence[Tensor]) -> Tensor:
        """Pack the clips into rows of a few lengths, since oneDNN compiles and caches kernels per shape."""
        features = [self._compute_features(clip[None].to(self.window.device))[0] for clip in clips]
        statistics = [
            row for group in batched(features, CLIPS_PER_ROW) for row in self._pool_packed_clips(group)
        ]
        return self._project_statistics(torch.cat(statistics))

    def _pool_packed_clips(self, features: Sequence[Tensor]) -> list[Tensor]:
        """The (1, statistics) of each clip's (T, bands) features. Lengths and spans count strided frames."""
        lengths = [-(-len(clip) // FRAME_STRIDE) for clip in features]
        spans, frame_count = compute_packed_spans(lengths, self.gap_frames, FRAME_MULTIPLE)
        row = self.window.new_zeros(1, FRAME_STRIDE * frame_count, features[0].shape[1])
        is_gap = self.window.new_ones(frame_count, dtype=torch.bool)
        for clip, span in zip(features, spans, strict=True):
            row[0].narrow(0, FRAME_STRIDE * span.start, len(clip)).copy_(clip)
            is_gap[span] = False
        frames = self._encode_frames(row, is_gap.nonzero()[:, 0])
        logits = self.attention(frames)
        return [_pool_statistics(frames[:, span], logits[:, span]) for span in spans]

    def _compute_features(self, waveform: Tensor) -> Tensor:
        """(B, L) to (B, T, bands): the log-mel spectrum, relative to its mean power."""
        with torch.autocast(waveform.device.type, enabled=False):
            padded = F.pad(waveform, (0, max(WINDOW - waveform.shape[-1], 0)))
            mel = (
                compute_power(torch.fft.rfft(padded.unfold(-1, WINDOW, HOP) * self.window)) @ self.filterbank
            )
            return (mel / (mel.mean((1, 2), keepdim=True) + 1e-20) + 1e-4).log() / 3 + 1.5

    def _encode_frames(self, features: Tensor, gap_indices: Tensor | None) -> Tensor:
        """(B, T, bands) to (B, T / FRAME_STRIDE, 2 * channels)."""
        x = _run_layers(self.stem, features.unsqueeze(3).permute(0, 3, 1, 2), gap_indices)
        x = x.permute(0, 2, 3, 1).flatten(2).unsqueeze(2).permute(0, 3, 1, 2)
        return _run_layers(self.tdnn, x, gap_indices).squeeze(3).mT

    def _project_statistics(self, statistics: Tensor) -> Tensor:
        return F.normalize(self.head(statistics).float(), dim=-1)


def _convolve_over_time(x: Tensor, convolution: nn.Conv2d) -> Tensor:
    """`convolution(x)` for one band, with time on the last axis: oneDNN is twice as fast on a wide input."""
    weight, padding, dilation = convolution.weight.mT, convolution.padding[0], convolution.dilation[0]
    return F.conv2d(x.mT, weight, convolution.bias, padding=(0, int(padding)), dilation=(1, dilation)).mT


def _run_layers(layers: nn.Sequential, x: Tensor, gap_indices: Tensor | None) -> Tensor:
    for layer in layers:
        x = layer(x) if isinstance(layer, nn.ReLU) else layer(x, gap_indices)
    return x


def _pool_statistics(frames: Tensor, logits: Tensor) -> Tensor:
    """Each channel's mean and standard deviation over (B, T, channels), weighted by softmax(`logits`)."""
    weights = logits.float().softmax(1)
    mean = (weights * frames).sum(1)
    deviation = ((weights * frames * frames).sum(1) - mean.square()).clamp(min=1e-4).sqrt()
    return torch.cat([mean, deviation], -1)
