"""The search for samples that repeat the training data (after Yoon et al., 2023)."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from straightflow.data.memmap import CHUNK_VALUES, release_pages
from straightflow.metrics.distances import select_subset

NEIGHBOR_COUNT = 10
MAX_DISTANCE_RATIO = 1 / 3
FALSE_POSITIVE_RATE = 0.01
THUMBNAIL_SIZE = 32
MAX_CHUNK_ROWS = 4096

Embed = Callable[[np.ndarray], Tensor]
"""Examples → the (N, D) coordinates in which they are compared."""


class CopySearchResult(NamedTuple):
    """One value (N,) for each sample.

    Attributes:
        nearest_indices: The index of the nearest training example.
        distance_ratios: The distance to that example, divided by the distance to the tenth nearest.
        is_copy: Whether the ratio is below the threshold.
    """

    nearest_indices: Tensor
    distance_ratios: Tensor
    is_copy: Tensor


def make_thumbnails(images: np.ndarray) -> Tensor:
    """Map uint8 ``images`` (N, H, W, C) to flat thumbnails (N, D) in [−1, 1]."""
    x = torch.tensor(images).permute(0, 3, 1, 2) / 127.5 - 1
    return downsample_images(x, THUMBNAIL_SIZE).flatten(1)


def downsample_images(x: Tensor, max_size: int) -> Tensor:
    """Average-pool ``x`` (N, C, H, W) to a height and width of at most ``max_size``."""
    height, width = x.shape[2:]
    if max(height, width) <= max_size:
        return x
    return functional.adaptive_avg_pool2d(x, (min(max_size, height), min(max_size, width)))


def choose_chunk_size(data: np.ndarray) -> int:
    """Return how many examples of ``data`` a search embeds at once."""
    return max(1, min(MAX_CHUNK_ROWS, CHUNK_VALUES // data[0].size))


def find_copies(
    samples: Tensor, data: np.ndarray, embed: Embed, calibrated: bool
) -> CopySearchResult:
    """Flag the ``samples`` (N, D) whose distance ratio is below ``MAX_DISTANCE_RATIO``.

    In few dimensions, such ratios occur by chance. A ``calibrated`` search therefore lowers the
    threshold to the ``FALSE_POSITIVE_RATE`` quantile of the ratios within ``data``.
    """

    def iterate_points() -> Iterator[Tensor]:
        chunk_size = choose_chunk_size(data)
        for start in range(0, len(data), chunk_size):
            yield embed(data[start : start + chunk_size])
            release_pages(data)

    ratios, nearest_indices = compute_distance_ratios(samples, iterate_points())
    threshold = MAX_DISTANCE_RATIO
    if calibrated and len(data) > NEIGHBOR_COUNT:
        rows = np.arange(len(data))[select_subset(len(data), 2000)]
        queries = embed(data[rows]).to(samples)
        own_indices = torch.as_tensor(rows, device=samples.device)
        threshold = calibrate_threshold(
            compute_distance_ratios(queries, iterate_points(), own_indices)[0]
        )
    return CopySearchResult(nearest_indices, ratios, ratios < threshold)


def calibrate_threshold(null_ratios: Tensor) -> float:
    """Return a threshold below which few of the ratios of distinct real examples lie."""
    null_ratios = null_ratios[null_ratios > 0]
    quantile = float(null_ratios.quantile(FALSE_POSITIVE_RATE)) if len(null_ratios) else 0.0
    return min(MAX_DISTANCE_RATIO, quantile)


def compute_distance_ratios(
    queries: Tensor, chunks: Iterable[Tensor], excluded_indices: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the distance ratio (N,) of each of ``queries`` (N, D), and its nearest point's index.

    Args:
        chunks: The points to search, each (M, D).
        excluded_indices: For each query, a point to ignore, such as the query itself.
    """
    distances = queries.new_empty(len(queries), 0)
    indices = distances.long()
    # In few dimensions, neighbor distances are below the rounding error of a matrix product.
    mode = "donot_use_mm_for_euclid_dist" if queries.shape[1] <= 16 else "use_mm_for_euclid_dist"
    start = 0
    for chunk in chunks:
        candidates = torch.cdist(queries, chunk.to(queries), compute_mode=mode)
        candidates, rows = candidates.topk(min(NEIGHBOR_COUNT + 1, len(chunk)), largest=False)
        if excluded_indices is not None:
            candidates[start + rows == excluded_indices[:, None]] = torch.inf
        distances = torch.cat([distances, candidates], 1)
        indices = torch.cat([indices, start + rows], 1)
        distances, columns = distances.topk(min(NEIGHBOR_COUNT, distances.shape[1]), largest=False)
        indices = indices.gather(1, columns)
        start += len(chunk)
    farthest = distances.nan_to_num(posinf=0).amax(1)
    return (distances[:, 0] / farthest).nan_to_num(1.0), indices[:, 0]
