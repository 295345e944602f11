"""DDPM++ and NCSN++ (Song et al., 2021), as Rectified Flow and both papers use them.

Parameters are registered in the order of the public checkpoints, which are read by position.
"""

import math
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.networks.blocks import LabelEmbedding, zero_initialize

WIDTH = 128
TIME_EMBEDDING_SIZE = 512

Resampling = Literal["down", "up"] | None


class ScoreNet(nn.Module):
    """NCSN++ differs in its Fourier time features, its FIR resampling and its two pyramids."""

    def __init__(self, is_ncsn: bool, channels: int, class_count: int = 0) -> None:
        super().__init__()
        self.is_ncsn = is_ncsn
        multipliers, blocks_per_level, attention_level = (
            ((1, 1, 2, 2, 2, 2, 2), 2, 4) if is_ncsn else ((1, 2, 2, 2), 4, 1)
        )
        self.fourier = (
            nn.Parameter(16 * torch.randn(WIDTH), requires_grad=False) if is_ncsn else None
        )
        features = 2 * WIDTH if is_ncsn else WIDTH
        self.time = nn.Sequential(
            nn.Linear(features, TIME_EMBEDDING_SIZE),
            nn.SiLU(),
            nn.Linear(TIME_EMBEDDING_SIZE, TIME_EMBEDDING_SIZE),
        )
        self.labels = LabelEmbedding(class_count, TIME_EMBEDDING_SIZE)
        self.stem = nn.Conv2d(channels, WIDTH, 3, padding=1)

        widths, last_level = (
            [WIDTH * multiplier for multiplier in multipliers],
            len(multipliers) - 1,
        )
        skips, self.encoder = [WIDTH], nn.ModuleList()
        for index, width in enumerate(widths):
            level = nn.ModuleDict({"blocks": (level_blocks := nn.ModuleList())})
            for _ in range(blocks_per_level):
                level_blocks.append(
                    _Block(skips[-1], width, has_attention=index == attention_level)
                )
                skips.append(width)
            if index < last_level:
                level["down"] = _Block(width, width, "down", is_ncsn)
                skips.append(width)
                if is_ncsn:
                    level["pyramid"] = nn.Conv2d(channels, width, 1)
            self.encoder.append(level)

        in_channels = widths[-1]
        self.middle = nn.ModuleList(
            _Block(in_channels, in_channels, has_attention=i == 0) for i in range(2)
        )
        self.decoder = nn.ModuleList()
        for index, width in reversed(list(enumerate(widths))):
            level = nn.ModuleDict({"blocks": (level_blocks := nn.ModuleList())})
            for block in range(blocks_per_level + 1):
                has_attention = index == attention_level and block == blocks_per_level
                level_blocks.append(
                    _Block(in_channels + skips.pop(), width, has_attention=has_attention)
                )
                in_channels = width
            if is_ncsn or index == 0:
                head = nn.Conv2d(width, channels, 3, padding=1)
                level["head"] = nn.Sequential(_make_group_norm(width), nn.SiLU(), head)
            if index > 0:
                level["up"] = _Block(width, width, "up", is_ncsn)
            self.decoder.append(level)
        self._initialize_weights()

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        time = functional.silu(self.labels(self.time(self._embed_time(t)), labels))
        skips = [self.stem(x)]
        for level in _list_levels(self.encoder):
            for block in level["blocks"].children():
                skips.append(block(skips[-1], time))
            if "down" in level:
                skips.append(level["down"](skips[-1], time))
            if "pyramid" in level:
                x = _resample(x, "down", use_fir=True)
                skips[-1] = skips[-1] + level["pyramid"](x)
        h, output = skips[-1], None
        for block in self.middle:
            h = block(h, time)
        for level in _list_levels(self.decoder):
            for block in level["blocks"].children():
                h = block(torch.cat([h, skips.pop()], 1), time)
            if "head" in level:
                coarse = 0 if output is None else _resample(output, "up", use_fir=True)
                output = level["head"](h) + coarse
            if "up" in level:
                h = level["up"](h, time)
        assert output is not None
        return output

    def _embed_time(self, t: Tensor) -> Tensor:
        if self.fourier is not None:
            phases = 2 * math.pi * self.fourier * t.log()[:, None]
        else:
            k = torch.arange(WIDTH // 2, device=t.device)
            phases = t[:, None] * torch.exp(-k * (math.log(10_000) / (WIDTH // 2 - 1)))
        return torch.cat([phases.sin(), phases.cos()], 1)

    def _initialize_weights(self) -> None:
        """Follow DDPM: Glorot-uniform weights, and zeros at the end of every branch."""
        for module in self.modules():
            if isinstance(module, nn.Conv2d | nn.Linear):
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.bias)  # type: ignore[arg-type]
        for module in self.modules():
            if isinstance(module, _Block):
                zero_initialize(module.second)
            elif isinstance(module, _Attention):
                zero_initialize(module.output)
                for layer in module.inputs:
                    nn.init.xavier_uniform_(layer.get_parameter("weight"), 0.1**0.5)
            elif isinstance(module, nn.ModuleDict) and "head" in module:
                zero_initialize(module["head"].get_submodule("2"))


class _Block(nn.Module):
    """BigGAN's residual block, and then attention if ``has_attention``."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        resampling: Resampling = None,
        use_fir: bool = False,
        has_attention: bool = False,
    ) -> None:
        super().__init__()
        self.resampling, self.use_fir = resampling, use_fir
        self.first_norm, self.first = (
            _make_group_norm(in_channels),
            nn.Conv2d(in_channels, out_channels, 3, padding=1),
        )
        self.time = nn.Linear(TIME_EMBEDDING_SIZE, out_channels)
        self.second_norm, self.second = (
            _make_group_norm(out_channels),
            nn.Conv2d(out_channels, out_channels, 3, padding=1),
        )
        needs_projection = in_channels != out_channels or resampling
        self.shortcut = (
            nn.Conv2d(in_channels, out_channels, 1) if needs_projection else nn.Identity()
        )
        self.attention = _Attention(out_channels) if has_attention else nn.Identity()

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        h = functional.silu(self.first_norm(x))
        x, h = (_resample(branch, self.resampling, self.use_fir) for branch in (x, h))
        h = self.first(h) + self.time(time)[..., None, None]
        h = self.second(functional.silu(self.second_norm(h)))
        return self.attention((self.shortcut(x) + h) * 0.5**0.5)


class _Attention(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = _make_group_norm(channels)
        self.inputs = nn.ModuleList(nn.Linear(channels, channels) for _ in "qkv")
        self.output = nn.Linear(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(2).mT[:, None]
        attended = functional.scaled_dot_product_attention(
            *(layer(tokens) for layer in self.inputs)
        )
        return (x + self.output(attended[:, 0]).mT.unflatten(2, x.shape[2:])) * 0.5**0.5


def _list_levels(levels: nn.ModuleList) -> list[nn.ModuleDict]:
    return list(levels)  # type: ignore[arg-type]


def _make_group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(min(channels // 4, 32), channels, eps=1e-6)


def _resample(x: Tensor, direction: Resampling, use_fir: bool) -> Tensor:
    if direction is None:
        return x
    if not use_fir:
        down = direction == "down"
        return functional.avg_pool2d(x, 2) if down else functional.interpolate(x, scale_factor=2)
    if direction == "up":
        # With zeros beyond the edges, the filter (1, 3, 3, 1) is bilinear interpolation.
        padded = functional.pad(x, (1, 1, 1, 1))
        return functional.interpolate(padded, scale_factor=2, mode="bilinear")[..., 2:-2, 2:-2]
    taps = torch.arange(4, device=x.device)
    taps = (2 * torch.minimum(taps, 3 - taps) + 1).to(x.dtype) / 8  # 1, 3, 3, 1
    kernel = torch.outer(taps, taps).expand(x.shape[1], 1, 4, 4)
    return functional.conv2d(x, kernel, stride=2, padding=1, groups=x.shape[1])
