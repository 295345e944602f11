"""A sampler's trajectories, and their straightness."""

from typing import NamedTuple

import torch
from torch import Tensor

from straightflow.flows import Condition, Flow
from straightflow.samplers import Sampler

ODE_STEP_COUNT = 32


class Trajectories(NamedTuple):
    """Times (K + 1,), and each sample's points at them, (K + 1, N, D)."""

    times: Tensor
    points: Tensor

    def compute_straightness(self) -> float:
        """Liu et al.'s ∫‖(x1 − x0) − ẋ_t‖² dt for each dimension, with time rescaled to [0, 1].

        It is 0 for straight lines at a constant speed.

        >>> points = torch.tensor([0.0, 1.0, 1.0]).view(3, 1, 1)
        >>> Trajectories(torch.tensor([0, 0.5, 1]), points).compute_straightness()
        1.0
        """
        step_sizes = self.times.diff() / (1 - self.times[0])
        velocities = self.points.diff(dim=0) / step_sizes[:, None, None]
        deviations = velocities - (self.points[-1] - self.points[0])
        return float(step_sizes @ deviations.square().mean((1, 2)))


@torch.no_grad()
def trace_trajectories(
    sampler: Sampler, flow: Flow, noise: Tensor, cond: Condition = None
) -> Trajectories:
    """Trace ``noise`` (N, *shape) along the ODE, or along the knots of a fixed sampler."""
    times = []
    points = []

    def traced_flow(x: Tensor, t: Tensor, *cond: Condition, **end_time: Tensor) -> Tensor:
        times.append(float(t[0]))
        points.append(x)
        return flow(x, t, *cond, **end_time)

    points.append(sampler(traced_flow, noise, cond, None if sampler.fixed else ODE_STEP_COUNT))
    stacked = torch.stack(points).reshape(len(points), len(noise), -1)
    return Trajectories(torch.tensor([*times, 1.0]), stacked.cpu())
