"""Samplers: a start, then jumps along a grid of times."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from straightflow.flows import (
    CodedCondition,
    Condition,
    Flow,
    Path,
    Time,
    cache_condition,
    interpolate,
    jump,
    straight_path,
)
from straightflow.runtime.float64 import get_float64_device

RESAMPLED_VARIANCE_FRACTION = 0.05
"""The fraction of the last knot's noise variance that all extra calls together replace."""
RESTART_TIME = 0.8
"""The time at which extra calls restart a sampler whose only knot is 0."""

NoiseSource = Callable[[int, Tensor], Tensor]
"""(the index of an extra call, its input) → standard normal noise in the input's shape."""


def follow(
    flow: Flow, x: Tensor, times: Sequence[Time], cond: Condition = None, has_end_time: bool = False
) -> Tensor:
    """Jump from each of ``times`` to the next: Euler's method, and Consistency-FM's Eq. 12."""
    for t, s in pairwise(times):
        x = jump(flow, x, t, s, cond, has_end_time)
    return x


def make_time_grid(step_count: int, start: float = 0.0, end: float = 1.0) -> tuple[float, ...]:
    """Return the endpoints of ``step_count`` equal intervals from ``start`` to ``end``.

    >>> make_time_grid(2, 0.5)
    (0.5, 0.75, 1.0)
    """
    return (*(start + (end - start) * i / step_count for i in range(step_count)), end)


def derive_noise(noise: Tensor, index: int) -> Tensor:
    """Hash the low digits of ``noise`` into nearly independent standard normal noise."""
    # An ONNX export would round a Python scalar to float32.
    factor = torch.tensor(1009 * (index + math.pi), dtype=torch.float64, device="cpu")
    uniform = (noise.to(get_float64_device(noise.device)).double() * factor) % 1
    return torch.special.ndtri(uniform.clamp(1e-6, 1 - 1e-6)).to(noise.dtype).to(noise.device)


@dataclass(frozen=True)
class Sampler:
    """Noise to data, in one network call for each interval of ``times``.

    Attributes:
        times: The knots, ending at 1.
        start: (noise, t, cond) → a sample of x_t, for a first knot above 0.
        fixed: Whether to evaluate the flow only at these knots, as suits a mean velocity. Extra
            calls then repeat the last jump after resampling a fraction of its noise, and fewer
            calls omit the last knots. Otherwise another ``nfe`` selects a uniform Euler grid.
        renoise: Whether every call jumps to the end, and the next knot is reached by adding
            noise, as in a consistency model.
        path: The probability path that the flow was trained on.
        offset: The flow is evaluated at offset + (1 − offset)·t. A network without a segment
            input needs this to avoid the discontinuities at the knots.
        draw_code: (noise, cond) → the latent code that ``start`` and every call receive.
        has_end_time: Whether the flow takes the end of each jump, as ``s``.
    """

    times: Sequence[float] = make_time_grid(2)
    start: Callable[[Tensor, float, Condition], Tensor] | None = None
    fixed: bool = False
    renoise: bool = False
    path: Path = straight_path
    offset: float = 0.0
    draw_code: Callable[[Tensor, Condition], Tensor] | None = None
    has_end_time: bool = False

    @property
    def nfe(self) -> int:
        return len(self.times) - 1

    def __call__(
        self,
        flow: Flow,
        noise: Tensor,
        cond: Condition = None,
        nfe: int | None = None,
        draw_noise: NoiseSource = lambda index, x: torch.randn_like(x),
    ) -> Tensor:
        """Map ``noise`` (N, *shape) to samples, in exactly ``nfe`` calls of ``flow``."""
        x, cond = self.compute_start(noise, cond)
        cond = cache_condition(flow, cond)
        flow = self._apply_offset(flow)
        nfe = nfe or self.nfe
        if self.has_end_time or (not self.fixed and nfe != self.nfe):
            times = self.times if nfe == self.nfe else make_time_grid(nfe, self.times[0])
            return follow(flow, x, times, cond, self.has_end_time)
        knots = self.times[: min(nfe, self.nfe)]
        for index, (t, s) in enumerate(pairwise(knots)):
            x = jump(flow, x, t, 1.0 if self.renoise else s, cond)
            if self.renoise:
                x = interpolate(derive_noise(noise, index), x, s, self.path)
        t = knots[-1]
        extra_call_count = nfe - len(knots)
        x1 = jump(flow, x, t, 1.0, cond)
        for index in range(extra_call_count):
            resampled_fraction = RESAMPLED_VARIANCE_FRACTION / extra_call_count
            if t == 0:  # x_0 is independent of x1, so a single segment restarts at a later time.
                t = RESTART_TIME
                resampled_fraction = 1.0
            # Given x1, x_t is N(a·x1, σ²·I), and this update preserves that distribution.
            a, sigma = map(float, self.path(torch.tensor(t)))
            x = a * x1 + (1 - resampled_fraction) ** 0.5 * (x - a * x1)
            x = x + resampled_fraction**0.5 * sigma * draw_noise(index, x)
            x1 = jump(flow, x, t, 1.0, cond)
        return x1

    def compute_start(self, noise: Tensor, cond: Condition) -> tuple[Tensor, Condition]:
        """Return the point at the first knot, and ``cond`` with any code that it lacks."""
        if self.draw_code is not None and not isinstance(cond, CodedCondition):
            cond = CodedCondition(cond, self.draw_code(noise, cond))
        return noise if self.start is None else self.start(noise, self.times[0], cond), cond

    def _apply_offset(self, flow: Flow) -> Flow:
        if not self.offset:
            return flow
        return lambda x, t, *cond: flow(x, self.offset + (1 - self.offset) * t, *cond)
