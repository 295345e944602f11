"""The codec of tables: one quantile transform for each column."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from straightflow.config.specs import DataSpec
from straightflow.data.memmap import iterate_chunks
from straightflow.models.codecs.base import Codec
from straightflow.models.codecs.histograms import fit_histogram
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.float64 import get_float64_device

MIN_QUANTILE = 1e-6
JITTER_FRACTION = 0.3
"""Encoding draws from this central fraction of a value's interval. The whole interval would hide
much of the dependence between discrete columns in noise."""


class TableCodec(Codec):
    """Rows (N, D) ↔ standard normal marginals, by z = Φ⁻¹(F(x)) for each column's histogram F.

    A repeated value has an interval of quantiles, all of which decode to that very value. After
    training, ``calibrate`` moves the intervals so that each is sampled as often as the data has it.

    Attributes:
        probabilities: The data's cumulative probability at each bin's edges, (D, B + 1).
        quantiles: Φ(z) at those edges. They equal ``probabilities`` until calibration.
        lows: Each bin's least value, (D, B). Columns with fewer bins repeat their last one.
        highs: Each bin's greatest value. It equals the least for a repeated value.
        origins: Column d's values are (origins[d] + k·steps[d]) / scales[d], for integers k.
        steps: 0 for a column that has no such grid.
        scales: Powers of 10, so that decoded values are the nearest floats to decimals.
    """

    probabilities: Tensor
    quantiles: Tensor
    lows: Tensor
    highs: Tensor
    origins: Tensor
    steps: Tensor
    scales: Tensor

    def __init__(self, data: DataSpec) -> None:
        super().__init__()
        (column_count,) = data.shape
        self.is_categorical = [bool(column.categories) for column in data.columns]
        self.sample_dtype = getattr(torch, data.sample_dtype)
        shapes = {
            ("probabilities", "quantiles"): (column_count, data.bin_count + 1),
            ("lows", "highs"): (column_count, data.bin_count),
            ("origins", "steps", "scales"): (column_count,),
        }
        for names, shape in shapes.items():
            for name in names:
                self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))

    def fit(self, values: np.ndarray) -> None:
        histograms = [
            fit_histogram(np.asarray(values[:, index], np.float64), is_categorical)
            for index, is_categorical in enumerate(self.is_categorical)
        ]
        for name in ("quantiles", "lows", "highs"):
            rows = [getattr(histogram, name) for histogram in histograms]
            length = max(map(len, rows))
            padded = [np.pad(row, (0, length - len(row)), "edge") for row in rows]
            setattr(self, name, torch.from_numpy(np.stack(padded)))
        self.probabilities = self.quantiles.clone()
        grids = torch.tensor([histogram.grid for histogram in histograms], dtype=torch.float64)
        self.origins, self.steps, self.scales = grids.T.contiguous()
        needs_float64 = any(histogram.needs_float64 for histogram in histograms)
        self.sample_dtype = torch.float64 if needs_float64 else torch.float32

    def calibrate(self, generate_samples: Callable[[], Tensor]) -> None:
        u = torch.special.ndtr(generate_samples().cpu().double()).T.sort().values.numpy()
        levels = np.r_[0, (np.arange(u.shape[1]) + 0.5) / u.shape[1], 1]
        edges = [
            np.interp(probabilities, levels, np.r_[0, column, 1])
            for probabilities, column in zip(self.probabilities.numpy(force=True), u, strict=True)
        ]
        self.quantiles.copy_(torch.from_numpy(np.stack(edges)))

    def update_spec(self, data: DataSpec) -> DataSpec:
        return replace(super().update_spec(data), bin_count=self.lows.shape[1])

    def preprocess(self, values: np.ndarray) -> Tensor:
        """Return each value's interval of quantiles, (N, D, 2)."""
        margin = (self.steps / self.scales / 2)[:, None]
        # A value outside a histogram's range takes the quantiles of its outermost example.
        widths = self.quantiles.diff()
        tail = torch.where(widths > 0, widths, 1).amin(1, True) / 2

        def compute_intervals(chunk: np.ndarray) -> Tensor:
            x = torch.tensor(chunk.T, dtype=torch.float64, device=margin.device).contiguous()
            lower = self._compute_quantiles(x - margin, include_equal=False).minimum(1 - tail)
            upper = self._compute_quantiles(x + margin, include_equal=True).maximum(tail)
            return torch.stack([lower.T, upper.T], 2).float().cpu()

        return torch.cat([compute_intervals(chunk) for chunk in iterate_chunks(values)])

    def encode(self, preprocessed: Tensor) -> Tensor:
        lower, upper = preprocessed.unbind(2)
        positions = 0.5 + JITTER_FRACTION * (torch.rand_like(lower) - 0.5)
        return _compute_z(torch.lerp(lower, upper, positions))

    def canonicalize(self, x: Tensor) -> Tensor:
        """Return the middle of each value's interval of quantiles."""
        return _compute_z(self.preprocess(self.decode(x).numpy(force=True)).mean(2)).to(x.device)

    def decode(self, x: Tensor) -> Tensor:
        u = torch.special.ndtr(x.to(self.lows.device).double().T.contiguous()).clamp(0, 1 - 1e-9)
        bins = torch.searchsorted(self.quantiles, u, right=True) - 1
        start, end = self.quantiles.gather(1, bins), self.quantiles.gather(1, bins + 1)
        low, high = self.lows.gather(1, bins), self.highs.gather(1, bins)
        values = (low + (high - low) * (u - start) / (end - start)).T
        has_grid = self.steps > 0
        indices = (values * self.scales - self.origins) / torch.where(has_grid, self.steps, 1)
        rounded = (self.origins + indices.round() * self.steps) / self.scales
        return torch.where(has_grid, rounded, values).to(self.sample_dtype)

    def configure_device(self, context: DeviceContext) -> None:
        self.to(get_float64_device(context.device))

    def _compute_quantiles(self, x: Tensor, include_equal: bool) -> Tensor:
        """Return P(X < x), or P(X ≤ x), for ``x`` (D, N)."""
        bins = torch.searchsorted(self.highs, x, right=include_equal)
        is_above_all = bins == self.highs.shape[1]
        bins = bins.clamp(max=self.highs.shape[1] - 1)
        low, high = self.lows.gather(1, bins), self.highs.gather(1, bins)
        fraction = ((x - low) / (high - low)).nan_to_num(0, 1, 0).clamp(0, 1)
        start, end = self.quantiles.gather(1, bins), self.quantiles.gather(1, bins + 1)
        return torch.where(is_above_all, 1, torch.lerp(start, end, fraction))


def _compute_z(quantiles: Tensor) -> Tensor:
    """Φ⁻¹, by erfinv, which unlike ndtri every device has."""
    return 2**0.5 * (2 * quantiles.clamp(MIN_QUANTILE, 1 - MIN_QUANTILE) - 1).erfinv()
