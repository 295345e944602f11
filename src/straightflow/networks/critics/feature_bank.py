"""The embeddings of real images under a critic's frozen network, computed once."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from straightflow.networks.critics.pyramid import (
    ChannelStatistics,
    pool_feature_maps,
    reduce_to_view,
)
from straightflow.networks.features import FeatureExtractor

CPU_BATCH_SIZE = 32
GPU_BATCH_SIZE = 256
STATISTICS_BATCH_COUNT = 16
MIN_RELATIVE_STD = 1e-2
"""Of the mean over channels. It bounds the gain of a channel that the data never activates."""


class PrincipalComponents(NamedTuple):
    """The mean (F,), and the covariance's eigenvalues (F,) and eigenvectors, largest first."""

    mean: Tensor
    variances: Tensor
    directions: Tensor


class FeatureBank:
    """Every property is computed on first use.

    Args:
        read_images: Indices below ``count`` → images (N, C, H, W) on ``device``.
        read_labels: Those indices → their class labels on ``device``, or None.
        distinct_count: The leading entries that are distinct images. Any others mirror those.
        cache_bytes: The memory for keeping the feature maps of the leading entries.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        read_images: Callable[[Tensor], Tensor],
        read_labels: Callable[[Tensor], Tensor | None],
        count: int,
        distinct_count: int,
        device: torch.device,
        cache_bytes: int = 0,
    ) -> None:
        self.extractor = extractor
        self.read_images = read_images
        self.read_labels = read_labels
        self.count = count
        self.distinct_count = distinct_count
        self.device = device
        self.cache_bytes = cache_bytes
        self.batches = torch.arange(count).split(
            GPU_BATCH_SIZE if device.type == "cuda" else CPU_BATCH_SIZE
        )
        self.statistics_batches = self.batches[:STATISTICS_BATCH_COUNT]
        self._cached_maps: dict[int, tuple[Tensor, ...]] = {}

    def read(self, indices: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.read_images(indices), self.read_labels(indices)

    @cached_property
    def statistics(self) -> ChannelStatistics:
        batches = map(self.read_feature_maps, self.statistics_batches)
        moments = [
            torch.std_mean(torch.cat(maps).float(), (0, 2, 3), correction=0)
            for maps in zip(*batches, strict=True)
        ]
        stds = [std.clamp(min=MIN_RELATIVE_STD * float(std.mean()) + 1e-6) for std, _ in moments]
        return ChannelStatistics(torch.cat([mean for _, mean in moments]), torch.cat(stds))

    @cached_property
    def embeddings(self) -> Tensor:
        """The pooled feature maps (count, F), before standardization."""
        return torch.cat([*map(pool_feature_maps, map(self.read_feature_maps, self.batches))])

    @cached_property
    def components(self) -> PrincipalComponents:
        """Those of the embeddings, as ``PyramidCritic.pool_features`` standardizes them."""
        mean, std = self.get_embedding_statistics()
        standardized = (self.embeddings - mean) / std
        covariance = standardized.T.cov(correction=0).cpu().double()
        variances, directions = (x.flip(-1).float() for x in torch.linalg.eigh(covariance))
        return PrincipalComponents(
            standardized.mean(0), variances.clamp(min=0).to(self.device), directions.to(self.device)
        )

    def get_embedding_statistics(self) -> ChannelStatistics:
        """Return the part of ``statistics`` that belongs to the pooled channels."""
        channels = slice(-self.embeddings.shape[1], None)
        return ChannelStatistics(self.statistics.mean[channels], self.statistics.std[channels])

    @torch.no_grad()
    def read_feature_maps(self, indices: Tensor) -> list[Tensor]:
        """Return those of the whole images, rounded to float16 whether cached or not."""
        keys = indices.tolist()
        entries = {key: self._cached_maps[key] for key in keys if key in self._cached_maps}
        if missing := [key for key in keys if key not in entries]:
            feature_maps = self.extractor(reduce_to_view(self.read_images(torch.tensor(missing))))
            rounded = [h.movedim(1, -1).half() for h in feature_maps]
            if not self.cache_bytes:
                return [h.movedim(-1, 1) for h in rounded]
            new_entries = dict(zip(missing, zip(*rounded, strict=True), strict=True))
            if max(missing) < self.cache_bytes // sum(h[0].nbytes for h in rounded):
                self._cached_maps |= new_entries
            entries |= new_entries
        rows = zip(*(entries[key] for key in keys), strict=True)
        return [torch.stack(maps).movedim(-1, 1) for maps in rows]
