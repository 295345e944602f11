"""Diffusers schedulers whose steps are a student's jumps."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from straightflow.models.families.diffusers_pipeline.flow import PipelineFlow

FIXED_POINT_ITERATIONS = 100


def build_scheduler(flow: PipelineFlow, knots: Tensor) -> Any:
    """Return a scheduler that passes through the noise levels of ``knots``, given their number."""
    import diffusers

    network, nfe = flow.schedule, len(knots)
    if flow.architecture.is_shifted_flow:
        return diffusers.FlowMatchEulerDiscreteScheduler(**compute_flow_options(flow, nfe))
    if network.prediction == "flow":
        options = {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
        return diffusers.DPMSolverMultistepScheduler(solver_order=1, steps_offset=1, **options)
    # Its timesteps are evenly spaced, so its betas are fitted to the student's noise levels.
    spacing = max(2, math.ceil((network.timesteps[-1] + 1) / nfe))
    log_ratios = np.log([network.noise_to_signal_ratios[0], *compute_sigmas(flow, knots)[::-1]])
    indices = [0, *(spacing * np.arange(1, nfe + 1) - 1)]
    alphas_cumprod = 1 / (1 + np.exp(2 * np.interp(np.arange(spacing * nfe), indices, log_ratios)))
    return diffusers.DDIMScheduler(
        num_train_timesteps=spacing * nfe,
        trained_betas=(1 - alphas_cumprod / np.r_[1, alphas_cumprod[:-1]]).tolist(),
        prediction_type=network.prediction,
        timestep_spacing="trailing",
        clip_sample=False,
        steps_offset=1,  # Unused here, but Stable Diffusion's pipeline requires it.
    )


def compute_sigmas(flow: PipelineFlow, knots: Tensor) -> list[float]:
    """Return each knot's sigma as diffusers defines it: σ for a flow, and otherwise σ/a."""
    knots = knots.cpu().double()
    if flow.schedule.prediction == "flow":
        return (flow.compute_timesteps(knots) / flow.schedule.timesteps[0]).tolist()
    a, sigma = flow.compute_scales(knots)
    return (sigma / a).tolist()


def compute_flow_options(flow: PipelineFlow, nfe: int) -> dict[str, float]:
    """Return the arguments of a ``FlowMatchEulerDiscreteScheduler`` for ``nfe`` uniform knots.

    At step i the student has 1 − σ ∝ i/(1 − q·i), with q = (1 − 1/shift)/nfe. Left to itself, the
    scheduler shifts a uniform grid from 1 to its lowest level m, which has the same form with
    q = (1 − 1/shift)·(1 − m)/(nfe − 1). Its shift is solved for, and shift_terminal sets the scale.
    """
    shift, level_count = flow.schedule.shift, int(flow.schedule.timesteps[0])
    options = {"num_train_timesteps": level_count, "shift": shift}
    if nfe == 1 or flow.architecture.make_sigmas(nfe):
        return options
    for _ in range(FIXED_POINT_ITERATIONS):
        lowest_level = options["shift"] / (level_count + options["shift"] - 1)
        options["shift"] = 1 / (1 - (1 - 1 / shift) * (1 - 1 / nfe) / (1 - lowest_level))
    return options | {"shift_terminal": shift / (shift + nfe - 1)}
