"""Feature extractors by name."""

import pkgutil
from pathlib import Path
from typing import Any

from straightflow.networks.features.base import FeatureExtractor

EXTRACTORS = {
    "clip": "clip:CLIP",
    "convnext": "convnext:ConvNeXt",
    "dino": "dino:DINO",
    "dinov2": "dinov2:DINOv2",
    "inception": "inception:Inception",
    "sscd": "sscd:SSCD",
    "vgg": "vgg:VGG",
}
"""Each name's module in this package, and its class. Any other name selects a timm model."""


def load_feature_extractor(
    name: str, weights: Path | str | None = None, **options: Any
) -> FeatureExtractor:
    """Load a frozen extractor on the CPU, in evaluation mode.

    Args:
        name: A key of ``EXTRACTORS``, or the name of a timm model.
        weights: A local file or directory. None or "auto" downloads the published weights.
        options: ``image_size``, ``dtype``, and any keywords of the extractor's class.
    """
    if name not in EXTRACTORS:
        options |= {"model_name": name, "alternatives": list(EXTRACTORS)}
    location = EXTRACTORS.get(name, "timm_model:TimmModel")
    extractor_class = pkgutil.resolve_name(f"{__package__}.{location}")
    path = None if weights is None or weights == "auto" else Path(weights).expanduser()
    extractor: FeatureExtractor = extractor_class(path, **options)
    return extractor.requires_grad_(False).eval()
