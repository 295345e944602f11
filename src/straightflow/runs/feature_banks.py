"""Choosing the training images whose embeddings a run computes in advance."""

from typing import cast

import torch
from torch import Tensor

from straightflow.models.codecs import build_codec
from straightflow.models.families.mixture_residual.codes import EXAMPLES_PER_DIMENSION
from straightflow.models.families.mixture_residual.sizing import MAX_CODE_SIZE
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.networks.features import FeatureExtractor
from straightflow.recipes.context import FeatureExtractors
from straightflow.recipes.critics import MIN_MOMENT_EXAMPLES
from straightflow.runs.example_store import ExampleStore
from straightflow.runs.plan import Plan
from straightflow.runtime.randomness import derive_seed
from straightflow.runtime.throughput import estimate_budget_flops

BUDGET_FRACTION = 0.07
FLOPS_PER_EMBEDDING = 1.6e8
MIN_COUNT = 64
FULL_CODE_COUNT = MAX_CODE_SIZE * EXAMPLES_PER_DIMENSION
"""Up to this count, more images also give longer codes, and are worth twice the fraction."""
MAX_COUNT = 2**17
MAX_COUNT_WITHOUT_CODES = 4096
"""Enough to estimate the embeddings' covariance."""
CACHE_BYTES = 2**30
"""Holds the feature maps of 28,000 images, which a critic's step then need not compute."""


def build_feature_bank(
    plan: Plan, examples: ExampleStore, extractors: FeatureExtractors
) -> FeatureBank | None:
    """Return None unless the recipe's critic needs the statistics of real images."""
    if plan.recipe.critic is None or not plan.recipe.critic.needs_feature_bank:
        return None
    context, flip = plan.context, plan.config.flip
    example_count = len(examples.training_rows)
    count = int(BUDGET_FRACTION * estimate_budget_flops(plan.config, context) / FLOPS_PER_EMBEDDING)
    may_use_codes = plan.recipe.allows_late_start and not (plan.is_pretrained or plan.rereads_items)
    max_count = MAX_COUNT if may_use_codes else MAX_COUNT_WITHOUT_CODES
    if may_use_codes:
        count = max(count, min(2 * count, FULL_CODE_COUNT))
    min_count = MIN_MOMENT_EXAMPLES if plan.recipe.critic.moments_weight else MIN_COUNT
    count = min(max(count, min_count), max_count, example_count * (1 + flip))
    generator = torch.Generator().manual_seed(derive_seed(plan.config.seed))
    order = examples.training_rows[torch.randperm(example_count, generator=generator)]
    codec = build_codec(plan.data_spec)

    def read_images(indices: Tensor) -> Tensor:
        x = examples.read(codec, order[indices % example_count])
        if flip:  # Orientations alternate, and a second pass over the images has the other one.
            is_mirrored = (indices % example_count + indices // example_count) % 2 == 1
            x = torch.where(context.copy_to_device(is_mirrored).view(-1, 1, 1, 1), x.flip(3), x)
        return x

    def read_labels(indices: Tensor) -> Tensor | None:
        if not plan.data_spec.condition.classes:
            return None
        return context.copy_to_device(examples.read_conditions(order[indices % example_count]))

    extractor = cast(FeatureExtractor, extractors["critic"])
    distinct_count = min(count, example_count)
    # On a GPU, real features are computed inside the step's CUDA graph.
    cache_bytes = CACHE_BYTES if may_use_codes and context.device.type == "cpu" else 0
    return FeatureBank(
        extractor, read_images, read_labels, count, distinct_count, context.device, cache_bytes
    )
