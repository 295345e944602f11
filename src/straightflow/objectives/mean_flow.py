"""MeanFlow (Geng et al., 2025): the mean velocity between any two times."""

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

from straightflow.flows import (
    Condition,
    Flow,
    Pair,
    broadcast_like,
    cache_condition,
    compute_velocity,
    interpolate,
)
from straightflow.objectives.base import (
    Objective,
    ObjectiveOutput,
    StageProgress,
    compute_mean_square,
    compute_pseudo_huber_weights,
    share_dropout_masks,
)


class MeanFlow(Objective):
    """‖u(x_t, t, s) − (v + (s − t)·du/dt)‖², with no gradient through the second term.

    The flow is called as ``flow(x, t, s=s)`` or ``flow(x, t, cond, s=s)``. v is x1 − x0, or a
    teacher's velocity, and du/dt is the total derivative along v. Where s = t it is flow matching.

    Args:
        teacher: A frozen flow, which gives v.
        gap: With None, du/dt is a Jacobian-vector product. A number h selects the identity
            (s − t)·u(t) = h·v + (s − t − h)·u(t + h), whose solution is that of Euler steps of
            size h. It costs less, and needs no forward-mode derivatives. A pair of numbers is the
            first and the last h, between which it shrinks geometrically.
        matching_fraction: The fraction of examples with s = t.
        boundary_fraction: The probability that t is ``start``, and independently that s is 1.
        start: The earliest time.
        floor: The pseudo-Huber constant c; see ``compute_pseudo_huber_weights``.
    """

    def __init__(
        self,
        teacher: Flow | None = None,
        gap: float | tuple[float, float] | None = None,
        matching_fraction: float = 0.5,
        boundary_fraction: float = 0.0,
        start: float = 0.0,
        floor: float | None = None,
    ) -> None:
        super().__init__()
        self.teacher = teacher
        self.gaps = gap if gap is None or isinstance(gap, tuple) else (gap, gap)
        self.matching_fraction = matching_fraction
        self.boundary_fraction = boundary_fraction
        self.start = start
        self.floor = floor
        self.supports_cuda_graph = gap is not None

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        x0, x1, cond = pair
        t, s = self._draw_times(x0)
        xt = interpolate(x0, x1, t)
        with torch.no_grad():
            v = x1 - x0 if self.teacher is None else compute_velocity(self.teacher, xt, t, cond)
        cond = cache_condition(flow, cond)
        with torch.no_grad(), share_dropout_masks(xt):
            if self.gaps is None:
                derivative = _compute_total_derivative(flow, xt, t, s, v, cond)
            else:
                gap = self.gaps[0] * (self.gaps[1] / self.gaps[0]) ** progress
                h = (s - t).clamp(max=gap)
                next_u = compute_velocity(flow, xt + broadcast_like(h, v) * v, t + h, cond, s)
        u = compute_velocity(flow, xt, t, cond, s)
        if self.gaps is None:
            target = v + broadcast_like(s - t, v) * derivative
        else:
            target = v + broadcast_like((s - t - h) / gap, v) * (next_u - u.detach())
        squared_errors = compute_mean_square(u - target)
        loss = (compute_pseudo_huber_weights(squared_errors, self.floor) * squared_errors).mean()
        return ObjectiveOutput({"mean velocity": loss}, xt + broadcast_like(1 - t, u) * u)

    def _draw_times(self, x: Tensor) -> tuple[Tensor, Tensor]:
        first, second, starts, ends, matches = torch.rand(5, len(x), device=x.device)
        is_matching = matches < self.matching_fraction
        t = torch.minimum(first, second) * (starts >= self.boundary_fraction)
        s = torch.where(ends < self.boundary_fraction, 1.0, torch.maximum(first, second))
        times = torch.where(is_matching, first, torch.stack([t, s]))
        t, s = self.start + (1 - self.start) * times
        return t, s


def _compute_total_derivative(
    flow: Flow, x: Tensor, t: Tensor, s: Tensor, v: Tensor, cond: Condition
) -> Tensor:
    # Fused attention kernels have no forward-mode derivative.
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        x, t = forward_ad.make_dual(x, v), forward_ad.make_dual(t, torch.ones_like(t))
        tangent = forward_ad.unpack_dual(compute_velocity(flow, x, t, cond, s)).tangent
    return torch.zeros_like(v) if tangent is None else tangent
