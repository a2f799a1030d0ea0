"""Matplotlib helpers. Matplotlib is imported on first use, since most commands do not need it."""

import io
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dueling_toolkit.common.errors import UsageError
from dueling_toolkit.common.files import write_atomically
from dueling_toolkit.evaluation.statistics import Sample, compute_confidence_interval

FIGURE_SUFFIXES = (".png", ".jpg", ".svg", ".pdf")
MARKERS = ".x+^sv"


def make_figure(rows: int, columns: int, width: float, height: float, **options: Any) -> tuple[Any, Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, figure.subplots(rows, columns, **options)


def encode_figure(figure: Any, path: Path) -> bytes:
    if path.suffix.lower() not in FIGURE_SUFFIXES:
        raise UsageError(f"a figure's name must end in {', '.join(FIGURE_SUFFIXES)}, not {path}")
    buffer = io.BytesIO()
    figure.savefig(buffer, format=path.suffix[1:].lower(), dpi=100)
    return buffer.getvalue()


def save_figure(figure: Any, path: Path) -> None:
    write_atomically(path, encode_figure(figure, path))


def escape_label(text: str, width: int) -> str:
    """Wrap `text`, and disable Matplotlib's markup: a leading _ hides a label, and a pair of $ starts math."""
    return " " + textwrap.fill(text, width, max_lines=4).replace("$", r"\$")


def get_line_styles(count: int) -> list[dict[str, Any]]:
    """Return `count` styles with distinct colors. Beyond ten, markers distinguish neighbouring colors."""
    if count <= 10:
        return [{"color": f"C{index}"} for index in range(count)]
    from matplotlib import colormaps

    colors = colormaps["turbo"](np.linspace(0.03, 0.97, count))
    return [
        {"color": tuple(color), "marker": MARKERS[index % len(MARKERS)], "markevery": 0.15, "markersize": 5}
        for index, color in enumerate(colors)
    ]


def compute_interval_band(samples: Iterable[Sample]) -> np.ndarray:
    """Return (2, len(samples)): the bounds of each sample's 95% interval, or NaN for a single value."""
    return np.transpose([compute_confidence_interval(sample) or [np.nan, np.nan] for sample in samples])


def plot_band(
    axes: Any, runs: Iterable[Sequence[Mapping[str, Any]]], column: str, use_interval: bool = False, **style: Any
) -> None:
    """Plot `column` against steps: the mean of the runs, in a band that is their range or the mean's 95% interval."""
    curves = [sorted((row["step"], row[column]) for row in rows if row.get(column) is not None) for rows in runs]
    steps = sorted({step for curve in curves for step, _ in curve})
    if not steps:
        return
    points: list[np.ndarray] = [np.transpose(curve) for curve in curves if curve]
    values = np.ma.masked_invalid([np.interp(steps, x, y, left=np.nan, right=np.nan) for x, y in points])
    [line] = axes.plot(steps, values.mean(0), **{"marker": "." if len(steps) < 30 else None} | style)
    if use_interval:
        low, high = compute_interval_band(sample.compressed() for sample in values.T)
    else:
        low, high = values.min(0), values.max(0)
    axes.fill_between(steps, low, high, color=line.get_color(), alpha=0.15, lw=0)
    axes.set_xlabel("steps")
    axes.locator_params(axis="x", nbins=6)
    axes.xaxis.set_major_formatter(lambda step, _: f"{step / 1000:g}k" if step >= 1000 else f"{step:g}")
    axes.grid(alpha=0.3)


def plot_intervals(axes: Any, samples: Mapping[str, Sample], colors: Sequence[Any] | None = None) -> None:
    """Plot one row per sample: every value, their mean and its 95% interval."""
    for row, values in enumerate(samples.values()):
        color = colors[row] if colors else "C2"
        if interval := compute_confidence_interval(values):
            axes.plot(interval, [row, row], color=color, linewidth=10, alpha=0.35, solid_capstyle="butt")
        axes.plot(values, [row] * len(values), "k.", markersize=5)
        axes.plot(np.mean(values), row, "|", color=color, markersize=14, markeredgewidth=2)
    axes.set_yticks(range(len(samples)), [escape_label(name, 40) for name in samples])
    axes.set_ylim(len(samples) - 0.5, -0.5)
    axes.grid(axis="x", alpha=0.3)
