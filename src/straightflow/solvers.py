"""Solvers of the ODE dx/dt = v(x, t), for flows that are valid at every t in [0, 1]."""

import math
from collections.abc import Iterable
from itertools import pairwise

import torch
from torch import Tensor

from straightflow.flows import Condition, Flow, cache_condition, compute_velocity, jump
from straightflow.runtime.float64 import get_float64_device
from straightflow.samplers import follow, make_time_grid

TOLERANCE = 1e-5
FINE_STEP_COUNT = 100


def solve_heun(
    flow: Flow, x: Tensor, nfe: int, cond: Condition = None, start: float = 0.0, end: float = 1.0
) -> Tensor:
    """Integrate ``x`` (N, *shape) by Heun's second-order method, in exactly ``nfe`` calls.

    The last one or two updates are Euler's, as v at t = 1 carries no information about the noise.
    """
    step_count = nfe // 2 + 1
    for index, (t, s) in enumerate(pairwise(make_time_grid(step_count, start, end))):
        v = compute_velocity(flow, x, t, cond)
        if index < nfe - step_count:
            v = (v + compute_velocity(flow, x + (s - t) * v, s, cond)) / 2
        x = x + (s - t) * v
    return x


def solve_multistep(
    flow: Flow, x: Tensor, nfe: int, cond: Condition = None, start: float = 0.0, end: float = 1.0
) -> Tensor:
    """Integrate ``x`` toward the data by a second-order multistep method, in exactly ``nfe`` calls.

    As in DPM-Solver++ (Lu et al., 2022), each step extrapolates the last two estimates of the
    sample. The times are Chebyshev's, which are dense at both ends. The flow is never evaluated
    at ``start``, where the error of a network that predicts noise is amplified most: the first
    estimate is made at the second time, and serves the first two intervals.
    """
    angles = make_time_grid(nfe + 1, 0.0, math.pi / 2)[1:]
    times = [start + (end - start) * math.sin(angle) ** 2 for angle in angles]
    first_weight = (times[0] - start) / (1 - start)
    x = (1 - first_weight) * x
    previous: tuple[Tensor, float] | None = None
    for t, s in pairwise(times):
        estimate = target = jump(flow, x, t, 1.0, cond)
        if previous is None:
            x = x + first_weight * estimate
        else:
            target = estimate + (estimate - previous[0]) * (s - t) / (2 * (t - previous[1]))
        x = x.lerp(target, (s - t) / (1 - t))
        previous = estimate, t
    return x


def solve_rk45(
    flow: Flow, x: Tensor, cond: Condition = None, start: float = 0.0, end: float = 1.0
) -> Tensor:
    """Dormand and Prince's adaptive method, at the papers' ``TOLERANCE``.

    The flow must compute in float32: bfloat16's rounding error would collapse the step size.
    """
    from torchdiffeq import odeint

    has_float64 = get_float64_device(x.device) == x.device
    time_dtype = torch.float64 if has_float64 else torch.float32
    span = torch.tensor([start, end], dtype=time_dtype, device=x.device)
    low, high = sorted((start, end))

    def compute_derivative(t: Tensor, x: Tensor) -> Tensor:
        # The search for a first step size can evaluate t outside the interval.
        return compute_velocity(flow, x, t.to(x.dtype).clamp(low, high), cond)

    # Without step_t, odeint oversteps ``end``, where no flow is trained, and interpolates back.
    options = {"step_t": span[1:], "dtype": time_dtype}
    return odeint(compute_derivative, x, span, rtol=TOLERANCE, atol=TOLERANCE, options=options)[-1]


def trace_euler(
    flow: Flow, x: Tensor, step_count: int, cond: Condition = None
) -> tuple[Tensor, Tensor]:
    """Return Euler's points (N, step_count + 1, D), and their velocities (N, step_count, D)."""
    points = [x]
    velocities = []
    for t in make_time_grid(step_count)[:-1]:
        velocities.append(compute_velocity(flow, points[-1], t, cond))
        points.append(points[-1] + velocities[-1] / step_count)
    return (
        torch.stack(points, 1).reshape(len(x), step_count + 1, -1),
        torch.stack(velocities, 1).reshape(len(x), step_count, -1),
    )


def bellman(flow: Flow, noises: Iterable[tuple[Tensor, Condition]], nfe: int) -> tuple[float, ...]:
    """Return the ``nfe``-step Euler grid that best matches a fine one (Nguyen et al., 2024).

    The step from i to j costs Σ‖x_i + (t_j − t_i)·v_i − x_j‖² over the batches (noise, cond).
    """
    step_count = max(FINE_STEP_COUNT, nfe)
    times = torch.tensor(make_time_grid(step_count), dtype=torch.float64)
    step_sizes = times - times[:-1, None]
    costs = torch.zeros(step_count, step_count + 1, dtype=torch.float64)
    for noise, cond in noises:
        for x, v in zip(*trace_euler(flow, noise, step_count, cond), strict=True):
            x = x.to(get_float64_device(x.device)).double()
            v = v.to(x.device).double()
            distances = torch.cdist(x[:-1], x).square().cpu()
            products = (v @ x.T).cpu()
            squared_speeds = v.square().sum(1, True).cpu()
            cross_terms = products.diagonal()[:, None] - products
            costs += distances + 2 * step_sizes * cross_terms + step_sizes**2 * squared_speeds
    costs[step_sizes <= 0] = torch.inf

    min_costs = costs[0]
    predecessors = []
    for _ in range(nfe - 1):
        min_costs, predecessor = (min_costs[:-1, None] + costs).min(0)
        predecessors.append(predecessor)
    path = [step_count]
    for predecessor in reversed(predecessors):
        path.append(int(predecessor[path[-1]]))
    return (0.0, *times[path[::-1]].tolist())


def solve(
    flow: Flow,
    x: Tensor,
    cond: Condition = None,
    *,
    method: str = "euler",
    nfe: int = FINE_STEP_COUNT,
    start: float = 0.0,
    end: float = 1.0,
) -> Tensor:
    """Integrate ``x`` from ``start`` to ``end`` by ``method``. rk45 ignores ``nfe``."""
    cond = cache_condition(flow, cond)
    if method == "rk45":
        return solve_rk45(flow, x, cond, start, end)
    if method == "heun":
        return solve_heun(flow, x, nfe, cond, start, end)
    if method == "multistep":
        return solve_multistep(flow, x, nfe, cond, start, end)
    if method == "euler":
        return follow(flow, x, make_time_grid(nfe, start, end), cond)
    raise ValueError(f"method={method!r} is not euler, heun, multistep or rk45")
