"""Drawing a model's samples in batches. A policy's single sample takes this path too."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from straightflow import solvers
from straightflow.config.inference import SamplingConfig
from straightflow.errors import StraightflowError
from straightflow.flows import Condition, apply_guidance, select_rows, split_batches
from straightflow.runtime.distributed import DistributedContext
from straightflow.runtime.threads import map_in_threads

if TYPE_CHECKING:
    from straightflow.models.model import Model

BELLMAN_NOISE_COUNT = 100

Generate = Callable[[Tensor, Condition, Callable[[int, Tensor], Tensor]], Tensor]
"""(noise, cond, the source of each extra call's noise) → samples in the network's units."""


def make_noise_rng(seed: int, stream: int = 0) -> np.random.Generator:
    """Stream 0 gives the initial noise, and each later one that of an extra network call."""
    return np.random.default_rng([seed, stream])


def iterate_batches(
    model: "Model",
    config: SamplingConfig,
    count: int,
    noise: Tensor | None,
    cond: Condition,
    batch_size: int,
    distributed: DistributedContext,
) -> Iterator[Tensor]:
    """Return an iterator over ``count`` decoded samples, ``batch_size`` per rank at a time."""
    batch_size *= distributed.world_size
    device = model.device
    generate = _make_generator(model, config, cond)
    shard = distributed.shard_batch
    rngs: dict[int, np.random.Generator] = {}

    def draw_noise(stream: int, row_count: int) -> Tensor:
        if config.seed is None:
            return torch.randn(row_count, *model.spec.data.shape, dtype=torch.float32).to(device)
        if stream not in rngs:
            rngs[stream] = make_noise_rng(config.seed, stream)
        return model.make_noise(row_count, rngs[stream]).to(device)

    def draw_inputs(start: int) -> tuple[Tensor, Condition]:
        rows = slice(start, min(start + batch_size, count))
        z = draw_noise(0, rows.stop - start) if noise is None else noise[rows].to(device)
        return z, cond if count <= batch_size else select_rows(cond, rows)

    def sample_batch(inputs: tuple[Tensor, Condition]) -> Tensor:
        z, batch_cond = inputs
        with torch.no_grad():
            x = generate(
                shard(z), shard(batch_cond), lambda call, _: shard(draw_noise(1 + call, len(z)))
            )
            return distributed.all_gather_batch(model.decode(x), len(z))

    starts = range(0, count, batch_size)
    if len(starts) > 1 and distributed.world_size == 1 and _suits_threads(model, config):
        return map_in_threads(sample_batch, map(draw_inputs, starts), len(starts))
    return map(sample_batch, map(draw_inputs, starts))


def validate_noise(noise: Tensor | np.ndarray, shape: tuple[int, ...], count: int | None) -> Tensor:
    """Return a user's ``noise`` as float32 (count, *shape)."""
    if isinstance(noise, np.ndarray) and noise.dtype.kind == "f":
        noise = torch.from_numpy(noise.astype(np.float32))
    if not isinstance(noise, Tensor) or not noise.is_floating_point():
        raise StraightflowError("The noise must be an array of standard normal floats.")
    if noise.ndim == 0 or noise.shape[1:] != shape or len(noise) != (count or max(1, len(noise))):
        raise StraightflowError(
            f"The noise has shape {tuple(noise.shape)}, and needs "
            f"({', '.join(map(str, (count or 'N', *shape)))})."
        )
    if not noise.isfinite().all():
        raise StraightflowError("The noise has a NaN or an infinity. Give finite noise.")
    return noise.float()


def _suits_threads(model: "Model", config: SamplingConfig) -> bool:
    """Return whether the model samples on a CPU, and its batches share no mutable state."""
    draws_extra_noise = model.sampler.fixed and (config.nfe or 0) > model.nfe
    is_stateless = not draws_extra_noise and config.solver in (None, "euler")
    return is_stateless and model.device.type == "cpu" and model.spec.network.is_thread_safe


def _make_generator(model: "Model", config: SamplingConfig, cond: Condition) -> Generate:
    if config.guidance != 1 and not model.spec.supports_guidance:
        raise StraightflowError(
            "Only a text or DiT teacher, or a conditional flow-matching or ot-cfm model, is guided "
            "as it samples. Others learn their guidance: give --guidance to train or distill."
        )
    flow = apply_guidance(model.flow, config.guidance)
    sampler = model.sampler
    nfe = config.nfe or model.nfe
    solver = config.solver
    if solver is None and (solve := model.flow.make_default_solver(nfe, config.guidance)):
        return lambda noise, cond, _: solve(noise, cond)
    if solver == "euler" and model.spec.sampler.kind == "segments":
        # The mean velocity is trained at every t, and is discontinuous only at the knots.
        if nfe % model.nfe:
            raise StraightflowError(
                f"nfe={nfe}: an Euler step would cross a boundary between this model's "
                f"{model.nfe} segments. Give --nfe a multiple of {model.nfe}, or remove --solver."
            )
        sampler = dataclasses.replace(sampler, fixed=False)
    elif solver is not None:
        model.require_ode(f"--solver {solver}")
        sampler = dataclasses.replace(sampler, has_end_time=False)
    if solver in ("heun", "rk45"):

        def solve_ode(noise: Tensor, cond: Condition, _: object) -> Tensor:
            with model.flow.force_float32(solver == "rk45"):
                return solvers.solve(flow, noise, cond, method=solver, nfe=nfe)

        return solve_ode
    if solver == "bellman":
        noise = model.make_noise(BELLMAN_NOISE_COUNT, 0).to(model.device)
        # One grid serves all classes. Any other condition is represented by its first row.
        first = None if model.spec.data.condition.classes else select_rows(cond, slice(1))
        probe_cond = model.conditioner.make_batch(len(noise), first, 0, model.device)
        with torch.no_grad():
            probes = split_batches(model.sample_batch_size, noise, probe_cond)
            sampler = dataclasses.replace(sampler, times=solvers.bellman(flow, probes, nfe))
    return lambda noise, cond, draw_noise: sampler(flow, noise, cond, nfe, draw_noise)
