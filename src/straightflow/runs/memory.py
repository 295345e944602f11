"""The memory that a run from an initial model needs, checked before any long work."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from straightflow.errors import StraightflowError
from straightflow.runs.plan import Plan
from straightflow.runtime.allocator import stop_retaining_freed_memory
from straightflow.runtime.device import DeviceContext

TRAINED_WEIGHT_COPIES = 5
"""The weights, their moving average, their gradient and Adam's two moments, all in float32."""
MIN_REPORTED_BYTES = 1e9
MAX_RETAINING_FRACTION = 0.15
"""Weights that take more of the device's memory leave no room for a fragmented heap."""

logger = logging.getLogger(__name__)


def estimate_weight_bytes(plan: Plan) -> int:
    """Return the device memory for weights and optimizer state, or 0 without an initial model."""
    if (model := plan.initial_model) is None:
        return 0
    copy_count = TRAINED_WEIGHT_COPIES + plan.recipe.extra_weight_copies
    byte_count = 4 * copy_count * model.flow.count_trained_weights(plan.config.lora)
    if plan.is_sharded:
        byte_count //= plan.context.distributed.world_size
    if plan.calls_initial_model:
        byte_count += (
            model.flow.get_frozen_dtype(plan.context).itemsize * model.flow.count_weights()
        )
    codec = model.codec
    return byte_count + sum(tensor.nbytes for tensor in (*codec.parameters(), *codec.buffers()))


def get_device_bytes(context: DeviceContext) -> float:
    """Return the device's total memory, or infinity if the system does not report it."""
    if context.is_cuda:
        return torch.cuda.mem_get_info(context.device)[1]
    with suppress(AttributeError, OSError, ValueError):
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return float("inf")


def check_memory(plan: Plan) -> float:
    """Return the memory that the weights leave for activations, or raise an error if none."""
    required_bytes, device_bytes = estimate_weight_bytes(plan), get_device_bytes(plan.context)
    summary = (
        f"Weights and optimizer state need {required_bytes / 1e9:.1f} GB, and the device has "
        f"{device_bytes / 1e9:.1f} GB."
    )
    if required_bytes >= device_bytes:
        raise StraightflowError(f"{summary} {_list_remedies(plan, includes_activations=False)}")
    if required_bytes >= MIN_REPORTED_BYTES:
        logger.info(summary)
        if required_bytes > MAX_RETAINING_FRACTION * device_bytes:
            stop_retaining_freed_memory()
    return device_bytes - required_bytes


@contextmanager
def translate_out_of_memory(plan: Plan) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        remedies = _list_remedies(plan, includes_activations=True)
        raise StraightflowError(f"The device ran out of memory. {remedies}") from None


def _list_remedies(plan: Plan, includes_activations: bool) -> str:
    config, options = plan.config, plan.family.supported_options
    is_adaptable = "lora" in options and plan.initial_model is not None
    can_checkpoint = "gradient_checkpointing" in options and config.gradient_checkpointing != "on"
    is_applicable = {
        "a lower --micro-batch": includes_activations and config.micro_batch != 1,
        "--gradient-checkpointing on": includes_activations and can_checkpoint,
        "a lower --size": includes_activations and plan.data_spec.condition.text,
        "a lower --lora" if config.lora else "--lora 16": is_adaptable,
        "--precision bf16": is_adaptable and plan.context.dtype != torch.bfloat16,
        "--recipe fast": plan.recipe.extra_weight_copies > 0,
        "--shard under torchrun": not (config.lora or plan.is_sharded),
        "a larger --device": True,
    }
    return f"Use {', or '.join(remedy for remedy, applies in is_applicable.items() if applies)}."
