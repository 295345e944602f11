"""A Gaussian mixture fitted to the data, whose flow is known in closed form.

Where x_t is mostly noise, such a mixture approximates the data well. Starting from it spends no
network call on that interval, and its velocity leaves only a residual for a network to learn.
"""

from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.runtime.float64 import get_float64_device

CLUSTER_DIMENSIONS = 64
K_MEANS_ITERATIONS = 15
MIN_VARIANCE = 1e-8
MIN_MEMBERS = 48
"""A smaller cluster is merged into its neighbors, as its mean would identify its members."""
MEMBERS_PER_DIRECTION = 24
"""Keeps the AUC of residual and likelihood membership tests near 0.55. At 14 it is 0.6."""
MAX_MEMBERSHIP_EFFECT = 0.22
"""Cohen's d between the log residuals of members and of new examples. Its AUC is Φ(d/√2) = 0.56."""
MAX_LEVERAGE = 0.5
"""The largest fraction of a component's principal subspace that one member may determine."""
MAX_SUBCOMPONENTS = 1024
SUBCOMPONENT_RANK = 24


class Mixture(nn.Module):
    """Σ_k w_k·N(μ_k, Σ_k), with Σ_k = U_kᵀ·diag(λ_k)·U_k + ρ_k·(I − U_kᵀ·U_k).

    Under the independent coupling, x_t is the same mixture with means t·μ_k and covariances
    (1 − t)²·I + t²·Σ_k. Calling it returns its exact velocity, so it is a flow.

    Attributes:
        weights: w within each class, and last over all of the data, (classes + 1, K).
        means: μ, (K, D).
        bases: U, (K, R, D). Each row is a unit vector, or zero and unused.
        variances: λ, (K, R).
        residual_variances: ρ, (K,), the variance in all other directions.
        projected_means: U·μ, (K, R), stored because it costs as much as a small batch.
        subcomponents: Finer Gaussians within each component, from which ``transport`` samples.
    """

    weights: Tensor
    means: Tensor
    bases: Tensor
    variances: Tensor
    residual_variances: Tensor
    projected_means: Tensor

    def __init__(
        self,
        component_count: int,
        rank: int,
        dimension_count: int,
        class_count: int = 0,
        subcomponent_count: int = 0,
    ) -> None:
        """Initialize a standard Gaussian, to be fitted or loaded."""
        super().__init__()
        weights = torch.full((class_count + 1, component_count), 1 / component_count)
        self.register_buffer("weights", weights)
        self.register_buffer("means", torch.zeros(component_count, dimension_count))
        self.register_buffer("bases", torch.zeros(component_count, rank, dimension_count))
        self.register_buffer("variances", torch.ones(component_count, rank))
        self.register_buffer("residual_variances", torch.ones(component_count))
        self.register_buffer("projected_means", torch.zeros(component_count, rank))
        self.subcomponents = (
            Subcomponents(component_count, subcomponent_count, rank) if subcomponent_count else None
        )

    @torch.no_grad()
    def fit(self, x: Tensor, labels: Tensor | None = None, base_leverage: float = 0.0) -> Self:
        """Cluster ``x`` (N, *shape) by k-means, then fit each cluster's principal components.

        Args:
            base_leverage: A member's mean leverage on any stored regression that left ``x``.
        """
        x = x.reshape(len(x), -1)
        component_count = len(self.means)
        if labels is None:
            clusters = _cluster(x, component_count)
        else:
            clusters = _cluster_by_class(x, component_count, labels)
        self.weights.copy_(clusters.bincount(minlength=component_count) / len(x))
        for label in () if labels is None else labels.unique():
            class_clusters = clusters[labels == label]
            sizes = class_clusters.bincount(minlength=component_count)
            self.weights[label] = sizes / len(class_clusters)
        for k in clusters.unique().tolist():
            self._fit_component(k, x[clusters == k], base_leverage)
        return self

    def _fit_component(self, k: int, members: Tensor, base_leverage: float) -> None:
        _, rank, dimension_count = self.bases.shape
        max_rank = min(rank, dimension_count, max(1, len(members) // MEMBERS_PER_DIRECTION))
        self.means[k], variances, directions, total_variance = _fit_gaussian(
            members, max_rank, base_leverage
        )
        used_rank = len(variances)
        if used_rank < dimension_count:
            residual = (total_variance - variances.sum()) / (dimension_count - used_rank)
            self.residual_variances[k] = self.variances[k] = residual.clamp(min=MIN_VARIANCE)
        self.variances[k, :used_rank] = variances.clamp(min=MIN_VARIANCE)
        self.bases[k, :used_rank] = directions
        self.projected_means[k] = self.bases[k] @ self.means[k]

    def has_shared_components(self) -> bool:
        """Return whether any component belongs to more than one class."""
        return bool(((self.weights[:-1] > 0).sum(0) > 1).any())

    def compute_principal_std(self) -> float:
        """Return a component's typical standard deviation along its principal directions."""
        return float(self.weights[-1] @ self.variances.mean(1)) ** 0.5

    def transport(self, noise: Tensor, t: float, labels: Tensor | None = None) -> Tensor:
        """Map standard ``noise`` to a sample of x_t: t·μ_k + ((1 − t)²·I + t²·Σ_k)^½·z.

        The first coordinate's quantile selects k, and then any subcomponent. Its position within
        that interval is uniform again, and becomes that coordinate of z, so ``noise`` alone
        determines the sample.
        """
        z = noise.reshape(noise.shape[0], -1).clone()
        quantiles = torch.special.ndtr(z[:, :1].to(get_float64_device(z.device)).double())
        k, quantiles = _select_interval(self._get_weights(labels), quantiles)
        variances = self.variances[k]
        residual_variances = self.residual_variances[k]
        if (subcomponents := self.subcomponents) is not None:
            j, quantiles = _select_interval(subcomponents.weights[k], quantiles)
            variances = subcomponents.variances[k, j]
            residual_variances = subcomponents.residual_variances[k, j]
        z[:, :1] = torch.special.ndtri(quantiles.clamp(1e-9, 1 - 1e-9)).to(z.dtype).to(z.device)

        # All bases are multiplied at once, because gathering one per sample would be a large copy.
        bases = self.bases.flatten(0, 1)
        mask = k[:, None, None] == torch.arange(len(self.bases), device=k.device)[:, None]
        coordinates = ((z @ bases.T).unflatten(1, self.variances.shape) * mask).sum(1, True)
        principal_std = ((1 - t) ** 2 + t**2 * variances).sqrt()
        residual_std = ((1 - t) ** 2 + t**2 * residual_variances[:, None]).sqrt()
        gains = (principal_std - residual_std)[:, None]
        if subcomponents is None:
            offsets = coordinates * gains
        else:
            axes = subcomponents.axes[k, j]
            offsets = (coordinates @ axes * gains) @ axes.mT
            offsets = offsets + t * subcomponents.means[k, j][:, None]
        x = t * self.means[k] + residual_std * z + (mask * offsets).flatten(1) @ bases
        return x.reshape_as(noise)

    def forward(self, x: Tensor, t: Tensor, labels: Tensor | None = None) -> Tensor:
        """E[x1 − x0 | x_t = x]. For one component that is μ + G·(x − t·μ), with

            G = (t·Σ − (1 − t)·I) / ((1 − t)²·I + t²·Σ),

        and the components are weighted by their posterior probabilities.
        """
        flat = x.reshape(x.shape[0], -1)
        t = t[:, None]
        t3 = t[..., None]
        component_count, rank, dimension_count = self.bases.shape
        bases = self.bases.flatten(0, 1)
        principal = (1 - t3) ** 2 + t3**2 * self.variances  # Variances of x_t, (N, K, R)
        residual = (1 - t) ** 2 + t**2 * self.residual_variances  # (N, K)
        offsets = (flat @ bases.T).view(-1, component_count, rank) - t3 * self.projected_means

        # The posterior is a soft choice of component, and gradients do not pass through it.
        with torch.no_grad():
            squared_distances = flat.square().sum(1, True) - 2 * t * (flat @ self.means.T)
            squared_distances += t**2 * self.means.square().sum(1)
            precision_excess = 1 / principal - 1 / residual[..., None]
            energy = (offsets.square() * precision_excess + principal.log()).sum(2)
            energy += squared_distances / residual + (dimension_count - rank) * residual.log()
            posterior = (self._get_weights(labels).log() - energy / 2).softmax(1)
            # Distant components would be denormal floats, which slow a CPU's products severely.
            posterior = functional.threshold(posterior, 1e-8, 0.0)

        gain = (t * self.residual_variances - (1 - t)) / residual
        gain_excess = (t3 * self.variances - (1 - t3)) / principal - gain[..., None]
        v = (posterior * (1 - t * gain)) @ self.means + (posterior * gain).sum(1, True) * flat
        return (v + (posterior[..., None] * gain_excess * offsets).flatten(1) @ bases).reshape_as(x)

    def _get_weights(self, labels: Tensor | None) -> Tensor:
        return self.weights[-1:] if labels is None else self.weights[labels]


class Subcomponents(nn.Module):
    """Up to C Gaussians within each of K components, in the R coordinates of its bases.

    Only models of format 1 have them. They are never fitted, as their axes span their members.

    Attributes:
        weights: Each one's probability within its component, (K, C).
        means: (K, C, R).
        axes: The principal directions of each, as columns, (K, C, R, A). An unused one is zero.
        variances: Those along its axes, (K, C, A).
        residual_variances: The variance in all other directions, (K, C).
    """

    weights: Tensor
    means: Tensor
    axes: Tensor
    variances: Tensor
    residual_variances: Tensor

    def __init__(self, component_count: int, subcomponent_count: int, rank: int) -> None:
        super().__init__()
        shape = (component_count, subcomponent_count)
        axis_count = min(rank, SUBCOMPONENT_RANK)
        self.register_buffer("weights", torch.full(shape, 1 / subcomponent_count))
        self.register_buffer("means", torch.zeros(*shape, rank))
        self.register_buffer("axes", torch.zeros(*shape, rank, axis_count))
        self.register_buffer("variances", torch.ones(*shape, axis_count))
        self.register_buffer("residual_variances", torch.ones(shape))


def _fit_gaussian(
    members: Tensor, rank: int, base_leverage: float
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the mean, up to ``rank`` principal variances and directions, and the total variance.

    A member whose leverage exceeds ``MAX_LEVERAGE`` could be read back from those directions, so
    the fit is repeated without it.
    """
    while True:
        mean = members.mean(0)
        centered = members - mean
        scores, singular_values, vectors = torch.svd_lowrank(
            centered, min(rank + 8, *members.shape), 1
        )
        variances = singular_values[:rank].square() / len(members)
        leverages = (scores[:, :rank].square() * (variances > MIN_VARIANCE)).sum(1)
        is_inlier = leverages <= MAX_LEVERAGE
        if is_inlier.all() or is_inlier.sum() < MEMBERS_PER_DIRECTION * rank / 2:
            break
        members = members[is_inlier]
    squared_norms = centered.square().sum(1)
    if rank < members.shape[1]:
        rank = _limit_rank(scores[:, :rank], singular_values[:rank], squared_norms, base_leverage)
    return mean, variances[:rank], vectors.T[:rank], squared_norms.mean()


def _limit_rank(
    scores: Tensor, singular_values: Tensor, squared_norms: Tensor, base_leverage: float
) -> int:
    """Return the greatest rank at which a residual does not tell members from new examples.

    Leaving a member out divides its squared residual by about (1 − leverage)². That is a strong
    signal only in homogeneous data, whose residuals otherwise differ little.
    """
    residuals = squared_norms[:, None] - (scores * singular_values).square().cumsum(1)
    leverages = base_leverage + 1 / len(scores) + scores.square().cumsum(1)
    gaps = -2 * (1 - leverages).clamp(min=MIN_VARIANCE).log().mean(0)
    deviations = residuals.clamp(min=MIN_VARIANCE).log().std(0, correction=0)
    is_exact = residuals.mean(0) <= 1e-4 * squared_norms.mean()  # New examples then fit as well.
    ranks = ((gaps <= MAX_MEMBERSHIP_EFFECT * deviations) | is_exact).nonzero() + 1
    return int(ranks.max()) if len(ranks) else 1


def _select_interval(weights: Tensor, quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """Return the interval (N,) of each of ``quantiles`` (N, 1), and its quantile within it."""
    probabilities = functional.normalize(weights.to(quantiles.device).double(), 1)
    probabilities = probabilities.expand(quantiles.shape[0], -1)
    edges = probabilities.cumsum(1)
    quantiles = quantiles.clamp(0, 1 - 1e-12)
    index = torch.searchsorted(edges, quantiles, right=True)
    inner_quantiles = 1 - (edges.gather(1, index) - quantiles) / probabilities.gather(1, index)
    return index[:, 0].to(weights.device), inner_quantiles


def _cluster_by_class(x: Tensor, cluster_count: int, labels: Tensor) -> Tensor:
    """Cluster each class separately, unless the classes are too many or too small for that."""
    classes, sizes = labels.unique(return_counts=True)
    if len(classes) > cluster_count or sizes.min() < MIN_MEMBERS:
        return _cluster(x, cluster_count)
    clusters_per_class = cluster_count // len(classes)
    clusters = torch.empty_like(labels)
    for index, label in enumerate(classes):
        members = labels == label
        class_clusters = _cluster(x[members], min(clusters_per_class, int(sizes[index])))
        clusters[members] = index * clusters_per_class + class_clusters
    return clusters


def _cluster(x: Tensor, cluster_count: int) -> Tensor:
    """Return cluster indices (N,), from k-means++ on the leading principal components."""
    if cluster_count == 1:
        return x.new_zeros(len(x), dtype=torch.long)
    if x.shape[1] > CLUSTER_DIMENSIONS:
        subset = x[: 64 * CLUSTER_DIMENSIONS]
        x = x @ torch.pca_lowrank(subset, min(CLUSTER_DIMENSIONS, len(subset)))[2]
    subset = x[: 64 * cluster_count]
    centers = subset[:cluster_count].clone()
    squared_distances = torch.full_like(subset[:, 0], torch.inf)
    for k in range(1, cluster_count):
        squared_distances = squared_distances.minimum((subset - centers[k - 1]).square().sum(1))
        centers[k] = subset[torch.multinomial(squared_distances + 1e-20, 1)[0]]

    def assign_clusters(centers: Tensor) -> Tensor:
        return torch.addmm(centers.square().sum(1), x, centers.T, alpha=-2).argmin(1)

    for _ in range(K_MEANS_ITERATIONS):
        clusters = assign_clusters(centers)
        sizes = clusters.bincount(minlength=cluster_count)[:, None]
        sums = torch.zeros_like(centers).index_add_(0, clusters, x)
        centers = torch.where(sizes > 0, sums / sizes, centers)
    sizes = assign_clusters(centers).bincount(minlength=cluster_count)
    return assign_clusters(centers[sizes >= sizes.max().clamp(max=MIN_MEMBERS)])
