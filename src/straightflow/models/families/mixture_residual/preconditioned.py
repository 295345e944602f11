"""The built-in flow for a condition that determines most of a sample."""

from typing import TYPE_CHECKING

from torch import Tensor

from straightflow.config.specs import DataSpec, SamplerSpec
from straightflow.flows import Condition, compute_gaussian_velocity
from straightflow.models.families.mixture_residual.backbone import BackboneFlow

if TYPE_CHECKING:
    from straightflow.models.families.mixture_residual import MixtureResidualSpec

INITIAL_STD = 0.1


class PreconditionedBackboneFlow(BackboneFlow):
    """The network predicts a Gaussian's mean and standard deviation, whose flow it returns.

    It has no mixture. One that ignores the condition would choose a mode in the network's stead
    during flow matching, and the first call would then be slow to learn that choice.
    """

    def __init__(
        self, network: "MixtureResidualSpec", data: DataSpec, sampler: SamplerSpec
    ) -> None:
        super().__init__()
        self.segment_count = sampler.segment_count
        self.build_network(network, data, sampler, input_count=1)

    def forward(self, x: Tensor, t: Tensor, cond: Condition = None) -> Tensor:
        mean, std = self.call_network([x], t, self.resolve_condition(cond))
        std = INITIAL_STD * (1 + std)
        return compute_gaussian_velocity(x, t, mean, std, self.segment_count)
