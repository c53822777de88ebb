"""Random draws on a device, from torch's default generator."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Sampler:
    """No draw synchronizes with the host, so a CUDA graph can capture it."""

    device: torch.device

    def draw_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(shape, device=self.device)

    def draw_normal(self, deviation: float, *shape: int) -> Tensor:
        return deviation * torch.randn(shape, device=self.device)

    def draw_bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) < probability

    def draw_integers(self, low: int, high: int, *shape: int) -> Tensor:
        """From `low` to `high` - 1."""
        return torch.randint(low, high, shape, device=self.device)

    def add_gumbel_noise(self, log_weights: Tensor, *shape: int) -> Tensor:
        """(*shape, classes) keys. The k largest of a row are k draws without replacement."""
        uniform = self.draw_uniform(0, 1, *shape, log_weights.shape[-1]).clamp(1e-12, 1 - 1e-7)
        return log_weights - (-uniform.log()).log()


def can_branch_on_values(device: torch.device) -> bool:
    """Reading a tensor on the host is free on a CPU. It stalls a GPU, and a CUDA graph cannot capture it."""
    return device.type == "cpu"


def replace_rows(
    base: Tensor, is_selected: Tensor, compute_rows: Callable[..., Tensor], *inputs: Tensor
) -> Tensor:
    """`base`, with the rows marked in `is_selected` replaced by those of `compute_rows(*inputs)`.

    On a CPU only the selected rows are computed; elsewhere all are, which keeps the shapes static.
    """
    if not can_branch_on_values(base.device):
        return torch.where(is_selected.view(-1, *[1] * (base.ndim - 1)), compute_rows(*inputs), base)
    if not len(indices := is_selected.nonzero()[:, 0]):
        return base
    return base.index_copy(0, indices, compute_rows(*(tensor[indices] for tensor in inputs)))
