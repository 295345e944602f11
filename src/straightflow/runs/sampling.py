"""Samples of a model in training, from fixed noise and the data's conditions."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from straightflow.flows import Condition, split_batches
from straightflow.models.model import Model
from straightflow.runs.batch_sources import BatchSource
from straightflow.runtime.randomness import fork_seeded_rng
from straightflow.samplers import Sampler, make_time_grid

CALIBRATION_ODE_NFE = 16
CALIBRATION_NETWORK_ROWS = 2**16
MAX_CALIBRATION_VALUES = 2**21
MIN_CALIBRATION_SAMPLES = 1024


@torch.no_grad()
def sample_in_batches(
    model: Model, sampler: Sampler, noise: Tensor, cond: Condition, nfe: int | None = None
) -> Tensor:
    batches = split_batches(model.sample_batch_size, noise, cond)
    return torch.cat([sampler(model.flow, z, batch_cond, nfe) for z, batch_cond in batches])


@torch.no_grad()
def generate_samples(model: Model, source: BatchSource, count: int, ode_nfe: int = 0) -> Tensor:
    """Return samples in the network's units.

    Args:
        ode_nfe: If positive, solve the flow's ODE in at least this many Euler steps, instead of
            using the model's own sampler.
    """
    sampler = model.sampler
    if ode_nfe:
        times = make_time_grid(max(ode_nfe, model.nfe), sampler.times[0])
        sampler = replace(sampler, times=times, fixed=False, renoise=False, has_end_time=False)
    with fork_seeded_rng(model.device, 0):
        noise = model.make_noise(count, 0).to(model.device)
        return sample_in_batches(model, sampler, noise, source.draw_conditions(count)).nan_to_num()


def calibrate_codec(model: Model, source: BatchSource) -> None:
    """An ODE model that was not trained for few steps is calibrated for many."""
    ode_nfe = CALIBRATION_ODE_NFE if model.spec.sampler.kind == "ode" else 0
    count = min(
        CALIBRATION_NETWORK_ROWS // max(4, ode_nfe, model.nfe),
        MAX_CALIBRATION_VALUES // math.prod(model.spec.data.shape),
    )
    count = max(count, MIN_CALIBRATION_SAMPLES)
    model.codec.calibrate(lambda: generate_samples(model, source, count, ode_nfe))
