"""Split a model's local streams at pauses, and extract each segment's features.

S streams, T frames, E embedding dimensions. A block has 1 + S rows: the mixture, then the streams.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import batched

import numpy as np

from sepcli.diarization.config import DiarizationConfig
from sepcli.diarization.frames import compute_frame_powers, compute_moving_sum, find_runs, split_frames
from sepcli.dsp.blocks import BlockReader

MIN_SEGMENT_FRAMES, MAX_SEGMENT_FRAMES = 16, 60
SMOOTHING_RADIUS = 2
PAUSE_PROBABILITY = 0.2
"""Frames below this speech probability are pauses: segments end there, and embeddings exclude them."""
MIN_PAUSE_FRAMES = 4
MIN_DUPLICATE_COHERENCE = 0.35
"""Keeps a faint stream apart if it has content of its own, such as a short, quiet word. A faint
second speaker rarely exceeds this, and the faint part of one split speaker mostly does."""

type EmbedClips = Callable[[Sequence[np.ndarray]], np.ndarray]
"""Clips to (clips, E) unit vectors."""


@dataclass(frozen=True, slots=True)
class Segment:
    """An interval of the recording in which each stream is assumed to hold one speaker."""

    powers: np.ndarray
    """(S + 1, T): the power of each stream, and last that of the residual, the mixture minus all streams."""
    mixture_probabilities: np.ndarray
    """(T,): the probability of speech in the mixture."""
    speech_probabilities: np.ndarray
    """(S, T), zero where a stream holds only leakage."""
    primary_streams: np.ndarray
    """(S,): the index of the louder stream that each stream duplicates, or else its own index."""
    embeddings: np.ndarray
    """(S, E) of each primary stream plus its duplicates. Zeros for a duplicate or a stream with no speech."""
    coherence: np.ndarray
    """(S, S): the correlation of two streams within frames. It is high if they split one speaker."""
    copy_similarity: float
    """The largest squared correlation of two streams that have a similar level."""

    @property
    def frame_count(self) -> int:
        return self.powers.shape[1]


def split_at_pauses(
    blocks: Iterable[np.ndarray], probability_blocks: Iterable[np.ndarray], frame_length: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each segment's block and the (1 + S, T) speech probabilities."""
    sample_reader, probability_reader = BlockReader(blocks), BlockReader(probability_blocks)
    lookahead_frames = MAX_SEGMENT_FRAMES + MIN_SEGMENT_FRAMES // 2
    while (block := sample_reader.peek(lookahead_frames * frame_length)).size:
        frame_count = -(-block.shape[1] // frame_length)
        if frame_count == lookahead_frames:
            powers = compute_frame_powers(block[1:], frame_length).sum(0)
            frame_count = _choose_boundary(powers, probability_reader.peek(frame_count).max(0))
        yield sample_reader.read(frame_count * frame_length), probability_reader.read(frame_count)


def _choose_boundary(powers: np.ndarray, probabilities: np.ndarray) -> int:
    """A frame near the end of the first pause, or else the quietest frame."""
    for start, stop in find_runs(probabilities < PAUSE_PROBABILITY):
        if stop - start >= MIN_PAUSE_FRAMES and stop - MIN_PAUSE_FRAMES // 2 >= MIN_SEGMENT_FRAMES:
            if start < MAX_SEGMENT_FRAMES:
                return min(stop - MIN_PAUSE_FRAMES // 2, MAX_SEGMENT_FRAMES)
            break
    smoothed = compute_moving_sum(powers, SMOOTHING_RADIUS)
    return MIN_SEGMENT_FRAMES + int(smoothed[MIN_SEGMENT_FRAMES:MAX_SEGMENT_FRAMES].argmin())


def extract_segments(
    parts: Iterable[tuple[np.ndarray, np.ndarray]],
    frame_length: int,
    embed_clips: EmbedClips,
    config: DiarizationConfig,
    batch_size: int,
) -> Iterator[Segment]:
    """Extract features from `split_at_pauses` output. A larger `batch_size` is faster, and adds latency."""
    for batch in batched(parts, batch_size):
        analyses = [
            _analyze_block(block, probabilities, frame_length, config) for block, probabilities in batch
        ]
        embeddings = embed_clips([clip for _, clips in analyses for clip in clips]).astype(np.float16)
        for (segment, _), segment_embeddings in zip(analyses, np.split(embeddings, len(batch)), strict=True):
            yield replace(segment, embeddings=segment_embeddings)


def find_audible_frames(powers: np.ndarray, config: DiarizationConfig) -> np.ndarray:
    """(S, T): where each stream is more than leakage from the loudest one."""
    smoothed = compute_moving_sum(powers, SMOOTHING_RADIUS)
    return smoothed > 10 ** (config.leakage_db / 10) * smoothed.max(0)


def _analyze_block(
    block: np.ndarray, probabilities: np.ndarray, frame_length: int, config: DiarizationConfig
) -> tuple[Segment, list[np.ndarray]]:
    """A `Segment` with no embeddings yet, and the clip to embed for each stream."""
    frames = split_frames(block[1:], frame_length)
    products = np.einsum("stl,utl->sut", frames, frames).astype(np.float64) / frame_length
    powers = products.diagonal().T
    energies = powers.sum(1)
    coherence = products.sum(2) / (np.sqrt(powers[:, None] * powers).sum(2) + 1e-300)
    primary_streams = np.arange(len(frames))
    order = np.argsort(-energies, kind="stable")
    for rank, stream in enumerate(order[1:], 1):
        closest = order[coherence[stream, order[:rank]].argmax()]
        level_difference_db = 10 * np.log10((energies[closest] + 1e-300) / (energies[stream] + 1e-300))
        threshold = config.duplicate_coherence - config.duplicate_coherence_per_db * level_difference_db
        if coherence[stream, closest] > max(threshold, MIN_DUPLICATE_COHERENCE):
            primary_streams[stream] = primary_streams[closest]
    membership = primary_streams == np.arange(len(frames))[:, None]
    group_powers = membership @ powers
    group_probabilities = (membership[..., None] * probabilities[1:]).max(1) * find_audible_frames(
        group_powers, config
    )
    # Speech in the mixture is at least the loudest stream's, even if artifacts hide it from the detector.
    is_loudest = group_powers > 0.5 * group_powers.sum(0)
    group_probabilities = np.maximum(
        group_probabilities,
        probabilities[0] * is_loudest * (group_probabilities.max(0) < probabilities[0] / 2),
    )
    is_embedded = compute_moving_sum(group_probabilities > PAUSE_PROBABILITY, SMOOTHING_RADIUS) > 0
    clips = [
        frames[members][:, mask].sum(0).ravel() for members, mask in zip(membership, is_embedded, strict=True)
    ]
    is_loud = energies > 0.1 * energies.max()
    similarities = products.sum(2) ** 2 / (np.outer(energies, energies) + 1e-300) * np.outer(is_loud, is_loud)
    residual_powers = compute_frame_powers(block[0] - block[1:].sum(0), frame_length)
    segment = Segment(
        powers=np.vstack([powers, residual_powers]).astype(np.float32),
        mixture_probabilities=probabilities[0].astype(np.float16),
        speech_probabilities=group_probabilities.astype(np.float16),
        primary_streams=primary_streams,
        embeddings=np.zeros((len(frames), 0)),
        coherence=coherence.astype(np.float16),
        copy_similarity=float(np.triu(similarities, 1).max()),
    )
    return segment, clips
