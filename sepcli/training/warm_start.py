"""Initialize a network from the tensors of another, which may be smaller."""

import re
from dataclasses import asdict

import torch
from torch import Tensor, nn

from sepcli.errors import SepcliError
from sepcli.models.base import Network
from sepcli.models.dual_path import SelfAttention

GROWABLE_KEYS = {"width", "hidden", "factors", "bottleneck", "repeats", "refiner", "refiner_low_layers"}
BLOCK_OUTPUT_PATTERN = re.compile(r"\.(project|attention\.out|nearby)\.")
SPLIT_LOG_DEVIATION = 0.5
"""Randomizes how the copies of a unit split its outgoing weights, which breaks their symmetry."""


@torch.no_grad()
def warm_start(network: Network, source: Network, skip_refiner: bool) -> None:
    """Copy the tensors of `source` into `network`.

    A wider layer duplicates the units of `source`, and an added block is initialized to the identity.
    """
    source_tensors = {
        name: tensor
        for name, tensor in source.state_dict().items()
        if not (skip_refiner and "refiner." in name)
    }
    has_refiner, can_grow = any("refiner." in name for name in source_tensors), _can_grow(source, network)
    for name, tensor in network.state_dict().items():
        source_tensor = source_tensors.get(name)
        if source_tensor is None:
            if "refiner." in name and not has_refiner:
                continue
            if not can_grow:
                raise _make_shape_error(name, tensor, "none")
            if BLOCK_OUTPUT_PATTERN.search(name):
                tensor.zero_()
        elif source_tensor.shape == tensor.shape:
            tensor.copy_(source_tensor)
        elif can_grow and all(map(int.__le__, source_tensor.shape, tensor.shape)):
            layer = network.get_submodule(name.rpartition(".")[0])
            sums_columns = isinstance(layer, nn.Linear | nn.Conv2d | nn.LSTM)
            tensor.copy_(_widen_tensor(source_tensor, tensor.shape, sums_columns))
        elif name.startswith("head.") and source_tensor.shape[1:] == tensor.shape[1:]:
            # Another speaker count: masks repeat, and the random initialization breaks their symmetry.
            tensor.mul_(0.5).add_(source_tensor[torch.arange(len(tensor)) % len(source_tensor)])
        else:
            raise _make_shape_error(name, tensor, str(tuple(source_tensor.shape)))
    for name, layer in network.named_modules():
        if isinstance(layer, SelfAttention) and (bias := source_tensors.get(f"{name}.out.bias")) is not None:
            width = layer.out.out_features
            for parameter in layer.qkv.parameters():  # duplicated units increase each query-key product
                parameter[:width] *= (len(bias) / width) ** 0.5


def _make_shape_error(name: str, tensor: Tensor, source_shape: str) -> SepcliError:
    return SepcliError(
        "start_from is incompatible with the recipe's model: "
        f"tensor {name} must have the shape {tuple(tensor.shape)}, found {source_shape}"
    )


def _can_grow(source: Network, network: Network) -> bool:
    source_values, values = asdict(source.config), asdict(network.config)
    fixed_keys = values.keys() - GROWABLE_KEYS
    return network.config.can_grow and all(source_values.get(key) == values[key] for key in fixed_keys)


def _widen_tensor(tensor: Tensor, shape: torch.Size, sums_columns: bool) -> Tensor:
    """Each copy is adjacent to its original, which preserves the layout of gates, directions and heads."""
    for axis, (source_size, size) in enumerate(zip(tensor.shape, shape, strict=True)):
        source_indices = torch.arange(size) * source_size // size
        original, tensor = tensor, tensor.index_select(axis, source_indices)
        if sums_columns and axis == 1:
            weights = (SPLIT_LOG_DEVIATION * torch.randn_like(tensor)).exp()
            totals = torch.zeros_like(original).index_add_(1, source_indices, weights)
            tensor = tensor * weights / totals[:, source_indices]
    return tensor
