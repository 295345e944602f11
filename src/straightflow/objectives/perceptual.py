"""A perceptual term around any other objective."""

from collections.abc import Callable

from torch import Tensor

from straightflow.flows import Flow, Pair
from straightflow.objectives.base import Objective, ObjectiveOutput, StageProgress


class Perceptual(Objective):
    """The losses of ``inner``, plus λ2·distance(x̂1, x1): the last term of ASFM's Eq. 13.

    ``distance`` maps two batches to (N,). It needs pairs in which x0 determines x1, such as
    those of a pair memory.
    """

    def __init__(
        self, inner: Objective, distance: Callable[[Tensor, Tensor], Tensor], weight: float = 1.0
    ) -> None:
        super().__init__()
        self.inner = inner
        self.distance = distance
        self.weight = weight
        self.supports_cuda_graph = inner.supports_cuda_graph

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        losses, estimate = self.inner(flow, pair, progress)
        term = self.weight * self.distance(estimate, pair.x1).mean()
        return ObjectiveOutput(losses | {"perceptual": term}, estimate)
