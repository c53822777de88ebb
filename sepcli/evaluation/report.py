"""A report as one self-contained HTML page."""

import base64
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import matplotlib.image
import numpy as np
import soundfile

from sepcli.atomic import write_atomically
from sepcli.data.layouts import DatasetItem
from sepcli.dsp.blocks import pad_or_trim
from sepcli.evaluation.evaluate import CONVENTION, SystemScores
from sepcli.evaluation.signals import load_signals
from sepcli.metrics.optional import LABELS

EXAMPLE_SECONDS = 12
HISTOGRAM_BIN_COUNT = 30
SPECTROGRAM_RANGE_DB = 70


def write_report(
    path: Path, title: str, items: Sequence[DatasetItem], results: Sequence[SystemScores]
) -> None:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters["number"] = lambda value: "" if value is None else f"{value:.2f}"
    template = environment.from_string(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    metric = "si_snri" if any(len(result.get_item_means("si_snri")) for result in results) else "der"
    scores = np.concatenate([result.get_item_means(metric) for result in results])
    edges = np.histogram_bin_edges(
        scores,
        HISTOGRAM_BIN_COUNT,
        (np.floor(scores.min()), np.floor(scores.max()) + 1) if len(scores) else None,
    )
    systems = [
        {
            "summary": result.summarize(),
            "counts": np.histogram(result.get_item_means(metric), edges)[0].tolist(),
            "examples": _render_examples(items, result),
        }
        for result in results
    ]
    page = template.render(
        title=title,
        convention=CONVENTION,
        metrics={metric: LABELS[metric] for metric in results[0].metrics},
        systems=systems,
        histogram_label="DER" if metric == "der" else "SI-SNRi",
        histogram_unit="%" if metric == "der" else "dB",
        edges=edges.tolist(),
        rows=[row for result in results for row in result.to_table()],
        seconds=EXAMPLE_SECONDS,
    )
    with write_atomically(path) as temp_path:
        temp_path.write_text(page, encoding="utf-8", errors="replace")


def _render_examples(items: Sequence[DatasetItem], result: SystemScores) -> list[dict[str, Any]]:
    means = (item.compute_mean("si_snri") for item in result.items)
    ranking = sorted((mean, index) for index, mean in enumerate(means) if mean is not None)
    examples = []
    for label, rank in (("Best", -1), ("Median", len(ranking) // 2), ("Worst", 0)) if ranking else ():
        si_snri, index = ranking[rank]
        scores = result.items[index]
        if (signals := load_signals(items[index], [])) is None:
            continue
        estimates = result.system.estimate_sources(signals, []).tracks
        waveforms = {"Mixture": signals.mixture}
        pairs = zip(signals.references, scores.track_indices, strict=True)
        for number, (reference, track_index) in enumerate(pairs, 1):
            waveforms[f"Reference {number}"] = reference
            has_track = estimates is not None and track_index is not None and track_index < len(estimates)
            waveforms[f"Estimate {number}"] = (
                np.asarray(estimates)[track_index] if has_track else 0 * reference
            )
        clips = [
            _render_clip(name, samples[: EXAMPLE_SECONDS * signals.sample_rate], signals.sample_rate)
            for name, samples in waveforms.items()
        ]
        examples.append({"label": label, "name": scores.name, "si_snri": si_snri, "clips": clips})
    return examples


def _render_clip(name: str, samples: np.ndarray, sample_rate: int) -> dict[str, str]:
    """Return the clip's spectrogram and its peak-normalized audio, in base64."""
    samples = samples * (0.7 / (np.abs(samples).max() or 1))
    window_length = sample_rate // 32
    padded = pad_or_trim(samples, max(len(samples), window_length))
    frames = np.lib.stride_tricks.sliding_window_view(padded, window_length)
    hop_length = max(len(frames) // 400, window_length // 4)
    magnitudes = np.abs(np.fft.rfft(frames[::hop_length] * np.hanning(window_length)))
    decibels = 20 * np.log10(magnitudes.T / (0.1 * window_length) + 1e-9)
    image, audio = io.BytesIO(), io.BytesIO()
    matplotlib.image.imsave(image, decibels, -SPECTROGRAM_RANGE_DB, 0, "magma", "jpeg", "lower")
    soundfile.write(audio, samples, sample_rate, "PCM_16", format="WAV")
    return {
        "name": name,
        "image": base64.b64encode(image.getvalue()).decode(),
        "audio": base64.b64encode(audio.getvalue()).decode(),
    }
