"""Metrics on two sets of features, each (N, D), with memory use linear in N."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

CHUNK_SIZE = 1000
NEIGHBOR_COUNT = 3


def compute_frechet_distance(a: Tensor, b: Tensor) -> float:
    """‖μa − μb‖² + tr(Σa + Σb − 2·(Σa·Σb)^½), the distance between Gaussians fitted to each.

    With Σ = FᵀF, the last trace is the sum of the singular values of Fa·Fbᵀ. That takes no square
    root of a product, so it is valid for sets with fewer rows than columns too.

    >>> a = torch.tensor([[0.0], [2.0]])
    >>> round(compute_frechet_distance(a, torch.tensor([[4.0], [4.0]])), 6)
    11.0
    """
    mean_a, factor_a = _compute_moments(a)
    mean_b, factor_b = _compute_moments(b)
    covariance_term = factor_a.square().sum() + factor_b.square().sum()
    covariance_term -= 2 * torch.linalg.svdvals(factor_a @ factor_b.T).sum()
    return float((mean_a - mean_b).square().sum() + covariance_term.clamp(min=0))


def compute_kid(a: Tensor, b: Tensor) -> float:
    """The unbiased squared MMD under the kernel (x·y/D + 1)³ (Bińkowski et al., 2018).

    It is the mean over disjoint random blocks of up to 1,000 rows from each set.
    """

    def compute_mean_kernel(x: Tensor, y: Tensor) -> Tensor:
        kernel = (x @ y.T / x.shape[1] + 1) ** 3
        if x is y:
            return (kernel.sum() - kernel.trace()) / (len(x) * (len(x) - 1))
        return kernel.mean()

    def split_blocks(x: Tensor) -> Iterator[Tensor]:
        chunks = make_fixed_permutation(len(x)).tensor_split(math.ceil(len(x) / CHUNK_SIZE))
        return (x[chunks[index % len(chunks)]].double() for index in range(block_count))

    block_count = math.ceil(max(len(a), len(b)) / CHUNK_SIZE)
    pairs = zip(split_blocks(a), split_blocks(b), strict=True)
    terms = [
        compute_mean_kernel(x, x) + compute_mean_kernel(y, y) - 2 * compute_mean_kernel(x, y)
        for x, y in pairs
    ]
    return float(torch.stack(terms).mean())


def compute_manifold_coverage(queries: Tensor, support: Tensor) -> float:
    """Return the fraction of ``queries`` within the 3-nearest-neighbor radius of a support row.

    That is precision for samples against data, and recall for the reverse (Kynkäänniemi et al.).
    """
    center = support.mean(0)
    rank = min(NEIGHBOR_COUNT + 1, len(support))
    # Centering reduces cancellation in the matrix products of cdist.
    queries = queries - center
    support = support - center
    radii = torch.cat(
        [torch.cdist(chunk, support).kthvalue(rank).values for chunk in support.split(CHUNK_SIZE)]
    )
    is_covered = [
        (torch.cdist(chunk, support) <= radii).any(1) for chunk in queries.split(CHUNK_SIZE)
    ]
    return float(torch.cat(is_covered).double().mean())


def compute_diversity(features: Tensor, groups: Tensor | None = None) -> tuple[float, float]:
    """MSS and the Vendi score, each the mean over ``groups``, which gives every row's condition.

    With K the cosine similarities within a group of n, MSS is K's mean and the Vendi score is the
    exponential of the entropy of K/n's eigenvalues.

    >>> compute_diversity(torch.eye(4))
    (0.25, 4.0)
    """
    scores = []
    for members in (
        (features,) if groups is None else (features[groups == g] for g in groups.unique())
    ):
        unit_vectors = functional.normalize(members.float(), dim=1)
        gram = _compute_gram_matrix(
            unit_vectors if len(unit_vectors) > unit_vectors.shape[1] else unit_vectors.T
        )
        eigenvalues = torch.linalg.eigvalsh(gram).clamp(min=0) / len(unit_vectors)
        entropy = torch.special.entr(eigenvalues).sum()
        scores.append([float(unit_vectors.double().mean(0).square().sum()), math.exp(entropy)])
    mss, vendi = torch.tensor(scores, dtype=torch.float64).mean(0).tolist()
    return mss, vendi


def make_fixed_permutation(count: int) -> Tensor:
    """Return a constant permutation (count,), because data is often sorted by class."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))


def select_subset(total: int, count: int) -> np.ndarray:
    """Return a constant pseudorandom subset of ``count`` indices below ``total``, sorted."""
    return make_fixed_permutation(total)[:count].sort().values.numpy()


def _compute_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return μ and an F with Σ = FᵀF, in float64."""
    mean = torch.stack([chunk.double().sum(0) for chunk in x.split(CHUNK_SIZE)]).sum(0) / len(x)
    if len(x) <= x.shape[1]:
        return mean, (x - mean) / math.sqrt(len(x) - 1)
    variances, directions = torch.linalg.eigh(_compute_gram_matrix(x, mean) / (len(x) - 1))
    return mean, (directions * variances.clamp(min=0).sqrt()).T


def _compute_gram_matrix(x: Tensor, center: Tensor | float = 0.0) -> Tensor:
    total = x.new_zeros(x.shape[1], x.shape[1], dtype=torch.float64)
    for chunk in x.split(CHUNK_SIZE):
        centered = chunk.double() - center
        total.addmm_(centered.T, centered)
    return total
