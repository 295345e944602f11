"""The energy score, which trains a sampler on real pairs with no teacher and no critic."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.flows import Condition, Flow, Pair, broadcast_like, cache_condition, repeat_rows
from straightflow.objectives.base import (
    Objective,
    ObjectiveOutput,
    StageProgress,
    compute_mean_square,
)
from straightflow.samplers import Sampler

Distance = Callable[[Tensor], Tensor]
"""Differences (N, *shape) → their mean distance at each scale, (scales,), finest first."""


def make_norm_distance(exponent: float = 0.5, floor: float = 0.05) -> Distance:
    """Return (‖d‖² + c²)^(β/2). An ``exponent`` β below 1 draws samples more strongly to modes."""
    return lambda d: (
        ((compute_mean_square(d) + floor**2) ** (exponent / 2)).mean(0, True) / exponent
    )


def make_pyramid_distance(floor: float = 0.01) -> Distance:
    """Return the mean norm of a pixel's difference in each band of a Laplacian pyramid.

    One norm of a whole image could be satisfied by pixel noise, which lies in the finest band.
    """

    def compute_distance(d: Tensor) -> Tensor:
        bands = []
        while min(d.shape[2:]) >= 4:
            coarse = functional.avg_pool2d(d, 2, ceil_mode=True)
            bands.append(d - functional.interpolate(coarse, d.shape[2:], mode="bilinear"))
            d = coarse
        norms = [(band.square().mean(1) + floor**2).sqrt().mean() for band in (*bands, d)]
        return torch.stack(norms)

    return compute_distance


class EnergyScore(Objective):
    """d(x̂, x1) − ½·ρ·d(x̂, x̂′), for two samples of one condition (Gneiting and Raftery, 2007).

    At ρ = 1 its minimum is the data's conditional distribution. The estimate after each of the
    sampler's calls is scored, so that the model also samples in fewer calls.

    Args:
        repulsion: ρ. Below 1, it narrows the distribution, and can drop rare modes. It
            applies to the finest scale, and 1 − ρ halves at each coarser one.
    """

    supports_cuda_graph = True

    def __init__(
        self, sampler: Sampler, distance: Distance | None = None, repulsion: float = 1.0
    ) -> None:
        super().__init__()
        self.sampler = sampler
        self.distance = distance or make_norm_distance()
        self.repulsion = repulsion

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        estimates = []

        def record_estimate(x: Tensor, t: Tensor, *cond: Condition) -> Tensor:
            v = flow(x, t, *cond)
            estimates.append(torch.addcmul(x, broadcast_like(1 - t, x), v))
            return v

        noise = torch.cat([pair.x0, torch.randn_like(pair.x0)])
        sample = self.sampler(
            record_estimate, noise, repeat_rows(cache_condition(flow, pair.cond), 2)
        )
        samples = torch.stack(estimates).unflatten(1, (2, -1))  # (calls, 2, N, *shape)
        attraction = self.distance((samples - pair.x1).flatten(0, 2))
        repulsion = self.distance((samples[:, 0] - samples[:, 1]).flatten(0, 1))
        scale_indices = torch.arange(len(repulsion), device=repulsion.device)
        weights = 1 - (1 - self.repulsion) * 0.5**scale_indices
        loss = (attraction - weights / 2 * repulsion).mean()
        return ObjectiveOutput({"energy": loss}, sample[: len(pair.x0)])
