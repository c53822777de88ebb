"""Fit `DiarizationConfig` by search on one half of each set, and score it on the other half.

python -m tests.benchmarks.fit_diarization dev-sets data runs/diarization [--fit] [--model MODEL]
"""

import argparse
from dataclasses import asdict, replace
from functools import cache
from pathlib import Path

import numpy as np

from sepcli import Separator
from sepcli.diarization.config import DiarizationConfig
from tests.benchmarks.diarization_scores import print_scores, score_sets
from tests.benchmarks.diarization_sets import list_examples, load_features

SEARCH_STEPS = {
    "merge_threshold": 0.03,
    "cohesion_weight": 0.15,
    "conflict_weight": 0.15,
    "conflict_coherence": 0.15,
    "small_cluster_seconds": 0.1,
    "minority_weight": 0.015,
    "initial_similarity": 0.07,
    "speech_threshold": 0.1,
    "mixture_speech_threshold": 0.1,
    "centroid_prior_seconds": 6,
    "known_count_margin": 0.15,
    "switch_penalty": 0.04,
    "speech_switch_penalty": 0.15,
    "conflict_penalty": 0.25,
    "hangover_seconds": 0.2,
    "clean_residual_db": 3,
    "max_pause_seconds": 0.2,
    "turn_padding_seconds": 0.05,
    "enrollment_threshold": 0.04,
}
MERGE_FIELDS = list(SEARCH_STEPS)[:7]
SIGNED_FIELDS = ("merge_threshold", "clean_residual_db")
METRIC_WEIGHTS = {"count": 12, "si_snri": 1, "der": -25, "present": 4, "absent": 4}
"""What a set's mean of each metric adds to the objective, in dB of SI-SNRi."""
MIN_IMPROVEMENT = 0.1


def compute_objective(values):
    return sum(
        METRIC_WEIGHTS.get(metric, 0) * np.mean(row)
        for metrics in values.values()
        for metric, row in metrics.items()
    )


def fit_config(all_features, config, field_names, pass_count=2):
    for pass_index in range(pass_count):
        for name in field_names:
            with_voices, step = name == "enrollment_threshold", SEARCH_STEPS[name] / (pass_index + 1)
            best = compute_objective(score_sets(all_features, config, with_voices))
            for direction in (1, -1):
                start = config
                while (
                    value := round(getattr(config, name) + direction * step, 4)
                ) >= 0 or name in SIGNED_FIELDS:
                    trial = replace(config, **{name: value})
                    if (
                        objective := compute_objective(score_sets(all_features, trial, with_voices))
                    ) < best + MIN_IMPROVEMENT:
                        break
                    config, best = trial, objective
                if config is not start:
                    break
            print(f"{name} = {getattr(config, name)}: objective {best:.2f}", flush=True)
    return config


def refine_clustering(all_features, config, trial_count=100):
    """Random search over the terms of the merge score, which trade off against each other."""
    rng, best = (
        np.random.default_rng(0),
        compute_objective(score_sets(all_features, config, with_voices=False)),
    )
    for _ in range(trial_count):
        names = rng.choice(MERGE_FIELDS, 3, replace=False).tolist()
        trial = replace(
            config,
            **{
                name: max(round(getattr(config, name) + rng.normal(0, SEARCH_STEPS[name]), 2), 0)
                for name in names
            },
        )
        if (
            objective := compute_objective(score_sets(all_features, trial, with_voices=False))
        ) > best + MIN_IMPROVEMENT:
            config, best = trial, objective
            print({name: getattr(config, name) for name in names}, f"objective {best:.2f}", flush=True)
    return config


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("sets_directory", "data_directory", "cache_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--fit", action="store_true")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    get_separator = cache(lambda count: Separator(arguments.model, speakers=count))

    def load_half(half):
        examples = list_examples(arguments.sets_directory, arguments.data_directory, half)
        return [load_features(example, get_separator, arguments.cache_directory) for example in examples]

    config = DiarizationConfig()
    if arguments.fit:
        fitted = load_half("fit")
        config = refine_clustering(fitted, fit_config(fitted, config, SEARCH_STEPS))
        print(asdict(config))
    reported = load_half("report")
    print_scores(score_sets(reported, config))
    for oracle in ("clustering", "embedding"):
        print(f"\nwith oracle {oracle}:")
        labeled = [features for features in reported if features.turns]
        print_scores(score_sets(labeled, config, with_voices=False, oracle=oracle))


if __name__ == "__main__":
    main()
