"""TIGER's layer: a multi-scale convolution and an attention, both along one axis of the band-frame grid.

B batch, L positions along the layer's axis, R rows (positions along the other axis), N rows of a tile,
C channels, H heads, D channels per head. Activations are channels-last, except inside the attention.
"""

import math
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.configs import TigerConfig
from sepcli.models.norms import Norm

KERNEL_SIZE = 5
LAYER_NORM_EPS = 1e-5
MIN_ATTENTION_WEIGHT = 1e-20
"""Lower weights become 0, because products with denormal numbers are slow on a CPU."""
TILE_POSITIONS = 3200
"""On a CPU, rows are processed in tiles of about this many positions, whose activations stay in cache."""


class DepthwiseConv(nn.Conv2d):
    """(N, L, C) to (N, ceil(L / stride), C). As a 2-D convolution, it needs no change of layout."""

    def __init__(self, channels: int, stride: int = 1, bias: bool = True) -> None:
        padding = (0, KERNEL_SIZE // 2)
        super().__init__(
            channels, channels, (1, KERNEL_SIZE), (1, stride), padding, groups=channels, bias=bias
        )

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.unsqueeze(0).permute(0, 3, 1, 2)).permute(0, 2, 3, 1).squeeze(0)


class ChannelScale(nn.Module):
    """A depthwise convolution with a kernel size of 1."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(channels).uniform_(-1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.weight.to(x.dtype)


class NormalizedLayer(nn.Module):
    """A layer, then a norm over each row's positions and channels."""

    def __init__(self, layer: nn.Module, channels: int) -> None:
        super().__init__()
        self.layer, self.norm = layer, Norm(channels, "global")

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.layer(x))


class GatedFusion(nn.Module):
    """Gates and shifts features by a context of another length."""

    def __init__(self, channels: int, is_pointwise: bool) -> None:
        super().__init__()
        self.value, self.gate, self.shift = (
            NormalizedLayer(
                ChannelScale(channels) if is_pointwise else DepthwiseConv(channels, bias=False), channels
            )
            for _ in range(3)
        )

    def forward(self, x: Tensor, context: Tensor) -> Tensor:
        indices = get_nearest_indices(context.shape[1], x.shape[1], x.device)
        gate = self.gate(context).sigmoid_().index_select(1, indices)
        return self.shift(context).index_select(1, indices).addcmul_(self.value(x), gate)


@lru_cache(256)
def get_nearest_indices(source_length: int, target_length: int, device: torch.device) -> Tensor:
    """The source position of each target position. Gathering them is faster than `F.interpolate`."""
    with torch.inference_mode(False):  # a cached inference tensor would break a later backward pass
        positions = torch.arange(source_length, dtype=torch.float32)
        return F.interpolate(positions[None, None], target_length).flatten().to(device, torch.long)


class MultiScaleConv(nn.Module):
    """(N, L, C) to the same, through a pyramid whose levels each halve L."""

    def __init__(self, config: TigerConfig) -> None:
        super().__init__()
        hidden, levels = config.hidden_channels, range(config.levels)
        self.expand = NormalizedLayer(nn.Linear(config.channels, hidden), hidden)
        self.activation = nn.PReLU()
        self.pyramid = nn.ModuleList(
            NormalizedLayer(DepthwiseConv(hidden, stride=2 if level else 1), hidden) for level in levels
        )
        self.context_input = NormalizedLayer(nn.Linear(hidden, hidden, bias=False), hidden)
        self.context_conv = DepthwiseConv(hidden)
        self.context_output = NormalizedLayer(nn.Linear(hidden, hidden, bias=False), hidden)
        self.dropout = nn.Dropout(config.dropout)
        self.context_fusions = nn.ModuleList(GatedFusion(hidden, is_pointwise=True) for _ in levels[1:])
        self.level_fusions = nn.ModuleList(GatedFusion(hidden, is_pointwise=False) for _ in levels[1:])
        self.project = nn.Linear(hidden, config.channels)

    def forward(self, x: Tensor) -> Tensor:
        levels = [self.activation(self.expand(x))]
        for layer in self.pyramid:
            levels.append(layer(levels[-1]))
        *levels, context = levels[1:]
        for level in levels:
            pooled = F.adaptive_avg_pool2d(level.unsqueeze(1).permute(0, 3, 1, 2), (1, context.shape[1]))
            context = context + pooled.permute(0, 2, 3, 1).squeeze(1)
        context = self.dropout(self.context_conv(self.context_input(context)).relu())
        context = self.dropout(self.context_output(context))
        levels = [fusion(level, context) for fusion, level in zip(self.context_fusions, levels, strict=True)]
        # The published weights were trained with the next finer level as the first context, where the paper
        # has the coarsest. So the coarsest level contributes only to the pooled context above.
        merged = levels[-2]
        for fusion, level in reversed(list(zip(self.level_fusions, levels, strict=True))):
            merged = fusion(level, merged)
        return self.project(merged) + x


class HeadProjection(nn.Module):
    """(B, N, L, C) to (B, H, D * N, L): per head, a linear layer, a PReLU and a norm over D.

    With the channels first, the norm is vectorized even for D = 4, and attention needs no transposed copy.
    """

    def __init__(self, channels: int, head_count: int, head_channels: int) -> None:
        super().__init__()
        self.linear = nn.Linear(channels, head_count * head_channels)
        self.activation = nn.PReLU(head_count)
        self.norm_weight = nn.Parameter(torch.ones(head_count, head_channels, 1))
        self.norm_bias = nn.Parameter(torch.zeros(head_count, head_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.linear.weight.expand(len(x), -1, -1)
        heads = torch.baddbmm(self.linear.bias[:, None], weight, x.flatten(1, 2).mT)
        heads = self.activation(heads.unflatten(1, self.norm_weight.shape[:2]))
        heads = heads - heads.mean(2, keepdim=True)
        heads = heads * (heads.square().mean(2, keepdim=True) + LAYER_NORM_EPS).rsqrt()
        heads = torch.addcmul(self.norm_bias.to(heads.dtype), heads, self.norm_weight.to(heads.dtype))
        return heads.view(*heads.shape[:2], -1, x.shape[2])


class AxisLayer(nn.Module):
    """(B, R, L, C) to (B, L, R, C), which is the input layout of the layer for the other axis."""

    def __init__(self, config: TigerConfig) -> None:
        super().__init__()
        channels, heads = config.channels, config.heads
        self.key_channels = config.key_channels
        self.convolution = MultiScaleConv(config)
        self.query = HeadProjection(channels, heads, config.key_channels)
        self.key = HeadProjection(channels, heads, config.key_channels)
        self.value = HeadProjection(channels, heads, channels // heads)
        self.attention_output = nn.Sequential(
            nn.Linear(channels, channels), nn.PReLU(), nn.LayerNorm(channels, LAYER_NORM_EPS)
        )
        self.norm = nn.LayerNorm(channels, LAYER_NORM_EPS)

    def forward(self, x: Tensor) -> Tensor:
        """A position's query, key and value span all rows, so the attention scores are a sum over tiles."""
        batch_size, row_count, length, _ = x.shape
        tile_count = math.ceil(batch_size * row_count * length / TILE_POSITIONS) if x.is_cpu else 1
        tiles = x.chunk(tile_count, 1)
        features, scores = [], x.new_zeros((), dtype=torch.float32)
        for tile in tiles:
            features.append(convolved := self.convolution(tile.flatten(0, 1)).view(tile.shape))
            scores = scores + self.query(convolved).mT @ self.key(convolved)
        weights = (scores * (row_count * self.key_channels) ** -0.5).softmax(-1)
        weights = F.threshold(weights, MIN_ATTENTION_WEIGHT, 0).mT.contiguous()  # (B, H, L, L)
        outputs = []
        for tile, convolved in zip(tiles, features, strict=True):
            heads = (self.value(convolved) @ weights).view(batch_size, x.shape[-1], -1)  # (B, C, N * L)
            attended = self.attention_output(heads.mT).view(tile.shape)
            outputs.append((self.norm(attended + convolved) + tile).transpose(1, 2))
        return torch.cat(outputs, 2)
