"""Matching the mean and covariance of generated embeddings to those of real ones."""

import torch
from torch import Tensor, nn

VARIANCE_FLOOR = 0.02
"""The fraction of the mean eigenvalue that is added to each."""
NORM_UPDATE_RATE = 0.05


class MomentMatching(nn.Module):
    """The Fréchet distance to second order, between half-whitened embeddings.

    In the eigenbasis of the real covariance, with eigenvalues λ and g = λ^(−½), let m be the
    generated mean and δ the generated covariance less the real one. The distance is

        Σ_i g_i·m_i² + ½·Σ_ij Q_ij·δ_ij,   with Q_ij = δ_ij·g_i·g_j / (g_i·λ_i + g_j·λ_j),

    and its gradient at a sample z is proportional to g·m + Q·(z − m). A batch is far too small to
    estimate m and δ, so they are moving averages. No step needs a matrix decomposition. Where a
    generated variance exceeds the real one, Q is damped so that its diagonal is that of the exact
    distance, which grows only linearly.

    Args:
        mean: That of the real embeddings, (F,).
        variances: λ, (F,).
        directions: The eigenvectors as columns, (F, F).
        horizon: The number of recent samples that the moving averages span.
    """

    real_mean: Tensor
    variances: Tensor
    directions: Tensor
    gains: Tensor
    pair_gains: Tensor
    mean: Tensor
    covariance_error: Tensor
    sample_count: Tensor
    gradient_norms: Tensor

    def __init__(self, mean: Tensor, variances: Tensor, directions: Tensor, horizon: float) -> None:
        super().__init__()
        self.horizon = horizon
        floored = variances + VARIANCE_FLOOR * variances.mean() + 1e-12
        gains, stds = floored.rsqrt(), floored.sqrt()
        buffers = {
            "real_mean": mean,
            "variances": variances,
            "directions": directions,
            "gains": gains,
            "pair_gains": gains[:, None] * gains / (stds[:, None] + stds),
            "mean": torch.zeros_like(mean),
            "covariance_error": torch.zeros_like(directions),
            "sample_count": mean.new_zeros(()),
            "gradient_norms": mean.new_zeros(2),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.clone(memory_format=torch.contiguous_format))

    def forward(self, embeddings: Tensor, gradient_norm: Tensor) -> Tensor:
        """Return the distance, with a gradient at ``embeddings`` (N, F) of about that norm."""
        with torch.no_grad():
            # A non-finite step is skipped, and must leave the averages finite.
            z = ((embeddings - self.real_mean) @ self.directions).nan_to_num(0, 0, 0)
            self.sample_count += len(z)
            rate = (len(z) / self.sample_count.clamp(max=self.horizon)).clamp(max=1)
            centered = z - self.mean.lerp_(z.mean(0), rate)
            # δ omits this batch, which would otherwise pull each sample toward the mean.
            ratios = (1 + self.covariance_error.diagonal().relu() * self.gains**2).sqrt()
            damping = (2 / (ratios * (1 + ratios))).sqrt()
            q = self.covariance_error * self.pair_gains * damping[:, None] * damping
            distance = self.gains @ self.mean.square() + (q * self.covariance_error).sum() / 2
            gradient = (self.gains * self.mean + centered @ q) @ self.directions.T
            batch_error = centered.T @ centered / len(z) - self.variances.diag()
            self.covariance_error.lerp_(batch_error, rate)
            norms = torch.stack([gradient_norm, gradient.norm()]).nan_to_num(0, 0, 0)
            target_norm, own_norm = self.gradient_norms.lerp_(norms, NORM_UPDATE_RATE)
            gradient *= target_norm / (own_norm + 1e-20)
        return distance + (gradient * (embeddings - embeddings.detach())).sum()
