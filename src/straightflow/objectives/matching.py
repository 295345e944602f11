"""Flow matching, and the distributions of time that it trains on."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from straightflow.flows import Flow, Pair, broadcast_like, compute_velocity, interpolate
from straightflow.objectives.base import (
    Objective,
    ObjectiveOutput,
    StageProgress,
    compute_mean_square,
    compute_pseudo_huber_weights,
)

TimeSampler = Callable[[Tensor], Tensor]
"""Uniform draws from [0, 1) → times."""


def make_uniform_time_sampler(low: float = 0.0, high: float = 1.0) -> TimeSampler:
    """Sample times uniformly from [low, high)."""
    return lambda u: low + (high - low) * u


def make_logit_normal_time_sampler(mean: float = 0.0, std: float = 1.0) -> TimeSampler:
    """Concentrate times in the middle, where regression is hardest (Esser et al., 2024)."""
    return lambda u: torch.sigmoid(mean + std * torch.special.ndtri(u))


def shift_time_sampler(times: TimeSampler, start: float) -> TimeSampler:
    """Map the times of ``times`` from [0, 1) to [start, 1)."""
    shift = make_uniform_time_sampler(start)
    return lambda u: shift(times(u))


def make_knot_time_sampler(knots: Sequence[float], probability: float) -> TimeSampler:
    """Sample uniform times from the first of ``knots``, and round each down with ``probability``.

    A few-step sampler calls the flow at its knots and nowhere else.
    """
    sample_uniform_times = make_uniform_time_sampler(knots[0])

    def sample_times(u: Tensor) -> Tensor:
        t = rounded = sample_uniform_times(u)
        for knot in knots:
            rounded = torch.where(t >= knot, knot, rounded)
        return torch.where(torch.rand_like(u) < probability, rounded, t)

    return sample_times


class Matching(Objective):
    """‖v(x_t, t) − (x1 − x0)‖², averaged over dimensions (Lipman et al., 2022; ASFM's Eq. 8).

    Its estimate is the jump to the end, x_t + (1 − t)·v. A ``floor`` downweights large errors (see
    ``compute_pseudo_huber_weights``). That biases the field unless x0 determines x1, as it does in
    a pair memory.

    >>> pair = Pair(torch.zeros(4, 2), torch.ones(4, 2))
    >>> Matching()(lambda x, t: torch.ones_like(x), pair).loss
    tensor(0.)
    """

    supports_cuda_graph = True

    def __init__(self, times: TimeSampler | None = None, floor: float | None = None) -> None:
        super().__init__()
        self.times = times or make_uniform_time_sampler()
        self.floor = floor

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        x0, x1, cond = pair
        t = self.times(torch.rand(len(x0), device=x0.device))
        xt = interpolate(x0, x1, t)
        v = compute_velocity(flow, xt, t, cond)
        squared_errors = compute_mean_square(v - (x1 - x0))
        loss = (compute_pseudo_huber_weights(squared_errors, self.floor) * squared_errors).mean()
        return ObjectiveOutput({"matching": loss}, xt + broadcast_like(1 - t, v) * v)
