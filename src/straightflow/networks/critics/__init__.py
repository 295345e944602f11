"""Critics: small trained heads on fixed features of an example, and their construction by name."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from straightflow.networks.critics.base import Critic, ProjectionHead
from straightflow.networks.critics.image import ImageCritic
from straightflow.networks.critics.plain import PlainCritic
from straightflow.networks.critics.pyramid import ChannelStatistics, PyramidCritic
from straightflow.networks.critics.stylegan_t import StyleGANT
from straightflow.networks.features import FeatureExtractor, load_feature_extractor
from straightflow.networks.features.convnext import ConvNeXt

__all__ = [
    "Critic",
    "ImageCritic",
    "PlainCritic",
    "ProjectionHead",
    "PyramidCritic",
    "StyleGANT",
    "build_critic",
    "load_critic_features",
]

FEATURES_HINT = "Use --features none to train without pretrained features, or pass it a local copy."
CRITIC_FEATURES: dict[str, dict[str, Any]] = {
    "convnext": {"name": "convnext", "hint": FEATURES_HINT},
    "small": {"name": "vgg", "layer_indices": (7, 12), "hint": FEATURES_HINT},
    "deep": {"name": "vgg", "layer_indices": (7, 12, 19), "hint": FEATURES_HINT},
    "stylegan-t": {"name": "dino", "hint": "Pass --features a local copy, or use --critic small."},
}
"""The arguments of ``load_feature_extractor`` for each kind of image critic."""


def load_critic_features(
    kind: str, weights: Path | str, dtype: torch.dtype
) -> FeatureExtractor | None:
    """Load the extractor of a critic of ``kind`` on the CPU. ``weights``: auto, none or a path."""
    _check_kind(kind)
    if weights == "none":
        return None
    return load_feature_extractor(weights=weights, dtype=dtype, **CRITIC_FEATURES[kind])


def build_critic(
    kind: str | None,
    shape: Sequence[int],
    features: FeatureExtractor | None = None,
    precision: torch.dtype = torch.float32,
    class_count: int = 0,
    condition_size: int = 0,
    statistics: ChannelStatistics | None = None,
) -> Critic:
    """Build an untrained critic for examples of ``shape``.

    Args:
        kind: A key of ``CRITIC_FEATURES`` for (C, H, W) examples, or None for non-image data.
        features: From ``load_critic_features``. With None, every kind has pixel heads only.
        statistics: From a ``FeatureBank``, for the kind convnext.
    """
    if kind is None:
        return PlainCritic(math.prod(shape), class_count=class_count, condition_size=condition_size)
    _check_kind(kind)
    if kind == "stylegan-t" and features is not None:
        return StyleGANT(features, class_count, condition_size)
    if kind == "convnext" and isinstance(features, ConvNeXt):
        if statistics is None:
            raise ValueError("kind='convnext' needs statistics")
        return PyramidCritic(shape, features, statistics, class_count, condition_size)
    return ImageCritic(
        shape[0],
        features,
        precision=precision,
        class_count=class_count,
        condition_size=condition_size,
    )


def _check_kind(kind: str) -> None:
    if kind not in CRITIC_FEATURES:
        raise ValueError(f"kind={kind!r} is not one of {', '.join(CRITIC_FEATURES)}")
