"""Training a whole sampler, with gradients through all of its calls."""

import itertools
from typing import Any

import torch
from torch import Tensor

from straightflow.flows import Flow, Pair
from straightflow.objectives.base import (
    Objective,
    ObjectiveOutput,
    StageProgress,
    compute_mean_square,
    compute_pseudo_huber_weights,
)
from straightflow.samplers import Sampler

MAX_UNROLLED_CALLS = 4


class Generation(Objective):
    """Run ``sampler`` on the pair's noise. Its estimate is the sample, which a critic can score.

    With ``regress`` its loss is the pseudo-Huber distance from the sample to x1. That needs pairs
    in which x0 determines x1, such as those of a pair memory. With ``truncation_probability``, a
    step backpropagates through the last call only, which saves most of the backward pass. With
    ``step_counts``, each step draws its number of calls from them, and backpropagates through at
    most ``MAX_UNROLLED_CALLS``.
    """

    def __init__(
        self,
        sampler: Sampler,
        regress: bool = False,
        truncation_probability: float = 0.0,
        step_counts: tuple[int, ...] = (),
    ) -> None:
        super().__init__()
        self.sampler = sampler
        self.regress = regress
        self.truncation_probability = truncation_probability
        self.step_counts = step_counts
        self.supports_cuda_graph = not (truncation_probability or step_counts)

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        if self.truncation_probability and torch.rand(()) < self.truncation_probability:
            flow = _truncate_gradients(flow, self.sampler.nfe - 1)
        nfe = None
        if self.step_counts:
            nfe = self.step_counts[torch.randint(len(self.step_counts), ())]
            flow = _truncate_gradients(flow, nfe - MAX_UNROLLED_CALLS)
        sample = self.sampler(flow, pair.x0, pair.cond, nfe)
        if not self.regress:
            return ObjectiveOutput({}, sample)
        squared_errors = compute_mean_square(sample - pair.x1)
        weights = compute_pseudo_huber_weights(squared_errors, 1e-4)
        return ObjectiveOutput({"distance": (weights * squared_errors).mean()}, sample)


def _truncate_gradients(flow: Flow, call_count: int) -> Flow:
    """Wrap ``flow`` so that its first ``call_count`` calls record no gradients."""
    call_indices = itertools.count()

    def call_flow(*inputs: Any, **end_time: Tensor) -> Tensor:
        with torch.set_grad_enabled(next(call_indices) >= call_count and torch.is_grad_enabled()):
            return flow(*inputs, **end_time)

    return call_flow
