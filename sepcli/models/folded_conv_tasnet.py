"""Conv-TasNet for CPU inference, with each global layer norm folded into the next layer's weights.

Shapes: F frames, C bottleneck channels.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from sepcli.models.conv_tasnet import ConvBlock, ConvTasNet
from sepcli.models.norms import EPS
from sepcli.models.streaming_state import StreamingState

ONEDNN = torch.ops.mkldnn
"""The operators that `torch.compile` emits. They accept weights prepacked for matrix multiplication."""
TYPICAL_FRAME_COUNT = 4000


class FoldedConvTasNet(ConvTasNet):
    """A gLN is one scale and one shift per chunk, so folding it saves passes over memory."""

    def __init__(self, network: ConvTasNet, dtype: torch.dtype) -> None:
        self.__dict__.update(network.__dict__)
        self.folded_blocks = [
            FoldedBlock(block, dtype) for block in network.blocks if isinstance(block, ConvBlock)
        ]
        self.dtype = dtype

    def run_blocks(self, paths: Tensor, state: StreamingState) -> Tensor:
        paths = paths.float()
        row_count = paths.shape[1] + max(block.dilation for block in self.folded_blocks)
        buffer = torch.empty(row_count, self.config.hidden, dtype=self.dtype)
        with torch.autocast("cpu", enabled=False):
            for chunk_paths in paths:
                for block in self.folded_blocks:
                    block.accumulate_output(chunk_paths, buffer)
        return paths


class FoldedBlock:
    def __init__(self, block: ConvBlock, dtype: torch.dtype) -> None:
        self.dilation = block.depthwise.dilation
        self.expand_weight, self.expand_bias = block.expand.weight.T.to(dtype), block.expand.bias.to(dtype)
        self.slopes = float(block.prelu1.weight), float(block.prelu2.weight)
        self.taps = block.depthwise.weight * block.norm1.weight
        self.tap_shifts = block.depthwise.weight * block.norm1.bias
        self.tap_bias = block.depthwise.bias
        project_weight = (block.project.weight * block.norm2.weight).to(dtype)
        self.project_weight = ONEDNN._reorder_linear_weight(project_weight, TYPICAL_FRAME_COUNT)
        self.project_row_sums = project_weight.float().sum(1)
        self.project_bias = block.project(block.norm2.bias)

    def accumulate_output(self, paths: Tensor, buffer: Tensor) -> None:
        """Add this block's output to `paths`, float32 (F, C + skip), in place."""
        frame_count, dilation, dtype = len(paths), self.dilation, buffer.dtype
        x = paths[:, : len(self.expand_weight)].to(dtype)
        # oneDNN's operator is faster here too, but it allocates, and fragments the heap by 250 MB.
        hidden = torch.addmm(self.expand_bias, x, self.expand_weight, out=buffer[:frame_count])
        mean, scale = _compute_norm_statistics(F.leaky_relu_(hidden, self.slopes[0]))
        taps = (self.taps * scale).to(dtype)
        shifts = self.tap_shifts - taps.float() * mean
        # Reshaped to rows of `dilation` frames, the convolution is undilated: 50 times faster in oneDNN.
        padded = buffer[: frame_count + -frame_count % dilation]
        padded[frame_count:] = 0
        image = padded.view(1, -1, dilation, padded.shape[1]).permute(0, 3, 1, 2)
        bias = (self.tap_bias + shifts.sum(0)).to(dtype)
        image = F.conv2d(image, taps.T[:, None, :, None], bias, padding=(1, 0), groups=len(bias))
        hidden = image.permute(0, 2, 3, 1).flatten(0, 2)[:frame_count]
        hidden[:dilation] -= shifts[0]  # the padding is zero after the norm, not before it
        hidden[-dilation:] -= shifts[2]
        mean, scale = _compute_norm_statistics(F.leaky_relu_(hidden, self.slopes[1]))
        bias = (self.project_bias / scale - self.project_row_sums * mean).to(dtype)
        paths.add_(ONEDNN._linear_pointwise(hidden, self.project_weight, bias, "none", [], ""), alpha=scale)


def _compute_norm_statistics(x: Tensor) -> tuple[float, float]:
    """Return the mean and the inverse standard deviation. Summing rows first reduces rounding error."""
    mean = float(x.sum(1).float().sum()) / x.numel()
    power = float(torch.linalg.vector_norm(x, dim=1).float().square().sum()) / x.numel()
    return mean, (max(power - mean * mean, 0) + EPS) ** -0.5
