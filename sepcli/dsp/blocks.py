"""Utilities for iterators of blocks. A block is a float32 array, with time on its last axis."""

import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soxr

Blocks = Iterator[np.ndarray]


class SampleQueue:
    """A FIFO of samples along the last axis."""

    def __init__(self, *leading_shape: int) -> None:
        self.samples = np.zeros((*leading_shape, 0), np.float32)

    def __len__(self) -> int:
        return self.samples.shape[-1]

    def put(self, *blocks: np.ndarray) -> None:
        parts = [self.samples, *blocks] if len(self) else blocks
        if blocks:
            self.samples = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)

    def take(self, count: int) -> np.ndarray:
        block, self.samples = self.samples[..., :count], self.samples[..., count:]
        return block


class BlockReader:
    """Read any number of samples at a time from blocks of any size."""

    def __init__(self, blocks: Iterable[np.ndarray]) -> None:
        self._blocks, self._queue = iter(blocks), SampleQueue()

    def peek(self, count: int) -> np.ndarray:
        """Return the next `count` samples, or all that remain, without consuming them."""
        parts, size = [], len(self._queue)
        while size < count and (block := next(self._blocks, None)) is not None:
            parts.append(block)
            size += block.shape[-1]
        self._queue.put(*parts)
        return self._queue.samples[..., :count]

    def read(self, count: int) -> np.ndarray:
        self.peek(count)
        return self._queue.take(count)


def resize_blocks(blocks: Iterable[np.ndarray], size: int) -> Blocks:
    reader = BlockReader(blocks)
    while (block := reader.read(size)).size:
        yield block


def pad_or_trim(block: np.ndarray, length: int) -> np.ndarray:
    """Trim or zero-pad the last axis to `length`."""
    if block.shape[-1] >= length:
        return block[..., :length]
    padded = np.zeros((*block.shape[:-1], length), block.dtype)
    padded[..., : block.shape[-1]] = block
    return padded


def pad_to_multiple(block: np.ndarray, multiple: int) -> np.ndarray:
    """Zero-pad the last axis to a multiple of `multiple`."""
    return pad_or_trim(block, block.shape[-1] + -block.shape[-1] % multiple)


def tee_blocks(blocks: Iterable[np.ndarray]) -> tuple[Blocks, Blocks]:
    """Like `itertools.tee`, which would retain dozens of blocks that both iterators have consumed."""
    source = iter(blocks)
    first_queue: deque[np.ndarray] = deque()
    second_queue: deque[np.ndarray] = deque()

    def read_branch(own_queue: deque[np.ndarray], other_queue: deque[np.ndarray]) -> Blocks:
        while True:
            if own_queue:
                yield own_queue.popleft()
            elif (block := next(source, None)) is not None:
                other_queue.append(block)
                yield block
            else:
                return

    return read_branch(first_queue, second_queue), read_branch(second_queue, first_queue)


def prefetch_blocks(blocks: Iterable[np.ndarray]) -> Blocks:
    """Compute the next block on a worker thread while the caller processes the current one."""
    remaining = iter(blocks)
    with ThreadPoolExecutor(1, "sepcli-prefetch") as pool:
        future = pool.submit(next, remaining, None)
        while (block := future.result()) is not None:
            future = pool.submit(next, remaining, None)
            yield block


class Resampler:
    """Resample (samples,) or (rows, samples) blocks with zero delay."""

    def __init__(self, input_rate: int, output_rate: int, *leading_shape: int) -> None:
        self._flush_padding = np.zeros(
            (*leading_shape, -(-input_rate // output_rate) * (input_rate != output_rate)), np.float32
        )
        self._stream = (
            soxr.ResampleStream(input_rate, output_rate, *(leading_shape or [1]))
            if input_rate != output_rate
            else None
        )

    def push(self, block: np.ndarray, is_last: bool = False) -> np.ndarray:
        if self._stream is None:
            return block
        return np.ascontiguousarray(self._stream.resample_chunk(np.ascontiguousarray(block.T), is_last).T)

    def flush(self) -> np.ndarray:
        """Return the remaining samples and up to one more, so that rounding never shortens the output."""
        return self.push(self._flush_padding, is_last=True)


def resample_blocks(blocks: Iterable[np.ndarray], input_rate: int, output_rate: int) -> Blocks:
    resampler = Resampler(input_rate, output_rate)
    yield from map(resampler.push, blocks)
    yield resampler.flush()


class Spool:
    """Stores blocks for another pass: in memory up to 4 MiB, then in an unnamed temporary file."""

    def __init__(self, directory: Path | None = None) -> None:
        parent = str(directory) if directory else None
        self._file = tempfile.SpooledTemporaryFile(4 << 20, dir=parent)  # noqa: SIM115
        self._shapes: list[tuple[int, ...]] = []
        self.length = 0

    def write_block(self, block: np.ndarray) -> None:
        self._file.write(np.ascontiguousarray(block, np.float32).data)
        self._shapes.append(block.shape)
        self.length += block.shape[-1]

    def record_blocks(self, blocks: Iterable[np.ndarray]) -> Blocks:
        """Yield each block after storing a copy."""
        for block in blocks:
            self.write_block(block)
            yield block

    def __iter__(self) -> Blocks:
        self._file.seek(0)
        for shape in self._shapes:
            block = np.empty(shape, np.float32)
            self._file.readinto(block.data)
            yield block

    def close(self) -> None:
        self._file.close()
