"""A transformer on patches, for large images (after Peebles and Xie's DiT, 2023)."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.flows import Condition
from straightflow.networks.blocks import (
    TimeEmbedding,
    select_hidden_weights,
    zero_initialize,
)

HEAD_SIZE = 32
"""The approximate number of channels in each attention head."""


class Transformer(nn.Module):
    """x (N, in_channels, H, W) and t (N,) → (N, out_channels, H, W), zero at initialization.

    ``cond`` is as for ``TimeEmbedding``.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        image_size: Sequence[int],
        *,
        width: int = 128,
        depth: int = 4,
        patch: int = 4,
        knots: Sequence[float] = (),
        class_count: int = 0,
        condition_size: int = 0,
        code_size: int = 0,
        has_end_time: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        self.time = TimeEmbedding(
            knots, class_count, condition_size, code_size, has_end_time=has_end_time
        )
        self.stem = nn.Conv2d(in_channels, width, patch, patch)
        token_count = math.prod(math.ceil(side / patch) for side in image_size)
        self.position_embedding = nn.Embedding(token_count, width)
        nn.init.normal_(self.position_embedding.weight, std=0.3)
        self.blocks = nn.ModuleList(_TransformerBlock(width, self.time.size) for _ in range(depth))
        self.head = zero_initialize(nn.Linear(width, out_channels * patch**2))

    def get_hidden_weights(self) -> list[Tensor]:
        return select_hidden_weights(self, self.stem, self.position_embedding, self.head)

    def forward(self, x: Tensor, t: Tensor, cond: Condition = None) -> Tensor:
        image_height, image_width = x.shape[2:]
        embedding = self.time(t, cond)
        padding = (0, -image_width % self.patch, 0, -image_height % self.patch)
        patches = self.stem(functional.pad(x, padding))
        h = patches.flatten(2).mT + self.position_embedding.weight.to(patches.dtype)
        for block in self.blocks:
            h = block(h, embedding)
        output = self.head(h).mT.unflatten(2, patches.shape[2:])
        return functional.pixel_shuffle(output, self.patch)[..., :image_height, :image_width]


class _TransformerBlock(nn.Module):
    """Self-attention and an MLP on (N, L, width), each after an adaptive layer norm."""

    def __init__(self, width: int, embedding_size: int) -> None:
        super().__init__()
        self.head_count = max(h for h in range(1, max(1, width // HEAD_SIZE) + 1) if width % h == 0)
        self.modulation = zero_initialize(nn.Linear(embedding_size, 4 * width))
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.attention_output = nn.Linear(width, width, bias=False)
        self.mlp_input = nn.Linear(width, 3 * width, bias=False)
        self.mlp_output = nn.Linear(3 * width, width, bias=False)

    def forward(self, h: Tensor, embedding: Tensor) -> Tensor:
        def apply_adaptive_norm(h: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
            return torch.addcmul(shift, functional.layer_norm(h, h.shape[2:]), 1 + scale)

        modulation = self.modulation(embedding)[:, None].chunk(4, 2)
        heads = self.qkv(apply_adaptive_norm(h, *modulation[:2])).unflatten(
            2, (3, self.head_count, -1)
        )
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4))
        h = h + self.attention_output(attended.transpose(1, 2).flatten(2))
        return h + self.mlp_output(
            functional.gelu(self.mlp_input(apply_adaptive_norm(h, *modulation[2:])))
        )
