"""The interface and the loss helpers that all objectives share."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from straightflow.flows import Condition, Flow, Pair, map_tensors

Losses = dict[str, Tensor]
"""Scalars by name, already weighted: training minimizes their sum."""
StageProgress = Tensor | float
"""The completed fraction of a stage. Under a CUDA graph, it is a scalar on the device."""


class ObjectiveOutput(NamedTuple):
    """An objective's losses, and its estimate of the data (N, *shape), which a critic can score."""

    losses: Losses
    estimate: Tensor

    @property
    def loss(self) -> Tensor:
        return sum_losses(self.losses)


class Batch(NamedTuple):
    """The input of one training step. ``progress`` is the completed fraction of the stage.

    ``real`` and its ``cond`` may have more rows than the pair, for a critic. ``indices`` identify
    those rows, if their source has cached features.
    """

    pair: Pair
    real: Tensor
    cond: Condition = None
    progress: StageProgress = 1.0
    indices: Tensor | None = None

    def split(
        self, micro_batch_size: int | None, rank: int = 0, world_size: int = 1
    ) -> list["Batch"]:
        """Return the micro-batches of process ``rank``, of about ``micro_batch_size`` rows each.

        Every rank receives the same number of micro-batches.
        """
        row_count = len(self.pair.x0)
        count_per_rank = math.ceil(row_count / world_size / (micro_batch_size or row_count))
        count = world_size * max(1, min(count_per_rank, row_count // world_size))
        if count == 1:
            return [self]

        def select_micro_batch(index: int) -> Batch:
            pair, real, cond, indices = map_tensors(
                lambda tensor: tensor.tensor_split(count)[index],
                (self.pair, self.real, self.cond, self.indices),
            )
            return Batch(pair, real, cond, self.progress, indices)

        return [select_micro_batch(index) for index in range(rank, count, world_size)]


class Phase(NamedTuple):
    """A loss, and the module whose parameters it trains."""

    module: nn.Module
    losses: Callable[[Batch], Losses]


class Objective(nn.Module):
    """A loss on a flow. It is a module so that a teacher or a critic is saved with it.

    Attributes:
        supports_cuda_graph: Whether every step launches the same kernels, with no branch
            on the host.
    """

    supports_cuda_graph = False

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        raise NotImplementedError

    def get_phases(self, flow: nn.Module) -> list[Phase]:
        """Return the updates that make one training step, in order."""
        return [Phase(flow, lambda batch: self(flow, batch.pair, batch.progress).losses)]


def sum_losses(losses: Losses) -> Tensor:
    return torch.stack(list(losses.values())).sum()


def compute_mean_square(x: Tensor) -> Tensor:
    """‖x‖² divided by the number of dimensions, for each example: (N, *shape) → (N,)."""
    return x.square().reshape(len(x), -1).mean(1)


def compute_pseudo_huber_weights(squared_errors: Tensor, floor: float | None) -> Tensor:
    """Return 1/√(L + c²) for each squared error L (N,), or 1 if ``floor`` c is None or 0.

    An error above c then has the gradient of its norm, not of its square. The gradient keeps its
    magnitude as errors shrink, and the few examples on a boundary between modes do not bias their
    neighbors toward the low-density region.
    """
    return (
        (squared_errors.detach() + floor**2).rsqrt() if floor else torch.ones_like(squared_errors)
    )


@contextmanager
def share_dropout_masks(x: Tensor) -> Iterator[None]:
    """Make a target's pass on the device of ``x``, whose dropout masks the next pass repeats."""
    # A CUDA graph cannot restore a random state, so only flows without dropout are captured.
    is_capturing = x.is_cuda and torch.cuda.is_current_stream_capturing()
    with torch.random.fork_rng([x.device] if x.is_cuda else [], enabled=not is_capturing):
        yield
    # Under a caller's autocast, weights cast without gradients would be used in the next pass.
    torch.clear_autocast_cache()
