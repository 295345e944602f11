"""Consistency Flow Matching (Yang et al., 2024)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import torch
from torch import Tensor

from straightflow.flows import (
    Condition,
    Flow,
    Pair,
    Path,
    broadcast_like,
    cache_condition,
    compute_segment_end,
    compute_velocity,
    interpolate,
    jump,
    straight_path,
)
from straightflow.objectives.base import (
    Objective,
    ObjectiveOutput,
    StageProgress,
    compute_mean_square,
    compute_pseudo_huber_weights,
    share_dropout_masks,
)
from straightflow.objectives.matching import TimeSampler, make_uniform_time_sampler
from straightflow.samplers import make_time_grid


class Consistency(Objective):
    """Multi-segment velocity consistency (Eq. 8), or distillation given a teacher (Eq. 11).

        λ·(‖f(t, x_t) − f⁻(s, x_s)‖² + α·‖v(t, x_t) − v⁻(s, x_s)‖²)

    Here T ends t's segment, s = min(t + Δ, T), f(t, x) = x + (T − t)·v(t, x), and ⁻ marks the
    target's weights. The flow learns the mean velocity to T. A knot belongs to the segment that it
    starts. One segment with α = 0 is plain consistency training (Song et al., 2023).

    Args:
        segments: K, the number of equal segments, and so of network calls in a sample.
        gap: Δ, or its first and last values, between which it shrinks geometrically.
        alpha: α. That term is dropped within 1.01·Δ of T, and from the boundary on.
        boundary: b. Where s ≥ b the target is the true point x_T, so 0 gives flow matching.
        teacher: A frozen flow, whose Euler step from x_t gives x_s in place of the pair's path.
        floor: The pseudo-Huber constant c; see ``compute_pseudo_huber_weights``.
        times: The distribution of t; uniform by default.
        boundary_from: The progress until which b is 0.
        weights: λ for each segment; 1 by default.
        target: Gives v⁻, such as the EMA flow. By default, the trained flow without gradients.
        path: The probability path. A teacher must follow the same one.
        reduction: Norms are means over dimensions, or half of their sums.
        integrate_to_end: Integrate the estimate f(t, x_t) through the later segments, to t = 1.
        start: The first knot. The segments divide [start, 1], and ``gap`` is a fraction of that.
    """

    supports_cuda_graph = True

    def __init__(
        self,
        segments: int = 2,
        gap: float | tuple[float, float] = 1e-3,
        alpha: float = 1e-5,
        boundary: float = 1.0,
        teacher: Flow | None = None,
        floor: float | None = None,
        times: TimeSampler | None = None,
        *,
        boundary_from: float = 0.0,
        weights: Sequence[float] | None = None,
        target: Flow | None = None,
        path: Path = straight_path,
        reduction: Literal["mean", "sum"] = "mean",
        integrate_to_end: bool = False,
        start: float = 0.0,
    ) -> None:
        super().__init__()
        self.gaps = gap if isinstance(gap, tuple) else (gap, gap)
        for name, value, is_valid in (
            ("segments", segments, segments >= 1),
            ("gap", gap, all(0 < end <= 1 for end in self.gaps)),
            ("alpha", alpha, alpha >= 0),
            ("boundary", boundary, 0 <= boundary <= 1),
            ("boundary_from", boundary_from, 0 <= boundary_from < 1),
            ("start", start, 0 <= start < 1),
            ("weights", weights, weights is None or len(weights) == segments),
            ("reduction", reduction, reduction in ("mean", "sum")),
        ):
            if not is_valid:
                raise ValueError(f"{name}={value} is out of range")
        self.segments = segments
        self.alpha = alpha
        self.floor = floor
        self.path = path
        self.boundary = boundary
        self.boundary_from = boundary_from
        self.teacher = teacher
        self.target = target
        self.weights = weights
        self.reduction = reduction
        self.integrate_to_end = integrate_to_end
        self.knots = make_time_grid(segments, start)
        self.times = times or make_uniform_time_sampler(start)

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        x0, x1, cond = pair
        boundary: Tensor | float = self.boundary
        if self.boundary_from:
            progress = (progress - self.boundary_from) / (1 - self.boundary_from)
            boundary = boundary * (progress >= 0)
            progress = progress * (progress >= 0)
        gap = (1 - self.knots[0]) * self.gaps[0] * (self.gaps[1] / self.gaps[0]) ** progress
        t = self.times(torch.rand(len(x0), device=x0.device))
        end = compute_segment_end(t, self.segments, self.knots[0])
        s = torch.minimum(t + gap, end)
        xt = interpolate(x0, x1, t, self.path)
        cached_cond = cache_condition(flow, cond)

        with torch.no_grad():
            target = interpolate(x0, x1, end, self.path)
            vs = xt.new_zeros(())
            # Under a CUDA graph the boundary is on the device, where no branch can read it.
            if isinstance(boundary, Tensor) or boundary > 0:
                if self.teacher is None:
                    xs = interpolate(x0, x1, s, self.path)
                else:
                    xs = jump(self.teacher, xt, t, s, cond)
                with share_dropout_masks(xt):
                    if self.target is None:
                        vs = compute_velocity(flow, xs, s, cached_cond)
                    else:
                        vs = compute_velocity(self.target, xs, s, cond)
                uses_true_target = broadcast_like((s >= boundary) & (boundary < 1), xs)
                target = torch.where(
                    uses_true_target, target, xs + broadcast_like(end - s, vs) * vs
                )

        vt = compute_velocity(flow, xt, t, cached_cond)
        f = xt + broadcast_like(end - t, vt) * vt
        endpoint_error = compute_mean_square(f - target)
        has_velocity_term = (end - t > 1.01 * gap) & (t < boundary)
        velocity_error = self.alpha * compute_mean_square(vt - vs) * has_velocity_term
        weight = compute_pseudo_huber_weights(endpoint_error + velocity_error, self.floor)
        if self.reduction == "sum":
            weight = weight * (x0[0].numel() / 2)
        for segment_end, scale in zip(self.knots[1:], self.weights or (), strict=False):
            weight = torch.where(end == segment_end, scale * weight, weight)
        losses = {
            "endpoint": (weight * endpoint_error).mean(),
            "velocity": (weight * velocity_error).mean(),
        }
        return ObjectiveOutput(
            losses,
            self._integrate_to_end(flow, f, end, cached_cond) if self.integrate_to_end else f,
        )

    def _integrate_to_end(
        self, flow: Flow, x: Tensor, start_times: Tensor, cond: Condition
    ) -> Tensor:
        # Every row makes every jump, as a data-dependent batch size would synchronize the GPU.
        for t, s in pairwise(self.knots[1:]):
            x = torch.where(
                broadcast_like(start_times < (t + s) / 2, x), jump(flow, x, t, s, cond), x
            )
        return x
