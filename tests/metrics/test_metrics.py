import numpy as np
import pytest
import scipy.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_fidelity.metric_kid import kernel_mmd

from straightflow.metrics.copies import find_copies
from straightflow.metrics.distances import (
    compute_diversity,
    compute_frechet_distance,
    compute_kid,
    compute_manifold_coverage,
)
from straightflow.metrics.trajectories import trace_trajectories
from straightflow.samplers import Sampler


def sample_with_moments(mean, root, count):
    """Return rows whose mean is exactly ``mean`` and whose covariance is exactly rootᵀ·root."""
    x = torch.randn(count, len(mean), dtype=torch.float64)
    return mean + torch.linalg.qr(x - x.mean(0))[0] * (count - 1) ** 0.5 @ root


def test_frechet_is_the_closed_form_for_gaussians():
    m, n = torch.randn(2, 6).double()
    a, b = torch.randn(2, 6, 6).double()
    covariance_a = a.T @ a
    covariance_b = b.T @ b
    cross = np.trace(scipy.linalg.sqrtm((covariance_a @ covariance_b).numpy())).real
    expected = float((m - n).square().sum() + (covariance_a + covariance_b).trace() - 2 * cross)
    assert compute_frechet_distance(
        sample_with_moments(m, a, 2500), sample_with_moments(n, b, 7)
    ) == pytest.approx(expected)


@given(st.sampled_from([2, 50]), st.sampled_from([1, 3, 200]), st.integers(0, 99))
def test_frechet_of_few_or_identical_rows(count, width, seed):
    x = torch.randn(count, width, generator=torch.Generator().manual_seed(seed))
    assert 0 <= compute_frechet_distance(x, x) < 1e-9
    assert compute_frechet_distance(x, x + 2) == pytest.approx(4 * width, rel=1e-5)
    point = x.mean(0).expand_as(x)
    assert compute_frechet_distance(point, x) == pytest.approx(float(x.var(0).sum()), rel=1e-4)
    assert np.isfinite(compute_kid(point, x))


def test_kid_agrees_with_torch_fidelity_and_has_no_bias():
    a = torch.randn(300, 8).double()
    b = 1 + torch.randn(300, 8).double()
    assert compute_kid(a, b) == pytest.approx(kernel_mmd(a.numpy(), b.numpy()))
    assert abs(compute_kid(torch.randn(4500, 8), torch.randn(2100, 8))) < 0.01


def test_a_missing_mode_lowers_recall_but_not_precision():
    near, other, far = torch.randn(3, 1500, 2)
    real = torch.cat([near, 100 + far])
    assert compute_manifold_coverage(other, real) > 0.95
    assert compute_manifold_coverage(real, other) == pytest.approx(0.5, abs=0.03)


def test_diversity_is_computed_within_each_condition():
    features = torch.eye(3).repeat(4, 1) * torch.rand(12, 1)
    assert compute_diversity(features) == pytest.approx((1 / 3, 3), rel=1e-5)
    assert compute_diversity(features, torch.arange(12) % 3) == pytest.approx((1, 1), rel=1e-5)


@pytest.mark.parametrize("width", [1, 2, 50])
def test_copies_are_detected_with_few_false_positives_in_any_dimension(width):
    data, held_out = np.random.default_rng(0).normal(size=(2, 5000, width)).astype(np.float32)
    samples = torch.tensor(np.concatenate([data[4500:] * (1 + 1e-7), held_out[:1000]]))
    result = find_copies(samples, data, torch.tensor, calibrated=True)
    assert result.is_copy[:500].double().mean() > 0.97
    assert (result.nearest_indices[:500] == torch.arange(4500, 5000)).double().mean() > 0.97
    assert result.is_copy[500:].double().mean() < 0.025


def test_straightness_matches_the_closed_form():
    noise = torch.zeros(3, 2)
    assert (
        trace_trajectories(Sampler(), lambda x, t: 0 * x + 5, noise).compute_straightness() < 1e-9
    )
    accelerating = trace_trajectories(Sampler(), lambda x, t: 0 * x + t[:, None], noise)
    assert accelerating.compute_straightness() == pytest.approx(1 / 12, rel=0.01)
