"""Permutations of streams, for stitching, scoring and permutation-invariant training."""

import math
from functools import cache
from itertools import permutations

import numpy as np

MAX_ENUMERATED_PERMUTATIONS = 1000
"""Up to this many, enumeration is faster than importing SciPy's solver."""


@cache
def list_permutations(item_count: int, length: int | None = None) -> np.ndarray:
    """Return every ordered selection of `length` indices below `item_count`, as read-only rows.

    The rows are in lexicographic order, so the identity is first. `length` defaults to `item_count`.
    """
    rows = np.array(list(permutations(range(item_count), length)), np.intp)
    rows.flags.writeable = False
    return rows


def find_best_permutation(similarity: np.ndarray) -> tuple[int, ...]:
    """Return a distinct column for each row, maximizing the total."""
    row_count, column_count = similarity.shape
    if math.perm(column_count, row_count) > MAX_ENUMERATED_PERMUTATIONS:
        from scipy.optimize import linear_sum_assignment

        return tuple(linear_sum_assignment(similarity, maximize=True)[1].tolist())
    candidates = list_permutations(column_count, row_count)
    return tuple(candidates[similarity[np.arange(row_count), candidates].sum(1).argmax()].tolist())
