"""Zero-shot editing: inversion, mixtures, interpolation and inpainting (ASFM's Appendices C and D).

Images are passed and returned as ``Model.sample`` returns them: uint8 (N, H, W, C), at the model's
size. For a conditional model, ``cond`` is one class, or one per image. ``nfe`` is the number of
calls that generate an image: the model's own, unless it is a curved flow that needs many.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from straightflow.config import validate_config
from straightflow.config.inference import INVERSION_NFE, EditConfig
from straightflow.errors import StraightflowError
from straightflow.flows import (
    CodedCondition,
    Condition,
    broadcast_like,
    list_tensors,
    map_tensors,
    select_rows,
    split_batches,
    split_code,
)
from straightflow.models.model import Model
from straightflow.objectives.base import compute_mean_square
from straightflow.solvers import solve

CURVED_FLOW_NFE = 100
CURVED_FLOW_SEARCH_NFE = 8
CANDIDATE_COUNT = 64
SEARCH_ITERATIONS = 40
SEARCH_STEP_SIZE = 0.05
MAX_VELOCITY = 8.0
"""No likely pair of noise and data differs this much in any value. Without this limit, an image
unlike the data would be inverted to noise so large that the flow overflows on the way back."""

Array = Tensor | np.ndarray


@torch.no_grad()
def invert(
    model: Model,
    images: Array,
    *,
    cond: Any = None,
    nfe: int | None = None,
    inversion_nfe: int = INVERSION_NFE,
) -> Tensor:
    """Return the noise from which ``redraw`` generates each image, by Heun's method in reverse.

    A straightened flow is trained mostly at its knots, and is inaccurate between them. Its noise
    is therefore refined by gradient descent until its sampler reproduces the image.
    """
    model.require_ode("Inversion")
    validate_config(EditConfig, {"inversion_nfe": inversion_nfe})
    x = _encode_images(model, images)
    nfe = _resolve_nfe(model, nfe)

    def clamped_flow(*arguments: Any) -> Tensor:
        return model.flow(*arguments).clamp(-MAX_VELOCITY, MAX_VELOCITY)

    def invert_batch(x: Tensor, cond: Condition) -> Tensor:
        with model.flow.force_float32():
            noise = solve(
                clamped_flow, x, cond, method="heun", nfe=inversion_nfe, start=1.0, end=0.0
            )
        if _is_curved(model):
            return noise
        coarse = (
            solve(clamped_flow, x, cond, nfe=count, start=1.0, end=0.0) for count in (2, 4, 8)
        )
        candidates = torch.stack([noise, *coarse])
        errors = [compute_mean_square(_generate(model, z, cond, nfe) - x) for z in candidates]
        best = candidates[torch.stack(errors).argmin(0), torch.arange(len(x))]
        return _optimize_start(model, nfe, best, x, torch.ones_like(x), cond)

    batches = split_batches(_get_search_batch_size(model), x, _encode_cond(model, len(x), cond))
    return torch.cat([invert_batch(*batch) for batch in batches]).cpu()


def redraw(
    model: Model,
    noise: Tensor,
    *,
    cond: Any = None,
    nfe: int | None = None,
    codes: Tensor | None = None,
) -> Tensor:
    """Return the images of points at the model's first knot, such as ``invert`` returns.

    Args:
        codes: The points' latent codes, for a model that has them.
    """
    encoded_cond = _encode_cond(model, len(noise), cond)
    if codes is not None:
        encoded_cond = CodedCondition(encoded_cond, codes.to(model.device))
    nfe = _resolve_nfe(model, nfe)
    if _is_curved(model):
        return model.sample(noise=noise, cond=cond, nfe=nfe, solver="heun")
    return model.decode(_generate(model, noise, encoded_cond, nfe))


def mix(
    model: Model,
    top: Array,
    bottom: Array,
    alphas: Sequence[float] = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5),
    *,
    cond: Any = None,
    nfe: int | None = None,
    seed: int = 0,
    inversion_nfe: int = INVERSION_NFE,
) -> Tensor:
    """Join the halves of two images (H, W, C), and let the flow blend the seam.

    With x0 the joined image's noise and ε one fixed noise, the result (2, len(alphas), H, W, C)
    holds the images of α·x0, and then those of α·x0 + √(1 − α²)·ε.
    """
    if not alphas or not all(0 <= alpha <= 1 for alpha in alphas):
        raise StraightflowError(f"alphas={alphas}: give one or more numbers from 0 to 1.")
    joined = join_halves(top, bottom)[None]
    x0 = invert(model, joined, cond=cond, nfe=nfe, inversion_nfe=inversion_nfe)
    alpha = broadcast_like(torch.tensor(alphas, dtype=torch.float32), x0)
    noised = alpha * x0 + (1 - alpha**2).sqrt() * _make_noise(model, 1, seed)
    return redraw(model, torch.cat([alpha * x0, noised]), cond=cond, nfe=nfe).unflatten(0, (2, -1))


def join_halves(top: Array, bottom: Array) -> np.ndarray:
    middle = len(top) // 2
    return np.concatenate([np.asarray(top)[:middle], np.asarray(bottom)[middle:]])


def interpolate(
    model: Model,
    ends: Array | int = 2,
    frames: int = 8,
    *,
    cond: Any = None,
    nfe: int | None = None,
    seed: int = 0,
    inversion_nfe: int = INVERSION_NFE,
) -> Tensor:
    """Interpolate spherically in noise: (1, frames, H, W, C) or (frames, frames, H, W, C).

    Args:
        ends: Two images for a strip, or four for the corners of a grid, in row-major order. The
            number 2 or 4 selects that many random samples, which any model can interpolate.
        cond: One class for all frames.
    """
    end_count = ends if isinstance(ends, int) else len(ends)
    if end_count not in (2, 4) or not 2 <= frames <= 64:
        raise StraightflowError(
            f"There are {end_count} ends and {frames} frames. Give 2 or 4 ends, and 2 to 64 frames."
        )
    codes = None
    if isinstance(ends, int):
        noise = _make_noise(model, end_count, seed).to(model.device)
        x, start_cond = model.sampler.compute_start(noise, _encode_cond(model, end_count, cond))
        codes = split_code(start_cond)[1]
    else:
        x = invert(model, ends, cond=cond, nfe=nfe, inversion_nfe=inversion_nfe)
    fractions = torch.linspace(0, 1, frames)

    def interpolate_ends(values: Tensor) -> Tensor:
        left, right = values[:1].cpu(), values[1:2].cpu()
        if end_count == 4:
            left = slerp(left, values[2:3].cpu(), fractions)
            right = slerp(right, values[3:].cpu(), fractions)
        return torch.cat(
            [slerp(a[None], b[None], fractions) for a, b in zip(left, right, strict=True)]
        )

    x, codes = map_tensors(interpolate_ends, (x, codes))
    return redraw(model, x, cond=cond, nfe=nfe, codes=codes).unflatten(0, (-1, frames))


def slerp(a: Tensor, b: Tensor, fractions: Tensor) -> Tensor:
    """Eq. 23 to 25, from ``a`` to ``b`` (1, *shape). Where sin β = 0 it is a straight line.

    >>> slerp(torch.tensor([[1.0, 0.0]]), torch.tensor([[0.0, 1.0]]), torch.tensor([0.5]))
    tensor([[0.7071, 0.7071]])
    """
    cosine = torch.cosine_similarity(a.cpu().flatten().double(), b.cpu().flatten().double(), 0)
    angle = math.acos(cosine.clamp(-1, 1))
    weights = torch.stack([1 - fractions, fractions])
    if math.sin(angle) > 1e-4:
        weights = (weights * angle).sin() / math.sin(angle)
    return broadcast_like(weights[0], a) * a + broadcast_like(weights[1], a) * b


@torch.no_grad()
def inpaint(
    model: Model,
    images: Array,
    mask: Array,
    *,
    cond: Any = None,
    nfe: int | None = None,
    seed: int = 0,
) -> Tensor:
    """Generate the pixels where ``mask``, (H, W) or (N, H, W), is true, and keep the others.

    It searches for a sample that matches the known pixels: first among random ones, and then by
    gradient descent on that sample's start. That needs no inversion, so it works with any recipe.
    """
    if model.spec.data.kind != "pixels":
        raise StraightflowError("Inpainting needs a model of pixels. Train one without --vae.")
    x = _encode_images(model, images)
    nfe = _resolve_nfe(model, nfe, CURVED_FLOW_SEARCH_NFE)
    is_known = torch.as_tensor(np.array(mask)).to(model.device) == 0
    if is_known.shape not in (x.shape[2:], (len(x), *x.shape[2:]), (1, *x.shape[2:])):
        raise StraightflowError(
            f"The mask has shape {tuple(is_known.shape)}. Give {tuple(x.shape[2:])}, or one "
            "mask per image."
        )
    is_known = is_known.expand(len(x), *x.shape[2:])[:, None]
    if not (is_known.any((1, 2, 3)) & ~is_known.all((1, 2, 3))).all():
        raise StraightflowError("A mask has one color. Mark the region to fill in white on black.")
    cond = _encode_cond(model, len(x), cond)

    noise = _make_noise(model, CANDIDATE_COUNT, seed).to(model.device)
    starts = []
    for index in range(len(x)):
        if index == 0 or any(not leaf[index].equal(leaf[index - 1]) for leaf in list_tensors(cond)):
            candidate_cond = select_rows(cond, torch.full((CANDIDATE_COUNT,), index))
            candidates = model.sampler.compute_start(noise, candidate_cond)
            samples = _generate(model, *candidates, nfe)
        errors = compute_mean_square((samples - x[index]) * is_known[index])
        starts.append(select_rows(candidates, errors.argmin()[None]))
    start, cond = map_tensors(lambda *rows: torch.cat(rows), *starts)
    batches = split_batches(_get_search_batch_size(model), start, x, is_known, cond)
    optimized = torch.cat([_optimize_start(model, nfe, *batch) for batch in batches])
    return model.decode(torch.where(is_known, x, _generate(model, optimized, cond, nfe)))


def _optimize_start(
    model: Model, nfe: int, start: Tensor, target: Tensor, mask: Tensor, cond: Condition
) -> Tensor:
    """Return the best iterate of gradient descent on ‖mask·(sample(start) − target)‖²."""

    def checkpointed_flow(*arguments: Any, **end_time: Any) -> Tensor:
        # Memory then does not grow with nfe.
        return checkpoint(model.flow, *arguments, use_reentrant=False, **end_time)

    sampler = dataclasses.replace(model.sampler, start=None, draw_code=None)
    best_start = start
    best_errors = torch.full((len(target),), torch.inf, device=target.device)
    for iteration in range(SEARCH_ITERATIONS):
        with torch.enable_grad():
            start = start.detach().requires_grad_()
            errors = compute_mean_square(
                (sampler(checkpointed_flow, start, cond, nfe) - target) * mask
            )
            gradient = torch.autograd.grad(errors.sum(), start)[0]
        best_start = torch.where(broadcast_like(errors < best_errors, target), start, best_start)
        best_errors = errors.fmin(best_errors)
        # One scale per image. A scale per value would amplify the least significant ones.
        gradient /= broadcast_like(compute_mean_square(gradient).sqrt() + 1e-20, gradient)
        step_size = SEARCH_STEP_SIZE * (1 - sampler.times[0]) * (1 - iteration / SEARCH_ITERATIONS)
        start = start - step_size * gradient
    return best_start


def _encode_images(model: Model, images: Array) -> Tensor:
    values = np.asarray(images)
    shape = model.spec.data.sample_shape
    if values.shape[1:] != shape or not len(values):
        raise StraightflowError(f"The input has shape {values.shape}. Give (N, *{shape}).")
    if model.spec.data.is_image and values.dtype != np.uint8:
        raise StraightflowError(f"The images are {values.dtype}. Give uint8, as sample returns.")
    return model.codec.encode(model.codec.preprocess(values).to(model.device))


def _encode_cond(model: Model, count: int, cond: Any) -> Condition:
    if cond is None and model.conditioner.class_count:
        raise StraightflowError("This model is conditional. Name the images' class with --label.")
    encoded = None if cond is None else model.conditioner.encode(cond)
    return model.conditioner.make_batch(count, encoded, 0, model.device)


def _make_noise(model: Model, count: int, seed: int) -> Tensor:
    return model.make_noise(count, validate_config(EditConfig, {"seed": seed}).seed)


def _is_curved(model: Model) -> bool:
    return model.spec.sampler.kind == "ode"


def _resolve_nfe(model: Model, nfe: int | None, curved_flow_nfe: int = CURVED_FLOW_NFE) -> int:
    validate_config(EditConfig, {"nfe": nfe})
    if not model.spec.sampler.is_ode and nfe not in (None, model.nfe):
        raise StraightflowError(f"This model edits at its own {model.nfe} steps. Remove --nfe.")
    return nfe or (curved_flow_nfe if _is_curved(model) else model.nfe)


def _get_search_batch_size(model: Model) -> int:
    """Return a batch size that leaves memory for gradients."""
    return max(1, model.sample_batch_size // 4)


@torch.no_grad()
def _generate(model: Model, starts: Tensor, cond: Condition, nfe: int) -> Tensor:
    """Run the sampler from points at its first knot."""
    sampler = dataclasses.replace(model.sampler, start=None, draw_code=None)
    batches = split_batches(model.sample_batch_size, starts.to(model.device), cond)
    return torch.cat([sampler(model.flow, x, batch_cond, nfe) for x, batch_cond in batches])
