"""A small U-Net for images of any resolution."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.flows import Condition
from straightflow.networks.blocks import (
    GlobalMixer,
    ResidualBlock,
    TimeEmbedding,
    select_hidden_weights,
    zero_initialize,
)

MIN_WIDTH = 16


class UNet(nn.Module):
    """x (N, in_channels, H, W) and t (N,) → (N, out_channels, H, W), zero at initialization.

    It works on patches, so that no layer runs at full resolution, and one MLP over the whole
    coarsest level gives a global receptive field. The first of ``levels`` has ``width`` channels,
    and ``outer_levels`` finer and narrower ones precede it. ``cond`` is as for ``TimeEmbedding``.

    A code supplies context, so with one each block's second convolution is 1×1, and the MLP also
    receives it. Two levels then learn fastest as mostly a decoder: the stem is 1×1, and the fine
    level's encoder blocks move to the coarse level's decoder. Larger images need their encoder.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        image_size: Sequence[int],
        *,
        width: int = 48,
        depth: int = 1,
        patch: int = 2,
        levels: int = 2,
        outer_levels: int = 0,
        knots: Sequence[float] = (),
        class_count: int = 0,
        condition_size: int = 0,
        code_size: int = 0,
        has_end_time: bool = False,
    ) -> None:
        super().__init__()
        self.patch = patch
        stride = patch * 2 ** (outer_levels + levels - 1)
        image_height, image_width = image_size
        self.padding = (0, -image_width % stride, 0, -image_height % stride)
        widths = [max(MIN_WIDTH, width >> level) for level in range(outer_levels, 0, -1)]
        widths += [width * min(2**level, 4) for level in range(levels)]

        second_kernel_size = 1 if code_size else 3
        stem_size, encoder_depths, decoder_depths = 3, [depth] * len(widths), [depth] * len(widths)
        if code_size and len(widths) == 2:
            stem_size, encoder_depths, decoder_depths = 1, [0, depth], [depth, 2 * depth]

        def make_blocks(channels: int, block_count: int) -> nn.ModuleList:
            def make_conv(size: int) -> nn.Conv2d:
                return nn.Conv2d(channels, channels, size, padding=size // 2, bias=False)

            return nn.ModuleList(
                ResidualBlock(make_conv(3), make_conv(second_kernel_size), self.time.size)
                for _ in range(block_count)
            )

        self.time = TimeEmbedding(
            knots, class_count, condition_size, code_size, has_end_time=has_end_time
        )
        self.stem = nn.Conv2d(in_channels * patch**2, widths[0], stem_size, padding=stem_size // 2)
        self.encoder = nn.ModuleList(map(make_blocks, widths, encoder_depths))
        self.decoder = nn.ModuleList(map(make_blocks, widths, decoder_depths))
        transitions = list(pairwise(widths))
        self.down = nn.ModuleList(nn.Conv2d(fine, coarse, 2, 2) for fine, coarse in transitions)
        self.up = nn.ModuleList(nn.Conv2d(coarse, 4 * fine, 1) for fine, coarse in transitions)
        position_count = math.ceil(image_height / stride) * math.ceil(image_width / stride)
        self.mixer = GlobalMixer(widths[-1], position_count, self.time.size if code_size else 0)
        self.head = zero_initialize(nn.Conv2d(widths[0], out_channels * patch**2, 3, padding=1))

    def get_hidden_weights(self) -> list[Tensor]:
        return select_hidden_weights(self, self.stem, self.head)

    def forward(self, x: Tensor, t: Tensor, cond: Condition = None) -> Tensor:
        image_height, image_width = x.shape[2:]
        embedding = self.time(t, cond)
        x = functional.pad(x, self.padding) if any(self.padding) else x
        patches = functional.pixel_unshuffle(x, self.patch)
        h = self.stem(patches.contiguous(memory_format=torch.channels_last))
        h = self._run_level(0, h, embedding)
        return functional.pixel_shuffle(self.head(h), self.patch)[..., :image_height, :image_width]

    def _run_level(self, level: int, h: Tensor, embedding: Tensor) -> Tensor:
        for block in self.encoder[level].children():
            h = block(h, embedding)
        if level == len(self.down):
            h = h + self.mixer(h, embedding)
        else:
            coarse = self._run_level(level + 1, self.down[level](h), embedding)
            h = h + functional.pixel_shuffle(self.up[level](coarse), 2)
        for block in self.decoder[level].children():
            h = block(h, embedding)
        return h
