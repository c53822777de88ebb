"""Read a pickle without executing code, and rename its tensors."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.torch_version import TorchVersion

from sepcli.errors import SepcliError

NUMPY_SCALAR = np.float64(0).__reduce__()[0]
SAFE_GLOBALS: list[Any] = [
    TorchVersion,
    np.dtype,
    *(type(np.dtype(kind)) for kind in ("f4", "f8", "i4", "i8")),
    (NUMPY_SCALAR, "numpy.core.multiarray.scalar"),
    (NUMPY_SCALAR, "numpy._core.multiarray.scalar"),
]
"""The types of the library versions and scores that Asteroid stores."""


def read_pickle(path: Path) -> Mapping[str, Any]:
    with path.open("rb") as file, warnings.catch_warnings(), torch.serialization.safe_globals(SAFE_GLOBALS):
        warnings.simplefilter("ignore")
        try:
            checkpoint = torch.load(file, map_location="cpu", weights_only=True)
        except Exception as error:  # a damaged pickle can fail in any way
            if forbidden_global := re.search(r"GLOBAL (\S+)", str(error)):
                raise SepcliError(
                    f"{path.name} holds the Python object {forbidden_global[1]}; sepcli never runs such code"
                ) from error
            raise SepcliError(f"{path.name} is damaged, truncated, or not a checkpoint") from error
    if not isinstance(checkpoint, Mapping):
        raise SepcliError(
            f"{path.name} is not a checkpoint: expected a dict, got a {type(checkpoint).__name__}"
        )
    return checkpoint


class StateDictConverter:
    """Moves tensors from another tool's names (`source`) to sepcli's (`target`), using each exactly once."""

    def __init__(self, state_dict: Mapping[str, Any]) -> None:
        self.remaining = dict(state_dict)
        self.converted: dict[str, Tensor] = {}

    def get_tensor(self, name: str) -> Tensor:
        if not isinstance(self.remaining.get(name), Tensor):
            raise ValueError(f"tensor {name} is missing")
        return self.remaining[name].float()

    def pop_tensor(self, name: str) -> Tensor:
        """Flatten the kernel axis of a 1x1 convolution, or the channel axis of a one-channel one."""
        tensor = self.get_tensor(name)
        del self.remaining[name]
        return tensor.flatten(1) if tensor.ndim > 1 else tensor

    def count_layers(self, prefix: str) -> int:
        """Return the number of numbered layers under `prefix`."""
        return 1 + max(
            (int(name[len(prefix) :].split(".")[0]) for name in self.remaining if name.startswith(prefix)),
            default=0,
        )

    def move_layer(self, target: str, source: str, parts: tuple[str, ...] = ("weight", "bias")) -> None:
        for part in parts:
            self.converted[f"{target}.{part}"] = self.pop_tensor(f"{source}.{part}")

    def move_weight(self, target: str, source: str) -> None:
        self.move_layer(target, source, ("weight",))

    def move_tcn_block(self, target: str, layers: list[str], outputs: list[str]) -> None:
        """Move a Conv-TasNet block except its norms, given its six layers and its 1x1 output layers."""
        self.move_layer(f"{target}.expand", layers[0])
        self.move_weight(f"{target}.prelu1", layers[1])
        self.move_layer(f"{target}.depthwise", layers[3])
        self.converted[f"{target}.depthwise.weight"] = self.converted[f"{target}.depthwise.weight"].T
        self.move_weight(f"{target}.prelu2", layers[4])
        for part in ("weight", "bias"):
            self.converted[f"{target}.project.{part}"] = torch.cat(
                [self.pop_tensor(f"{name}.{part}") for name in outputs]
            )

    def get_state_dict(self) -> dict[str, Tensor]:
        if self.remaining:
            raise ValueError(f"tensor {next(iter(self.remaining))} is unexpected")
        return self.converted
