"""The built-in flow around a fitted mixture."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from straightflow.config.specs import DataSpec, SamplerSpec
from straightflow.flows import (
    PATHS,
    CodedCondition,
    Condition,
    broadcast_like,
    compute_segment_end,
    interpolate,
    split_code,
    straight_path,
)
from straightflow.models.families.mixture_residual.backbone import INPUT_GAIN, BackboneFlow
from straightflow.samplers import follow

if TYPE_CHECKING:
    from straightflow.models.families.mixture_residual import MixtureResidualSpec

RESIDUAL_STD = 0.3
"""The typical distance of a value in the data from the mixture's estimate of it."""
LOOKAHEAD_FRACTIONS = (0.08, 0.2, 0.4)
"""Of the remaining time. They are dense at the start, where the mixture's flow is most curved."""


class MixtureResidualFlow(BackboneFlow):
    """v(x, t) = u + c(t)·(a + g·x̂0), where u is the fitted mixture's exact velocity.

    The network receives the mixture's estimates x̂0 = x − t·u and x̂1 = x + (1 − t)·u, and returns
    a and the gate g, with which a flat region can cancel its noise exactly. c(t) is the velocity's
    standard deviation for Gaussian data of ``RESIDUAL_STD``. Only the network computes in
    ``precision``; times, points and the sum stay in float32.

    At t = 0 the estimate x̂1 is just the data's mean, and a small U-Net is slow to learn which
    image a noise maps to. An image model that starts there therefore also receives the endpoint
    of a few Euler steps along the mixture's own flow.

    With a ``code_prior``, the mixture models what a code's linear decoding leaves of the image, and
    ``cond`` is a ``CodedCondition``. A missing code is zero.
    """

    def __init__(
        self, network: "MixtureResidualSpec", data: DataSpec, sampler: SamplerSpec
    ) -> None:
        super().__init__()
        self.has_lookahead = network.has_lookahead
        self.has_classes = bool(data.condition.classes)
        self.path = PATHS[sampler.path]
        self.segment_count = len(sampler.knots)
        self.mixture = network.build_mixture(data)
        self.code_prior = network.build_code_prior(data)
        self.has_end_time = network.has_end_time
        self.build_network(network, data, sampler, 2 + network.has_lookahead)

    def get_prior_transport(self) -> Callable[[Tensor, float, Condition], Tensor]:
        return self._transport

    def get_code_transport(self) -> Callable[[Tensor, Condition], Tensor] | None:
        return None if self.code_prior is None else self.code_prior.transport

    def encode_embeddings(self, embeddings: Tensor) -> Tensor:
        assert self.code_prior is not None
        return self.code_prior.encode(embeddings)

    def forward(
        self,
        x: Tensor,
        t: Tensor,
        cond: Condition = None,
        augmentation: Tensor | None = None,
        s: Tensor | None = None,
    ) -> Tensor:
        cond = self.resolve_condition(cond)
        if self.code_prior is not None and not isinstance(cond, CodedCondition):
            cond = CodedCondition(cond, x.new_zeros(x.shape[0], len(self.code_prior.gains)))
        network_time = t
        if self.has_end_time:
            network_time = torch.stack([t, torch.zeros_like(t) if s is None else s - t], 1)
        if augmentation is not None:
            network_time = torch.column_stack([network_time, augmentation])
        if self.path is straight_path:
            return self._compute_straight_velocity(x, t, network_time, cond)
        # Any path is the straight one at another scale and time. The result is the mean velocity
        # to the segment's end that the estimates of noise and data imply.
        end = compute_segment_end(t, self.segment_count)
        a, sigma = self.path(t)
        straight_x = x / broadcast_like(a + sigma, x)
        straight_t = a / (a + sigma)
        v = self._compute_straight_velocity(straight_x, straight_t, network_time, cond)
        x0 = straight_x - broadcast_like(straight_t, v) * v
        displacement = interpolate(x0, x0 + v, end, self.path) - x
        return displacement / broadcast_like((end - t).clamp(min=1e-4), x)

    def _compute_straight_velocity(
        self, x: Tensor, t: Tensor, network_time: Tensor, cond: Condition
    ) -> Tensor:
        labels = split_code(cond)[0] if self.has_classes else None
        time = broadcast_like(t, x)
        if (mean := self._decode_code(cond, x)) is None:
            u = self.mixture(x, t, labels)
        else:
            u = mean + self.mixture(x - time * mean, t, labels)
        x0 = torch.addcmul(x, time, u, value=-1)
        inputs = [x0, INPUT_GAIN * (x0 + u)]
        if self.has_lookahead:
            inputs.append(INPUT_GAIN * self._compute_lookahead(x, t, u, labels))
        offset, gate = self.call_network(inputs, network_time, cond)
        scale = RESIDUAL_STD * ((1 - time) ** 2 + (RESIDUAL_STD * time) ** 2).rsqrt()
        return torch.addcmul(u, scale, torch.addcmul(offset, gate, x0))

    def _transport(self, noise: Tensor, t: float, cond: Condition) -> Tensor:
        x = self.mixture.transport(noise, t, split_code(cond)[0])
        return x if (mean := self._decode_code(cond, x)) is None else x + t * mean

    def _decode_code(self, cond: Condition, x: Tensor) -> Tensor | None:
        if self.code_prior is None or not isinstance(cond, CodedCondition):
            return None
        return self.code_prior.decode(cond.code).view(x.shape)

    @torch.no_grad()
    def _compute_lookahead(self, x: Tensor, t: Tensor, u: Tensor, labels: Tensor | None) -> Tensor:
        times = [t + fraction * (1 - t) for fraction in LOOKAHEAD_FRACTIONS]
        return follow(self.mixture, x + broadcast_like(times[0] - t, u) * u, [*times, 1.0], labels)
