"""VGG-16 (Simonyan and Zisserman, 2015)."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import safetensors
import torch
from torch import Tensor
from torch.nn import functional

from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    register_imagenet_statistics,
)
from straightflow.storage.pretrained import load_named_weights

REPOSITORY_ID = "timm/vgg16.tv_in1k"
LAYERS = {0: (64, 3), 2: (64, 64), 5: (128, 64), 7: (128, 128), 10: (256, 128), 12: (256, 256)}
LAYERS |= {14: (256, 256), 17: (512, 256)} | dict.fromkeys((19, 21, 24, 26, 28), (512, 512))
"""Each convolution's index in the published weights → its output and input channel counts."""
LAYERS_AFTER_POOLING = (5, 10, 17, 24)
BLOCK_OUTPUT_LAYERS = (2, 7, 14, 21, 28)


def is_vgg_file(path: Path) -> bool:
    with (
        suppress(safetensors.SafetensorError, OSError),
        safetensors.safe_open(path.expanduser(), "pt") as file,
    ):
        return "features.0.weight" in file.keys()  # noqa: SIM118
    return False


class VGG(FeatureExtractor):
    """The activations of ``layer_indices``, at the images' own resolution by default.

    The weights are non-persistent buffers, so checkpoints do not contain them.

    Args:
        layer_indices: Keys of ``LAYERS``, in ascending order.
        ceil_mode: Also pool an odd last row or column, which the published network drops.
        hint: The remedy to report if the weights cannot be loaded.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        layer_indices: Sequence[int] = BLOCK_OUTPUT_LAYERS,
        ceil_mode: bool = True,
        hint: str = WEIGHTS_HINT,
    ) -> None:
        name = "VGG-16" + (f" from {weights.name}" if weights else "")
        name += f" at {image_size} px" if image_size else ""
        super().__init__(name, image_size, [LAYERS[index][0] for index in layer_indices], dtype)
        self.layer_indices = layer_indices
        self.ceil_mode = ceil_mode
        self.computed_layers = [index for index in LAYERS if index <= max(layer_indices)]
        shapes: dict[str, tuple[int, ...]] = {}
        for index in self.computed_layers:
            shapes[f"features.{index}.weight"] = (*LAYERS[index], 3, 3)
            shapes[f"features.{index}.bias"] = LAYERS[index][:1]
        tensors = load_named_weights(REPOSITORY_ID, weights, shapes, hint)
        for index in self.computed_layers:
            weight = tensors[f"features.{index}.weight"].to(
                dtype, memory_format=torch.channels_last
            )
            bias = tensors[f"features.{index}.bias"].to(dtype)
            self.register_buffer(f"weight{index}", weight, persistent=False)
            self.register_buffer(f"bias{index}", bias, persistent=False)
        register_imagenet_statistics(self)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        if self.image_size:
            images = functional.interpolate(
                images, self.image_size, mode="bilinear", antialias=True
            )
        h = ((images - self.mean) / self.std).to(self.dtype, memory_format=torch.channels_last)
        feature_maps = []
        for index in self.computed_layers:
            if index in LAYERS_AFTER_POOLING:
                h = functional.max_pool2d(h, 2, ceil_mode=self.ceil_mode or 1 in h.shape[2:])
            weight = self.get_buffer(f"weight{index}")
            h = functional.conv2d(h, weight, self.get_buffer(f"bias{index}"), padding=1).relu_()
            if index in self.layer_indices:
                feature_maps.append(h)
        return feature_maps
