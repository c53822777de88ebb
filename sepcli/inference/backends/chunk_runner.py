"""Run a network on chunks submitted from any number of threads: one chunk per core, or batches on a GPU."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sepcli.checkpoints.format import Model
from sepcli.dsp.blocks import pad_to_multiple
from sepcli.dsp.chunks import fit_gains
from sepcli.errors import SepcliError
from sepcli.inference.device import is_out_of_memory
from sepcli.inference.threads import InferencePool

GPU_BATCH_SIZE = 32
INPUT_RMS = 0.05
"""Every chunk is normalized to this level, which makes the result independent of the recording's level."""
SILENCE_PEAK = 1e-15
MAX_JOBS_PER_REQUEST = 4
"""Bounds the read-ahead where most jobs have no inputs."""

type Inputs = tuple[np.ndarray, ...]
"""A chunk of audio, followed by the network's other inputs."""


@dataclass(eq=False)
class Request:
    inputs: Inputs
    sample_count: int
    future: Future[np.ndarray]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [array.shape for array in self.inputs]


class ChunkRunner:
    def __init__(
        self,
        forward: Callable[..., Tensor],
        model: Model,
        stream_count: int,
        device: torch.device,
        pool: InferencePool,
    ) -> None:
        self.forward, self.model, self.stream_count, self.device = forward, model, stream_count, device
        self.batch_size = 1 if device.type == "cpu" else GPU_BATCH_SIZE
        self.read_ahead_count = 2 * pool.worker_count * self.batch_size
        self._queue: deque[Request] = deque()
        self._lock, self._pool = threading.Lock(), pool

    def run_jobs[K](
        self, jobs: Iterable[tuple[K, Sequence[Inputs]]], read_ahead: bool
    ) -> Iterator[tuple[K, list[np.ndarray]]]:
        """For each job in order, yield its key and the (streams, samples) output for each of its inputs."""
        pending: deque[tuple[K, list[Future[np.ndarray]]]] = deque()
        max_pending_count = self.read_ahead_count if read_ahead else 0

        def wait_for_oldest() -> tuple[K, list[np.ndarray]]:
            results = [future.result() for future in pending[0][1]]
            return pending.popleft()[0], results

        try:
            for key, inputs in jobs:
                pending.append((key, [self._submit_request(*arrays) for arrays in inputs]))
                while (
                    sum(len(futures) for _, futures in pending) > max_pending_count
                    or len(pending) > MAX_JOBS_PER_REQUEST * max_pending_count
                ):
                    yield wait_for_oldest()
            while pending:
                yield wait_for_oldest()
        finally:
            for _, futures in pending:
                for future in futures:
                    future.cancel()

    def _submit_request(self, chunk: np.ndarray, *other_inputs: np.ndarray) -> Future[np.ndarray]:
        future: Future[np.ndarray] = Future()
        if np.abs(chunk).max() < SILENCE_PEAK:
            future.set_result(np.zeros((self.stream_count, len(chunk)), np.float32))
            return future
        inputs = (pad_to_multiple(chunk, self.model.length_multiple), *other_inputs)
        with self._lock:
            self._queue.append(Request(inputs, len(chunk), future))
        self._pool.submit(self._serve_requests)
        return future

    def _serve_requests(self) -> None:
        """Batch the oldest request with others of its shape, so that no result depends on its batch."""
        with self._lock:
            requests = [other for other in self._queue if other.shapes == self._queue[0].shapes]
            del requests[self.batch_size :]
            for request in requests:
                self._queue.remove(request)
        requests = [request for request in requests if request.future.set_running_or_notify_cancel()]
        try:
            results = self._run_within_memory([request.inputs for request in requests])
        except BaseException as error:
            for request in requests:
                request.future.set_exception(error)
        else:
            for request, streams in zip(requests, results, strict=True):
                request.future.set_result(streams[:, : request.sample_count])

    def _run_within_memory(self, examples: list[Inputs]) -> list[np.ndarray]:
        """Halve `batch_size` after each out-of-memory error."""
        results: list[np.ndarray] = []
        while batch := examples[len(results) :][: self.batch_size]:
            try:
                results += self._run_batch(batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                if len(batch) == 1:
                    seconds = len(batch[0][0]) / self.model.sample_rate
                    alternative = "" if self.device.type == "cpu" else ", or --device cpu"
                    raise SepcliError(
                        f"a chunk of {seconds:.3g} s does not fit in {self.device.type} memory; "
                        f"use a shorter --chunk{alternative}"
                    ) from error
                self.batch_size = len(batch) // 2
        return results

    def _run_batch(self, batch: list[Inputs]) -> list[np.ndarray]:
        mixtures, *other_inputs = map(np.stack, zip(*batch, strict=True))
        rms = np.sqrt(np.square(mixtures, dtype=np.float64).mean(1, keepdims=True))
        scales = (rms / INPUT_RMS).astype(np.float32)
        mixtures /= scales
        with torch.inference_mode():
            tensors = (torch.from_numpy(array).to(self.device) for array in (mixtures, *other_inputs))
            outputs = self.forward(*tensors).cpu().numpy()
        if not np.isfinite(outputs).all():
            raise SepcliError("the model's output contains NaN or infinity")
        return [
            fit_gains(streams, mixture, self.model.preserves_scale) * scale
            for streams, mixture, scale in zip(outputs, mixtures, scales, strict=True)
        ]
