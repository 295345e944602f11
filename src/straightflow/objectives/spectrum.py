"""A penalty on periodic artifacts, such as checkerboards."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

MAX_POWER_RATIO = 2.5
POWER_FLOOR = 1e-4
"""The power of white noise of about one 8-bit level, which is invisible."""
HORIZON = 128
"""The number of recent samples that the moving average spans."""
SATURATION = 50
"""Above this total excess the penalty grows only logarithmically, so that an excess at the many
frequencies of a large image cannot outweigh the GAN loss."""


class SpectrumPenalty(nn.Module):
    """Penalizes the frequencies at which samples have far more power than real images.

    A network that upsamples can emit a checkerboard at no cost under a critic that resizes its
    input. With P the moving average of the samples' power and R the real power, the excess is

        S = Σ_f max(0, log(P_f / (MAX_POWER_RATIO · R_f))),

    and the penalty is log(1 + S / SATURATION). It has no gradient where the spectra agree. Missing
    power is not penalized, as noise would supply it.

    Args:
        real_batches: Real images (N, C, H, W) in [−1, 1].
    """

    max_power: Tensor
    power: Tensor

    def __init__(self, real_batches: Iterable[Tensor]) -> None:
        super().__init__()
        sums, counts = zip(*((_sum_power(x), len(x)) for x in real_batches), strict=True)
        real_power = torch.stack(sums).sum(0) / sum(counts)
        self.register_buffer("max_power", MAX_POWER_RATIO * (real_power + POWER_FLOOR))
        self.register_buffer("power", real_power)

    def forward(self, x: Tensor) -> Tensor:
        """Return the penalty, with the gradient that it would have if ``x`` were the average."""
        power = _sum_power(x) / len(x)
        with torch.no_grad():
            # A non-finite step is skipped, and must leave the average finite.
            self.power.lerp_(power.nan_to_num(0, 0, 0), min(1.0, len(x) / HORIZON))
        average = self.power + (power - power.detach())
        excess = (average / self.max_power).clamp(min=1).log().sum()
        return (excess / SATURATION).log1p()


def _sum_power(x: Tensor) -> Tensor:
    """(N, C, H, W) → (H, W // 2 + 1), summed over images and averaged over channels."""
    spectrum = torch.view_as_real(torch.fft.rfft2(x.float(), norm="ortho"))
    return spectrum.square().sum((0, 1, 4)) / x.shape[1]
