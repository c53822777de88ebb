"""Select a device, and query what it supports."""

import re
import warnings
from collections.abc import Iterable

import torch

from sepcli.errors import SepcliError, UsageError
from sepcli.inference.options import DEVICES

OUT_OF_MEMORY_PATTERN = re.compile(
    r"out of memory|can't allocate|not enough memory|ALLOC(ATION)?_FAILED|bad[ _]alloc", re.IGNORECASE
)
"""The messages of CUDA and MPS; the CPU allocator on POSIX and on Windows; cuBLAS, cuDNN and cuFFT; C++."""


def select_device(name: str, is_training: bool = False) -> torch.device:
    """Resolve `--device`. `auto` is the first usable one of CUDA, MPS and the CPU. MPS cannot train."""
    if name not in DEVICES:
        raise UsageError(f"device must be one of {', '.join(DEVICES)}, got {name!r}")
    if name == "auto":
        kinds = ("cuda", "mps", "cpu")
        return torch.device(next(kind for kind in kinds if not _find_device_problem(kind, is_training)))
    if problem := _find_device_problem(name, is_training):
        raise SepcliError(f"--device {name}: {problem}; use --device cpu")
    return torch.device(name)


def _find_device_problem(kind: str, is_training: bool) -> str | None:
    if kind == "cpu":
        return None
    if not (torch.cuda.is_available() if kind == "cuda" else torch.backends.mps.is_available()):
        return f"torch finds no {kind} device on this machine"
    if kind == "mps":
        return "training needs float64, which MPS does not support" if is_training else None
    if torch.cuda._is_in_bad_fork():
        return "CUDA cannot be used in a forked process; multiprocessing needs the spawn start method"
    if torch.version.hip:  # ROCm names its architectures differently
        return None
    with warnings.catch_warnings(action="ignore"):  # torch warns about the same mismatch
        capability, architectures = torch.cuda.get_device_capability(), torch.cuda.get_arch_list()
    if architectures and not has_kernels_for(capability, architectures):
        return (
            f"this build of torch supports {', '.join(architectures)}, "
            f"and the GPU has compute capability {capability[0]}.{capability[1]}"
        )
    return None


def has_kernels_for(capability: tuple[int, int], architectures: Iterable[str]) -> bool:
    """Whether a build for `architectures` runs on a GPU of this compute `capability`.

    A binary (`sm_86`) runs on later minor versions, and PTX (`compute_86`) on all later versions. The suffix
    `a` restricts either to its own version, and `f` to its major version.
    """
    for architecture in architectures:
        if match := re.fullmatch(r"(sm|compute)_(\d+)(\d)([af]?)", architecture):
            version, is_portable = (int(match[2]), int(match[3])), match[1] == "compute" and not match[4]
            is_compatible = version <= capability and (is_portable or version[0] == capability[0])
            if version == capability or (is_compatible and match[4] != "a"):
                return True
    return False


def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 natively. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
    )


def has_int8(device: torch.device) -> bool:
    """Whether oneDNN has vectorized int8 kernels for the hardware."""
    return (
        device.type == "cpu"
        and torch.backends.mkldnn.is_available()
        and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    )


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and OUT_OF_MEMORY_PATTERN.search(str(error)) is not None
