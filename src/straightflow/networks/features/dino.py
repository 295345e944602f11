"""DINO ViT-S/16 (Caron et al., 2021), with the feature maps that StyleGAN-T uses."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.errors import StraightflowError, require_package
from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    register_imagenet_statistics,
    reshape_to_grid,
)
from straightflow.storage.pretrained import load_named_weights

REPOSITORY_ID = "timm/vit_small_patch16_224.dino"
IMAGE_SIZE = 224
WIDTH = 384
OUTPUT_BLOCKS = (2, 5, 8, 11)


class DINO(FeatureExtractor):
    """Patch tokens plus the class token (N, 384, 14, 14), at the input and at ``OUTPUT_BLOCKS``."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        hint: str = WEIGHTS_HINT,
    ) -> None:
        name = f"DINO from {weights.name}" if weights else "DINO ViT-S/16"
        super().__init__(name, IMAGE_SIZE, [WIDTH] * (1 + len(OUTPUT_BLOCKS)), dtype)
        if image_size not in (None, IMAGE_SIZE):
            raise StraightflowError(f"DINO takes images of {IMAGE_SIZE} px. Remove --feature-size.")
        require_package("timm", "DINO, for --critic stylegan-t or --features dino,")
        import timm

        with torch.device("meta"):
            self.vit: Any = timm.create_model("vit_small_patch16_224", num_classes=0)
        shapes = {key: tensor.shape for key, tensor in self.vit.state_dict().items()}
        tensors = load_named_weights(REPOSITORY_ID, weights, shapes, hint)
        self.vit.load_state_dict({key: tensors[key].to(dtype) for key in tensors}, assign=True)
        register_imagenet_statistics(self)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        outputs = self._compute_tokens(images)
        return [reshape_to_grid(tokens[:, 1:] + tokens[:, :1]) for tokens in outputs]

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        return self.vit.norm(self._compute_tokens(pixels / 127.5 - 1)[-1][:, 0])

    def _compute_tokens(self, images: Tensor) -> list[Tensor]:
        antialias = images.shape[2] > IMAGE_SIZE
        x = functional.interpolate(images, IMAGE_SIZE, mode="bilinear", antialias=antialias)
        patches = self.vit.patch_embed((x - self.mean) / self.std)
        class_token = self.vit.cls_token.expand(len(x), -1, -1)
        h = torch.cat([class_token, patches], 1) + self.vit.pos_embed
        outputs = [h]
        for index, block in enumerate(self.vit.blocks):
            h = block(h)
            if index in OUTPUT_BLOCKS:
                outputs.append(h)
        return outputs
