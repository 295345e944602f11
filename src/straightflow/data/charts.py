"""Charts as PNG bytes. Users' text is never parsed as mathtext."""

import io
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from straightflow.config.specs import is_time_first

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_MARKED_POINTS = 60
MAX_PLOTTED_SAMPLES = 5000
MAX_PLOTTED_LINES = 64
MAX_PLOTTED_CHANNELS = 10
MIN_PLOTTED_SEQUENCE_LENGTH = 4

type Curves = Mapping[str, Sequence[tuple[float, float]]]
"""Points (x, y) by the name of their curve."""


def plot_lines(
    curves: Curves, x: str, y: str, log: bool = False, ticks: Iterable[int] = ()
) -> bytes:
    """Plot ``curves``. ``log`` applies to y; ``ticks`` makes x logarithmic, with those ticks."""
    from matplotlib.ticker import NullFormatter, StrMethodFormatter

    axes = _create_axes(x, y)
    marker = "o" if max(map(len, curves.values()), default=0) <= MAX_MARKED_POINTS else None
    handles = [
        axes.plot(*np.reshape(curve, (-1, 2)).T, marker=marker, ms=3)[0]
        for curve in curves.values()
    ]
    if log and all(point[1] > 0 for curve in curves.values() for point in curve):
        axes.set_yscale("log")
        # The default labels use mathtext, whose start-up takes longer than the whole chart.
        low, high = axes.get_ylim()
        formatter = StrMethodFormatter("{x:g}")
        axes.yaxis.set_major_formatter(formatter)
        axes.yaxis.set_minor_formatter(formatter if high < 8 * low else NullFormatter())
    if ticks := list(ticks):
        axes.set_xscale("log")
        axes.set_xticks(ticks, map(str, ticks))
        axes.set_xticks([], minor=True)
    if len(curves) > 1:
        for text in axes.legend(handles, list(curves), fontsize="small").get_texts():
            text.set_parse_math(False)
    return _render_png(axes)


def plot_trajectories(points: np.ndarray) -> bytes:
    """Plot ``points`` (T, N, 2): the path of each of N samples over T times."""
    axes = _create_axes("value 0", "value 1")
    axes.plot(points[..., 0], points[..., 1], color="0.6", linewidth=0.5, zorder=1)
    axes.scatter(points[0, :, 0], points[0, :, 1], s=5, label="start")
    axes.scatter(points[-1, :, 0], points[-1, :, 1], s=8, label="sample")
    axes.legend(fontsize="small")
    return _render_png(axes)


def plot_samples(samples: np.ndarray) -> bytes:
    """Plot ``samples`` (N, ...): a histogram of one value, a scatter plot of two, or else lines."""
    if is_sequence(samples.shape[1:]):
        return plot_sequences(samples[:MAX_PLOTTED_LINES])
    samples = samples[:MAX_PLOTTED_SAMPLES]
    rows = samples.reshape(len(samples), -1).astype(np.float64)
    if rows.shape[1] == 1:
        axes = _create_axes("value", "samples", size=(5, 5))
        axes.hist(rows, bins=80)
    elif rows.shape[1] == 2:
        axes = _create_axes("value 0", "value 1", size=(5, 5))
        axes.scatter(rows[:, 0], rows[:, 1], s=3, alpha=0.5, linewidths=0)
    else:
        axes = _create_axes("position", "value", size=(5, 5))
        axes.plot(rows[:MAX_PLOTTED_LINES].T, alpha=0.5, linewidth=0.8)
    return _render_png(axes)


def is_sequence(shape: Sequence[int]) -> bool:
    return len(shape) == 2 and max(shape) >= MIN_PLOTTED_SEQUENCE_LENGTH


def plot_sequences(samples: np.ndarray, target: np.ndarray | None = None) -> bytes:
    """Plot ``samples`` (N, A, B) over time, a color for each channel, and ``target`` dashed."""
    sequences = samples if target is None else np.concatenate([samples, target[None]])
    sequences = sequences if is_time_first(samples.shape[1:]) else sequences.swapaxes(1, 2)
    axes = _create_axes("time step", "value", size=(5, 5) if target is None else (3.8, 3))
    for channel, curves in enumerate(sequences.T[:MAX_PLOTTED_CHANNELS]):
        axes.plot(curves[:, : len(samples)], color=f"C{channel}", alpha=0.5, linewidth=0.8)
        if target is not None:
            axes.plot(curves[:, -1], color=f"C{channel}", linestyle="--", linewidth=2)
    return _render_png(axes)


def _create_axes(x_label: str, y_label: str, size: tuple[float, float] = (5.6, 3.8)) -> "Axes":
    from matplotlib.figure import Figure

    axes = Figure(size).add_axes((0.15, 0.13, 0.82, 0.82), xlabel=x_label, ylabel=y_label)
    axes.grid(alpha=0.3)
    return axes


def _render_png(axes: "Axes") -> bytes:
    buffer = io.BytesIO()
    axes.figure.savefig(buffer, format="png", dpi=100)  # type: ignore[union-attr]
    return buffer.getvalue()
