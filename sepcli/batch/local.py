"""Run jobs concurrently on this machine, so that decoding and writing overlap inference."""

import os
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor

from sepcli.batch.job import Job, JobResult
from sepcli.batch.worker import Worker
from sepcli.inference.recording import Progress
from sepcli.machine import get_cpu_count


class JobCancelled(BaseException):
    """Unwinds a job whose batch has ended, which removes its temporary files."""


def run_locally(
    worker: Worker, jobs: Sequence[Job], on_progress: Progress
) -> Generator[JobResult, None, None]:
    """Yield results in the order of `jobs`. Progress is a fraction of the batch, weighted by file size."""
    sizes = [os.path.getsize(job.input) + 1 if os.path.isfile(job.input) else 1 for job in jobs]
    total_size, cancelled = sum(sizes), threading.Event()

    def run_job(job: Job, size: int) -> JobResult:
        remaining_fraction = 1.0

        def report_progress(seconds: float, fraction: float) -> None:
            nonlocal remaining_fraction
            if cancelled.is_set():
                raise JobCancelled
            fraction = min(fraction, remaining_fraction)
            remaining_fraction -= fraction
            on_progress(seconds, fraction * size / total_size)

        result = worker.run_job(job, report_progress)
        on_progress(0, remaining_fraction * size / total_size)
        return result

    if len(jobs) == 1:  # on the main thread, where Ctrl-C also interrupts a blocking read of a pipe
        yield run_job(jobs[0], sizes[0])
        return
    pool = ThreadPoolExecutor((worker.separator.options.threads or get_cpu_count()) + 1, "sepcli-job")
    try:
        yield from pool.map(run_job, jobs, sizes)
    finally:
        cancelled.set()
        pool.shutdown(cancel_futures=True)
