"""The strongest baseline that we have measured: a one-step GAN on frozen VGG-16 features.

It follows Projected GAN (Sauer et al., 2021), with a DCGAN generator that is sized for minutes on a
CPU and images of up to 32 px. Its time budget covers training only.
"""

import copy
import time
from pathlib import Path

import tyro

from straightflow.cli.process import tune_process

BATCH_SIZE = 16
LATENT_SIZE = 64
WIDTHS = (256, 128, 64, 32)
MAX_SIDE = 32
OUTPUT_GAIN = 1.05
"""Lets tanh reach exact black and white."""


def main(images: Path, out: Path, count: int, minutes: float, /) -> None:
    """Train for ``minutes``, and write ``count`` samples to the .npy file ``out``."""
    tune_process()
    import numpy as np
    import torch
    from torch import nn
    from torch.nn.functional import softplus

    from straightflow.config.optimizer import OptimizerConfig
    from straightflow.models.codecs import PixelCodec
    from straightflow.networks.critics import build_critic, load_critic_features
    from straightflow.training.optimizers import Optimizer

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    codec = PixelCodec()
    data = codec.preprocess(np.load(images)).to(device)
    height, width, channel_count = data.shape[1:]
    if max(height, width) > MAX_SIDE:
        raise SystemExit(f"The GAN generates at most {MAX_SIDE} px, not {height}×{width}.")

    generator = nn.Sequential(nn.Linear(LATENT_SIZE, 16 * WIDTHS[0]), nn.Unflatten(1, (-1, 4, 4)))
    for size in WIDTHS:
        is_last = size == WIDTHS[-1]
        conv = (
            nn.Conv2d(size, channel_count, 3, padding=1)
            if is_last
            else nn.ConvTranspose2d(size, size // 2, 4, stride=2, padding=1)
        )
        generator.extend([nn.BatchNorm2d(size), nn.ReLU(), conv])
    generator.to(device, memory_format=torch.channels_last)
    average = copy.deepcopy(generator).requires_grad_(False)
    features = load_critic_features("small", "auto", torch.float32)
    critic = build_critic("small", (channel_count, height, width), features).to(device)
    generator_optimizer = Optimizer(generator, OptimizerConfig(1e-3, betas=(0.0, 0.99)))
    critic_optimizer = Optimizer(critic, OptimizerConfig(2e-3, betas=(0.0, 0.99)))

    def generate(network: nn.Module, row_count: int) -> torch.Tensor:
        x = network(torch.randn(row_count, LATENT_SIZE, device=device))[..., :height, :width]
        return (OUTPUT_GAIN * x.tanh()).clamp(-1, 1)

    def compute_loss(feature_maps: list[torch.Tensor], sign: int) -> torch.Tensor:
        return sum(softplus(sign * logits).mean() for logits in critic(feature_maps))

    start_time, step = time.monotonic(), 0
    while (progress := (time.monotonic() - start_time) / (60 * minutes)) < 1:
        step += 1
        fake = critic.extract_features(generate(generator, BATCH_SIZE))
        generator_optimizer.minimize(compute_loss(fake, -1), min(1.0, 2 * (1 - progress)))
        real = critic.extract_features(codec.encode(data[torch.randint(len(data), (BATCH_SIZE,))]))
        critic_optimizer.minimize(
            compute_loss(real, -1) + compute_loss([h.detach() for h in fake], 1)
        )
        for averaged, live in zip(average.parameters(), generator.parameters(), strict=True):
            averaged.lerp_(live.detach(), max(0.01, 9 / (10 + step)))
    # The averaged weights have no running statistics, so sampling uses those of a large batch.
    x = torch.cat([generate(average, 250) for _ in range(0, count, 250)])
    np.save(out, codec.decode(x[:count]).cpu().numpy())


if __name__ == "__main__":
    tyro.cli(main)
