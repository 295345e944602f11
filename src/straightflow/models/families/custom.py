"""The family of users' own networks."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self, cast

import torch
from torch import nn

from straightflow.config.common import Count
from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.specs import DataSpec
from straightflow.errors import StraightflowError
from straightflow.models.conditions import ArrayConditioner, Conditioner
from straightflow.models.families.base import (
    ModelFamily,
    NetworkDesign,
    NetworkRequest,
)
from straightflow.models.families.custom_flows import (
    CustomDenoiserFlow,
    CustomFlow,
    PreconditionedFlow,
    accepts_end_time,
)
from straightflow.models.families.schedules import NoiseSchedule
from straightflow.models.flow_model import FlowModel
from straightflow.runtime.device import DeviceContext

if TYPE_CHECKING:
    from straightflow.models.model import Model
    from straightflow.models.spec import ModelSpec

MAX_LIGHTWEIGHT_PARAMETERS = 5e6
MAX_REGRESSION_RATIO = 2.0
"""The σ/a at which a regressed noise predictor starts. Any start can learn the teacher's map, and
a low one amplifies the network's errors less, which sharpens the boundaries between modes."""
CALL_ERRORS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


@dataclass(frozen=True, kw_only=True)
class CustomSpec(ModelFamily):
    """
    Attributes:
        schedule: That of a network which was trained with a diffusers scheduler.
        is_preconditioned: Whether it predicts a mean, and not a velocity.
        has_end_time: Whether it takes the keyword ``s``.
    """

    network_names = ("custom",)
    has_null_class = False
    is_user_defined = True
    supports_end_time = True

    name: Literal["custom"] = "custom"
    parameter_count: Count
    schedule: NoiseSchedule | None = None
    is_preconditioned: bool = False
    has_end_time: bool = False

    @classmethod
    def from_network(cls, net: nn.Module, schedule: NoiseSchedule | None) -> Self:
        return cls(parameter_count=sum(p.numel() for p in net.parameters()), schedule=schedule)

    @classmethod
    def check_data(cls, network_name: str, data: DataSpec) -> None:
        """Any data is accepted here. ``check_model`` calls the network."""

    @classmethod
    def design_network(cls, request: NetworkRequest) -> NetworkDesign:
        assert request.net is not None
        network = cls.from_network(request.net, None)
        if request.initial_model is None:
            network = replace(network, is_preconditioned=request.prefers_preconditioning)
        elif isinstance(teacher := request.initial_model.spec.network, cls):
            network = teacher
        if (schedule := network.schedule) is not None:
            is_regressed = request.regresses_sampler and schedule.prediction == "epsilon"
            ratio = MAX_REGRESSION_RATIO if is_regressed else math.inf
            network = replace(network, schedule=schedule.derive_student_schedule(ratio))
        if request.has_end_time:
            if network.schedule or not accepts_end_time(request.net):
                raise StraightflowError(
                    f"The {request.config.recipe} recipe needs a velocity network with a second "
                    "time, called as net(x, t, s=s) or net(x, t, cond, s=s). Add the parameter s."
                )
            network = replace(network, has_end_time=True)
        return NetworkDesign(network)

    def build_flow(
        self, spec: "ModelSpec", net: nn.Module | None = None, base: FlowModel | None = None
    ) -> FlowModel:
        assert net is not None
        if self.schedule is None:
            return (PreconditionedFlow if self.is_preconditioned else CustomFlow)(spec, net)
        return CustomDenoiserFlow(self.schedule, spec, net)

    def build_conditioner(self, data: DataSpec, flow: FlowModel) -> Conditioner:
        has_arrays = bool(data.condition.fields)
        return ArrayConditioner(data) if has_arrays else super().build_conditioner(data, flow)

    def initialize_student(self, student: "Model", teacher: "Model", keep_classes: bool) -> None:
        student.flow.net.load_state_dict(teacher.flow.net.state_dict())
        if self.is_preconditioned:
            student.flow.get_parameter("log_std").data.copy_(teacher.flow.get_parameter("log_std"))

    @torch.no_grad()
    def check_model(self, model: "Model", context: DeviceContext, cond: object) -> None:
        x = model.configure_device(context).make_noise(3, 0).to(context.device)
        cond = model.conditioner.make_batch(3, cond, 0, context.device)
        flow = model.flow.eval()
        name = "module" if model.spec.is_external else "net"
        time_name = "t" if self.schedule is None else "timestep"
        call = f"{name}(x, {time_name}{'' if cond is None else ', cond'}"
        call += ", s=s)" if self.has_end_time else ")"
        requirement = (
            f"{call} must take x {tuple(x.shape)} and {time_name} (3,), and return a tensor like x"
        )
        t = x.new_full((3,), 0.5)
        try:
            # A velocity that is derived from the output would broadcast a wrong shape.
            if isinstance(flow, CustomDenoiserFlow):
                shape = flow.predict(x, flow.compute_timesteps(t), cond).shape
            else:
                shape = CustomFlow.forward(cast(CustomFlow, flow), x, t, cond).shape
        except CALL_ERRORS as error:
            raise StraightflowError(f"{requirement}, but it failed: {error!r}.") from error
        if shape != x.shape:
            raise StraightflowError(f"{requirement}, but it returned {tuple(shape)}.")

    def get_optimizer_defaults(self, flow: FlowModel, context: DeviceContext) -> OptimizerConfig:
        learning_rate = min(6e-3, 2.5e-3 * (1e5 / self.parameter_count) ** 0.3)
        return OptimizerConfig(learning_rate, max_grad_norm=1.0)

    def predicts_mean(self) -> bool:
        return self.is_preconditioned

    def is_lightweight(self) -> bool:
        return self.parameter_count < MAX_LIGHTWEIGHT_PARAMETERS

    def is_large(self, flow: FlowModel) -> bool:
        return False
