"""Membership inference from a model's stored prior alone."""

from pathlib import Path

import torch
from torch import Tensor

from straightflow.mixture import Mixture
from straightflow.models.families.mixture_residual.flow import MixtureResidualFlow
from straightflow.networks.critics.pyramid import pool_feature_maps, reduce_to_view
from straightflow.networks.features import load_feature_extractor


def compute_prior_aucs(
    flow: MixtureResidualFlow, members: Tensor, others: Tensor, weights: Path | None = None
) -> dict[str, float]:
    """Test each stored mixture. Anyone can compute an image's code, as the extractor is public."""
    if (prior := flow.code_prior) is None:
        return compute_membership_aucs(flow.mixture, members, others)
    extractor = load_feature_extractor("convnext", weights)
    x = torch.cat([members, others])
    codes = torch.cat(
        [prior.encode(pool_feature_maps(extractor(reduce_to_view(batch)))) for batch in x.split(64)]
    )
    sizes = [len(members), len(others)]
    residuals = x.flatten(1) - prior.decode(codes)
    code_aucs = compute_membership_aucs(prior.mixture, *codes.split(sizes))
    aucs = compute_membership_aucs(flow.mixture, *residuals.split(sizes))
    return aucs | {f"code_{name}": auc for name, auc in code_aucs.items()}


def compute_membership_aucs(mixture: Mixture, members: Tensor, others: Tensor) -> dict[str, float]:
    """Return, for each test, the probability that a member scores above another example.

    Both sets are in the network's units. One test is the distance to the nearest component's
    principal subspace, and the other is the likelihood.
    """
    x = torch.cat([members, others]).flatten(1)
    residuals, log_likelihoods = [], []
    for k in mixture.weights[-1].nonzero()[:, 0]:
        centered = x - mixture.means[k]
        variances, residual_variance = mixture.variances[k], mixture.residual_variances[k]
        squared_coordinates = (centered @ mixture.bases[k].T).square()
        residuals.append(centered.square().sum(1) - squared_coordinates.sum(1))
        energy = (squared_coordinates / variances + variances.log()).sum(1)
        energy += residuals[-1] / residual_variance
        energy += (x.shape[1] - len(variances)) * residual_variance.log()
        log_likelihoods.append(mixture.weights[-1, k].log() - energy / 2)
    tests = {
        "residual_auc": -torch.stack(residuals).amin(0),
        "likelihood_auc": torch.stack(log_likelihoods).logsumexp(0),
    }
    return {
        name: round(
            float((scores[: len(members), None] > scores[len(members) :]).float().mean()), 3
        )
        for name, scores in tests.items()
    }
