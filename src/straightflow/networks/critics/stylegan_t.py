"""StyleGAN-T's discriminator (Sauer et al., 2023): five heads on a frozen DINO ViT-S/16."""

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from straightflow.networks.critics.augmentation import augment_images
from straightflow.networks.critics.base import Critic, ProjectionHead, build_condition_embedding
from straightflow.networks.features import FeatureExtractor

NORM_GROUP_SIZE = 8
PROJECTION_WIDTH = 64


class StyleGANT(Critic):
    """Gives a logit for each token of each feature map. Its inputs are always augmented."""

    mixes_examples = True

    def __init__(
        self, features: FeatureExtractor, class_count: int = 0, condition_size: int = 0
    ) -> None:
        heads = (_build_head(width, class_count, condition_size) for width in features.channels)
        super().__init__(heads, features.dtype)
        self.features = features

    def extract_features(self, x: Tensor) -> list[Tensor]:
        return [feature_map.flatten(2) for feature_map in self.features(augment_images(x))]


def _build_head(width: int, class_count: int, condition_size: int) -> ProjectionHead:
    embedding = build_condition_embedding(PROJECTION_WIDTH, class_count, condition_size)
    trunk = nn.Sequential(_ConvBlock(width, 1), _Residual(_ConvBlock(width, 9)))
    if embedding is not None:
        trunk.append(spectral_norm(nn.Conv1d(width, PROJECTION_WIDTH, 1)))
        width = PROJECTION_WIDTH
    return ProjectionHead(trunk, spectral_norm(nn.Conv1d(width, 1, 1)), embedding)


class _ConvBlock(nn.Module):
    """A convolution over tokens, batch norm within groups of 8 examples, and a leaky ReLU."""

    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.conv = spectral_norm(
            nn.Conv1d(width, width, kernel_size, padding=kernel_size // 2, padding_mode="circular")
        )
        self.norm = nn.BatchNorm1d(width, track_running_stats=False)

    def forward(self, h: Tensor) -> Tensor:
        groups = self.conv(h).tensor_split(-(-len(h) // NORM_GROUP_SIZE))
        return functional.leaky_relu(torch.cat([self.norm(group) for group in groups]), 0.2)


class _Residual(nn.Module):
    def __init__(self, branch: nn.Module) -> None:
        super().__init__()
        self.branch = branch

    def forward(self, h: Tensor) -> Tensor:
        return (h + self.branch(h)) * 0.5**0.5
