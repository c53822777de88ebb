"""Run jobs on dask.distributed workers that share a file system."""

import os
import threading
import uuid
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import asdict, replace
from functools import lru_cache
from pathlib import Path

from sepcli.batch.job import Job, JobResult
from sepcli.batch.output_config import OutputConfig
from sepcli.batch.worker import Worker
from sepcli.errors import SepcliError, make_missing_extra_error
from sepcli.inference.options import Options
from sepcli.inference.recording import Progress
from sepcli.inference.separator import Separator

CONNECT_TIMEOUT_SECONDS = 10
_WORKER_LOCK = threading.Lock()


def run_on_cluster(
    address: str,
    worker: Worker,
    jobs: Sequence[Job],
    on_progress: Progress,
    on_message: Callable[[str], None],
) -> Generator[JobResult, None, None]:
    """Yield results as the jobs finish.

    dask counts a worker's crash against all of that worker's tasks. A job with `KilledWorker` is therefore
    run again with no other job in flight, and fails only if its workers still crash.
    """
    try:
        import distributed
    except ImportError as error:
        raise make_missing_extra_error("cluster", "--cluster") from error
    try:
        client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS)
    except (OSError, ValueError) as error:
        raise SepcliError(f"--cluster {address}: cannot connect to a dask scheduler: {error}") from error

    def run_jobs(group: Sequence[Job], killed_jobs: list[Job]) -> Iterator[JobResult]:
        if not client.nthreads():
            on_message(f"{address}: waiting for a worker to join")
        absolute_jobs = [replace(job, input=os.path.abspath(job.input)) for job in group]
        futures = client.map(_run_job, absolute_jobs, setup=setup_future, pure=False)
        jobs_by_future = dict(zip(futures, group, strict=True))
        for future in distributed.as_completed(jobs_by_future):
            job = jobs_by_future.pop(future)
            try:
                result, seconds = future.result()
            except distributed.KilledWorker:
                killed_jobs.append(job)
                continue
            except (distributed.client.FutureCancelledError, distributed.comm.CommClosedError) as error:
                raise SepcliError(
                    f"--cluster {address}: lost the connection to the scheduler; rerun for the remaining jobs"
                ) from error
            on_progress(seconds, 1 / len(jobs))
            yield _restore_paths(result, job, worker.config.paths.directory)

    with client:
        # A task's result is sent once to each worker, and an argument with every job.
        setup_future = client.submit(_BatchSetup.get_self, _BatchSetup(worker), pure=False)
        retry_jobs: list[Job] = []
        yield from run_jobs(jobs, retry_jobs)
        for job in retry_jobs:
            failed_jobs: list[Job] = []
            yield from run_jobs([job], failed_jobs)
            if failed_jobs:
                on_progress(0, 1 / len(jobs))
                yield JobResult(
                    job.input, "failed", error=f"{job.input}: every worker that ran this job died"
                )


class _BatchSetup:
    """What a worker process needs to build a `Worker`, with absolute paths. Copies compare equal."""

    def __init__(self, worker: Worker) -> None:
        options, paths = worker.separator.options, worker.config.paths
        files = worker.separator.model_files
        model, second_pass = (
            os.path.abspath(name) if name and any(file.is_relative_to(name) for file in files) else name
            for name in (options.model, options.second_pass)
        )
        voices = tuple((name, path.absolute()) for name, path in options.voices)
        self.batch_id = uuid.uuid4()
        self.options: Options = replace(options, model=model, second_pass=second_pass, voices=voices)
        self.config: OutputConfig = replace(
            worker.config, paths=replace(paths, directory=paths.directory.absolute())
        )

    def __hash__(self) -> int:
        return hash(self.batch_id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BatchSetup) and other.batch_id == self.batch_id

    def get_self(self) -> "_BatchSetup":
        return self


@lru_cache(maxsize=2)
def _get_worker(setup: _BatchSetup) -> Worker:
    """A worker process loads the model once per batch."""
    return Worker(Separator(**asdict(setup.options)), setup.config)


def _run_job(job: Job, setup: _BatchSetup) -> tuple[JobResult, float]:
    """Return the result and the seconds of audio that were read."""
    with _WORKER_LOCK:
        worker = _get_worker(setup)
    durations: list[float] = []
    return worker.run_job(job, lambda seconds, fraction: durations.append(seconds)), sum(durations)


def _restore_paths(result: JobResult, job: Job, output_directory: Path) -> JobResult:
    """Replace the absolute paths in `result` with the paths that a local run reports."""

    def restore_path(path: str) -> str:
        return str(output_directory / Path(path).relative_to(output_directory.absolute()))

    return replace(
        result,
        input=job.input,
        outputs=list(map(restore_path, result.outputs)),
        rttm=result.rttm and restore_path(result.rttm),
        plot=result.plot and restore_path(result.plot),
        thumbnails=list(map(restore_path, result.thumbnails)),
        videos=list(map(restore_path, result.videos)),
    )
