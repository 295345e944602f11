"""The images in a condition, and the convolutional encoder that reads them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.networks.blocks import normalize_channels

MAX_STEM_GRID = 24
MAX_FINAL_GRID = 6


class ImageCondition(NamedTuple):
    """Standardized values (N, D) or None, and images (N, C, H, W): uint8, or standardized."""

    vector: Tensor | None
    images: tuple[Tensor, ...]


class ImageEncoder(nn.Module):
    """Images (N, *shape) → normalized features (N, 2·width).

    Its first layer reads patches, so the others cost the same at any resolution. Its last layer
    reads the whole grid without pooling, as a policy needs the positions of objects.
    """

    def __init__(self, shape: Sequence[int], width: int) -> None:
        super().__init__()
        channel_count, *size = shape
        patch = math.ceil(max(size) / MAX_STEM_GRID)
        stem_width = width if channel_count * patch**2 > width else width // 2
        padding = [math.ceil(-side % patch / 2) for side in size]
        layers = [nn.Conv2d(channel_count, stem_width, patch, patch, (padding[0], padding[1]))]
        size = [(side + 2 * margin) // patch for side, margin in zip(size, padding, strict=True)]
        while max(size) > MAX_FINAL_GRID:
            layers.append(nn.Conv2d(layers[-1].out_channels, width, 3, 2, 1))
            size = [math.ceil(side / 2) for side in size]
        for layer in layers:
            nn.init.kaiming_normal_(layer.weight)
        self.layers = nn.ModuleList(layers)
        self.head = nn.Linear(layers[-1].out_channels * math.prod(size), 2 * width)

    def forward(self, images: Tensor) -> Tensor:
        h = convert_to_float(images.contiguous(memory_format=torch.channels_last))
        for layer in self.layers:
            h = functional.silu(layer(h))
        return normalize_channels(self.head(h.movedim(1, -1).flatten(1)))


def convert_to_float(images: Tensor) -> Tensor:
    """Scale uint8 ``images`` to [−1, 1]. Others are already standardized."""
    return images.float().div_(127.5).sub_(1) if images.dtype == torch.uint8 else images


def align_images(images: Sequence[Tensor], size: Sequence[int], downscale: int = 1) -> Tensor:
    """Resize ``images`` to ``size`` and stack their channels, on a grid ``downscale`` coarser."""

    def resize(x: Tensor) -> Tensor:
        if x.shape[2] >= 2 * size[0]:  # ONNX has no antialiased resize that matches torch's.
            x = functional.avg_pool2d(x, x.shape[2] // size[0])
        return functional.interpolate(x, list(size), mode="bilinear")

    stacked = torch.cat([resize(convert_to_float(x)) for x in images], 1)
    return functional.pixel_unshuffle(stacked, downscale)
