"""The CPU limits and the memory allocator settings of this process."""

import ctypes
import math
import os
import platform
from pathlib import Path

CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")


def get_cpu_count() -> int:
    """Return the core count allowed by this process's affinity mask and container quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    count = count or 1
    if CPU_QUOTA_PATH.exists():
        quota, period = CPU_QUOTA_PATH.read_text().split()
        if quota != "max":
            count = min(count, math.ceil(int(quota) / int(period)))
    return count


def reuse_freed_memory() -> None:
    """Raise glibc's mmap and trim thresholds, so that reallocated tensors cause no page faults."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        libc = ctypes.CDLL(None)
        libc.mallopt(mmap_threshold, 32 << 20)
        libc.mallopt(trim_threshold, 1 << 30)
