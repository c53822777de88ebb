"""Optimized inference: bfloat16 or int8 where the hardware has it, and each architecture's own rewrites."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor

from sepcli.inference.device import has_bfloat16, has_int8
from sepcli.models.base import Network


@dataclass(frozen=True)
class OptimizedNetwork[N: Network]:
    network: N
    """Its methods must be called inside `autocast()`."""
    device: torch.device
    uses_bfloat16: bool

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.uses_bfloat16)

    def __call__(self, *inputs: Tensor) -> Tensor:
        with self.autocast():
            return self.network(*inputs)


def optimize_for_inference[N: Network](
    network: N, device: torch.device, precision: str
) -> OptimizedNetwork[N]:
    """Copy `network` to `device`. `precision` is one of `options.PRECISIONS`."""
    if precision == "plain":
        return OptimizedNetwork(copy.deepcopy(network).to(device), device, uses_bfloat16=False)
    uses_bfloat16 = precision == "auto" and has_bfloat16(device)
    uses_int8 = precision == "auto" and has_int8(device)
    dtype = torch.bfloat16 if uses_bfloat16 else torch.int8 if uses_int8 else torch.float32
    return OptimizedNetwork(network.copy_for_inference(device, dtype), device, uses_bfloat16)
