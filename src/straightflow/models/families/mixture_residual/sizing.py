"""The sizes of a built-in network and its mixture, from the data, the device and the budget."""

import math
from typing import Any

from straightflow.config.specs import MIN_SEQUENCE_LENGTH
from straightflow.mixture import MEMBERS_PER_DIRECTION, Mixture
from straightflow.models.families.base import NetworkRequest
from straightflow.models.families.mixture_residual.codes import (
    EXAMPLES_PER_DIMENSION,
    count_max_code_dimensions,
)
from straightflow.networks.sequences import get_sequence_layout
from straightflow.runtime.throughput import estimate_budget_flops

EXAMPLES_PER_COMPONENT = 100
"""With fewer, a component's directions would span most of each example that it was fitted to."""
MAX_COMPONENTS = 64
MAX_RANK = 32
MAX_BASIS_VALUES = 2**24
"""Bounds the mixture's directions, and a code's decoder. Every call multiplies by both."""
LONG_RUN_FLOPS = 1e13
"""From this budget on, the mixture is fitted to twice the examples, which takes a second longer."""
WIDTHS = (16, 24, 32, 48, 64, 96, 128, 192, 256)
CODED_NOISE_GAIN = 1.3
"""The mixture then omits the variance that codes explain, and noise must mask their errors too."""
CODED_BUDGET_GAIN = 2.7
"""A network with codes needs fewer steps, so it is sized as for this multiple of the budget."""
MAX_CHUNK_VALUES = 256
"""Under a condition, an MLP learns a sequence of this size faster than convolutions do."""
ENCODER_WIDTH = 32
MAX_OUTER_LEVELS = 2
MIN_CODE_SIZE = 8
MAX_CODE_SIZE = 192
MIN_CODE_FIT_FRACTION = 0.1
"""Codes confine the mixture's fit to the feature bank, so that must hold this much of its data."""


def choose_backbone(request: NetworkRequest, allows_codes: bool) -> dict[str, Any]:
    """Return the fields of ``MixtureResidualSpec`` that describe the network."""
    choose = _choose_image_backbone if request.data.is_image else _choose_array_backbone
    code = _choose_code(request) if allows_codes else {}
    flops = estimate_budget_flops(request.config, request.context)
    backbone = choose(request, flops * (CODED_BUDGET_GAIN if code else 1)) | code
    if request.data.condition.image_fields:
        backbone["encoder_width"] = ENCODER_WIDTH * (2 if request.context.is_cuda else 1)
    return backbone | {"width": request.config.width or backbone["width"]}


def choose_mixture(request: NetworkRequest, code_size: int) -> dict[str, Any]:
    """Return the fields of ``MixtureResidualSpec`` that describe the mixture."""
    dimension_count = math.prod(request.data.shape)
    class_count = len(request.data.condition.classes)
    example_count = count_fit_examples(request, code_size)
    max_components = count_max_components(example_count)
    # The mixture is evaluated at every call, so it must stay cheap relative to the network.
    is_cheap = request.context.is_cuda or dimension_count <= 1024
    bank = request.feature_bank
    code_count = bank.distinct_count if bank else example_count
    max_rank = example_count // MEMBERS_PER_DIRECTION
    # The leverages of a code's decoder and of the mixture add up.
    max_rank -= max(0, code_size - code_count // EXAMPLES_PER_DIMENSION)
    direction_count = min(MAX_BASIS_VALUES // dimension_count, 2048 if is_cheap else 768, max_rank)
    rank = max(1, min(MAX_RANK, dimension_count, max(8, direction_count), max_rank))
    component_count = max(1, min(max_components, direction_count // rank))
    if component_count < class_count <= max_components:
        rank = max(1, min(rank, direction_count // class_count))
        component_count = class_count
    elif 0 < class_count < component_count:
        component_count -= component_count % class_count  # Each class gets equally many.
    return {
        "component_count": component_count,
        "rank": rank,
        "subcomponent_count": 0,
        # Networks train on real codes, so they cannot correct a coarse mixture of codes.
        "code_component_count": max(1, count_max_components(code_count)) if code_size else 1,
    }


def count_max_components(example_count: int) -> int:
    return min(MAX_COMPONENTS, example_count // EXAMPLES_PER_COMPONENT)


def choose_start_time(mixture: Mixture, noise_gain: float) -> float:
    """Return the latest time at which the noise still masks the errors of ``mixture``."""
    std = mixture.compute_principal_std()
    # Large images have a high variance in a few directions, and gain little from matching noise.
    noise_to_signal_ratio = max(2e-3, min(0.5 * std, std**0.5))
    noise_to_signal_ratio *= noise_gain
    return round(1 / (1 + noise_to_signal_ratio), 4)


def count_fit_examples(request: NetworkRequest, code_size: int = 0) -> int:
    """Return how many examples the mixture is fitted to, so that the fit takes a second or two."""
    is_long_run = estimate_budget_flops(request.config, request.context) >= LONG_RUN_FLOPS
    max_count = max(32, (2**26 if is_long_run else 2**25) // math.prod(request.data.shape))
    if code_size and request.feature_bank is not None:
        max_count = min(max_count, request.feature_bank.distinct_count)
    return min(request.example_count, 200_000, max_count)


def _choose_code(request: NetworkRequest) -> dict[str, int]:
    if (bank := request.feature_bank) is None:
        return {}
    fit_count, count = count_fit_examples(request), bank.distinct_count
    dimension_count = math.prod(request.data.shape)
    max_size = min(MAX_CODE_SIZE, dimension_count // 4, MAX_BASIS_VALUES // dimension_count)
    size = min(max_size, count_max_code_dimensions(count))
    if size < MIN_CODE_SIZE or count < MIN_CODE_FIT_FRACTION * fit_count:
        return {}
    return {"code_size": size, "embedding_size": bank.embeddings.shape[1]}


def _choose_array_backbone(request: NetworkRequest, flops: float) -> dict[str, Any]:
    shape = request.data.shape
    length, channel_count = get_sequence_layout(shape or (1,))
    name = request.config.network
    if name == "auto":
        is_sequence = len(shape) == 2 and length >= MIN_SEQUENCE_LENGTH
        is_action_chunk = request.data.condition.fields and math.prod(shape) <= MAX_CHUNK_VALUES
        name = "sequence" if is_sequence and not is_action_chunk else "mlp"
    if name == "mlp":
        return {"name": name, "width": _choose_mlp_width(math.prod(shape), flops), "depth": 3}
    patch = math.ceil(length / (128 if request.context.is_cuda else 16))
    width = _choose_mlp_width(channel_count * patch // 2, flops)
    return {"name": name, "width": width, "depth": 2, "patch": patch}


def _choose_mlp_width(dimension_count: int, flops: float) -> int:
    max_width = 512 if flops < 1e14 else 1024
    return min(max_width, 2 ** math.ceil(math.log2(max(64, 4 * dimension_count))))


def _choose_image_backbone(request: NetworkRequest, flops: float) -> dict[str, Any]:
    is_cuda = request.context.is_cuda
    side = math.sqrt(math.prod(request.data.shape[1:]))
    # A latent has no flat regions on which patches would save work.
    min_exponent = 0 if request.data.kind == "latents" else 1
    patch = 2 ** min(4, max(min_exponent, math.ceil(math.log2(side / (64 if is_cuda else 24)))))
    # Width grows as the cube root of the FLOPs per position, so longer runs get more steps too.
    ideal_width = 48 * (flops / 1e14 * (14 * patch / side) ** 2) ** (1 / 3)
    width = min(WIDTHS, key=lambda width: abs(math.log(width / ideal_width)))
    if request.config.network == "transformer":
        patch = max(patch, 2 ** math.ceil(math.log2(side / (32 if is_cuda else 8))))
        return {"name": "transformer", "width": 3 * width, "depth": 3 + width // 32, "patch": patch}
    # A level has too few channels to denoise a larger patch, so narrow finer levels precede it.
    outer_levels = min(MAX_OUTER_LEVELS, max(0, int(math.log2(patch)) - 1))
    return {
        "name": "unet",
        "width": width,
        "depth": 2 if width >= 128 else 1,
        "patch": patch >> outer_levels,
        "outer_levels": outer_levels,
        "levels": max(2, 1 + math.ceil(math.log2(side / patch / 10))),
    }
