"""The mapping of 16-bit and floating-point intensities to 8 bits, at one scale for a data set."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

STANDARD_RANGES = ((0, 1), (-1, 1), (0, 255))
BIT_DEPTH_RANGES = tuple((0, 2**bits - 1) for bits in range(9, 17))
OVERSHOOT_TOLERANCE = 0.1
"""The fraction of a standard range by which resampling may push floats outside it."""
OUTLIER_FRACTION = 0.002
MIN_CONTRAST = 1 / 8
SAMPLE_SIZE = 2**20


class IntensityRange(NamedTuple):
    """The values that map to 0 and 255, and whether any value lies outside them."""

    black: float
    white: float
    is_clipping: bool = False

    def quantize(self, values: np.ndarray) -> np.ndarray:
        """Return ``values`` as uint8, in the same shape."""
        scaled = (values.astype(np.float64) - self.black) * (255 / (self.white - self.black))
        return scaled.clip(0, 255).round().astype(np.uint8)

    def describe(self) -> str:
        """Return the note that tells the user of this range."""
        clipping = " Values outside that range are clipped." if self.is_clipping else ""
        return (
            f"Values are read with {self.black:g} as black and {self.white:g} as white.{clipping}"
        )


def choose_intensity_range(chunks: Iterable[np.ndarray], count: int) -> IntensityRange:
    """Return the range for ``count`` images, given as ``chunks`` of shape (n, ...).

    This is the narrowest conventional range that holds the values, apart from isolated outliers.
    If there is none, or the values span too little of it, their own range is used.
    """
    generator = np.random.default_rng(0)
    samples = []
    minimum = np.inf
    maximum = -np.inf
    is_float = False
    for chunk in chunks:
        size = max(16, SAMPLE_SIZE * len(chunk) // count)
        indices = generator.integers(chunk.size, size=size) if chunk.size > size else slice(None)
        samples.append(chunk.flat[indices])
        minimum = min(minimum, float(chunk.min()))
        maximum = max(maximum, float(chunk.max()))
        is_float = is_float or chunk.dtype.kind == "f"
    values = np.sort(np.concatenate(samples).astype(np.float64))
    values[[0, -1]] = minimum, maximum
    low, high = _trim_outliers(values)
    conventional = _find_conventional_range(low, high, is_float)
    black, white = conventional or (low, high if low < high else low + abs(low))
    if 0 < high - low < MIN_CONTRAST * (white - black):
        black = low
        white = high
    return IntensityRange(black, white, bool(minimum < black or white < maximum))


def _find_conventional_range(low: float, high: float, is_float: bool) -> tuple[float, float] | None:
    for black, white in STANDARD_RANGES + BIT_DEPTH_RANGES:
        is_tolerant = is_float and (black, white) in STANDARD_RANGES
        margin = OVERSHOOT_TOLERANCE * (white - black) if is_tolerant else 0
        if black - margin <= low and high <= white + margin:
            return black, white
    return None


def _trim_outliers(values: np.ndarray) -> tuple[float, float]:
    """Return the extremes of sorted ``values`` (M,), without hot pixels and sentinel values.

    An outlier is rare, and is separated from the other values by more than half of their span.
    """
    tail_size = int(OUTLIER_FRACTION * len(values)) + 1
    if len(values) < 100 or not (span := values[-tail_size - 1] - values[tail_size]):
        return float(values[0]), float(values[-1])
    extremes = []
    for tail in (values[tail_size::-1], values[-tail_size - 1 :]):
        gaps = np.flatnonzero(np.abs(np.diff(tail)) > span / 2)
        extremes.append(float(tail[gaps[0] if len(gaps) else -1]))
    return extremes[0], extremes[1]
