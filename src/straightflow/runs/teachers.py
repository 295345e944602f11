"""The model from which a run starts: a stored one, or a copy of one that the caller holds."""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from torch import nn

from straightflow.config import TrainConfig, validate_config
from straightflow.config.specs import BaseModelSpec, DataSpec, SamplerSpec
from straightflow.data import LoadedData
from straightflow.data.memmap import iterate_chunks
from straightflow.errors import StraightflowError
from straightflow.flows import Condition
from straightflow.models.families.custom import CustomSpec
from straightflow.models.families.schedules import NoiseSchedule, parse_schedule
from straightflow.models.loading import read_model, resolve_source
from straightflow.models.model import Model
from straightflow.models.spec import ModelSpec
from straightflow.networks.frozen import compute_frozen_digest, copy_sharing_frozen_weights
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.module_state import copy_module

MAX_TEACHER_EPSILON_RATIO = 40.0
"""From more noise, a module's small errors in ε would dominate its first estimate of the sample."""
CLIP_TOLERANCE = 1e-3

logger = logging.getLogger(__name__)


def select_student_network(teacher: nn.Module | None, net: nn.Module | None) -> nn.Module | None:
    """Return the user's own network that receives the student's weights, never the teacher."""
    if isinstance(teacher, Model):
        if not teacher.spec.network.is_user_defined:
            if net is not None:
                raise StraightflowError("The teacher holds its own network. Remove net=.")
            return None
        teacher = teacher.flow.net
    if teacher is None:
        return net
    if net is not None:
        raise StraightflowError("The student is a copy of the teacher's network. Remove net=.")
    net = copy_module(teacher)
    if not any(weight.requires_grad for weight in net.parameters()):
        for weight in net.parameters():
            weight.requires_grad_(weight.is_floating_point())
    return net


def open_initial_model(
    config: TrainConfig, teacher: nn.Module | None, net: nn.Module | None
) -> Model | None:
    """Return ``config.init``, or a copy of a ``teacher`` that is a model, at ``config.size``."""
    if isinstance(teacher, Model):
        if config.lora and not teacher.spec.network.get_lora_rank():
            raise StraightflowError(
                "A LoRA records the location of its base, which a Model in memory lacks. Give "
                "distill the teacher's path or hub name."
            )
        is_user_defined = teacher.spec.network.is_user_defined
        model = copy_module(teacher) if is_user_defined else copy_sharing_frozen_weights(teacher)
        model = model.requires_grad_(False).eval()
    elif config.init:
        model = read_model(config.init, None if net is None else copy_module(net))
    else:
        return None
    model.flow.is_teacher = True
    if config.size and model.spec.data.condition.text:
        model.spec.network.resize_model(model, config.size)
    return model


def describe_base(config: TrainConfig, initial_model: Model | None) -> BaseModelSpec | None:
    """Return where the student's frozen weights are. Call it before they are rounded."""
    if initial_model is None:
        return None
    if config.init and config.lora and not initial_model.spec.network.get_lora_rank():
        digest = compute_frozen_digest(initial_model, initial_model.flow.net)
        return BaseModelSpec(source=resolve_source(config.init), digest=digest)
    return initial_model.spec.base


def read_scheduler(scheduler: Any) -> NoiseSchedule | None:
    """Return the schedule of the diffusers scheduler with which a user's module was trained."""
    if scheduler is None:
        return None
    remedy = (
        "Give a DDPMScheduler, DDIMScheduler or FlowMatchEulerDiscreteScheduler with the noise "
        "levels that the module was trained on."
    )
    if isinstance(scheduler, type) or not type(scheduler).__module__.startswith("diffusers."):
        raise StraightflowError(
            f"scheduler is a {type(scheduler).__name__}, not an instance of one of diffusers' own "
            f"classes. {remedy}"
        )
    # Diffusers lists positional arguments in _use_default_values, and from_config resets those.
    config = {**getattr(scheduler, "config", {}), "_use_default_values": []}
    try:
        fields = parse_schedule(type(scheduler).__name__, config)
    except ValueError as error:
        raise StraightflowError(f"Cannot distill this module: {error}. {remedy}") from None
    schedule = validate_config(NoiseSchedule, fields)
    is_epsilon = schedule.prediction == "epsilon"
    return schedule.truncate_levels(MAX_TEACHER_EPSILON_RATIO) if is_epsilon else schedule


def wrap_module(
    module: nn.Module,
    schedule: NoiseSchedule | None,
    data: LoadedData,
    data_spec: DataSpec,
    cond: Condition,
    context: DeviceContext,
) -> Model:
    """Return a checked model around a copy of ``module``. Its codec leaves arrays unscaled."""
    if schedule is not None and schedule.clip_range is not None and not data.is_image:
        bound = max(np.abs(chunk).max() for chunk in iterate_chunks(data.values))
        if bound > schedule.clip_range + CLIP_TOLERANCE:
            logger.info("The data exceeds the scheduler's clip range, so nothing is clipped.")
            schedule = replace(schedule, clip_range=None)
    network = CustomSpec.from_network(module, schedule)
    sampler = SamplerSpec(kind="ode", knots=(0.0, 0.5))
    spec = ModelSpec(recipe=None, data=data_spec, network=network, sampler=sampler)
    model = Model(spec, network.build_flow(spec, copy_module(module))).requires_grad_(False).eval()
    model.conditioner.fit(cond)
    first_cond = model.conditioner.encode_first_example(cond)
    network.check_model(model, context, first_cond)
    return model
