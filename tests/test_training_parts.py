"""The SOAP optimizer, and warm starts from smaller networks."""

import pytest
import torch
from pytorch_optimizer import SOAP
from torch import nn

from sepcli.errors import SepcliError
from sepcli.models import build_network
from sepcli.training.soap import Soap
from sepcli.training.warm_start import warm_start
from tests.support import compute_snr_db

SANDGLASSET = {
    "filters": 16,
    "width": 8,
    "hidden": 4,
    "heads": 2,
    "segment": 8,
    "factors": [2, 4],
    "spectrum": 128,
}
CONV_TASNET = {
    "filters": 16,
    "bottleneck": 6,
    "hidden": 8,
    "skip": 0,
    "blocks": 2,
    "repeats": 1,
    "spectrum": 128,
}


def run_optimizer_steps(optimizer, matrices, steps):
    for step in steps:
        torch.manual_seed(step)
        for matrix in matrices:
            rows, columns = (torch.logspace(0, -1, size) for size in matrix.shape)
            matrix.grad = (matrix.detach() + torch.randn_like(matrix)) * rows[:, None] * columns
        optimizer.param_groups[0]["lr"] = 0.01
        optimizer.step()


def test_soap_matches_pytorch_optimizer_after_loading_its_state():
    torch.manual_seed(0)
    reference_matrices = [nn.Parameter(torch.randn(shape)) for shape in [(8, 12), (12, 8), (8, 12), (600, 8)]]
    settings = {"shampoo_beta": 0.97, "precondition_frequency": 40, "max_precondition_dim": 520}
    reference = SOAP(reference_matrices, betas=(0.95, 0.98), weight_decay=0.1, **settings)
    run_optimizer_steps(reference, reference_matrices, range(5))
    initial_values = torch.cat([matrix.detach().flatten() for matrix in reference_matrices])
    actual_matrices = [nn.Parameter(matrix.detach().clone()) for matrix in reference_matrices]
    soap = Soap(actual_matrices, 0.1)
    soap.load_state_dict(reference.state_dict())
    run_optimizer_steps(reference, reference_matrices, range(5, 100))
    run_optimizer_steps(soap, actual_matrices, range(5, 100))
    updates = [
        (torch.cat([m.detach().flatten() for m in matrices]) - initial_values).numpy()
        for matrices in (actual_matrices, reference_matrices)
    ]
    assert compute_snr_db(*updates) > 50


@pytest.mark.parametrize("rank", [0, 1, 12])
def test_soap_keeps_its_bases_orthonormal(rank):
    torch.manual_seed(0)
    matrix, directions = nn.Parameter(torch.randn(12, 40)), torch.randn(rank, 40)
    soap = Soap([matrix], 0)
    for step in range(82):
        matrix.grad = torch.randn(12, rank) @ directions * (step > 0)
        soap.step()
    for basis in soap.state[matrix]["Q"]:
        torch.testing.assert_close(basis.T @ basis, torch.eye(len(basis)), atol=1e-3, rtol=0)


def test_soap_steps_a_row_sparse_matrix_in_proportion_to_each_gradient():
    torch.manual_seed(0)
    sparse, dense = (nn.Parameter(torch.zeros(600, 8)) for _ in range(2))
    soap = Soap([sparse, dense], 0, row_sparse=[sparse])
    soap.param_groups[0]["lr"] = 0.01
    gradient = torch.randn(600, 8) * torch.where(torch.arange(600) < 300, 1, 0.01)[:, None]
    for _ in range(10):
        sparse.grad, dense.grad = gradient, gradient
        soap.step()
    torch.testing.assert_close(sparse / sparse.norm(), -gradient / gradient.norm())
    assert dense[300:].norm() > 0.9 * dense[:300].norm()


@pytest.mark.parametrize(
    ("architecture", "config", "larger_sizes"),
    [
        ("sandglasset", SANDGLASSET, {"width": 16, "hidden": 7, "factors": [2, 4, 2]}),
        ("conv-tasnet", CONV_TASNET, {"bottleneck": 9, "hidden": 16, "repeats": 2}),
    ],
)
def test_warm_start_of_a_larger_network_preserves_the_output(architecture, config, larger_sizes):
    torch.manual_seed(0)
    source = build_network(architecture, config | {"refiner": 6, "refiner_low_layers": 2}).requires_grad_(
        False
    )
    for parameter in source.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    widened = build_network(
        architecture, config | larger_sizes | {"refiner": 9, "refiner_low_layers": 3}
    ).requires_grad_(False)
    warm_start(widened, source, skip_refiner=False)
    mixture = torch.randn(1, 4000)
    assert compute_snr_db(widened(mixture)[0].numpy(), source(mixture)[0].numpy()) > 80
    first, second = widened.head.weight.T[:2]
    assert not first.equal(second)


@pytest.mark.parametrize("change", [{"hidden": 3}, {"filters": 32}, {"window": 128}, {"spectrum": 256}])
def test_warm_start_rejects_a_smaller_or_incompatible_config(change):
    with pytest.raises(SepcliError, match="is incompatible"):
        warm_start(
            build_network("sandglasset", SANDGLASSET | change),
            build_network("sandglasset", SANDGLASSET),
            skip_refiner=False,
        )
