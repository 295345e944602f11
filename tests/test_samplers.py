import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from straightflow.samplers import Sampler, follow, make_time_grid


@given(st.integers(1, 4), st.sampled_from([1, 2, 3, 8, 32]), st.booleans())
def test_sampler_makes_nfe_calls_that_all_affect_the_sample(trained_nfe, nfe, fixed):
    outputs = []

    def flow(x, t):
        outputs.append(torch.zeros_like(x, requires_grad=True))
        return outputs[-1] - 0.3 * x

    Sampler(make_time_grid(trained_nfe), fixed=fixed)(
        flow, torch.randn(2, 3), nfe=nfe
    ).sum().backward()
    assert len(outputs) == nfe
    assert all(output.grad.abs().min() > 0 for output in outputs)


def test_a_fixed_flow_is_called_only_at_its_knots():
    times = set()
    Sampler((0.5, 0.75, 1.0), fixed=True)(
        lambda x, t: times.add(float(t)) or x, torch.ones(1), nfe=9
    )
    assert times == {0.5, 0.75}


def test_euler_is_of_first_order():
    errors = [
        abs(follow(lambda x, t: x, torch.ones(1), make_time_grid(n)) - torch.e) for n in (50, 100)
    ]
    assert float(errors[0] / errors[1]) == pytest.approx(2, abs=0.05)


@pytest.mark.parametrize("nfe", [2, 3, 8, 32])
def test_extra_calls_preserve_the_std_of_an_exact_model(nfe):
    sigma = 0.5

    def compute_std(t):
        return ((1 - t) ** 2 + (t * sigma) ** 2) ** 0.5

    def compute_mean_velocity(x, t):
        t = float(t[0])
        return (compute_std(t + 0.5) / compute_std(t) - 1) / 0.5 * x

    samples = Sampler(fixed=True)(compute_mean_velocity, torch.randn(50_000, 1), nfe=nfe)
    assert float(samples.std()) == pytest.approx(sigma, rel=0.025)
