"""Moment matching, against the closed form for Gaussians."""

import pytest
import torch

from straightflow.objectives import MomentMatching

MEAN = torch.tensor([1.0, -2.0, 0.5])
FACTOR = torch.tensor([[2.0, 0.0, 0.0], [1.0, 1.0, 0.0], [0.0, -0.5, 0.6]])


def make_moments(horizon):
    return MomentMatching(MEAN, *torch.linalg.eigh(FACTOR @ FACTOR.T), horizon)


def test_linear_generator_learns_the_mean_and_covariance_from_small_batches():
    moments, generator = make_moments(horizon=160), torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(generator.parameters(), 0.01)
    for step in range(1200):
        optimizer.zero_grad()
        moments(generator(torch.randn(16, 3)), torch.tensor(1 - step / 1200)).backward()
        optimizer.step()
    torch.testing.assert_close(generator.bias, MEAN, atol=0.1, rtol=0)
    covariance = generator.weight @ generator.weight.T
    torch.testing.assert_close(covariance, FACTOR @ FACTOR.T, atol=0.2, rtol=0.1)


def test_value_is_the_frechet_distance_of_half_whitened_embeddings():
    variances = torch.tensor([4.0, 1.0])
    moments = MomentMatching(torch.zeros(2), variances, torch.eye(2), horizon=10**6)
    mean, std = torch.tensor([0.2, -0.1]), torch.tensor([2.1, 0.9])
    for _ in range(2):
        distance = moments(mean + std * torch.randn(200_000, 2), torch.ones(()))
    expected = ((mean**2 + (std - variances.sqrt()) ** 2) / variances.sqrt()).sum()
    assert float(distance) == pytest.approx(float(expected), rel=0.1)


def test_gradient_has_the_requested_norm_and_survives_a_nonfinite_batch():
    moments = make_moments(horizon=100)
    embeddings = torch.randn(8, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(moments(embeddings, torch.tensor(3.0)), embeddings)
    assert float(gradient.norm()) == pytest.approx(3)
    assert moments(torch.full((8, 3), torch.nan), torch.tensor(torch.nan)).isnan()
    assert moments(embeddings, torch.tensor(3.0)).isfinite()
