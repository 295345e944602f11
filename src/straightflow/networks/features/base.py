"""The feature extractors' interface, and the preprocessing that they share."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.errors import StraightflowError
from straightflow.runtime.device import autocast_to

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)
WEIGHTS_HINT = "Pass --weights a complete local copy."


class FeatureExtractor(nn.Module):
    """A frozen network on grayscale or RGB images, differentiable with respect to the images.

    A subclass takes ``(weights: Path | None, image_size=None, dtype=torch.float32)``. It implements
    ``compute_feature_maps``, and ``compute_embeddings`` unless it uses average pooling.

    Attributes:
        name: The label of metrics that are computed with it.
        image_size: The height and width to which it resizes images, or None if it does not.
        channels: The channel count of each feature map.
        dtype: The precision in which it computes.
    """

    def __init__(
        self, name: str, image_size: int | None, channels: Sequence[int], dtype: torch.dtype
    ) -> None:
        super().__init__()
        self.name = name
        self.image_size = image_size
        self.channels = list(channels)
        self.dtype = dtype

    def forward(self, images: Tensor) -> list[Tensor]:
        """Map images (N, C, H, W) in [−1, 1] to feature maps (N, channels[i], H_i, W_i)."""
        with autocast_to(self.dtype, images.device):
            return self.compute_feature_maps(images)

    def embed(self, images: Tensor) -> Tensor:
        """Map images (N, C, H, W) in [−1, 1] to pooled embeddings (N, D)."""
        return self.embed_pixels(convert_to_pixels(images))

    def embed_pixels(self, pixels: Tensor) -> Tensor:
        """Like ``embed``, for values in [0, 255]. It spares uint8 images a lossy rescaling."""
        with autocast_to(self.dtype, pixels.device):
            return self.compute_embeddings(pixels.expand(-1, 3, -1, -1)).float()

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        """Implement ``forward``."""
        raise NotImplementedError

    def compute_embeddings(self, pixels: Tensor) -> Tensor:
        """Implement ``embed_pixels``, for RGB ``pixels`` (N, 3, H, W) in [0, 255]."""
        return self.compute_feature_maps(pixels / 127.5 - 1)[-1].mean((2, 3))


def convert_to_pixels(images: Tensor) -> Tensor:
    """Map (N, 1 or 3, H, W) in [−1, 1] to (N, 3, H, W) in [0, 255], without rounding."""
    return ((images + 1) * 127.5).expand(-1, 3, -1, -1)


def resize_and_normalize(
    pixels: Tensor,
    image_size: int | None,
    mode: str = "bicubic",
    mean: Sequence[float] = IMAGENET_MEAN,
    std: Sequence[float] = IMAGENET_STD,
) -> Tensor:
    """Map (N, 3, H, W) in [0, 255] to a network's input (N, 3, image_size, image_size)."""
    x = functional.interpolate(pixels / 255, image_size, mode=mode, antialias=True).clamp(0, 1)
    shift, scale = x.new_tensor([mean, std])[..., None, None]
    return ((x - shift) / scale).contiguous(memory_format=torch.channels_last)


def register_imagenet_statistics(module: nn.Module) -> None:
    """Add the buffers ``mean`` and ``std`` (3, 1, 1), which normalize images in [−1, 1]."""
    module.register_buffer(
        "mean", 2 * torch.tensor(IMAGENET_MEAN).view(3, 1, 1) - 1, persistent=False
    )
    module.register_buffer("std", 2 * torch.tensor(IMAGENET_STD).view(3, 1, 1), persistent=False)


def reshape_to_grid(tokens: Tensor) -> Tensor:
    """Map the patch tokens (N, S², C) of a square image to a feature map (N, C, S, S)."""
    return tokens.mT.unflatten(2, (round(tokens.shape[1] ** 0.5), -1))


def assign_weights(net: nn.Module, weights: dict[str, Tensor], path: Path, hint: str) -> None:
    """Load ``weights`` into ``net``. Extra keys, such as a classifier's, are ignored."""
    try:
        if not net.load_state_dict(weights, strict=False).missing_keys:
            return
    except RuntimeError:
        pass
    raise StraightflowError(f"{path} contains the weights of another network. {hint}")
