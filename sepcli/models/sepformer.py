"""SepFormer (Subakan, Ravanelli, Cornell, Bronzi and Zhong, 2021).

Shapes: B batch, F frames, G segments, K frames in a segment, D channels.
"""

import torch
from torch import Tensor, nn

from sepcli.models.configs import SepFormerConfig
from sepcli.models.dual_path import SelfAttention, compute_positional_encoding, merge_segments, split_segments
from sepcli.models.framed import MaskingSeparator
from sepcli.models.norms import Norm
from sepcli.models.streaming_state import StreamingState

GROUP_FRAMES = 1024
"""On a CPU, sequences are processed in groups of about this many frames, which fit the cache."""


class TransformerLayer(nn.Module):
    def __init__(self, config: SepFormerConfig) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(config.width, eps=1e-6)
        self.attention = SelfAttention(config.width, config.heads)
        self.norm2 = nn.LayerNorm(config.width, eps=1e-6)
        self.expand = nn.Linear(config.width, config.feed_forward)
        self.project = nn.Linear(config.feed_forward, config.width)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        return x + self.project(self.expand(self.norm2(x)).relu_())


class TransformerBlock(nn.Module):
    """A pre-norm transformer along the third axis of (B, count, length, D), with a residual."""

    def __init__(self, config: SepFormerConfig, layer_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(TransformerLayer(config) for _ in range(layer_count)))
        self.layer_norm = nn.LayerNorm(config.width, eps=1e-6)
        self.norm = Norm(config.width, "global")

    def forward(self, x: Tensor) -> Tensor:
        sequences = (x + compute_positional_encoding(x)).flatten(0, 1)
        groups = sequences.split(GROUP_FRAMES // x.shape[2] + 1) if x.is_cpu else [sequences]
        output = torch.cat([self.layer_norm(self.layers(group)) for group in groups])
        return x + self.norm(output.view(x.shape))


class SepFormer(MaskingSeparator):
    config: SepFormerConfig

    def __init__(self, config: SepFormerConfig) -> None:
        super().__init__(config)
        width = config.width
        self.encoder_norm = Norm(config.filters, "global")
        self.bottleneck = nn.Linear(config.filters, width, bias=False)
        self.along = nn.ModuleList(
            TransformerBlock(config, config.along_layers) for _ in range(config.blocks)
        )
        self.across = nn.ModuleList(
            TransformerBlock(config, config.across_layers) for _ in range(config.blocks)
        )
        self.head_input = nn.PReLU()
        self.head = nn.Linear(width, config.speakers * width)
        self.value = nn.Linear(width, width)
        self.gate = nn.Linear(width, width)
        self.out = nn.Linear(width, config.filters, bias=False)
        self.add_refiner(config)

    def compute_mask_logits(self, encoded: Tensor, samples: Tensor, state: StreamingState) -> Tensor:
        x = split_segments(self.bottleneck(self.encoder_norm(encoded)), self.config.segment)
        for intra_chunk, inter_chunk in zip(self.along, self.across, strict=True):
            x = inter_chunk(intra_chunk(x).transpose(1, 2)).transpose(1, 2)
        x = merge_segments(self.head(self.head_input(x)), encoded.shape[1]).unflatten(
            -1, (self.config.speakers, -1)
        )
        return self.out(self.value(x).tanh() * self.gate(x).sigmoid()).flatten(2)
