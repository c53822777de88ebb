"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each matrix's gradient statistics.

Matrices of one shape are stacked and updated together. Launched one by one, their many small products
would take a GPU longer than the network does.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

BETAS = (0.95, 0.98)
STATISTICS_BETA = 0.97
REFRESH_STEPS = 40
MAX_PRECONDITIONED_SIZE = 520
"""A longer axis is not rotated."""
EPS = 1e-8


class MatrixStack:
    """The optimizer state of matrices of one shape. Axis 0 is their rows, and axis 1 their columns."""

    def __init__(self, matrices: list[nn.Parameter], is_row_sparse: bool) -> None:
        self.matrices, self.is_row_sparse = matrices, is_row_sparse
        first, count = matrices[0], len(matrices)
        self.first_moment = first.new_zeros(count, *first.shape)
        self.second_moment = torch.zeros_like(self.first_moment)
        self.statistics = {
            axis: first.new_zeros(count, size, size)
            for axis, size in enumerate(first.shape)
            if size <= MAX_PRECONDITIONED_SIZE
        }
        self.bases = {axis: torch.zeros_like(gram) for axis, gram in self.statistics.items()}

    def get_state_views(self, index: int) -> dict[str, Any]:
        """One matrix's state, in the layout of a checkpoint."""
        preconditioner: dict[str, Any] = {
            key: [stacks[axis][index] if axis in stacks else [] for axis in (0, 1)]
            for key, stacks in (("GG", self.statistics), ("Q", self.bases))
        }
        return {
            "exp_avg": self.first_moment[index],
            "exp_avg_sq": self.second_moment[index],
            **preconditioner,
        }

    def compute_direction(self, gradients: Tensor) -> Tensor:
        self.first_moment.lerp_(gradients, 1 - BETAS[0])
        self.second_moment.lerp_(self._rotate_to_eigenbases(gradients).square(), 1 - BETAS[1])
        if self.is_row_sparse:
            return self.first_moment / (self.second_moment.mean((1, 2), keepdim=True).sqrt() + EPS)
        return self._rotate_to_eigenbases(
            self._rotate_to_eigenbases(self.first_moment) / (self.second_moment.sqrt() + EPS), inverse=True
        )

    def update_statistics(self, gradients: Tensor) -> None:
        for axis, gram in self.statistics.items():
            rows = gradients.mT if axis else gradients
            gram.baddbmm_(rows, rows.mT, beta=STATISTICS_BETA, alpha=1 - STATISTICS_BETA)

    def initialize_bases(self) -> None:
        for axis, gram in self.statistics.items():
            self.bases[axis].copy_(torch.linalg.eigh(gram.double()).eigenvectors.flip(-1))

    def refresh_bases(self) -> None:
        """One power iteration, orthonormalized by Cholesky QR, which takes a whole stack at once."""
        for axis, gram in self.statistics.items():
            basis = self.bases[axis].double()
            shift = 1e-6 * gram.diagonal(0, 1, 2).sum(1).double() + 1e-30  # keeps the rank full
            product = gram.double() @ basis + shift[:, None, None] * basis
            order = (basis * product).sum(1, keepdim=True).argsort(descending=True)
            self.second_moment.copy_(self.second_moment.take_along_dim(order if axis else order.mT, 1 + axis))
            product = product.take_along_dim(order, 2)
            lower, status = torch.linalg.cholesky_ex(product.mT @ product)
            refreshed = torch.linalg.solve_triangular(lower.mT, product, upper=True, left=False)
            is_valid = (status == 0) & refreshed.isfinite().flatten(1).all(1)
            self.bases[axis].copy_(
                torch.where(is_valid[:, None, None], refreshed, basis.take_along_dim(order, 2))
            )

    def _rotate_to_eigenbases(self, x: Tensor, inverse: bool = False) -> Tensor:
        for axis, basis in self.bases.items():
            basis = basis.mT if inverse else basis
            x = x @ basis if axis else basis.mT @ x
        return x


class Soap(torch.optim.Optimizer):
    """A step is `begin_step`, `update_weights` and `end_step`. A CUDA graph can capture the second."""

    def __init__(
        self, matrices: list[nn.Parameter], weight_decay: float, row_sparse: Sequence[nn.Parameter] = ()
    ) -> None:
        """`row_sparse` lists those `matrices` in which a batch has a large gradient for only a few rows.

        All elements of such a matrix share one step size. A step size per element would amplify the small
        gradients of the other rows, and randomize them.
        """
        super().__init__(matrices, {"lr": 0.0, "weight_decay": weight_decay, "step": 0})
        groups: dict[tuple[torch.Size, bool], list[nn.Parameter]] = {}
        for matrix in matrices:
            groups.setdefault((matrix.shape, matrix in set(row_sparse)), []).append(matrix)
        self.stacks = [MatrixStack(group, is_row_sparse) for (_, is_row_sparse), group in groups.items()]
        self.step_size, self.decay_factor = matrices[0].new_zeros(()), matrices[0].new_ones(())
        for stack in self.stacks:
            self.state.update(
                {matrix: stack.get_state_views(index) for index, matrix in enumerate(stack.matrices)}
            )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        views = self.state
        super().load_state_dict(state_dict)
        for matrix, saved in self.state.items():
            for view, tensor in zip(_list_tensors(views[matrix]), _list_tensors(saved), strict=True):
                view.copy_(tensor)
        self.state = views

    def step(self, closure: Any = None) -> Any:
        self.begin_step()
        self.update_weights()
        self.end_step()

    def begin_step(self) -> None:
        (group,) = self.param_groups
        if step := group["step"]:
            self.step_size.fill_(group["lr"] * (1 - BETAS[1] ** step) ** 0.5 / (1 - BETAS[0] ** step))
            self.decay_factor.fill_(1 - group["lr"] * group["weight_decay"])

    @torch.no_grad()
    def update_weights(self) -> None:
        """The first step only collects statistics."""
        for stack in self.stacks:
            matrices: list[Any] = stack.matrices
            gradients = torch.stack([matrix.grad for matrix in matrices])
            if self.param_groups[0]["step"]:
                torch._foreach_sub_(matrices, (stack.compute_direction(gradients) * self.step_size).unbind())
                torch._foreach_mul_(matrices, self.decay_factor)
            stack.update_statistics(gradients)

    @torch.no_grad()
    def end_step(self) -> None:
        (group,) = self.param_groups
        for stack in self.stacks:
            if not group["step"]:
                stack.initialize_bases()
            elif not group["step"] % REFRESH_STEPS:
                stack.refresh_bases()
        group["step"] += 1


def _list_tensors(state: dict[str, Any]) -> list[Tensor]:
    return [state["exp_avg"], state["exp_avg_sq"], *filter(len, state["GG"] + state["Q"])]
