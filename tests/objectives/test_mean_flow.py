"""MeanFlow, against the closed-form mean velocity of Gaussian data."""

import pytest
import torch
from torch import nn

import straightflow as sf
from straightflow.couplings import independent
from straightflow.objectives import MeanFlow

MEAN, STD = 1.5, 0.5


def compute_path_std(t):
    return ((1 - t) ** 2 + (t * STD) ** 2).sqrt()


def compute_exact_velocity(x, t, s=None):
    t, s = t[:, None], (t if s is None else s)[:, None]
    start_std, end_std = compute_path_std(t), compute_path_std(s)
    gain = ((t + s) * (1 + STD**2) - 2) / (start_std * (start_std + end_std))
    return MEAN + gain * (x - t * MEAN)


class TwoTimeMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.mlp = nn.Sequential(
            nn.Linear(3, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, 1)
        )

    def forward(self, x, t, s=None):
        return self.mlp(torch.column_stack([x, 4 * t - 2, 4 * (t if s is None else s) - 2]))


def test_closed_form_solution_has_no_loss():
    pair = independent(MEAN + STD * torch.randn(500, 1))
    assert MeanFlow(compute_exact_velocity)(compute_exact_velocity, pair).loss < 1e-9

    def compute_instantaneous_velocity(x, t, s):
        return compute_exact_velocity(x, t)

    assert MeanFlow(compute_exact_velocity)(compute_instantaneous_velocity, pair).loss > 1e-3


@pytest.mark.parametrize("gap", [None, 0.01], ids=["jvp", "finite-difference"])
def test_own_loop_learns_the_mean_velocity_for_every_pair_of_times(gap):
    net, objective, step_count = TwoTimeMLP(), MeanFlow(gap=gap, boundary_fraction=0.2), 900
    optimizer = torch.optim.Adam(net.parameters(), 1e-2, fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 1e-2 * (1 - step / step_count)
        objective(net, independent(MEAN + STD * torch.randn(512, 1))).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    z = torch.linspace(-1.5, 1.5, 31)[:, None]
    for times in torch.combinations(torch.linspace(0, 1, 6), with_replacement=True):
        t, s = times[:, None].expand(2, len(z))
        x = t[:, None] * MEAN + compute_path_std(t[:, None]) * z
        assert (net(x, t, s) - compute_exact_velocity(x, t, s)).abs().mean() < 0.1


def test_recipe_distills_a_module_that_takes_a_second_time():
    class ExactModule(TwoTimeMLP):
        def forward(self, x, t, s=None):
            return compute_exact_velocity(x, t) + (0 if s is None else super().forward(x, t, s))

    data = MEAN + STD * torch.randn(2000, 1)
    student = sf.distill(ExactModule(), data, recipe="mean-flow", steps=400, progress=False)
    noise = torch.randn(200, 1)
    for nfe in (1, 2, 5):
        assert (student.sample(noise=noise, nfe=nfe) - (MEAN + STD * noise)).abs().mean() < 0.1


def test_samples_lie_on_a_thin_ring_at_every_number_of_calls():
    angles = 2 * torch.pi * torch.rand(3000, 1)
    data = torch.cat([angles.cos(), angles.sin()], 1) + 0.02 * torch.randn(3000, 2)
    model = sf.train(data, recipe="mean-flow", steps=60, progress=False)
    for nfe in (1, 2, 8):
        radii = model.sample(2000, nfe=nfe, seed=0).norm(dim=1)
        assert (float(radii.mean()), float(radii.std())) == pytest.approx((1, 0.02), abs=0.01)


def test_network_without_a_second_time_is_rejected():
    class OneTimeNetwork(nn.Linear):
        def forward(self, x, t):
            return super().forward(x)

    with pytest.raises(sf.StraightflowError, match="Add the parameter s"):
        sf.train(torch.randn(50, 1), net=OneTimeNetwork(1, 1), recipe="mean-flow", progress=False)
