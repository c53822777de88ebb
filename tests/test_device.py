"""Device selection and worker threads, with torch's CUDA queries mocked."""

import pytest
import torch

from sepcli import SepcliError
from sepcli.inference.device import has_kernels_for, select_device
from sepcli.inference.threads import InferencePool
from tests.support import run_cli

WHEEL_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]


@pytest.fixture
def mock_gpu(monkeypatch):
    def install_mock(capability, is_forked=False):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "_is_in_bad_fork", lambda: is_forked)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: WHEEL_ARCHITECTURES)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)

    return install_mock


@pytest.mark.parametrize(
    ("capability", "expected"),
    [((6, 1), "cpu"), ((7, 0), "cpu"), ((7, 5), "cuda"), ((8, 9), "cuda"), ((13, 0), "cuda")],
)
def test_auto_selects_a_gpu_only_if_torch_has_kernels_for_it(mock_gpu, capability, expected):
    mock_gpu(capability)
    assert select_device("auto").type == expected


def test_unsupported_gpu_is_reported_when_requested(mock_gpu):
    mock_gpu((6, 1))
    with pytest.raises(SepcliError, match=r"supports sm_75, .* compute capability 6\.1; use --device cpu"):
        select_device("cuda")


def test_forked_child_of_a_cuda_process_uses_the_cpu(mock_gpu):
    mock_gpu((9, 0), is_forked=True)
    assert select_device("auto").type == "cpu"
    with pytest.raises(SepcliError, match="spawn"):
        select_device("cuda")


@pytest.mark.parametrize(
    ("architecture", "capability", "expected"),
    [
        ("sm_90", (10, 0), False),
        ("compute_90", (10, 0), True),
        ("sm_100a", (10, 0), True),
        ("sm_100a", (10, 3), False),
        ("sm_100f", (10, 3), True),
        ("compute_100f", (12, 0), False),
    ],
)
def test_kernel_compatibility_follows_the_architecture_suffix(architecture, capability, expected):
    assert has_kernels_for(capability, [architecture]) == expected


def test_mps_runs_inference_but_not_training(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert (select_device("auto").type, select_device("auto", is_training=True).type) == ("mps", "cpu")
    message = run_cli("train", "denoiser", "--device", "mps", status=1).stderr
    assert "--device mps: training needs float64" in message and "use --device cpu" in message


def test_pool_workers_are_single_threaded():
    with InferencePool(3, "test") as pool:
        assert set(pool.map(lambda _: torch.get_num_threads(), range(30))) == {1}
