from itertools import combinations, pairwise

import pytest
import torch

from straightflow import solvers
from straightflow.flows import NULL_LABEL, apply_guidance, variance_preserving_path
from straightflow.samplers import Sampler, derive_noise
from straightflow.solvers import bellman, solve, trace_euler

ONE = torch.ones(1, dtype=torch.float64)


def test_heun_is_of_second_order():
    errors = [solve(lambda x, t: x, ONE, method="heun", nfe=n) - torch.e for n in (100, 200)]
    assert float(errors[0] / errors[1]) == pytest.approx(4, abs=0.2)


@pytest.mark.parametrize("nfe", [1, 2, 3, 8])
def test_heun_makes_exactly_nfe_calls(nfe):
    calls = []
    x = solve(lambda x, t: calls.append(t) or 0 * x + 1, ONE, method="heun", nfe=nfe)
    assert float(x) == pytest.approx(2)
    assert len(calls) == nfe


@pytest.mark.parametrize("start", [0.0, 0.4])
def test_multistep_approaches_the_gaussian_solution_faster_than_euler(start):
    mean, std = 0.4, 0.3
    times = []

    def flow(x, t):
        times.append(float(t[0]))
        return mean + (t * std**2 - (1 - t)) / ((1 - t) ** 2 + (t * std) ** 2) * (x - t * mean)

    def measure_error(method, nfe):
        times.clear()
        z = torch.linspace(-2, 2, 9, dtype=torch.float64)
        x = start * mean + ((1 - start) ** 2 + (start * std) ** 2) ** 0.5 * z
        x = solve(flow, x, method=method, nfe=nfe, start=start)
        assert len(times) == nfe
        return float((x - mean - std * z).abs().max())

    assert measure_error("euler", 24) > measure_error("multistep", 8)
    assert min(times) > start
    assert measure_error("multistep", 128) < measure_error("multistep", 32) / 10


@pytest.mark.parametrize(("start", "end"), [(0.0, 1.0), (1.0, 0.0)])
def test_rk45_meets_its_tolerance_and_stays_within_the_interval(start, end):
    times = []
    x = solve(lambda x, t: times.append(float(t)) or x, ONE, method="rk45", start=start, end=end)
    assert float(x) == pytest.approx(torch.e ** (end - start), rel=1e-4)
    assert 0 <= min(times) < max(times) <= 1


@pytest.mark.parametrize("nfe", [1, 2, 3])
def test_bellman_finds_the_minimum_cost_grid(nfe, monkeypatch):
    def flow(x, t):
        return torch.sin(3 * x) * (1 + 5 * t[:, None] ** 2)

    monkeypatch.setattr(solvers, "FINE_STEP_COUNT", 12)
    noise = torch.randn(6, 3)
    x, v = trace_euler(flow, noise, 12)

    def compute_cost(path):
        errors = (x[:, i] + (j - i) / 12 * v[:, i] - x[:, j] for i, j in pairwise(path))
        return sum(error.square().sum() for error in errors)

    best_path = min(
        ((0, *inner, 12) for inner in combinations(range(1, 12), nfe - 1)), key=compute_cost
    )
    actual = bellman(flow, [(noise[:4], None), (noise[4:], None)], nfe)
    assert actual == pytest.approx([i / 12 for i in best_path])


def test_guidance_extrapolates_from_the_unconditional_velocity():
    def flow(x, t, labels):
        return torch.where(labels == NULL_LABEL, 1.0, 2.0 + labels)

    velocities = apply_guidance(flow, 3.0)(torch.zeros(2), torch.zeros(2), torch.tensor([0, 1]))
    assert velocities.tolist() == [4, 7]


def test_the_vp_path_matches_ddpm():
    signals = (1 - torch.linspace(1e-4, 0.02, 1000)).cumprod(0).sqrt()
    a, sigma = variance_preserving_path(1 - torch.arange(1, 1001) / 1000)
    torch.testing.assert_close(a, signals, atol=1e-3, rtol=0)
    torch.testing.assert_close(a**2 + sigma**2, torch.ones(1000))


def test_a_renoising_sampler_is_deterministic_and_preserves_the_std():
    def compute_mean_velocity(x, t):  # The exact map for data N(0, 0.5²).
        return (0.5 / ((1 - t) ** 2 + (0.5 * t) ** 2) ** 0.5 - 1) / (1 - t) * x

    noise = torch.randn(50_000)
    sampler = Sampler((0, 0.3, 0.6, 1), fixed=True, renoise=True)
    assert torch.equal(sampler(compute_mean_velocity, noise), sampler(compute_mean_velocity, noise))
    assert float(sampler(compute_mean_velocity, noise).std()) == pytest.approx(0.5, rel=0.02)
    noises = torch.stack([noise, derive_noise(noise, 0), derive_noise(noise, 1)])
    torch.testing.assert_close(noises.cov(), torch.eye(3), atol=0.03, rtol=0)
