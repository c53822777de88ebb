"""Threads on which torch runs single-threaded, without changing the rest of the process.

Work is parallelized over chunks, which scales better than intra-op parallelism. Staying off OpenMP's thread
pool also makes inference safe in a forked child, where the parent's pool would deadlock.
"""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

_LOCKS_BY_PROCESS_ID: dict[int, threading.RLock] = {}


def get_setup_lock() -> threading.RLock:
    """Return the lock that serializes temporary changes to torch's global state. A fork gets a new one."""
    return _LOCKS_BY_PROCESS_ID.setdefault(os.getpid(), threading.RLock())


def use_single_thread() -> None:
    """Disable intra-op parallelism on the calling thread, and by default on threads started later."""
    torch.get_num_threads()  # torch initializes a thread on first use, which would undo the next line
    torch.set_num_threads(1)


class InferencePool(ThreadPoolExecutor):
    """An executor whose workers have intra-op parallelism disabled."""

    def __init__(self, worker_count: int, name: str) -> None:
        super().__init__(worker_count, name, use_single_thread)
        self.worker_count = worker_count
        # `torch.set_num_threads` also sets the default for new threads. So all workers are started now,
        # and the default is read and restored on a temporary thread, whose own setting does not matter.
        with get_setup_lock(), ThreadPoolExecutor(1) as temporary:
            default_thread_count = temporary.submit(torch.get_num_threads).result()
            barrier = threading.Barrier(worker_count)
            try:
                for started in [self.submit(barrier.wait) for _ in range(worker_count)]:
                    started.result()
            except BaseException:
                barrier.abort()
                raise
            finally:
                temporary.submit(torch.set_num_threads, default_thread_count).result()

    def run_task[T](self, task: Callable[[], T]) -> T:
        """Run `task` single-threaded and wait for its result."""
        return task() if torch.get_num_threads() == 1 else self.submit(task).result()


def run_isolated[T](task: Callable[[], T]) -> T:
    """Run `task` single-threaded, then restore torch's random state, which building a network advances."""
    with get_setup_lock(), torch.random.fork_rng(devices=[]), InferencePool(1, "sepcli-load") as pool:
        return pool.run_task(task)
