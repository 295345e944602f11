"""A validation metric that is cheap to compute and needs no pretrained weights."""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from straightflow.metrics.copies import downsample_images
from straightflow.metrics.distances import compute_frechet_distance

CHANNELS = (16, 32, 32)
MAX_IMAGE_SIZE = 64
PROJECTION_COUNT = 32


class RandomFeatureDistance:
    """The Fréchet distance to ``real`` (N, *shape), for each feature, under random features.

    Features are scaled to unit variance over ``real``. A collapsed feature adds at most 1 to that
    distance, so the mean squared logarithm of the ratio of standard deviations is added. Values
    are comparable only for the same data and sample count.
    """

    def __init__(self, real: Tensor, is_image: bool) -> None:
        generator = torch.Generator().manual_seed(0)
        self.is_image = is_image

        def draw_weights(*shape: int) -> Tensor:
            weights = torch.randn(shape, generator=generator) * math.prod(shape[1:]) ** -0.5
            return weights.to(real.device)

        if is_image:
            layers = pairwise((real.shape[1], *CHANNELS))
            self.weights = [draw_weights(outputs, inputs, 3, 3) for inputs, outputs in layers]
            # Zero-mean filters respond to edges and noise instead of brightness.
            self.weights[0][4:] -= self.weights[0][4:].mean((2, 3), True)
        else:
            self.weights = [
                draw_weights(PROJECTION_COUNT, real[0].numel()),
                draw_weights(PROJECTION_COUNT, 1)[:, 0],
            ]
        features = self._extract_features(real)
        self.mean = features.mean(0)
        self.std = features.std(0)
        self.std += 0.01 * self.std.mean() + 1e-6
        self.real = (features - self.mean) / self.std

    def __call__(self, x: Tensor) -> float:
        features = (self._extract_features(x) - self.mean) / self.std
        if not features.isfinite().all():
            return math.inf
        std_ratios = (features.std(0) + 0.02) / (self.real.std(0) + 0.02)
        distance = compute_frechet_distance(features.cpu(), self.real.cpu()) / features.shape[1]
        return distance + float(std_ratios.log().square().mean())

    def _extract_features(self, x: Tensor) -> Tensor:
        if not self.is_image:
            projections = functional.linear(x.reshape(len(x), -1), *self.weights)
            # Sinusoids of several frequencies detect samples that lie between the modes.
            scales = 2.0 ** (torch.arange(PROJECTION_COUNT, device=x.device) % 4)
            return torch.cat([projections[:, :8], (scales * projections).sin()], 1)
        h = downsample_images(x.clamp(-1, 1), MAX_IMAGE_SIZE)
        features = [
            downsample_images(h, 4).mean(1).flatten(1)
        ]  # Coarse layout first, then texture.
        for weights in self.weights:
            h = functional.conv2d(h, weights, padding=1).abs()
            features.append((h + 1e-4).sqrt().mean((2, 3)))
            h = functional.avg_pool2d(h, 2, ceil_mode=True)
        return torch.cat(features, 1)
