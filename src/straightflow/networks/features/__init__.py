"""Frozen feature extractors, for losses, critics and evaluation.

To add one, subclass ``FeatureExtractor`` in a new module and list it in ``registry.EXTRACTORS``.
"""

from straightflow.networks.features.base import FeatureExtractor
from straightflow.networks.features.lpips import LPIPS
from straightflow.networks.features.registry import load_feature_extractor

__all__ = ["LPIPS", "FeatureExtractor", "load_feature_extractor"]
