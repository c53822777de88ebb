"""The optional metrics, each computed by its usual library."""

import sys
import threading
import warnings
from collections.abc import Sequence
from importlib import import_module

import numpy as np

from sepcli.errors import UsageError, make_missing_extra_error
from sepcli.metrics.pesq_score import compute_pesq
from sepcli.metrics.si_snr import CEILING_DB, FLOOR_DB

LIBRARIES = {
    "sdr": "fast_bss_eval",
    "sir": "fast_bss_eval",
    "sar": "fast_bss_eval",
    "stoi": "pystoi",
    "pesq": "pesq",
    "der": "pyannote.metrics.diarization",
}
FLOOR_SCORES = {"sdr": FLOOR_DB, "sir": FLOOR_DB, "sar": FLOOR_DB, "stoi": 0.0, "pesq": 1.0}
"""The score of a silent or missing estimate."""
LABELS = {"si_snr": "SI-SNR", "si_snri": "SI-SNRi"} | {name: name.upper() for name in LIBRARIES}
CHOICES = (*LABELS, "all")
LABELS |= {
    "right_face": "Right face (%)",
    "overlap_si_snri": "Overlap SI-SNRi",
    "der": "DER (%)",
    "der_missed": "Missed (%)",
    "der_false_alarm": "False alarm (%)",
    "der_confusion": "Confusion (%)",
    "count_accuracy": "Count accuracy (%)",
}
BSS_EVAL_TAPS = 512
_WARNINGS_LOCK = threading.Lock()


class _TorchImportBlocker:
    """fast_bss_eval imports torch if it can, which takes seconds and is not needed for arrays."""

    def find_spec(self, name: str, path: object, target: object = None) -> None:
        if name == "torch":
            raise ModuleNotFoundError(name=name)


def load_metrics(names: Sequence[str], has_references: bool = True, has_turns: bool = False) -> list[str]:
    """Validate the names and import their libraries. Return the names other than SI-SNR and SI-SNRi.

    `all` selects the metrics that the data set supports. One with turns and no references always gets DER.
    """
    names = [name.strip().lower().replace("-", "_") for text in names for name in text.split(",")]
    if unknown := [name for name in names if name not in CHOICES]:
        raise UsageError(f"--metrics must be among {', '.join(CHOICES)}, got {unknown[0]!r}")
    for name in names:
        if name != "all" and not (has_turns if name == "der" else has_references):
            expected = "rttm/<name>.rttm" if name == "der" else "references, such as s1/<name>.wav,"
            raise UsageError(f"--metrics {name} needs {expected} in the data set, found none")
    if not has_references:
        names = ["der"]
    elif "all" in names:
        names = [name for name in LIBRARIES if name != "der" or has_turns]
    selected = [name for name in LIBRARIES if name in names]
    sys.meta_path.insert(0, finder := _TorchImportBlocker())
    try:
        for name in selected:
            import_module(LIBRARIES[name])
    except ImportError as error:
        raise make_missing_extra_error("metrics", "--metrics" if has_references else "DER") from error
    finally:
        sys.meta_path.remove(finder)
    return selected


def compute_metric(
    name: str, estimates: np.ndarray, references: np.ndarray, sample_rate: int
) -> dict[str, np.ndarray]:
    """Return `name` and any metric that is computed with it, for estimates in the references' order.

    Raises ValueError for signals that the metric is not defined on.
    """
    is_audible = np.ptp(estimates, axis=1) > 0
    estimates = np.where(is_audible[:, None], estimates, references)
    # These libraries add fixed epsilons, which would make a quiet estimate score lower.
    estimates, references = (
        signals / signals.std(1, keepdims=True, dtype=np.float64) / 20 for signals in (estimates, references)
    )
    if name in ("stoi", "pesq"):
        compute = _compute_stoi if name == "stoi" else compute_pesq
        values = {
            name: np.array([compute(*pair, sample_rate) for pair in zip(references, estimates, strict=True)])
        }
    else:
        values = dict(zip(("sdr", "sir", "sar"), _compute_bss_eval(references, estimates), strict=True))
    return {key: np.where(is_audible, value, FLOOR_SCORES[key]) for key, value in values.items()}


def _compute_bss_eval(references: np.ndarray, estimates: np.ndarray) -> np.ndarray:
    from fast_bss_eval.numpy.metrics import square_cosine_metrics

    if (length := references.shape[1]) < (min_length := BSS_EVAL_TAPS * len(references)):
        raise ValueError(
            f"expected at least {min_length} samples for {BSS_EVAL_TAPS}-tap filters, got {length}"
        )
    # `bss_eval_sources` keeps a given permutation only on NumPy 1, so take the diagonal here.
    target, sources = (np.diagonal(matrix) for matrix in square_cosine_metrics(references, estimates))
    fractions = np.array([target, target / sources, sources]).clip(1e-20, 1 - 1e-15)
    return (10 * np.log10(fractions / (1 - fractions))).clip(FLOOR_DB, CEILING_DB)


def _compute_stoi(reference: np.ndarray, estimate: np.ndarray, sample_rate: int) -> float:
    with _WARNINGS_LOCK, warnings.catch_warnings():
        warnings.filterwarnings("error", "Not enough STFT frames")
        try:
            return import_module("pystoi").stoi(reference, estimate, sample_rate)
        except (RuntimeWarning, np.exceptions.AxisError) as error:
            raise ValueError("too little speech: STOI needs about 0.4 s") from error
