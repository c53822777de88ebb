"""One update: average the gradients over processes, clip them, and step."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import nn

from sepcli.training.recipe import TrainingConfig
from sepcli.training.soap import BETAS, Soap

MIN_MATRIX_SIZE = 8


class Optimizer:
    """The recipe's optimizer on the weight matrices, and AdamW on the other parameters.

    A step is `begin_step` and `end_step` on the host, around `update_weights` on the device.
    """

    def __init__(
        self,
        module: nn.Module,
        config: TrainingConfig,
        loss_scale: float = 1.0,
        row_sparse: Sequence[nn.Parameter] = (),
    ) -> None:
        """`loss_scale` multiplied the loss before the backward pass. For `row_sparse`, see `Soap`."""
        self.config, self.loss_scale = config, loss_scale
        parameters = list(module.parameters())
        # All gradients are views of one buffer, so each operation on them is one kernel.
        sizes = [parameter.numel() for parameter in parameters]
        self.gradients = torch.zeros(sum(sizes), device=parameters[0].device)
        matrices, sparse_matrices, adamw_parameters = [], [], []
        for parameter, view in zip(parameters, self.gradients.split(sizes), strict=True):
            parameter.grad = view.view_as(parameter)
            if parameter.ndim < 2 or min(len(parameter), parameter[0].numel()) < MIN_MATRIX_SIZE:
                adamw_parameters.append(parameter)
            else:  # a convolution's kernels are a matrix too
                matrices.append(nn.Parameter(parameter.detach().flatten(1)))
                matrices[-1].grad = parameter.grad.flatten(1)
                if parameter in set(row_sparse):
                    sparse_matrices.append(matrices[-1])
        decay = config.weight_decay
        matrix_optimizer: torch.optim.Optimizer
        if config.optimiser == "soap":
            matrix_optimizer = Soap(matrices, decay, sparse_matrices)
        elif config.optimiser == "muon":
            matrix_optimizer = torch.optim.Muon(matrices, weight_decay=decay, adjust_lr_fn="match_rms_adamw")
        else:
            matrix_optimizer = torch.optim.AdamW(matrices, betas=BETAS, weight_decay=decay, fused=True)
        self.torch_optimizers = [
            matrix_optimizer,
            torch.optim.AdamW(adamw_parameters, betas=BETAS, weight_decay=0, fused=True),
        ]
        self.learning_rate = self.gradients.new_zeros(())
        self.skipped_step_count = torch.zeros((), dtype=torch.long, device=self.gradients.device)
        # Muon reads its learning rate on the host, and NCCL's calls are not captured.
        self.is_capturable = (
            self.gradients.is_cuda and config.optimiser != "muon" and not dist.is_initialized()
        )

    def compute_learning_rate(self, step: int, progress: float) -> float:
        """Linear warm-up, a constant phase, then linear decay to zero at a `progress` of 1."""
        config = self.config
        return config.learning_rate * min(
            (step + 1) / config.warmup_steps, 1, (1 - progress) / (1 - config.hold)
        )

    def begin_step(self, learning_rate: float) -> None:
        self.learning_rate.fill_(learning_rate)
        for optimizer in self.torch_optimizers:
            (group,) = optimizer.param_groups
            group["lr"] = learning_rate
            if isinstance(optimizer, Soap):
                optimizer.begin_step()
            elif isinstance(optimizer, torch.optim.AdamW):
                group["capturable"] = self.is_capturable
                group["lr"] = self.learning_rate if self.is_capturable else learning_rate

    def update_weights(self) -> None:
        """A gradient that is not finite is dropped and counted, with no host synchronization."""
        if dist.is_initialized():
            dist.all_reduce(self.gradients.div_(dist.get_world_size()))
        norm = self.gradients.norm() / self.loss_scale
        self.skipped_step_count += ~norm.isfinite()
        scale = torch.where(norm.isfinite(), (self.config.clip / norm).clamp(max=1), 0)
        self.gradients.nan_to_num_(0, 0, 0).mul_(scale / self.loss_scale)
        for optimizer in self.torch_optimizers:
            if isinstance(optimizer, Soap):
                optimizer.update_weights()
            else:
                optimizer.step()
        self.gradients.zero_()

    def end_step(self) -> None:
        for optimizer in self.torch_optimizers:
            if isinstance(optimizer, Soap):
                optimizer.end_step()
