"""Couplings: functions that make training pairs from a batch of real data."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from straightflow.flows import (
    NULL_LABEL,
    Condition,
    Pair,
    broadcast_like,
    list_tensors,
    map_tensors,
)
from straightflow.runtime.module_state import register_counters

Coupling = Callable[[Tensor, Condition], Pair]
"""(real examples (N, *shape), their condition) → a pair."""

Generate = Callable[[Tensor, Condition], Tensor]
"""(noise (N, *shape), a condition) → samples (N, *shape)."""


def independent(x1: Tensor, cond: Condition = None) -> Pair:
    """Pair every example with independent noise."""
    return Pair(torch.randn_like(x1), x1, cond)


def transport(x1: Tensor, cond: Condition = None) -> Pair:
    """Assign new noise so as to minimize Σ‖x1 − x0‖² within the batch (OT-CFM).

    Noise is exchanged only among examples with equal conditions. Otherwise each condition would
    train on its own region of the noise, and sampling would start outside that region.
    """
    from scipy.optimize import linear_sum_assignment  # This import takes half a second.

    x0 = torch.randn_like(x1)
    # Σ‖x0‖² and Σ‖x1‖² are the same under any assignment, which leaves the inner products.
    products = x1.reshape(len(x1), -1) @ x0.reshape(len(x0), -1).T
    for leaf in list_tensors(cond):
        groups = leaf.reshape(len(x1), -1).unique(dim=0, return_inverse=True)[1]
        products = products.masked_fill(groups[:, None] != groups, -torch.inf)
    _, order = linear_sum_assignment(products.numpy(force=True), maximize=True)
    return Pair(x0[torch.as_tensor(order, device=x0.device)], x1, cond)


def add_condition_dropout(coupling: Coupling, probability: float = 0.1) -> Coupling:
    """Replace each row of labels or tokens by ``NULL_LABEL`` with ``probability``, for guidance."""

    def make_pair(real: Tensor, cond: Condition) -> Pair:
        pair = coupling(real, cond)
        is_dropped = torch.rand(len(real), device=real.device) < probability

        def mask_rows(leaf: Tensor) -> Tensor:
            return leaf.masked_fill(broadcast_like(is_dropped, leaf), NULL_LABEL)

        return pair._replace(cond=map_tensors(mask_rows, pair.cond))

    return make_pair


class PairMemory(nn.Module):
    """ASFM's training memory (Algorithm 1): a queue of generated pairs, drawn with replacement.

    It generates a batch at every ``fill_interval``-th call until it is full, and then replaces its
    oldest batch at every ``refresh_interval``-th call. With a frozen model and
    ``refresh_interval=None`` it stores the pairs for reflow. Its buffers are ``x0``, ``x1`` and
    ``cond_{i}`` for the i-th tensor of the condition, each (batch_count, N, ...).

    Args:
        generate: (x0, cond) → x1, usually a solver run on the EMA weights.
        template: A batch (N, *shape) with the shape, device and dtype of the stored pairs.
        batch_count: The capacity in batches, the paper's k.
        refresh_interval: The paper's freq.
        cond: A batch of conditions with the structure and dtypes of those that calls will pass.
        initial_generate: Replaces ``generate`` until the memory is full.
        fill_interval: Above 1 for a ``generate`` that costs far more than a training step.
    """

    x0: Tensor
    x1: Tensor

    def __init__(
        self,
        generate: Generate,
        template: Tensor,
        batch_count: int = 128,
        refresh_interval: int | None = 100,
        cond: Condition = None,
        initial_generate: Generate | None = None,
        fill_interval: int = 1,
    ) -> None:
        super().__init__()
        self.initial_generate = initial_generate
        self.generate = generate
        self.batch_count = batch_count
        self.refresh_interval = refresh_interval
        self.fill_interval = fill_interval
        self.call_count = 0
        self.generated_count = 0
        register_counters(self, "call_count", "generated_count")
        self._cond_structure = map_tensors(lambda leaf: torch.empty(0), cond)
        leaves = {f"cond_{index}": leaf for index, leaf in enumerate(list_tensors(cond))}
        self._cond_names = list(leaves)
        for name, batch in ({"x0": template, "x1": template} | leaves).items():
            self.register_buffer(name, batch.new_zeros(batch_count, *batch.shape))

    @torch.no_grad()
    def forward(self, real: Tensor, cond: Condition = None) -> Pair:
        stored_cond = self._get_stored_condition()
        is_full = self.generated_count >= self.batch_count
        interval = self.refresh_interval if is_full else self.fill_interval
        if interval and self.call_count % interval == 0:
            slot = self.generated_count % self.batch_count
            generate = self.generate if is_full else self.initial_generate or self.generate
            self.x1[slot] = generate(self.x0[slot].normal_().to(real.dtype), cond)
            if cond is not None:
                map_tensors(lambda buffer, leaf: buffer[slot].copy_(leaf), stored_cond, cond)
            self.generated_count += 1
        self.call_count += 1
        row_count = min(self.generated_count, self.batch_count) * self.x0.shape[1]
        rows = torch.randint(row_count, (len(real),), device=real.device)
        return Pair(
            self.x0.flatten(0, 1)[rows].to(real.dtype),
            self.x1.flatten(0, 1)[rows].to(real.dtype),
            map_tensors(lambda buffer: buffer.flatten(0, 1)[rows], stored_cond),
        )

    def _get_stored_condition(self) -> Condition:
        """Nest the current buffers, which ``Module.to`` replaces, as the condition is nested."""
        buffers = map(self.get_buffer, self._cond_names)
        return map_tensors(lambda _: next(buffers), self._cond_structure)
