"""The weights file: safetensors, with the architecture and its config in the metadata."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from threading import get_ident
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from sepcli.atomic import write_atomically
from sepcli.errors import SepcliError
from sepcli.models import build_network, get_architecture_name
from sepcli.models.base import Network
from sepcli.models.capabilities import Capabilities

FORMAT_VERSION = 1
NATIVE_LENGTH_MULTIPLE = 2000
"""Kernels are compiled, and GPU batches are formed, per chunk length. Padding makes lengths repeat."""


@dataclass(frozen=True)
class Model:
    """A network and how to run it. The defaults suit another tool's network, whose output must not change."""

    network: Network
    sample_rate: int
    preserves_scale: bool = False
    """The network outputs each source at its level in the mixture, so gain fitting has a prior of 1."""
    length_multiple: int = 1
    """Chunks are zero-padded to a multiple of this many samples."""
    carries_state: bool = False
    """Run the causal network statefully over the whole input, instead of on independent chunks."""

    @classmethod
    def from_native_network(cls, network: Network, sample_rate: int, preserves_scale: bool) -> "Model":
        """Create the `Model` of a network that sepcli trained or defines."""
        return cls(
            network, sample_rate, preserves_scale, NATIVE_LENGTH_MULTIPLE, network.capabilities.is_causal
        )

    @property
    def capabilities(self) -> Capabilities:
        return self.network.capabilities


def save_weights(model: Model, path: Path, dtype: torch.dtype = torch.float16) -> None:
    header = {
        "format": FORMAT_VERSION,
        "architecture": get_architecture_name(model.network),
        "config": asdict(model.network.config),
        "rate": model.sample_rate,
        "true_level": model.preserves_scale,
    }
    tensors = {
        name: (tensor.to("cpu", dtype) if tensor.is_floating_point() else tensor.cpu()).contiguous()
        for name, tensor in model.network.state_dict().items()
    }
    with write_atomically(path) as temp_path:
        temp_path.write_bytes(safetensors.torch.save(tensors, {"sepcli": json.dumps(header)}))


def is_safetensors(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(9)[8:] == b"{"


def load_weights(path: Path) -> Model:
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = json.loads((file.metadata() or {})["sepcli"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if header["format"] > FORMAT_VERSION:
            raise ValueError(
                f"expected format {FORMAT_VERSION} or lower, got {header['format']}, "
                "which needs a newer sepcli"
            )
        network = assemble_network(header["architecture"], header["config"], tensors)
        return Model.from_native_network(network, int(header["rate"]), bool(header["true_level"]))
    except KeyError as error:
        raise SepcliError(f"not a sepcli weights file: the metadata lacks the key {error}") from error
    except (safetensors.SafetensorError, OSError, ValueError, TypeError) as error:
        raise SepcliError(f"cannot load these weights: {error}") from error


def assemble_network(architecture: str, config: dict[str, Any], tensors: dict[str, Tensor]) -> Network:
    """Build a network with exactly these tensors, or raise a ValueError that names the invalid one."""
    stored_count = sum(tensor.numel() for tensor in tensors.values())
    parameter_budget, thread_id = 2 * stored_count + 1_000_000, get_ident()

    def count_parameter(module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        """Reject an invalid config before its network exhausts memory. The hook is process-wide."""
        nonlocal parameter_budget
        if (
            get_ident() == thread_id
            and (parameter_budget := parameter_budget - max(parameter.numel(), 100)) < 0
        ):
            raise ValueError(
                f"the config needs far more than the {stored_count} values in the tensors' shapes"
            )

    with nn.modules.module.register_module_parameter_registration_hook(count_parameter):
        network = build_network(architecture, config)
    expected = network.state_dict()
    for name in sorted(expected.keys() ^ tensors.keys()):
        raise ValueError(f"tensor {name} is {'missing' if name in expected else 'unexpected'}")
    for name, tensor in tensors.items():
        if tensor.shape != expected[name].shape:
            shapes = f"{tuple(tensor.shape)}, expected {tuple(expected[name].shape)}"
            raise ValueError(f"tensor {name} has the shape {shapes}")
        if not tensor.isfinite().all():
            raise ValueError(f"tensor {name} holds NaN or infinity")
    network.load_state_dict(tensors)
    return network.eval().requires_grad_(False)
