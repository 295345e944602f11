"""CLIP (Radford et al., 2021)."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from straightflow.errors import StraightflowError
from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    convert_to_pixels,
    reshape_to_grid,
    resize_and_normalize,
)
from straightflow.storage.pretrained import load_transformers_model

REPOSITORY_ID = "openai/clip-vit-base-patch32"


class CLIP(FeatureExtractor):
    """The image encoder's last patch tokens, and its embedding in the joint image–text space.

    Args:
        repository_id: The model to download if ``weights`` is None.
        hint: The remedy to report if the model cannot be loaded.
    """

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        repository_id: str = REPOSITORY_ID,
        hint: str = WEIGHTS_HINT,
    ) -> None:
        from transformers import CLIPModel, CLIPProcessor

        source = weights or repository_id
        net = load_transformers_model(CLIPModel, source, hint)
        config = net.config.vision_config
        if image_size not in (None, config.image_size):
            raise StraightflowError(
                f"{source} takes images of {config.image_size} px. Remove --feature-size."
            )
        name = weights.name if weights else repository_id
        super().__init__(name, config.image_size, [config.hidden_size], dtype)
        self.net = net
        try:
            self.processor = CLIPProcessor.from_pretrained(source, trust_remote_code=False)
        except (OSError, ValueError):
            raise StraightflowError(f"{source} has no tokenizer or processor. {hint}") from None

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        output = self._run_image_encoder(convert_to_pixels(images))
        return [reshape_to_grid(output.last_hidden_state[:, 1:])]

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        return self.net.visual_projection(self._run_image_encoder(pixels).pooler_output)

    @torch.no_grad()
    def compute_similarities(self, images: np.ndarray, prompts: Sequence[str]) -> Tensor:
        """Return the cosine (N,) between each uint8 image (N, H, W, C) and its prompt.

        It uses the model's own non-differentiable processor, on which published scores depend.
        """
        inputs = self.processor(
            text=list(prompts),
            images=list(images.repeat(3 // images.shape[3], 3)),
            input_data_format="channels_last",
            padding=True,
            truncation=True,
            max_length=self.net.config.text_config.max_position_embeddings,
            return_tensors="pt",
        )
        output = self.net(**inputs.to(self.net.device))
        return functional.cosine_similarity(output.image_embeds, output.text_embeds)

    def _run_image_encoder(self, pixels: Tensor) -> Any:
        processor = self.processor.image_processor
        x = resize_and_normalize(
            pixels, self.image_size, mean=processor.image_mean, std=processor.image_std
        )
        return self.net.vision_model(pixel_values=x)
