"""Sandglasset (Lam, Wang, Su and Yu, 2021).

Shapes: B batch, F frames, N filters, G segments, K frames in a segment, D channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.configs import SandglassetConfig
from sepcli.models.dual_path import SelfAttention, compute_positional_encoding, merge_segments, split_segments
from sepcli.models.framed import MaskingSeparator
from sepcli.models.norms import Norm
from sepcli.models.spectra import LogSpectrum
from sepcli.models.streaming_state import StreamingState

SPECTRUM_STEP = 4
"""Encoder frames per frame of the log spectrum."""


class SandglassetBlock(nn.Module):
    """An intra-chunk BiLSTM, then inter-chunk attention on frames downsampled by `factor`."""

    def __init__(self, config: SandglassetConfig, factor: int) -> None:
        super().__init__()
        width = config.width
        self.factor = factor
        self.has_paper_wiring = config.wiring == "paper"
        self.lstm = nn.LSTM(width, config.hidden, batch_first=True, bidirectional=True)
        self.project = nn.Linear(2 * config.hidden, width)
        self.local_norm = nn.LayerNorm(width)
        self.global_norm = nn.LayerNorm(width)
        self.attention = SelfAttention(width, config.heads)
        self.dropout = nn.Dropout(config.dropout)
        if self.has_paper_wiring:  # depthwise convolutions whose kernel and stride are the factor
            self.down = nn.Parameter(torch.full((factor, width), 1 / factor))
            self.up = nn.Parameter(torch.ones(factor, width))
            self.out_norm = nn.LayerNorm(width)

    def run_intra_chunk(self, x: Tensor) -> Tensor:
        return self.project(self.lstm(x.flatten(0, 1))[0]).view(x.shape)

    def run_inter_chunk(self, downsampled: Tensor) -> Tensor:
        x = downsampled.transpose(1, 2).flatten(0, 1)
        x = self.global_norm(x + compute_positional_encoding(x) if self.has_paper_wiring else x)
        attended = self.dropout(self.attention(x))
        if self.has_paper_wiring:
            attended = self.out_norm(x + attended)
        return attended.unflatten(0, (len(downsampled), -1)).transpose(1, 2).unsqueeze(3)

    def forward(self, x: Tensor) -> Tensor:
        """(B, G, K, D) to the same."""
        if self.has_paper_wiring:
            groups = (x + self.local_norm(self.run_intra_chunk(x))).unflatten(2, (-1, self.factor))
            return (self.run_inter_chunk((groups * self.down).sum(3)) * self.up).flatten(2, 3)
        groups = (x + self.run_intra_chunk(self.local_norm(x))).unflatten(2, (-1, self.factor))
        return (groups + self.run_inter_chunk(groups.mean(3))).flatten(2, 3)


class Sandglasset(MaskingSeparator):
    config: SandglassetConfig

    def __init__(self, config: SandglassetConfig) -> None:
        super().__init__(config)
        has_paper_wiring = config.wiring == "paper"
        self.encoder_norm = nn.Identity() if has_paper_wiring else Norm(config.filters, "global")
        self.bottleneck = nn.Linear(config.filters, config.width)
        if config.spectrum:
            self.spectrum = LogSpectrum(torch.hann_window(config.spectrum), config.filters, config.width)
        self.blocks = nn.ModuleList(SandglassetBlock(config, factor) for factor in config.factors)
        self.head_input = nn.PReLU() if has_paper_wiring else nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, config.speakers * config.filters)
        self.add_refiner(config)

    def compute_mask_logits(self, encoded: Tensor, samples: Tensor, state: StreamingState) -> Tensor:
        frame_count, size = encoded.shape[1], self.config.segment
        is_shifted = self.config.segments == "shifted"
        x = self.bottleneck(self.encoder_norm(encoded))
        if self.config.spectrum:
            x = x + self._compute_spectral_features(samples)[:, :frame_count]
        if is_shifted:
            x = F.pad(x, (0, 0, 0, -(frame_count + size // 2) % size + size // 2))
            x = x.unflatten(1, (-1, size))
        else:
            x = split_segments(x, size)
        skip_connections: list[Tensor] = []
        for index, block in enumerate(self.blocks):
            x = (
                _roll_frames(block(_roll_frames(x, size // 2)), -size // 2)
                if is_shifted and index % 2
                else block(x)
            )
            if self.config.wiring == "paper":
                if index < len(self.blocks) // 2:
                    skip_connections.append(x)
                elif len(skip_connections) == len(self.blocks) - index:
                    x = x + skip_connections.pop()
        x = self.head_input(x)
        return self.head(x.flatten(1, 2)[:, :frame_count] if is_shifted else merge_segments(x, frame_count))

    def _compute_spectral_features(self, samples: Tensor) -> Tensor:
        config = self.config
        hop = SPECTRUM_STEP * config.stride
        padding = (config.spectrum - config.window - hop + config.stride) // 2  # aligns the frames' centers
        powers = self.spectrum.compute_powers(F.pad(samples, (padding, config.spectrum + hop)), hop)
        level = samples.square().mean(-1)[:, None, None] * (config.spectrum / 3) + 1e-20
        return self.spectrum(powers / level).repeat_interleave(SPECTRUM_STEP, dim=1)


def _roll_frames(segments: Tensor, shift: int) -> Tensor:
    return segments.flatten(1, 2).roll(shift, dims=1).view(segments.shape)
