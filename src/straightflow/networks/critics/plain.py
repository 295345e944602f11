"""A critic for non-image data."""

from torch import Tensor, nn

from straightflow.networks.critics.base import (
    Critic,
    build_condition_embedding,
    build_spectral_norm_head,
)


class PlainCritic(Critic):
    """An MLP on examples flattened to (N, input_size)."""

    def __init__(
        self, input_size: int, width: int = 128, class_count: int = 0, condition_size: int = 0
    ) -> None:
        layers = [nn.Linear(input_size, width), nn.Linear(width, width)]
        last = nn.Linear(width, 1)
        embedding = build_condition_embedding(width, class_count, condition_size)
        super().__init__([build_spectral_norm_head(layers, last, embedding)])

    def extract_features(self, x: Tensor) -> list[Tensor]:
        return [x.reshape(len(x), -1)]
