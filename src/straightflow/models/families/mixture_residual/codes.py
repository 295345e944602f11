"""A prior over latent codes, which summarize what an image shows.

A real image's code is the leading principal components of its embedding under a pretrained
network. Conditioned on it, a small network need not learn the variety of the data from pixels.
A sample's code is drawn from a Gaussian mixture, so sampling needs no pretrained network.
"""

from typing import Self

import torch
from torch import Tensor, nn

from straightflow.mixture import MEMBERS_PER_DIRECTION, MIN_VARIANCE, Mixture
from straightflow.networks.critics.feature_bank import FeatureBank

EXAMPLES_PER_DIMENSION = 64
"""Bounds each image's leverage on the stored matrices, as ``MEMBERS_PER_DIRECTION`` does."""
SMALL_CODE_SIZE = 12
"""A code may have this many dimensions at ``MEMBERS_PER_DIRECTION`` images each."""
MAX_DECODER_EFFECT = 0.15
"""The part of ``MAX_MEMBERSHIP_EFFECT`` that the decoder may take from the mixture."""
CALIBRATION_SAMPLE_COUNT = 8192
BATCH_VALUES = 2**24


def count_max_code_dimensions(example_count: int) -> int:
    """
    >>> [count_max_code_dimensions(count) for count in (100, 300, 700, 3000)]
    [4, 12, 12, 46]
    """
    small_size = min(SMALL_CODE_SIZE, example_count // MEMBERS_PER_DIRECTION)
    return max(small_size, example_count // EXAMPLES_PER_DIMENSION)


class CodePrior(nn.Module):
    """An image is code·decoder, plus a residual that another mixture models.

    Before it is fitted, every code is zero.

    Attributes:
        embedding_mean: (F,).
        encoder: Maps a centered embedding to its code, (F, code_size).
        decoder: The least-squares map from a code to its centered image, (code_size, D).
        gains: Correct the variance of each dimension of the mixture's samples, (code_size,).
    """

    embedding_mean: Tensor
    encoder: Tensor
    decoder: Tensor
    gains: Tensor

    def __init__(self, mixture: Mixture, embedding_size: int, dimension_count: int) -> None:
        super().__init__()
        code_size = mixture.means.shape[1]
        self.mixture = mixture
        self.register_buffer("embedding_mean", torch.zeros(embedding_size))
        self.register_buffer("encoder", torch.zeros(embedding_size, code_size))
        self.register_buffer("decoder", torch.zeros(code_size, dimension_count))
        self.register_buffer("gains", torch.zeros(code_size))

    @torch.no_grad()
    def fit(self, bank: FeatureBank, previous: Self | None) -> None:
        """Fit to the bank's distinct images, which need not fit in memory together.

        Args:
            previous: That of the initial model, whose codes keep their meaning.
        """
        count = bank.distinct_count
        used_size = min(len(self.gains), count_max_code_dimensions(count))
        self.embedding_mean.copy_(bank.embeddings.mean(0))
        if previous is not None and previous.encoder.any():
            self.encoder[:, :used_size] = previous.encoder[:, :used_size]
        else:
            _, variances, directions = bank.components
            stds = variances[:used_size].clamp(min=1e-6).sqrt()
            # Half-whitening keeps the leading components dominant, at a mean variance of 1.
            directions = directions[:, :used_size] * (stds * stds.mean()).rsqrt()
            self.encoder[:, :used_size] = directions / bank.get_embedding_statistics().std[:, None]
        codes = self.encode(bank.embeddings[:count])
        self._fit_decoder(bank, codes - codes.mean(0))
        self.fit_mixture(bank)

    def _fit_decoder(self, bank: FeatureBank, codes: Tensor) -> None:
        """Regress the images on as many leading dimensions of ``codes`` as keeps members hidden.

        Each dimension lowers a member's log residual by about 2/N. That stands out in homogeneous
        data, whose residuals otherwise differ little.
        """
        covariance = torch.zeros_like(self.decoder)
        batches = torch.arange(len(codes)).split(max(2, BATCH_VALUES // self.decoder.shape[1]))
        for indices in reversed(batches):  # The first batch is full, and is needed again.
            x = bank.read_images(indices).flatten(1)
            covariance.addmm_(codes[indices].T, x)
        gram = codes.T @ codes + 1e-3 * len(codes) * torch.eye(codes.shape[1], device=codes.device)
        residuals = x - codes[indices] @ torch.linalg.solve(gram, covariance)
        squared_norms = (residuals - residuals.mean(0)).square().sum(1)
        deviation = float(squared_norms.clamp(min=MIN_VARIANCE).log().std(correction=0))
        used = slice(max(1, int(MAX_DECODER_EFFECT * deviation * len(codes) / 2)))
        self.decoder[used] = torch.linalg.solve(gram[used, used], covariance[used])

    @torch.no_grad()
    def fit_mixture(self, bank: FeatureBank) -> None:
        codes = self.encode(bank.embeddings[: bank.distinct_count])
        self.mixture.fit(codes, bank.read_labels(torch.arange(len(codes))))
        noise = torch.randn(CALIBRATION_SAMPLE_COUNT, len(self.gains), device=codes.device)
        self.gains.copy_(codes.std(0) / self.mixture.transport(noise, 1.0).std(0))

    def encode(self, embeddings: Tensor) -> Tensor:
        return (embeddings - self.embedding_mean) @ self.encoder

    def decode(self, codes: Tensor) -> Tensor:
        return codes @ self.decoder

    def transport(self, noise: Tensor, labels: Tensor | None) -> Tensor:
        """Map the noise of images (N, *shape) to codes (N, code_size).

        It uses differences of adjacent values. They are nearly orthogonal to the smooth principal
        directions by which the same noise determines the residual.
        """
        pairs = noise.flatten(1)[:, -2 * len(self.gains) :].unflatten(1, (-1, 2))
        return self.gains * self.mixture.transport(
            (pairs[..., 0] - pairs[..., 1]) / 2**0.5, 1.0, labels
        )
