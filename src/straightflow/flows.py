"""Velocity fields, probability paths, and the operations that all methods share.

Time runs from noise x0 at t = 0 to data x1 at t = 1. Times and points stay in float32 even
where a network computes in bfloat16, whose spacing above 0.5 exceeds a consistency gap.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from straightflow.runtime.float64 import get_float64_device

Flow = Callable[..., Tensor]
"""A velocity field ``flow(x, t)``, or ``flow(x, t, cond)`` given a condition. t is (N,).

A flow with two times also takes the keyword ``s`` (N,), and returns the mean velocity from t to s.
"""

Time = Tensor | float

Path = Callable[[Tensor], tuple[Tensor, Tensor]]
"""t → (a, σ), the coefficients of data and noise in x_t = a·x1 + σ·x0."""

Condition = Any
"""None, a tensor (N, ...), or nested dicts and tuples of such tensors."""

MIN_VARIANCE = 4e-6
NULL_LABEL = -1
"""The class label, or token, that selects the unconditional distribution."""


class Pair(NamedTuple):
    """A batch of noise x0 and data x1, both (N, *shape), and the condition of x1."""

    x0: Tensor
    x1: Tensor
    cond: Condition = None


class CodedCondition(NamedTuple):
    """A condition, and the latent code (N, code_size) that a flow with a code prior also takes."""

    cond: Condition
    code: Tensor


class CachedCondition(NamedTuple):
    """What one flow has computed from a condition, to be reused in each of its calls."""

    value: Any


def cache_condition(flow: Flow, cond: Condition) -> Condition:
    """Run the encoder of ``flow`` on ``cond``, if it has one that has not run yet."""
    if cond is None or isinstance(cond, CachedCondition) or not hasattr(flow, "cache_condition"):
        return cond
    return flow.cache_condition(cond)


def split_code(cond: Condition) -> tuple[Condition, Tensor | None]:
    return cond if isinstance(cond, CodedCondition) else (cond, None)


def broadcast_like[T: Time](t: T, x: Tensor) -> T:
    """Reshape ``t`` (N,) to broadcast against ``x`` (N, ...). A float is returned unchanged."""
    return cast(T, t.reshape(-1, *[1] * (x.ndim - 1))) if isinstance(t, Tensor) else t


def straight_path(t: Tensor) -> tuple[Tensor, Tensor]:
    return t, 1 - t


def variance_preserving_path(t: Tensor) -> tuple[Tensor, Tensor]:
    """DDPM's path in continuous time: a² + σ² = 1, with β rising from 0.1 to 20 as t falls."""
    log_a = -(19.9 / 4 * (1 - t) + 0.1 / 2) * (1 - t)
    return log_a.exp(), (-torch.expm1(2 * log_a)).sqrt()


PATHS: dict[str, Path] = {"straight": straight_path, "vp": variance_preserving_path}


def interpolate(x0: Tensor, x1: Tensor, t: Time, path: Path = straight_path) -> Tensor:
    """Return x_t, which on the straight path is (1 − t)·x0 + t·x1."""
    a, sigma = path(broadcast_like(torch.as_tensor(t, device=x0.device), x0))
    return torch.addcmul(sigma * x0, a, x1)


def compute_velocity(
    flow: Flow, x: Tensor, t: Time, cond: Condition = None, s: Time | None = None
) -> Tensor:
    """Return v(x, t), or the mean velocity to ``s``, for one time or for one time per example."""
    inputs = (x, _expand_time(t, x)) if cond is None else (x, _expand_time(t, x), cond)
    return flow(*inputs) if s is None else flow(*inputs, s=_expand_time(s, x))


def _expand_time(t: Time, x: Tensor) -> Tensor:
    return t.expand(x.shape[0]) if isinstance(t, Tensor) else x.new_full(x.shape[:1], t)


def jump(
    flow: Flow, x: Tensor, t: Time, s: Time, cond: Condition = None, has_end_time: bool = False
) -> Tensor:
    """x + (s − t)·v(x, t): an Euler step, Consistency-FM's f (Eq. 8) and ASFM's G (Eq. 10).

    With ``has_end_time``, the flow receives ``s`` too.

    >>> jump(lambda x, t: 2 * torch.ones_like(x), torch.zeros(1, 2), 0.25, 1.0)
    tensor([[1.5000, 1.5000]])
    """
    step_size = broadcast_like(s - t, x)
    v = compute_velocity(flow, x, t, cond, s if has_end_time else None)
    return x + step_size * v if isinstance(step_size, Tensor) else x.add(v, alpha=step_size)


def compute_segment_end(t: Tensor, segment_count: int, start: float = 0.0) -> Tensor:
    """Return the end of each t's segment, among equal ones from ``start``. A knot starts one."""
    # Dividing in float64 rounds each knot as a sampler's i / K is rounded.
    ends = torch.arange(
        1, segment_count + 1, device=get_float64_device(t.device), dtype=torch.float64
    )
    ends = (start + (1 - start) * ends / segment_count).to(t.dtype).to(t.device)
    return ends[torch.bucketize(t.contiguous(), ends[:-1], right=True)]


def compute_gaussian_velocity(
    x: Tensor, t: Tensor, mean: Tensor, std: Tensor, segment_count: int = 1
) -> Tensor:
    """Return the mean velocity of the flow toward N(m, σ²), from t to the end T of its segment.

        m + (x − t·m)·((T + t)·(1 + σ²) − 2) / (r(t)·(r(t) + r(T))),  r(t)² = (1 − t)² + t²·σ²

    A velocity's main part is −x, which a network reproduces only roughly, and its error stays in
    the sample as noise. Here that part is exact, and a network need only predict m.

    >>> one = torch.ones(1, 1)
    >>> (2 * one + compute_gaussian_velocity(2 * one, torch.zeros(1), 5 * one, 3 * one)).round()
    tensor([[11.]])
    """
    variance = end_variance = std.square() + MIN_VARIANCE
    end: Time = 1.0
    if segment_count > 1:
        end = broadcast_like(compute_segment_end(t, segment_count), x)
        end_variance = torch.addcmul((1 - end) ** 2, end * end, variance)
    t = broadcast_like(t, x)
    start_variance = torch.addcmul((1 - t).square(), t * t, variance)
    divisor = start_variance + (start_variance * end_variance).sqrt()
    gain = ((end + t) * (1 + variance) - 2) / divisor
    return torch.addcmul(mean, gain, torch.addcmul(x, t, mean, value=-1))


def apply_guidance(flow: Flow, scale: float) -> Flow:
    """Classifier-free guidance, v(∅) + w·(v(label) − v(∅)), in one call at twice the batch size.

    A flow with a true ``embeds_guidance`` attribute receives the scale as an input instead.
    """
    if scale != 1 and getattr(flow, "embeds_guidance", False):
        return partial(flow, guidance=scale)

    def guided_flow(x: Tensor, t: Tensor, labels: Tensor) -> Tensor:
        labels = torch.cat([torch.full_like(labels, NULL_LABEL), labels])
        unconditional, conditional = flow(torch.cat([x, x]), torch.cat([t, t]), labels).chunk(2)
        return torch.lerp(unconditional, conditional, scale)

    return flow if scale == 1 else guided_flow


def map_tensors(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    """Apply ``function`` to each tensor in ``nested``, with the matching leaves of ``others``.

    >>> map_tensors(torch.add, {"a": torch.ones(1), "b": None}, {"a": torch.ones(1), "b": None})
    {'a': tensor([2.]), 'b': None}
    """
    if nested is None:
        return None
    if isinstance(nested, Tensor):  # A tree traversal would add 10 µs to a policy's latency.
        return function(nested, *others)

    def map_leaf(leaf: Any, *other_leaves: Any) -> Any:
        return function(leaf, *other_leaves) if isinstance(leaf, Tensor) else leaf

    return pytree.tree_map(map_leaf, nested, *others)


def list_tensors(nested: Any) -> list[Tensor]:
    """Return the tensors in ``nested``, in the order in which ``map_tensors`` visits them."""
    if isinstance(nested, Tensor):
        return [nested]
    return [leaf for leaf in pytree.tree_leaves(nested) if isinstance(leaf, Tensor)]


def count_rows(nested: Any) -> int:
    """Return the length of the first tensor in ``nested``."""
    return list_tensors(nested)[0].shape[0]


def select_rows(nested: Any, rows: Tensor | slice) -> Any:
    """Index the first axis of every tensor in ``nested``."""
    return map_tensors(lambda tensor: tensor[rows], nested)


def repeat_rows(nested: Any, count: int) -> Any:
    """Concatenate ``count`` copies of every tensor in ``nested`` along its first axis."""
    return map_tensors(lambda tensor: torch.cat([tensor] * count), nested)


def split_batches(batch_size: int, *batches: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the rows of the nested ``batches`` together, ``batch_size`` at a time."""
    for start in range(0, count_rows(batches), batch_size):
        rows = slice(start, start + batch_size)
        yield tuple(select_rows(batch, rows) for batch in batches)
