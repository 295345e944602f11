"""A residual MLP for non-image data."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from straightflow.networks.blocks import (
    ResidualBlock,
    TimeEmbedding,
    normalize_channels,
    select_hidden_weights,
    zero_initialize,
)


class MLP(nn.Module):
    """x (N, input_size) and t (N,) → (N, output_size), which is zero at initialization.

    ``cond`` is (N, condition_size) if ``condition_size`` is positive, and otherwise None or
    class indices (N,).
    """

    def __init__(
        self,
        input_size: int,
        output_size: int,
        *,
        width: int = 128,
        depth: int = 3,
        knots: Sequence[float] = (),
        class_count: int = 0,
        condition_size: int = 0,
        has_end_time: bool = False,
    ) -> None:
        super().__init__()
        self.condition_size = condition_size
        self.time = TimeEmbedding(knots, class_count, condition_size, has_end_time=has_end_time)
        self.stem = nn.Linear(input_size + condition_size, width)
        self.blocks = nn.ModuleList(
            ResidualBlock(nn.Linear(width, width, bias=False), nn.Linear(width, width, bias=False))
            for _ in range(depth)
        )
        self.head = zero_initialize(nn.Linear(width, output_size))

    def get_hidden_weights(self) -> list[Tensor]:
        return select_hidden_weights(self, self.stem, self.head)

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        if self.condition_size and cond is not None:
            x = torch.cat([x, cond], 1)
        embedding = self.time(t, cond)
        h = self.stem(x)
        for block in self.blocks:
            h = block(h, embedding)
        # Normalization lets the output saturate, which sharpens the boundaries between modes.
        return self.head(normalize_channels(h))
