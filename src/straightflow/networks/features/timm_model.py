"""Any image model of timm, with its own preprocessing."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from straightflow.errors import StraightflowError, require_package
from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    assign_weights,
    convert_to_pixels,
    resize_and_normalize,
)
from straightflow.storage.hub import download_file
from straightflow.storage.pretrained import load_weights_file


class TimmModel(FeatureExtractor):
    """The last intermediate output as the feature map, and the classifier's input as the embedding.

    Args:
        alternatives: The other extractors' names, for the message about an unknown ``model_name``.
    """

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        *,
        model_name: str,
        alternatives: Sequence[str] = (),
    ) -> None:
        require_package("timm", f"--features {model_name}, as the name of a timm model,")
        import timm

        model_name = model_name.removeprefix("timm/")
        try:
            if not timm.is_model(model_name):
                raise RuntimeError(model_name)
            net: Any = timm.create_model(model_name, num_classes=0)
        except RuntimeError:
            raise StraightflowError(
                f"--features {model_name} is unknown. Choose {', '.join([*alternatives, 'raw'])}, "
                "or a timm model such as resnet18.a1_in1k."
            ) from None
        config = net.pretrained_cfg
        name = f"timm {model_name}" + (f" from {weights.name}" if weights else "")
        path = weights or download_file(config.get("hf_hub_id", f"timm/{model_name}"), WEIGHTS_HINT)
        assign_weights(net, load_weights_file(path, WEIGHTS_HINT), path, WEIGHTS_HINT)
        if image_size is not None and hasattr(net, "set_input_size"):
            net.set_input_size(img_size=(image_size, image_size))
        image_size = image_size or config["input_size"][-1]
        stages = getattr(net, "feature_info", None)
        channels = stages[-1]["num_chs"] if stages else net.num_features
        super().__init__(f"{name} at {image_size} px", image_size, [channels], dtype)
        self.net = net

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        if not hasattr(self.net, "forward_intermediates"):
            raise StraightflowError(f"{self.name} has no feature maps. Choose another timm model.")
        x = self._preprocess(convert_to_pixels(images))
        return self.net.forward_intermediates(x, indices=1, intermediates_only=True)

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        return self.net(self._preprocess(pixels))

    def _preprocess(self, pixels: Tensor) -> Tensor:
        config = self.net.pretrained_cfg
        return resize_and_normalize(
            pixels, self.image_size, config["interpolation"], config["mean"], config["std"]
        )
