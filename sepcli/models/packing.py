"""The layout of clips that share one input row. oneDNN compiles and caches kernels per shape."""

from collections.abc import Sequence
from itertools import accumulate


def compute_packed_spans(
    lengths: Sequence[int], gap_frames: int, frame_multiple: int
) -> tuple[list[slice], int]:
    """Each clip's frames, `gap_frames` apart, and the row's frame count, a multiple of `frame_multiple`."""
    *starts, stop = accumulate((length + gap_frames for length in lengths), initial=0)
    spans = [slice(start, start + length) for start, length in zip(starts, lengths, strict=True)]
    return spans, stop + -stop % frame_multiple
