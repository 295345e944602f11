"""A critic on fixed-size views of an image, whose cost grows with the side's logarithm."""

import math
from collections.abc import Sequence
from itertools import chain, starmap
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.networks.critics.base import (
    Critic,
    build_condition_embedding,
    build_spectral_norm_head,
)
from straightflow.networks.features.convnext import ConvNeXt
from straightflow.runtime.device import autocast_to

VIEW_SIZE = 32
"""The extractor enlarges a view twofold. At a view's own scale its gradients are mostly noise."""
CROP_SIZE = 24
CROP_STAGE_COUNT = 3
PIXEL_CROP_SIZE = 64
MAX_SINGLE_LEVEL_SIDE = 48
MAX_LEVEL_RATIO = 4
FIRST_POOLED_MAP = 1
HEAD_WIDTH = 64
PIXEL_PATCH_SIZE = 4
STAGE_PATCH_SIZES = (2, 2, 1, 1)


class ChannelStatistics(NamedTuple):
    """The mean and standard deviation of every channel of every feature map, concatenated."""

    mean: Tensor
    std: Tensor


class PyramidCritic(Critic):
    """Patch heads on the standardized feature maps of one view of each level of a pyramid.

    The coarsest level's view shows the whole image, and each other one a random crop. The head on
    pixels receives a random crop of the image itself. Each head is an MLP on disjoint patches, as
    the frozen network supplies the context.

    Args:
        statistics: Those of real images.
    """

    clips_inputs = True

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        shape: Sequence[int],
        features: ConvNeXt,
        statistics: ChannelStatistics,
        class_count: int = 0,
        condition_size: int = 0,
    ) -> None:
        def make_head(channel_count: int, patch_size: int) -> nn.Module:
            first = _PatchConv2d(channel_count, HEAD_WIDTH, patch_size, patch_size)
            return build_spectral_norm_head(
                [first, nn.Conv2d(HEAD_WIDTH, HEAD_WIDTH, 1)],
                nn.Conv2d(HEAD_WIDTH, 1, 1),
                build_condition_embedding(HEAD_WIDTH, class_count, condition_size),
            )

        level_sizes = list_finer_level_sizes(shape[1:])
        stages = list(zip(features.channels, STAGE_PATCH_SIZES, strict=True))
        inputs = [(shape[0], PIXEL_PATCH_SIZE), *stages]
        inputs += len(level_sizes) * stages[:CROP_STAGE_COUNT]
        super().__init__(starmap(make_head, inputs), features.dtype)
        self.heads.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = features
        self.level_sizes = level_sizes
        self.register_buffer("mean", statistics.mean.view(-1, 1, 1))
        self.register_buffer("std", statistics.std.view(-1, 1, 1))

    def extract_features(self, x: Tensor, whole_maps: list[Tensor] | None = None) -> list[Tensor]:
        """``whole_maps`` are the extractor's outputs for the coarsest level, if they are known."""
        feature_maps = self._standardize(whole_maps or self.features(reduce_to_view(x)))
        if self.level_sizes:
            crops = [crop_randomly(_resize(x, size), CROP_SIZE) for size in self.level_sizes]
            with autocast_to(self.precision, x.device):
                maps = self.features.run_stages(torch.cat(crops), 2 * CROP_SIZE, CROP_STAGE_COUNT)
            levels = zip(*(h.chunk(len(crops)) for h in self._standardize(maps)), strict=True)
            feature_maps.extend(chain.from_iterable(levels))
        pixels = crop_randomly(x, PIXEL_CROP_SIZE)
        return [pixels.to(self.precision, memory_format=torch.channels_last), *feature_maps]

    def pool_features(self, features: Sequence[Tensor]) -> Tensor:
        """Return the embeddings (N, F) of the whole images, given ``extract_features``' result."""
        return pool_feature_maps(features[1 : 1 + len(self.features.channels)])

    def _standardize(self, feature_maps: list[Tensor]) -> list[Tensor]:
        channels = self.features.channels
        rows = zip(feature_maps, self.mean.split(channels), self.std.split(channels), strict=False)
        return [(h - mean) / std for h, mean, std in rows]


class _PatchConv2d(nn.Conv2d):
    """Pads its input to whole patches."""

    def forward(self, input: Tensor) -> Tensor:
        height, width = input.shape[2:]
        padding = (0, -width % self.stride[1], 0, -height % self.stride[0])
        return super().forward(functional.pad(input, padding) if any(padding) else input)


def pool_feature_maps(feature_maps: Sequence[Tensor]) -> Tensor:
    return torch.cat([h.float().mean((2, 3)) for h in feature_maps[FIRST_POOLED_MAP:]], 1)


def list_finer_level_sizes(image_size: Sequence[int]) -> list[tuple[int, ...]]:
    """Return the height and width of each level after the coarsest.

    >>> list_finer_level_sizes((28, 28)), list_finer_level_sizes((288, 128))
    ([], [(96, 64), (288, 128)])
    """
    if max(image_size) <= MAX_SINGLE_LEVEL_SIDE:
        return []
    count = math.ceil(math.log2(max(image_size) / VIEW_SIZE) / math.log2(MAX_LEVEL_RATIO))
    return [
        tuple(round(VIEW_SIZE * max(1, side / VIEW_SIZE) ** (level / count)) for side in image_size)
        for level in range(1, count + 1)
    ]


def reduce_to_view(x: Tensor) -> Tensor:
    """Return the coarsest level of the images ``x`` (N, C, H, W)."""
    return x if max(x.shape[2:]) <= MAX_SINGLE_LEVEL_SIDE else _resize(x, (VIEW_SIZE, VIEW_SIZE))


def _resize(x: Tensor, size: tuple[int, ...]) -> Tensor:
    if x.shape[2:] == size:
        return x
    return functional.interpolate(x, size, mode="bilinear", antialias=True)


def crop_randomly(x: Tensor, size: int) -> Tensor:
    """Crop each image of ``x`` (N, C, H, W) to at most ``size``, at its own offset."""
    for axis in (2, 3):
        if (length := x.shape[axis]) > size:
            starts = torch.randint(length - size + 1, (len(x), 1, 1, 1), device=x.device)
            indices = starts + torch.arange(size, device=x.device).view(-1, *[1] * (3 - axis))
            x = x.gather(axis, indices.expand(*x.shape[:axis], size, *x.shape[axis + 1 :]))
    return x
