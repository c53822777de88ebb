"""The equal error rate of speaker verification trials."""

import numpy as np


def compute_equal_error_rate(scores: np.ndarray, is_target: np.ndarray) -> float:
    """The error rate, from 0 to 1, at the threshold where misses and false acceptances are equally likely."""
    is_target = is_target[np.argsort(scores)]
    miss_rates = is_target.cumsum() / is_target.sum()
    false_acceptance_rates = 1 - (~is_target).cumsum() / (~is_target).sum()
    return float(np.maximum(miss_rates, false_acceptance_rates).min())
