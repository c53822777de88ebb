"""Causal Conv-TasNet for CPU inference on blocks of a few frames, with its convolution blocks in NumPy.

At that size a call costs more than its arithmetic, and a NumPy call costs a fraction of a torch call.
Shapes: B batch, F frames, C bottleneck channels, H hidden channels.
"""

import numpy as np
import torch
from torch import Tensor

from sepcli.models.conv_tasnet import ConvBlock, ConvTasNet
from sepcli.models.norms import EPS
from sepcli.models.streaming_state import StreamingState, is_short_block


class StreamingConvTasNet(ConvTasNet):
    """It keeps the same state tensors as `ConvTasNet`, so a stream may mix short and long blocks."""

    def __init__(self, network: ConvTasNet) -> None:
        self.__dict__.update(network.__dict__)
        self.numpy_blocks = [NumpyBlock(block) for block in network.blocks if isinstance(block, ConvBlock)]

    def run_blocks(self, paths: Tensor, state: StreamingState) -> Tensor:
        if not (is_short_block(paths) and state.has_history):
            return super().run_blocks(paths, state)
        array = paths.numpy()
        for block in self.numpy_blocks:
            array = array + block.compute_output(array[..., : self.config.bottleneck], state)
        return torch.from_numpy(array)


class NumpyBlock:
    def __init__(self, block: ConvBlock) -> None:
        self.dilation = block.depthwise.dilation
        self.weights = {name: tensor.numpy() for name, tensor in block.state_dict().items()}

    def compute_output(self, x: np.ndarray, state: StreamingState) -> np.ndarray:
        """`ConvBlock.forward`: (B, F, C) to (B, F, C + skip)."""
        weights, frame_count = self.weights, x.shape[1]
        x = self._activate_and_normalize(x @ weights["expand.weight"].T + weights["expand.bias"], 1, state)
        padded = np.concatenate([state.read_array(), x], 1)
        state.write_array(padded[:, frame_count:])
        x = weights["depthwise.bias"]
        for tap, weight in enumerate(weights["depthwise.weight"]):
            x = x + padded[:, tap * self.dilation : tap * self.dilation + frame_count] * weight
        return (
            self._activate_and_normalize(x, 2, state) @ weights["project.weight"].T + weights["project.bias"]
        )

    def _activate_and_normalize(self, x: np.ndarray, index: int, state: StreamingState) -> np.ndarray:
        """PReLU and cumulative layer norm number `index`."""
        x = np.where(x > 0, x, x * self.weights[f"prelu{index}.weight"])
        sums = np.ones((*x.shape[:2], 3))
        sums[..., 1], sums[..., 2] = x.sum(-1) / x.shape[-1], np.vecdot(x, x) / x.shape[-1]
        sums = sums.cumsum(1) + state.read_array()
        state.write_array(sums[:, -1:])
        mean, power = sums[..., 1:2] / sums[..., :1], sums[..., 2:] / sums[..., :1]
        scale = (np.maximum(power - mean * mean, 0) + EPS) ** -0.5
        normalized = (x - mean.astype(np.float32)) * scale.astype(np.float32)
        return normalized * self.weights[f"norm{index}.weight"] + self.weights[f"norm{index}.bias"]
