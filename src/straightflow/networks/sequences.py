"""A convolutional network for sequences, such as signals and chunks of actions."""

import math
from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional

from straightflow.config.specs import is_time_first
from straightflow.networks.blocks import (
    GlobalMixer,
    ResidualBlock,
    TimeEmbedding,
    select_hidden_weights,
    zero_initialize,
)

DILATIONS = (1, 3, 9)


def get_sequence_layout(shape: Sequence[int]) -> tuple[int, int]:
    """Return the sequence length and the channel count of an example of ``shape``."""
    return (shape[0], math.prod(shape[1:])) if is_time_first(shape) else (shape[1], shape[0])


class SequenceNet(nn.Module):
    """x (N, in_channels, L) and t (N,) → (N, out_channels, L), zero at initialization.

    Dilated convolutions run over patches of time steps, on both sides of one MLP over the whole
    sequence, which also encodes position. ``cond`` is as for ``MLP``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        length: int,
        *,
        width: int = 64,
        depth: int = 2,
        patch: int = 1,
        knots: Sequence[float] = (),
        class_count: int = 0,
        condition_size: int = 0,
        has_end_time: bool = False,
    ) -> None:
        super().__init__()

        def make_block(dilation: int) -> ResidualBlock:
            dilated = nn.Conv1d(width, width, 3, padding=dilation, dilation=dilation, bias=False)
            return ResidualBlock(dilated, nn.Conv1d(width, width, 1, bias=False))

        self.patch = patch
        self.time = TimeEmbedding(knots, class_count, condition_size, has_end_time=has_end_time)
        self.stem = nn.Conv1d(in_channels, width, 3 * patch, patch, patch)
        self.encoder = nn.ModuleList(make_block(DILATIONS[i % 3]) for i in range(depth))
        self.mixer = GlobalMixer(width, math.ceil(length / patch))
        self.decoder = nn.ModuleList(make_block(DILATIONS[i % 3]) for i in reversed(range(depth)))
        self.head = zero_initialize(nn.Conv1d(width, out_channels * patch, 3, padding=1))

    def get_hidden_weights(self) -> list[Tensor]:
        return select_hidden_weights(self, self.stem, self.head)

    def forward(self, x: Tensor, t: Tensor, cond: Tensor | None = None) -> Tensor:
        embedding = self.time(t, cond)
        length = x.shape[2]
        h = self.stem(functional.pad(x, (0, -length % self.patch)))
        for block in self.encoder:
            h = block(h, embedding)
        h = h + self.mixer(h)
        for block in self.decoder:
            h = block(h, embedding)
        return self.head(h).unflatten(1, (-1, self.patch)).mT.flatten(2)[..., :length]
