"""The flows around a user's own network, one for each thing that it may predict."""

import inspect
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from straightflow.flows import (
    Condition,
    compute_gaussian_velocity,
    compute_segment_end,
    map_tensors,
)
from straightflow.models.families.denoiser import DenoiserFlow
from straightflow.models.flow_model import FlowModel
from straightflow.runtime.device import DeviceContext, autocast_to

if TYPE_CHECKING:
    from straightflow.models.spec import ModelSpec

TIME_JUMP = 0.5
INITIAL_STD = 0.1
LOG_STD_GAIN = 10.0
"""Lets log σ cross its range in a few hundred steps at the network's learning rate."""


class CustomFlow(FlowModel):
    """net(x, t), or net(x, t, cond) with the condition as the user gave it.

    A consistency model's velocity is discontinuous at each knot, which a network that is smooth
    in t cannot represent. Its time input therefore jumps there too, and still runs from 0 to 1.

    A network with the method ``precompute_condition`` receives that method's result as ``cond``.

    Attributes:
        class_values: The user's own integer for each class label.
    """

    class_values: Tensor

    def __init__(self, spec: "ModelSpec", net: nn.Module) -> None:
        super().__init__()
        self.net = net
        self.segment_count = spec.sampler.segment_count
        self.has_end_time = getattr(spec.network, "has_end_time", False)
        is_conditional = bool(spec.data.condition.classes or spec.data.condition.fields)
        self.has_condition_encoder = is_conditional and hasattr(net, "precompute_condition")
        names = spec.data.condition.classes
        self.has_classes = bool(names)
        are_integers = all(name.removeprefix("-").isdecimal() and len(name) < 19 for name in names)
        values = list(map(int, names)) if are_integers else range(len(names))
        self.register_buffer("class_values", torch.tensor(values, dtype=torch.long))

    def get_mutable_buffers(self) -> Iterable[Tensor]:
        return self.net.buffers()

    def configure_device(self, context: DeviceContext) -> None:
        """The network may rely on its own memory format and layer classes, so both are kept."""
        self.precision = context.dtype
        self.to(context.device)

    def encode_condition(self, cond: Condition) -> Any:
        net: Any = self.net
        with autocast_to(self.precision, self.class_values.device):
            return net.precompute_condition(self._restore_condition(cond))

    def forward(
        self, x: Tensor, t: Tensor, cond: Condition = None, s: Tensor | None = None
    ) -> Tensor:
        if self.has_end_time:
            return self.call_network(x, t, cond, s=(t if s is None else s).contiguous())
        if self.segment_count > 1:
            segment = (compute_segment_end(t, self.segment_count) * self.segment_count).round() - 1
            t = (t + TIME_JUMP * segment) / (1 + TIME_JUMP * (self.segment_count - 1))
        return self.call_network(x, t, cond)

    def call_network(self, x: Tensor, t: Tensor, cond: Condition, **end_time: Tensor) -> Tensor:
        inputs = [x, t.contiguous()]
        if self.has_condition_encoder:
            inputs.append(map_tensors(torch.clone, self.resolve_condition(cond)))
        elif cond is not None:
            inputs.append(self._restore_condition(cond))
        with autocast_to(self.precision, x.device):
            output = self.net(*inputs, **end_time)
        # A diffusers model wraps its output.
        return (output if isinstance(output, Tensor) else output.sample).float()

    def _restore_condition(self, cond: Condition) -> Condition:
        """Return the user's own values. They are copies, which the network may modify in place."""
        return self.class_values[cond] if self.has_classes else map_tensors(torch.clone, cond)


class PreconditionedFlow(CustomFlow):
    """The network predicts the mean of ``compute_gaussian_velocity``. Each value learns its σ."""

    def __init__(self, spec: "ModelSpec", net: nn.Module) -> None:
        super().__init__(spec, net)
        initial_value = math.log(INITIAL_STD) / LOG_STD_GAIN
        self.log_std = nn.Parameter(torch.full((math.prod(spec.data.shape),), initial_value))

    def forward(
        self, x: Tensor, t: Tensor, cond: Condition = None, s: Tensor | None = None
    ) -> Tensor:
        mean = super().forward(x, t, cond)
        std = (LOG_STD_GAIN * self.log_std).exp().view(x.shape[1:])
        return compute_gaussian_velocity(x, t, mean, std, self.segment_count)


def accepts_end_time(net: nn.Module) -> bool:
    parameters = inspect.signature(net.forward).parameters
    return "s" in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())


class CustomDenoiserFlow(DenoiserFlow, CustomFlow):  # type: ignore[misc]
    """net(x, timestep) or net(x, timestep, cond), as trained with a diffusers scheduler.

    A schedule of discrete levels gives int64 timesteps, with which the network may index a table.
    """

    def predict(self, x: Tensor, timesteps: Tensor, cond: Condition) -> Tensor:
        is_discrete = self.schedule.timesteps[:2] == (0, 1)
        return self.call_network(x, timesteps.round().long() if is_discrete else timesteps, cond)
