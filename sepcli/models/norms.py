"""Layer norms over (batch, ..., channels) that differ in the axes of their statistics."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sepcli.models.configs import NormKind
from sepcli.models.streaming_state import StreamingState

EPS = 1e-8


class Norm(nn.Module):
    """`global` is the papers' gLN and `cumulative` their cLN. `frame` normalizes each frame and
    `channel` each channel; `fixed` is a batch norm with its statistics folded in."""

    def __init__(self, channels: int, kind: NormKind) -> None:
        super().__init__()
        self.kind = kind
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, state: StreamingState | None = None) -> Tensor:
        if self.kind == "fixed":
            return torch.addcmul(self.bias, x, self.weight)
        if self.kind == "frame":
            return F.layer_norm(x, x.shape[-1:], self.weight, self.bias, EPS)
        if self.kind == "cumulative":
            return self._normalize_cumulatively(x, state or StreamingState())
        if self.kind == "global" and x.is_cuda:  # group norm would leave most of the GPU idle
            variance, mean = torch.var_mean(x, tuple(range(1, x.ndim)), correction=0, keepdim=True)
            scale = self.weight * (variance.float() + EPS).rsqrt()
            return torch.addcmul((self.bias - mean * scale).to(x.dtype), x, scale.to(x.dtype))
        # Channels-last group norm is one fused pass, forward and backward.
        image = x.reshape(x.shape[0], 1, -1, x.shape[-1]).permute(0, 3, 1, 2)
        group_count = 1 if self.kind == "global" else x.shape[-1]
        normalized = F.group_norm(image, group_count, self.weight, self.bias, EPS)
        return normalized.permute(0, 2, 3, 1).reshape(x.shape)

    def _normalize_cumulatively(self, x: Tensor, state: StreamingState) -> Tensor:
        mean = x.mean(-1, dtype=torch.float32)
        moments = torch.stack([torch.ones_like(mean), mean, (x * x).mean(-1, dtype=torch.float32)], -1)
        # In float32 the sums would stop growing within hours. Apple GPUs have no float64.
        moments = moments if x.is_mps else moments.double()
        sums = moments.cumsum(1) + state.read_state(moments, x.shape[0], 1, 3)
        state.write_state(sums[:, -1:])
        mean, power = (sums[..., 1:] / sums[..., :1]).split(1, dim=-1)
        scale = ((power - mean * mean).clamp(min=0) + EPS).rsqrt()
        normalized = torch.addcmul((-mean * scale).to(x.dtype), x, scale.to(x.dtype))
        return torch.addcmul(self.bias.to(x.dtype), normalized, self.weight.to(x.dtype))
