"""A PNG of the envelopes of the mixture and of each track on one scale, with speech shaded."""

import colorsys
import threading
import warnings
from pathlib import Path

import numpy as np

from sepcli.batch.job import JobResult
from sepcli.batch.metadata import make_display_name
from sepcli.batch.writers.base import JobContext, SidecarWriter

COLUMN_COUNT = 1400
MIXTURE_COLOR = "#444444"
TRACK_COLORS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
GOLDEN_RATIO_CONJUGATE = 0.618034
_MATPLOTLIB_LOCK = threading.Lock()


def get_track_color(index: int) -> str:
    """A distinct color for every index: `TRACK_COLORS`, then hues that are a golden angle apart."""
    if index < len(TRACK_COLORS):
        return TRACK_COLORS[index]
    components = colorsys.hsv_to_rgb(index * GOLDEN_RATIO_CONJUGATE % 1, 0.75, 0.55 + 0.2 * (index % 2))
    return "#" + bytes(round(255 * component) for component in components).hex()


class PlotWriter(SidecarWriter):
    def write(self, path: Path, context: JobContext) -> None:
        from matplotlib.figure import Figure

        separation = context.separation
        duration = separation.sample_count / separation.sample_rate
        unit_seconds, unit_name = (60, "minutes") if duration > 300 else (1, "seconds")
        frame_powers = separation.measure_powers()
        frame_duration = duration / frame_powers.shape[1] / unit_seconds
        y_limit = 1.1 * (float(np.sqrt(max(powers.max() for powers in frame_powers))) or 1.0)
        with _MATPLOTLIB_LOCK, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph")  # a name in a script that the font lacks
            figure = Figure(figsize=(12, 0.9 + 1.2 * len(frame_powers)), dpi=110, layout="constrained")
            figure.suptitle(make_display_name(context.job.stem.name), parse_math=False)
            panels = figure.subplots(len(frame_powers), sharex=True)
            for track_index, (axes, powers) in enumerate(zip(panels, frame_powers, strict=True), -1):
                is_mixture = track_index < 0
                color = MIXTURE_COLOR if is_mixture else get_track_color(track_index)
                column_starts = np.unique(np.arange(COLUMN_COUNT) * len(powers) // COLUMN_COUNT)
                envelope = np.sqrt(np.maximum.reduceat(powers, column_starts))
                axes.fill_between(column_starts * frame_duration, -envelope, envelope, color=color, lw=0)
                title = "mixture" if is_mixture else make_display_name(context.track_names[track_index])
                if not is_mixture:
                    intervals = np.reshape(separation.speech_intervals[track_index], (-1, 2)) / unit_seconds
                    bars = [(start, end - start) for start, end in intervals]
                    axes.broken_barh(bars, (-y_limit, 2 * y_limit), color=color, alpha=0.15, lw=0)
                    title += (
                        f": speaks for {np.diff(intervals).sum():.1f} {unit_name}" if bars else ": silent"
                    )
                axes.set_title(title, loc="left", fontsize=10, parse_math=False)
                axes.set(xlim=(0, duration / unit_seconds), ylim=(-y_limit, y_limit), yticks=[])
            panels[-1].set_xlabel(unit_name)
            figure.savefig(path, format="png")

    def add_to_result(self, result: JobResult, path: str) -> None:
        result.plot = path
