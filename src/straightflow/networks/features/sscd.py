"""SSCD, the copy detector of Pizzi et al. (2022)."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.errors import StraightflowError, require_package
from straightflow.networks.features.base import (
    FeatureExtractor,
    assign_weights,
    convert_to_pixels,
    resize_and_normalize,
)
from straightflow.storage.pretrained import load_weights_file

DEFAULT_IMAGE_SIZE = 320
HINT = "Pass --weights SSCD's sscd_disc_mixup.torchvision.pt."


class SSCD(FeatureExtractor):
    """ResNet-50's last feature map. An embedding is its projected generalized mean, of norm 1."""

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        require_package("timm", "--features sscd")
        import timm

        if weights is None:
            raise StraightflowError(f"SSCD is not on the hub. {HINT}")
        image_size = image_size or DEFAULT_IMAGE_SIZE
        super().__init__(f"SSCD from {weights.name} at {image_size} px", image_size, [2048], dtype)
        stored = load_weights_file(weights, HINT)
        tensors = {key.removeprefix("backbone."): tensor for key, tensor in stored.items()}
        embedding_size = len(tensors["fc.bias"]) if "fc.bias" in tensors else 1
        self.net: Any = timm.create_model("resnet50", num_classes=embedding_size)
        assign_weights(self.net, tensors, weights, HINT)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        return [self._run_backbone(convert_to_pixels(images))]

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        pooled = self._run_backbone(pixels).clamp(min=1e-6).pow(3).mean((2, 3)) ** (1 / 3)
        return functional.normalize(self.net.fc(pooled))

    def _run_backbone(self, pixels: Tensor) -> Tensor:
        return self.net.forward_features(resize_and_normalize(pixels, self.image_size, "bilinear"))
