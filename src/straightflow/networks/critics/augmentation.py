"""Differentiable augmentation of a critic's inputs.

Real and generated images are augmented alike, so the generator's optimum is still the data.
"""

import torch
from torch import Tensor

from straightflow.flows import broadcast_like


def augment_images(x: Tensor) -> Tensor:
    """DiffAugment (Zhao et al., 2020) on (N, C, H, W): color, a shift up to 1/8, and a cutout."""
    count, _, height, width = x.shape
    device = x.device
    brightness, saturation, contrast = (
        broadcast_like(u, x) for u in torch.rand(3, count, device=device)
    )
    x = x + brightness - 0.5
    x = torch.lerp(x.mean(1, True), x, 2 * saturation)
    x = torch.lerp(x.mean((1, 2, 3), True), x, contrast + 0.5)
    cutout_mask = x.new_ones((), dtype=torch.bool)
    for axis, size in ((2, height), (3, width)):
        indices = torch.arange(size, device=device).view(-1, *[1] * (3 - axis))
        max_shift = int(size / 8 + 0.5)
        sources = indices + torch.randint(
            -max_shift, max_shift + 1, (count, 1, 1, 1), device=device
        )
        is_in_bounds = (sources >= 0) & (sources < size)
        x = x.gather(axis, sources.clamp(0, size - 1).expand_as(x)) * is_in_bounds
        cutout_size = int(0.2 * size + 0.5)
        start = torch.randint(size, (count, 1, 1, 1), device=device) - cutout_size // 2
        cutout_mask = cutout_mask & (indices >= start) & (indices < start + cutout_size)
    return x * ~cutout_mask
