"""A summary of one column of a table: its repeated values, its quantiles and its resolution.

The summary is stored with the model, so it avoids values that only one row has. Bin edges lie
between examples, and a column's most extreme examples are left out of its range.
"""

import itertools
import statistics
from typing import NamedTuple

import numpy as np

MIN_BIN_SIZE = 4
MIN_REPEATS = 3
MAX_REPEATED_VALUES = 1024
MAX_UNIQUE_FRACTION = 0.05
"""If fewer of a column's rows have a value of their own, it has only the values that it shows."""
MAX_TRIMMED_COUNT = 3
MARGIN_FRACTION = 0.499
"""A run of bins extends this far toward the nearest other value, so runs never overlap."""
MAX_DECIMALS = 9
MAX_EXACT_INTEGER = 2**53
FLOAT32_EXACT_INTEGER = 2**24
MIN_FLOAT32_LEVELS = 256
"""float32 suffices if it has this many values within a standard deviation."""
EDGE_QUANTILES = np.array([statistics.NormalDist().cdf(z / 20) for z in range(-80, 81)])
"""Equally spaced in z, so that the tails have the narrowest bins."""

Bin = tuple[int, float, float]
"""A count of examples, and their least and greatest values."""


class Grid(NamedTuple):
    """The values (origin + k·step) / scale for integers k, or any value if ``step`` is 0."""

    origin: float = 0.0
    step: float = 0.0
    scale: float = 1.0


class Histogram(NamedTuple):
    """B ascending bins, each uniform on [low, high], with B + 1 cumulative ``quantiles``."""

    quantiles: np.ndarray
    lows: np.ndarray
    highs: np.ndarray
    grid: Grid
    needs_float64: bool


def fit_histogram(column: np.ndarray, is_categorical: bool = False) -> Histogram:
    """
    >>> histogram = fit_histogram(np.array([0.0] * 6 + [2.5] * 3 + [10.0] * 3))
    >>> histogram.quantiles, histogram.lows
    (array([0.  , 0.5 , 0.75, 1.  ]), array([ 0. ,  2.5, 10. ]))
    """
    values, counts = np.unique(column, return_counts=True)
    gaps = np.diff(values, prepend=values[0], append=values[-1])
    is_discrete = (counts == 1).sum() <= MAX_UNIQUE_FRACTION * len(column)
    is_repeated = counts >= max(MIN_REPEATS, len(column) / MAX_REPEATED_VALUES)
    if is_categorical or (is_discrete and len(values) <= MAX_REPEATED_VALUES):
        is_repeated[:] = True
    start = 0 if is_categorical else _count_extremes(counts)
    stop = len(values) - (0 if is_categorical else _count_extremes(counts[::-1]))
    counts[start] += start
    counts[stop - 1] += len(values) - stop
    grid = _find_grid(values[start:stop])

    bins: list[Bin] = []
    offset = 0
    for has_own_bin, run in itertools.groupby(range(start, stop), is_repeated.__getitem__):
        indices = list(run)
        if has_own_bin:
            bins += zip(counts[indices], values[indices], values[indices], strict=True)
        else:
            run_gaps = gaps[indices[0] : indices[-1] + 2]
            margins = np.maximum([run_gaps[:2].min(), run_gaps[-2:].min()], grid.step / grid.scale)
            ends = values[indices][[0, -1]] + MARGIN_FRACTION * margins * [-1, 1]
            examples = values[indices].repeat(counts[indices])
            bins += _split_into_bins(examples, ends, offset, len(column))
        offset += counts[indices].sum()
    sizes, lows, highs = np.array(bins, np.float64).T
    quantiles = np.r_[0, sizes.cumsum()] / len(column)
    return Histogram(quantiles, lows, highs, grid, _needs_float64(values[start:stop], grid))


def exceeds_float32(magnitude: np.ndarray, std: np.ndarray, are_integers: np.ndarray) -> bool:
    """Return whether float32 would lose resolution at any position with these statistics."""
    is_too_coarse = (std > 0) & (std < MIN_FLOAT32_LEVELS * magnitude / FLOAT32_EXACT_INTEGER)
    return bool((is_too_coarse | (are_integers & (magnitude > FLOAT32_EXACT_INTEGER))).any())


def _count_extremes(counts: np.ndarray) -> int:
    """Return how many of the first values, each of one example, are left out of the range."""
    limit = min(MAX_TRIMMED_COUNT, max(1, counts.sum() // 100), max(0, len(counts) - 2) // 2)
    return int(np.cumprod(counts[:limit] == 1).sum())


def _split_into_bins(run: np.ndarray, ends: np.ndarray, offset: int, row_count: int) -> list[Bin]:
    """Return the bins of ``run``, the sorted examples between two repeated values.

    Args:
        ends: The outer edges of the first and last bins.
        offset: The rank of the first example among the column's ``row_count``.
    """
    cuts = [0]
    for rank in (EDGE_QUANTILES * row_count).round().astype(int) - offset:
        if cuts[-1] + MIN_BIN_SIZE <= rank <= len(run) - MIN_BIN_SIZE:
            cuts.append(rank)
    edges = [ends[0], *((run[cut - 1] + run[cut]) / 2 for cut in cuts[1:]), ends[1]]
    return list(zip(np.diff([*cuts, len(run)]), edges[:-1], edges[1:], strict=True))


def _find_grid(values: np.ndarray) -> Grid:
    """Return the coarsest decimal grid that holds all of the distinct ``values``."""
    for decimals in range(MAX_DECIMALS + 1):
        scale = 10.0**decimals
        integers = (values * scale).round()
        if np.abs(integers).max() >= MAX_EXACT_INTEGER:
            break
        if (integers / scale == values).all():
            step = np.gcd.reduce((integers - integers[0]).astype(np.int64))
            return Grid(float(integers[0]), float(step or 1), scale)
    return Grid()


def _needs_float64(values: np.ndarray, grid: Grid) -> bool:
    magnitude = np.abs(values).max()
    if grid.step and grid.scale <= 1000:  # Further decimals are usually a float's own digits.
        # A decimal's digits must survive, and an integer must be exact.
        return magnitude * grid.scale > FLOAT32_EXACT_INTEGER / (1 if grid.scale == 1 else 4)
    return exceeds_float32(magnitude, values.std(), np.array(False))
