"""Automatic choices that affect speed and memory, but not what is learned."""

import math
import os
import shutil
import sysconfig
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from straightflow.config import TrainConfig
from straightflow.errors import StraightflowError
from straightflow.runtime.device import DeviceContext

MIN_COMPILE_STEPS = 25_000
MIN_COMPILE_SECONDS = 900


def can_compile() -> bool:
    has_compiler = shutil.which(os.environ.get("CXX", "g++")) is not None
    return has_compiler and Path(sysconfig.get_path("include"), "Python.h").exists()


def check_compiler(config: TrainConfig) -> None:
    if config.compile == "on" and not can_compile():
        raise StraightflowError(
            "--compile on needs a C++ compiler (g++, or $CXX) and Python's headers. "
            "Install them, or remove the option."
        )


def should_compile(config: TrainConfig, compiles_by_default: bool, context: DeviceContext) -> bool:
    if config.compile != "auto":
        return config.compile == "on"
    # In float32 on a CPU, compiled steps are no faster than eager ones.
    is_faster = compiles_by_default and (context.is_cuda or context.dtype == torch.bfloat16)
    if config.steps:
        return is_faster and config.steps >= MIN_COMPILE_STEPS and can_compile()
    return is_faster and config.budget_seconds >= MIN_COMPILE_SECONDS and can_compile()


def estimate_micro_batch(
    run_one_example: Callable[[], object], available_bytes: float, uses_checkpointing: bool
) -> int:
    """Return how many examples fit in a pass, from the activations that one example saves."""
    saved_bytes = {}

    def record_size(tensor: Tensor) -> Tensor:
        if tensor.shape[:1] == (1,):  # The others are weights, which do not grow with the batch.
            saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(record_size, lambda x: x):
        run_one_example()
    # The backward pass and fragmentation need as much again. A block that is being recomputed
    # needs several times what is saved between all blocks.
    required_bytes = (8 if uses_checkpointing else 2) * sum(saved_bytes.values())
    return 2 ** max(0, math.floor(math.log2(available_bytes / (1 + required_bytes))))
