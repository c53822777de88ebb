"""A convolution in 8-bit integers on x86 CPUs, with the oneDNN operators that `torch.compile` emits."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

ONEDNN = torch.ops.onednn
MAX_WEIGHT, MAX_ACTIVATION = 126, 127
"""Without VNNI, the processor adds pairs of products in 16 bits, which 8-bit activations would saturate."""
MIN_RANGE = 1e-20
FLOAT32_OUTPUT = 1.0, 0, torch.float32, "none", (), ""
"""The operator's last arguments: the output's scale, zero point and dtype, and no fused activation."""


class QuantizableModule(nn.Module):
    def quantize_weights(self) -> None:
        """Switch to int8 products, for CPU inference only."""
        raise NotImplementedError


class Int8ReluConv2d:
    """A ReLU, then `layer`. Weights have a scale per output channel, and activations one per call."""

    def __init__(self, layer: nn.Conv2d) -> None:
        weight = layer.weight.detach()
        scales = weight.abs().amax((1, 2, 3)).clamp(min=MIN_RANGE) / MAX_WEIGHT
        # Rounding the running sum of a kernel's taps makes their errors cancel on smooth inputs.
        sums = (weight.flatten(2) / scales[:, None, None]).cumsum(2).round()
        values = F.pad(sums, (1, 0)).diff().to(torch.int8).view(weight.shape)
        geometry = layer.stride, layer.padding, layer.dilation, layer.groups
        packed = ONEDNN.qconv_prepack(values, scales, 1.0, 0, *geometry)
        self._arguments = packed, scales, torch.zeros(len(scales), dtype=torch.long), layer.bias, *geometry

    def __call__(self, x: Tensor) -> Tensor:
        """Map (batch, height, width, channels) to the same layout."""
        scale = max(float(x.amax()), MIN_RANGE) / MAX_ACTIVATION
        shifted = torch.add(0.5, x, alpha=1 / scale).relu_()
        with np.errstate(invalid="ignore"):  # a NaN reaches the output through `scale`
            values = torch.from_numpy(shifted.numpy().astype(np.uint8))  # five times as fast as in torch
        inputs = values.permute(0, 3, 1, 2), scale, 0
        return ONEDNN.qconv_pointwise(*inputs, *self._arguments, *FLOAT32_OUTPUT).permute(0, 2, 3, 1)
