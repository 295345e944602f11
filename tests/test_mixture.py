import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from membership import compute_membership_aucs, compute_prior_aucs
from torch.distributions import MultivariateNormal

import straightflow as sf
from straightflow.mixture import Mixture
from straightflow.samplers import follow, make_time_grid


def fit_mixture(rank):
    torch.manual_seed(0)
    wide = torch.randn(3000, 4) @ torch.randn(4, 4) * 0.4 + 3
    return Mixture(2, rank, 4).fit(torch.cat([wide, 0.2 * torch.randn(1000, 4) - 1]))


def compute_covariances(mixture):
    extra = (mixture.variances - mixture.residual_variances[:, None])[..., None] * mixture.bases
    return mixture.bases.mT @ extra + mixture.residual_variances[:, None, None] * torch.eye(4)


@given(st.floats(0, 0.875, width=32), st.integers(1, 4))
def test_velocity_agrees_with_dense_algebra(t, rank):
    mixture, x = fit_mixture(rank), 2 * torch.randn(16, 4)
    sigma, eye = compute_covariances(mixture), torch.eye(4)
    total = (1 - t) ** 2 * eye + t**2 * sigma
    log_joint = MultivariateNormal(t * mixture.means, total).log_prob(x[:, None])
    posterior = (log_joint + mixture.weights.log()).softmax(1)
    gains = (t * sigma - (1 - t) * eye) @ total.inverse()
    each = mixture.means + torch.einsum("kij,nkj->nki", gains, x[:, None] - t * mixture.means)
    expected = (posterior[..., None] * each).sum(1)
    torch.testing.assert_close(mixture(x, torch.full((16,), t)), expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize("t", [0.3, 1.0])
def test_transport_and_the_flow_give_the_same_marginal(t):
    mixture, noise = fit_mixture(2), torch.randn(40_000, 4)
    assert sorted(mixture.weights[-1].tolist()) == pytest.approx([0.25, 0.75], abs=0.01)
    moved = mixture.transport(noise, t)
    flowed = follow(mixture, noise, [t * time for time in make_time_grid(200)])
    torch.testing.assert_close(moved.mean(0), flowed.mean(0), atol=0.05, rtol=0)
    torch.testing.assert_close(moved.T.cov(), flowed.T.cov(), atol=0.08, rtol=0.03)


def test_transport_keeps_the_variance_of_the_coordinate_that_selects_the_component():
    data = 0.2 * torch.randn(8000, 4) + 5 * (torch.rand(8000, 1) < 0.7)
    samples = Mixture(2, 4, 4).fit(data).transport(torch.randn(40_000, 4), 1.0)
    narrow = samples[samples[:, 0] < 2.5]
    torch.testing.assert_close(narrow.T.cov(), 0.04 * torch.eye(4), atol=0.005, rtol=0)


@pytest.mark.parametrize("data", [torch.ones(1, 6), torch.ones(300, 6), torch.eye(6).repeat(50, 1)])
def test_degenerate_data_stays_finite(data):
    mixture = Mixture(min(len(data), 8), 3, 6).fit(data)
    noise = torch.cat([torch.randn(62, 6), torch.full((1, 6), 40.0), torch.full((1, 6), -40.0)])
    assert mixture(noise, torch.linspace(0, 1, 64)).isfinite().all()
    assert torch.cdist(mixture.transport(noise, 1.0), data).min(1).values.max() < 0.05


def test_an_outlier_gets_no_component_of_its_own():
    data = torch.randn(1000, 20)
    data[0] = 50
    mixture = Mixture(10, 4, 20).fit(data)
    assert mixture.weights[mixture.weights > 0].min() >= 48 / 1000
    assert torch.cdist(mixture.means, data).min() > 1


def test_an_outlier_cannot_be_read_back_from_the_principal_directions():
    data = torch.randn(300, 20)
    data[0] = 1000 * torch.randn(20)
    mixture = Mixture(1, 8, 20).fit(data)
    assert (mixture.bases[0] @ data[0]).abs().max() < 0.7 * data[0].norm()
    assert mixture.means.abs().max() < 0.3
    assert mixture.variances.max() < 2


def draw_textures(count):
    """Noise with a power-law spectrum, as photographs have, at a contrast that varies by image."""
    frequencies = torch.fft.fftfreq(16)[:, None].hypot(torch.fft.fftfreq(16)) + 0.05
    fields = torch.fft.ifft2(torch.fft.fft2(torch.randn(count, 16, 16)) / frequencies).real
    return (128 + fields * (4 + torch.rand(count, 1, 1))).clamp(0, 255).byte()


def test_decoder_of_codes_does_not_identify_its_members(convnext_file):
    images = draw_textures(800)
    options = {"steps": 1, "batch_size": 2, "moments": 1, "early_stopping": False}
    flow = sf.train(images[:300], features=convnext_file, device="cpu", **options).flow
    assert flow.code_prior.decoder.any()

    x = images[:, None] / 127.5 - 1
    assert max(compute_prior_aucs(flow, x[:300], x[300:], convnext_file).values()) <= 0.6


@pytest.mark.parametrize("count", [300, 1000, 3000])
def test_stored_prior_does_not_identify_its_members(count):
    images = draw_textures(2 * count)
    options = {"features": "none", "steps": 1, "early_stopping": False}
    mixture = sf.train(images[:count], **options).flow.mixture

    x = images / 127.5 - 1
    assert max(compute_membership_aucs(mixture, x[:count], x[count:]).values()) <= 0.6
