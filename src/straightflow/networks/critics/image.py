"""A convolutional critic for images and latents."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.networks.blocks import normalize_channels
from straightflow.networks.critics.base import (
    Critic,
    build_condition_embedding,
    build_spectral_norm_head,
)
from straightflow.networks.features import FeatureExtractor


class ImageCritic(Critic):
    """Patch heads on the pixels (N, channels, H, W) and on channel-normalized frozen features.

    With ``features=None``, a deeper head on the pixels replaces the feature heads.
    """

    clips_inputs = True

    def __init__(
        self,
        channels: int,
        features: FeatureExtractor | None = None,
        width: int = 64,
        precision: torch.dtype = torch.float32,
        class_count: int = 0,
        condition_size: int = 0,
    ) -> None:
        def make_downsample(in_channels: int, out_channels: int = width) -> nn.Module:
            return _StridedConv2d(in_channels, out_channels, 3, 2, 1)

        def make_stem() -> nn.Module:
            return _StridedConv2d(channels, width, 4, 2, 2)

        def make_head(trunk: list[nn.Module]) -> nn.Module:
            last = nn.Conv2d(width, 1, 1)
            embedding = build_condition_embedding(width, class_count, condition_size)
            return build_spectral_norm_head(trunk, last, embedding)

        trunks = [[make_stem(), make_downsample(width)]]
        if features is None:
            trunks.append(
                [
                    make_stem(),
                    make_downsample(width),
                    make_downsample(width, 2 * width),
                    make_downsample(2 * width),
                ]
            )
        else:
            for in_channels in features.channels:
                trunks.append([nn.Conv2d(in_channels, width, 1), make_downsample(width)])
        super().__init__(map(make_head, trunks), precision)
        self.heads.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.features = features

    def extract_features(self, x: Tensor) -> list[Tensor]:
        pixels = x.to(self.precision, memory_format=torch.channels_last)
        if self.features is None:
            return [pixels, pixels]
        return [pixels, *map(normalize_channels, self.features(x))]


class _StridedConv2d(nn.Conv2d):
    """Pads inputs of width 1, where the CPU's bfloat16 weight gradient reads out of bounds."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(functional.pad(input, (0, 1)) if input.shape[3] == 1 else input)
