"""A run's budget in FLOPs, from the measured speed of its device. It sizes the network."""

import time
from functools import cache

import torch

from straightflow.config import TrainConfig
from straightflow.runtime.device import DeviceContext

FLOPS_PER_STEP = 2e10
"""The nominal cost of a step under --steps, where nothing may depend on the device's speed."""
REFERENCE_PEAK_FLOPS = 1.6e11
REFERENCE_TRAINING_FLOPS = 1.35e11
UTILIZATION_EXPONENT = 0.75
"""Training reaches a smaller fraction of a higher peak. This power law passes near two cores of
Zen 3 (the reference), two of Zen 5 in bfloat16, and an H100."""
MIN_MEASURED_SECONDS = 0.002
MATRIX_SIZES = (64, 128, 256, 512, 1024, 2048, 4096, 8192)


def estimate_budget_flops(config: TrainConfig, context: DeviceContext) -> float:
    """Every rank must call this, and receives the same value."""
    if config.steps:
        return config.steps * FLOPS_PER_STEP
    distributed = context.distributed
    (peak,) = distributed.all_reduce_max(measure_peak_flops(context.device, context.dtype))
    relative_peak = distributed.world_size * peak / REFERENCE_PEAK_FLOPS
    return config.budget_seconds * REFERENCE_TRAINING_FLOPS * relative_peak**UTILIZATION_EXPONENT


@cache
def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the FLOP/s of the fastest of several matrix products, as load affects it least."""
    for size in MATRIX_SIZES:
        matrix = torch.ones(size, size, device=device, dtype=dtype)
        durations = []
        for _ in range(5):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()  # Reading a value waits for the device.
            durations.append(time.perf_counter() - start)
        if min(durations) >= MIN_MEASURED_SECONDS:
            break
    return 2 * size**3 / min(durations)
