"""Print the table in docs/second-pass.md: the default model, a second pass, and that model everywhere.

    python -m tests.benchmarks.second_pass DEV_SETS [--model MODEL] [--sets NAME:FILES:SECONDS[:remixed] ...]

Each set contributes the FILES of its odd-indexed files with the most overlap, and of each the SECONDS with
the most overlap. The second pass's parameters were chosen on even-indexed files. `remixed` replaces each
mixture with a fully overlapped one, for a set that has little overlap.
"""

import argparse
import time
from pathlib import Path

import numpy as np

from sepcli import Separator
from sepcli.data.layouts import find_items
from sepcli.diarization.frames import FRAME_SECONDS, compute_frame_powers, get_frame_length
from sepcli.dsp.blocks import pad_to_multiple
from sepcli.evaluation.signals import load_signals
from sepcli.metrics.overlap import compute_overlap_si_snri, find_overlapping_frames
from sepcli.metrics.si_snr import score_estimates

DEFAULT_SETS = ["dev-2mix:10:4", "dev-room:10:4", "dev-talk:3:60", "dev-calls:5:30", "dev-calls:10:3:remixed"]


def find_densest_span(frame_values, frame_length, seconds):
    """Return the samples of the `seconds` in which `frame_values` have the highest sum."""
    frame_count = min(round(seconds / FRAME_SECONDS), len(frame_values))
    totals = np.convolve(frame_values, np.ones(frame_count), "valid")
    candidates = np.flatnonzero(totals == totals.max())
    start = candidates[len(candidates) // 2]
    return slice(start * frame_length, (start + frame_count) * frame_length)


def remix_references(references, frame_length, seconds):
    """Return a mixture of each reference's most active `seconds` at equal levels, and its references."""
    references = pad_to_multiple(references, frame_length)
    amplitudes = np.sqrt(compute_frame_powers(references, frame_length))
    clips = np.stack(
        [
            row[find_densest_span(values, frame_length, seconds)]
            for row, values in zip(references, amplitudes, strict=True)
        ]
    )
    clips *= 0.05 / clips.std(1, keepdims=True)
    return clips.sum(0), clips


def select_excerpts(directory, file_count, seconds, is_remixed):
    """Return (overlap seconds, sample rate, mixture, references) tuples."""
    excerpts = []
    for item in find_items(directory, None, None)[1::2]:
        signals = load_signals(item, [])
        mixture, references = signals.mixture, signals.references
        frame_length = get_frame_length(signals.sample_rate)
        if is_remixed:
            mixture, references = remix_references(references, frame_length, seconds)
        is_overlap = find_overlapping_frames(references, frame_length).any(0)
        span = find_densest_span(is_overlap, frame_length, seconds)
        overlap_seconds = is_overlap.repeat(frame_length)[span].sum() / signals.sample_rate
        excerpts.append(
            (overlap_seconds, signals.sample_rate, mixture[span].copy(), references[:, span].copy())
        )
    return sorted(excerpts, key=lambda excerpt: -excerpt[0])[:file_count]


def score_excerpt(separator, sample_rate, mixture, references):
    """Return the SI-SNRi over the whole excerpt and inside its overlaps, and the CPU seconds."""
    start = time.process_time()
    tracks = separator(mixture, sample_rate).audio
    cpu_seconds = time.process_time() - start
    scores = score_estimates(tracks, references, mixture)
    overlap_scores = compute_overlap_si_snri(
        tracks[list(scores.permutation)], references, mixture, sample_rate
    )
    return np.nanmean(scores.si_snri), np.nanmean(overlap_scores), cpu_seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dev_sets", type=Path)
    parser.add_argument("--model", default="tiger")
    parser.add_argument("--sets", nargs="+", default=DEFAULT_SETS, metavar="NAME:FILES:SECONDS")
    arguments = parser.parse_args()
    common, name = {"speakers": 2, "threads": 1, "device": "cpu"}, Path(arguments.model).name
    separators = {
        "default": Separator(**common),
        f"`--second-pass {name}`": Separator(second_pass=arguments.model, **common),
        f"`--model {name}`": Separator(arguments.model, **common),
    }
    for separator in separators.values():
        separator.load()
    print("| Set | System | Whole file (dB) | Overlaps (dB) | Excerpts improved | CPU s per s |")
    print("|---|---|---|---|---|---|")
    for set_name, file_count, seconds, *flags in (text.split(":") for text in arguments.sets):
        excerpts = select_excerpts(
            arguments.dev_sets / set_name, int(file_count), float(seconds), "remixed" in flags
        )
        duration = sum(len(mixture) / sample_rate for _, sample_rate, mixture, _ in excerpts)
        overlap_seconds = sum(excerpt[0] for excerpt in excerpts)
        label = f"{', '.join([set_name, *flags])}: {duration:.0f} s, {overlap_seconds:.0f} s of overlap"
        baseline = None
        for system, separator in separators.items():
            whole, overlap, cpu_seconds = np.transpose(
                [score_excerpt(separator, *excerpt[1:]) for excerpt in excerpts]
            )
            improved = "" if baseline is None else f"{(overlap > baseline).sum()} of {len(excerpts)}"
            cells = f"{np.nanmean(whole):.1f} | {np.nanmean(overlap):.1f} | {improved}"
            print(f"| {label} | {system} | {cells} | {cpu_seconds.sum() / duration:.2f} |", flush=True)
            label, baseline = "", overlap if baseline is None else baseline


if __name__ == "__main__":
    main()
