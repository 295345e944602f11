"""A critic that also sees an image beside the condition's images that are aligned with it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from straightflow.flows import Condition
from straightflow.networks.condition_encoder import align_images
from straightflow.networks.critics.base import Critic, build_spectral_norm_head

WIDTH = 64


class PairedCritic(Critic):
    """``inner``, and one more patch head on the channels of both.

    Args:
        channel_count: That of an example and the aligned images together.
        select_images: Returns the aligned images of a condition.
    """

    def __init__(
        self,
        inner: Critic,
        channel_count: int,
        select_images: Callable[[Condition], Sequence[Tensor]],
    ) -> None:
        layers = [nn.Conv2d(channel_count, WIDTH, 4, 2, 2), nn.Conv2d(WIDTH, WIDTH, 3, 2, 1)]
        super().__init__([build_spectral_norm_head(layers, nn.Conv2d(WIDTH, 1, 1), None)])
        self.inner = inner
        self.select_images = select_images
        self.mixes_examples = inner.mixes_examples
        self.clips_inputs = inner.clips_inputs

    def extract_features(self, x: Tensor) -> list[Tensor]:
        return [*self.inner.extract_features(x), x.clone()]

    def pool_features(self, features: Sequence[Tensor]) -> Tensor:
        return self.inner.pool_features(features[:-1])

    def forward(self, features: Sequence[Tensor], cond: Condition = None) -> list[Tensor]:
        *inner_features, x = features
        pair = torch.cat([x, align_images(self.select_images(cond), x.shape[2:])], 1)
        pair = pair.contiguous(memory_format=torch.channels_last)
        return [*self.inner(inner_features, cond), *super().forward([pair])]
