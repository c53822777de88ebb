"""Bootstrap statistics of a score that is a ratio of sums over files. A mean has denominators of 1."""

from typing import Any

import numpy as np

BOOTSTRAP_SAMPLE_COUNT = 2000


def compute_statistics(numerators: np.ndarray, denominators: np.ndarray) -> dict[str, Any]:
    """Return the public keys of a metric's object in `--json`, from the terms of each file."""
    file_count, is_defined = len(numerators), denominators > 0
    if not is_defined.any():
        return {"mean": None, "median": None, "interval": None, "files": file_count}
    rng = np.random.default_rng(0)
    samples = (rng.choice(file_count, file_count) for _ in range(BOOTSTRAP_SAMPLE_COUNT))
    means = [numerators[rows].sum() / total for rows in samples if (total := denominators[rows].sum())]
    return {
        "mean": float(numerators.sum() / denominators.sum()),
        "median": float(np.median(numerators[is_defined] / denominators[is_defined])),
        "interval": np.percentile(means, [2.5, 97.5]).tolist() if file_count > 1 else None,
        "files": file_count,
    }
