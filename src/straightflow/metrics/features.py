"""Embeddings of uint8 images for evaluation, computed in float32 on every device."""

from itertools import chain
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.networks.features import FeatureExtractor, load_feature_extractor
from straightflow.networks.features.base import WEIGHTS_HINT
from straightflow.networks.frozen import compute_weights_digest
from straightflow.runtime.device import disable_tf32

CPU_BATCH_PIXELS = 2**19
CUDA_BATCH_PIXELS = 2**23


def load_evaluation_extractor(
    name: str, weights: Path | None, image_size: int | None, device: torch.device
) -> FeatureExtractor:
    """Load the extractor ``name`` onto ``device``, and check that it accepts ``image_size``."""
    extractor = load_feature_extractor(name, weights, image_size=image_size).to(device)
    try:
        embed_images(extractor, np.zeros((1, 8, 8, 3), np.uint8))
    except (AssertionError, RuntimeError, ValueError):
        raise StraightflowError(
            f"{name} cannot take images of {extractor.image_size} px. Remove --feature-size."
        ) from None
    return extractor


@torch.no_grad()
def embed_images(extractor: FeatureExtractor, images: np.ndarray) -> Tensor:
    """Map uint8 ``images`` (N, H, W, C) to embeddings (N, D) on the CPU, in batches."""
    device = next(chain(extractor.parameters(), extractor.buffers())).device
    pixel_count = max((extractor.image_size or 0) ** 2, images[0, ..., 0].size)
    batch_pixels = CUDA_BATCH_PIXELS if device.type == "cuda" else CPU_BATCH_PIXELS
    batch_size = max(1, batch_pixels // pixel_count)
    embeddings = torch.empty(0)
    for start in range(0, len(images), batch_size):
        rows = slice(start, start + batch_size)
        pixels = torch.tensor(images[rows], device=device).permute(0, 3, 1, 2)
        with disable_tf32():
            batch_embeddings = extractor.embed_pixels(pixels)
        if start == 0:
            embeddings = torch.empty(len(images), batch_embeddings.shape[1])
        embeddings[rows] = batch_embeddings
    if not embeddings.isfinite().all():
        raise StraightflowError(f"The features of {extractor.name} are not finite. {WEIGHTS_HINT}")
    return embeddings


def compute_extractor_digest(extractor: FeatureExtractor) -> str:
    """Return a cache key for everything that determines the embeddings of ``extractor``."""
    return f"{extractor.name} {extractor.image_size} {compute_weights_digest(extractor)}"
