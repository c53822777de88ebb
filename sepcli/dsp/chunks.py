"""Split a stream into overlapping chunks, and stitch the separated chunks together."""

from collections.abc import Iterable

import numpy as np

from sepcli.dsp.blocks import BlockReader, Blocks
from sepcli.dsp.permutation import find_best_permutation


def split_chunks(blocks: Iterable[np.ndarray], chunk_length: int, overlap: int) -> Blocks:
    """Yield chunks of `chunk_length` samples. The last one absorbs a remainder of up to half a step."""
    reader, step = BlockReader(blocks), chunk_length - overlap
    max_length = chunk_length + step // 2
    while len(lookahead := reader.peek(max_length + 1)) > max_length:
        yield lookahead[:chunk_length]
        reader.read(step)
    if len(lookahead):
        yield lookahead


def remove_dc_offset(blocks: Iterable[np.ndarray], window_length: int) -> Blocks:
    """Subtract the mean of each window of `window_length` samples."""
    for block in split_chunks(blocks, window_length, 0):
        yield block - np.float32(block.mean(dtype=np.float64))


def fit_gains(streams: np.ndarray, mixture: np.ndarray, preserves_scale: bool) -> np.ndarray:
    """Scale the streams by the regularized least-squares gains that make their sum match the mixture."""
    streams = streams.astype(np.float64)
    gram, correlation = streams @ streams.T, streams @ mixture
    if preserves_scale:
        # A prior of 1 keeps a nearly silent stream from being amplified to fit noise.
        prior_weight = 0.02 * gram.trace() + 1e-30
        gains = np.linalg.solve(gram + prior_weight * np.eye(len(gram)), correlation + prior_weight)
    else:
        gains = np.linalg.solve(gram + np.diag(1e-3 * gram.diagonal() + 1e-200), correlation)
        gains *= gains @ correlation / (gains @ gram @ gains + 1e-200)  # undoes the ridge's shrinkage
    return (streams * gains[:, None]).astype(np.float32)


def stitch_chunks(chunks: Iterable[np.ndarray], overlap: int, is_ordered: bool = False) -> Blocks:
    """Crossfade (streams, samples) chunks. Unless `is_ordered`, each is first aligned to the previous one."""
    fade_in = np.sin(np.pi / 2 * (np.arange(overlap) + 0.5) / max(overlap, 1)).astype(np.float32) ** 2
    tail = None
    for chunk in chunks:
        if tail is not None:
            if not is_ordered:
                chunk = align_to_tail(tail, chunk)
            chunk[:, :overlap] = tail + fade_in * (chunk[:, :overlap] - tail)
        tail_start = max(chunk.shape[1] - overlap, 0)
        tail = chunk[:, tail_start:]
        if tail_start:
            yield chunk[:, :tail_start]
    if tail is not None and tail.size:
        yield tail


def align_to_tail(tail: np.ndarray, chunk: np.ndarray) -> np.ndarray:
    """Permute the streams of `chunk` to maximize the correlation of their start with `tail`."""
    return chunk[list(find_best_permutation(tail.astype(np.float64) @ chunk[:, : tail.shape[1]].T))]
