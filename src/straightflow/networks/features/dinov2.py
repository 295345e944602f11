"""DINOv2 (Oquab et al., 2023)."""

from pathlib import Path

import torch
from torch import Tensor

from straightflow.errors import StraightflowError
from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    convert_to_pixels,
    reshape_to_grid,
    resize_and_normalize,
)
from straightflow.storage.hub import download_file
from straightflow.storage.pretrained import load_transformers_model

REPOSITORY_ID = "facebook/dinov2-small"
DEFAULT_IMAGE_SIZE = 84
PATCH_SIZE = 14


class DINOv2(FeatureExtractor):
    """The last layer's patch tokens as the feature map, and its class token as the embedding."""

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        from transformers import Dinov2Model

        name = f"DINOv2 from {weights.name}" if weights else "DINOv2-S/14"
        image_size = image_size or DEFAULT_IMAGE_SIZE
        if image_size % PATCH_SIZE:
            raise StraightflowError(
                f"DINOv2 has patches of {PATCH_SIZE} px, and --feature-size is {image_size}."
            )
        if weights is None:
            download_file(REPOSITORY_ID, WEIGHTS_HINT, "config.json")
            weights = download_file(REPOSITORY_ID, WEIGHTS_HINT).parent
        net = load_transformers_model(Dinov2Model, weights, "Pass --weights a DINOv2 directory.")
        super().__init__(f"{name} at {image_size} px", image_size, [net.config.hidden_size], dtype)
        self.net = net

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        output = self.net(resize_and_normalize(convert_to_pixels(images), self.image_size))
        return [reshape_to_grid(output.last_hidden_state[:, 1:])]

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        return self.net(resize_and_normalize(pixels, self.image_size)).pooler_output
