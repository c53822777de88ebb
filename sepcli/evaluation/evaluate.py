"""Score systems on a data set, and aggregate the scores."""

from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from sepcli.data.layouts import DatasetItem
from sepcli.evaluation.scoring import DER_METRICS, ItemScores, score_item
from sepcli.evaluation.signals import Problem, load_signals
from sepcli.evaluation.statistics import compute_statistics
from sepcli.evaluation.systems import System
from sepcli.machine import get_cpu_count
from sepcli.metrics.si_snr import FLOOR_DB

CONVENTION = (
    f"SI-SNR is zero-mean, in float64, with no epsilon and a floor of {FLOOR_DB:g} dB, which a silent or "
    "missing estimate gets; where a system counts the speakers, one with no track gets 0 dB SI-SNRi. "
    "One speaker order per file, chosen by SI-SNR, serves every metric; "
    "tracks named by face keep their order. "
    "A file's score is the mean over its speakers; intervals are 95% bootstrap intervals "
    "of the mean over files. DER has no collar, scores overlap, and is pooled over files."
)

type Ratio = tuple[float, float]


@dataclass(frozen=True)
class SystemScores:
    system: System
    items: list[ItemScores]
    metrics: list[str]
    baseline: "SystemScores | None" = None
    """The first system, for each of the others."""

    def get_item_means(self, metric: str) -> np.ndarray:
        return np.array([mean for item in self.items if (mean := item.compute_mean(metric)) is not None])

    def get_differences(self, metric: str) -> list[Ratio | None]:
        """For each file that both systems have a score for, this system's minus the baseline's."""
        if self.baseline is None:
            return [None] * len(self.items)
        pairs = (
            (item.get_ratio(metric), other.get_ratio(metric))
            for item, other in zip(self.items, self.baseline.items, strict=True)
        )
        return [(own[0] - other[0], own[1]) if own and other else None for own, other in pairs]

    def summarize(self) -> dict[str, Any]:
        """Return the system's object for `--json`."""
        statistics = {
            metric: _summarize_ratios([item.get_ratio(metric) for item in self.items])
            for metric in self.metrics
        }
        problems = [(item.name, problem) for item in self.items for problem in item.problems]
        problem_counts = Counter(problem.kind for _, problem in problems)
        return {
            "system": self.system.name,
            **{metric: values["mean"] for metric, values in statistics.items()},
            "files": len(self.items),
            "failed": sum(item.status == "failed" for item in self.items),
            "unscored": sum(not item.is_scored for item in self.items),
            "unmixed": problem_counts["unmixed"],
            "statistics": statistics,
            "baseline": self.baseline.system.name if self.baseline else None,
            "differences": {
                metric: _summarize_ratios(self.get_differences(metric))
                for metric in self.metrics
                if self.baseline
            },
            "problem_counts": dict(problem_counts),
            "problems": [
                {"file": name, "kind": problem.kind, "text": problem.text} for name, problem in problems
            ],
        }

    def to_table(self, has_differences: bool = False) -> list[dict[str, Any]]:
        """Return the system's rows for `--csv`."""
        differences = {metric: self.get_differences(metric) for metric in self.metrics if has_differences}
        return [
            {
                "system": self.system.name,
                "file": item.name,
                "status": item.status,
                **{metric: _round_ratio(item.get_ratio(metric)) for metric in self.metrics},
                "speaker_count": item.speaker_count,
                "expected_speaker_count": item.expected_speaker_count,
                **{f"{name}_difference": _round_ratio(ratios[index]) for name, ratios in differences.items()},
                "problems": "; ".join(problem.text for problem in item.problems),
            }
            for index, item in enumerate(self.items)
        ]


def evaluate_systems(
    items: Sequence[DatasetItem],
    systems: Sequence[System],
    optional_metrics: Sequence[str] = (),
    on_item: Callable[[], None] = lambda: None,
) -> list[SystemScores]:
    """`optional_metrics` is the result of `optional.load_metrics`. `on_item` is called after each item."""

    def score_with_all_systems(item: DatasetItem) -> list[ItemScores]:
        problems: list[Problem] = []
        signals = load_signals(item, problems, needs_turns="der" in optional_metrics)
        scores = [
            score_item(signals, system, optional_metrics) if signals else ItemScores(item.name, problems)
            for system in systems
        ]
        on_item()
        return scores

    pool = ThreadPoolExecutor(get_cpu_count() + 1)
    try:
        scores_by_system = list(zip(*pool.map(score_with_all_systems, items), strict=True))
    finally:
        pool.shutdown(cancel_futures=True)
    metrics, results = _list_metrics(items, systems, optional_metrics), list[SystemScores]()
    for system, scores in zip(systems, scores_by_system, strict=True):
        results.append(SystemScores(system, list(scores), metrics, results[0] if results else None))
    return results


def _list_metrics(
    items: Sequence[DatasetItem], systems: Sequence[System], optional_metrics: Sequence[str]
) -> list[str]:
    reference_count, metrics = max(len(item.references) for item in items), []
    if reference_count:
        metrics += ["si_snr", "si_snri"]
        metrics += ["right_face"] if any(system.has_fixed_order for system in systems) else []
        metrics += [name for name in optional_metrics if name != "der"]
    metrics += ["overlap_si_snri"] if reference_count > 1 else []
    return [*metrics, *(DER_METRICS if "der" in optional_metrics else ()), "count_accuracy"]


def _summarize_ratios(ratios: Sequence[Ratio | None]) -> dict[str, Any]:
    return compute_statistics(*np.reshape([ratio for ratio in ratios if ratio], (-1, 2)).T)


def _round_ratio(ratio: Ratio | None) -> float | None:
    return round(ratio[0] / ratio[1], 4) if ratio and ratio[1] else None
