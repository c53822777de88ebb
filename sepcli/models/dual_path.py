"""Components of dual-path networks, which alternate intra-chunk and inter-chunk processing of segments.

Shapes: B batch, F frames, G segments, K frames in a segment, D channels.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.spectra import overlap_add


def split_segments(x: Tensor, size: int) -> Tensor:
    """(B, F, D) to half-overlapped (B, G, K, D), zero-padded at both ends."""
    half = size // 2
    end_padding = size - (half + x.shape[1]) % size
    halves = F.pad(x, (0, 0, half, end_padding + half)).unflatten(1, (-1, half))
    return torch.cat([halves[:, :-1], halves[:, 1:]], dim=2)


def merge_segments(segments: Tensor, frame_count: int) -> Tensor:
    """Overlap-add (B, G, K, D) back to (B, F, D)."""
    half = segments.shape[2] // 2
    return overlap_add(segments, half)[:, half : half + frame_count]


def compute_positional_encoding(x: Tensor) -> Tensor:
    """Return the sinusoidal encoding for (..., length, D), with sines on the even channels."""
    length, width = x.shape[-2:]
    frequencies = torch.exp(torch.arange(0, width, 2, device=x.device) * (-math.log(10000.0) / width))
    angles = torch.arange(length, device=x.device).unsqueeze(1) * frequencies
    return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(1).to(x.dtype)


class SelfAttention(nn.Module):
    """Multi-head self-attention over (batch, length, D)."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        if query.is_cpu and query.requires_grad:
            # On short sequences the fused kernel's backward pass is ten times slower than this.
            attended = ((query * query.shape[-1] ** -0.5) @ key.mT).softmax(-1) @ value
        else:
            attended = F.scaled_dot_product_attention(query, key, value)
        return self.out(attended.transpose(1, 2).flatten(2))
