"""Distribution matching between Gaussians, whose flows have a closed form."""

import pytest
import torch
from torch import nn

from straightflow import budgets
from straightflow.config.optimizer import OptimizerConfig
from straightflow.objectives import DistributionMatching
from straightflow.samplers import Sampler, make_time_grid
from straightflow.training import Stage, State, fit

MEAN = 2.0
STD = 0.5


class GaussianFlow(nn.Module):
    """The exact velocity towards N(mean, std²), on paths from a₀·x1 + σ₀·noise."""

    def __init__(self, mean, std, initial_scales=(0.0, 1.0)):
        super().__init__()
        self.mean = nn.Parameter(torch.tensor(mean))
        self.std = nn.Parameter(torch.tensor(std))
        self.initial_scales = initial_scales

    def forward(self, x, t):
        t = t[:, None]
        a, sigma = t + (1 - t) * self.initial_scales[0], (1 - t) * self.initial_scales[1]
        gain = a * self.std**2 / ((a * self.std) ** 2 + sigma**2)
        return (self.mean + gain * (x - a * self.mean) - x) / (1 - t)


class AffineFlow(nn.Linear):
    def forward(self, x, t):
        return super().forward(x)


@pytest.mark.parametrize(("nfe", "initial_scales"), [(1, (0.0, 1.0)), (2, (0.6, 0.8))])
def test_student_converges_to_the_teachers_distribution(nfe, initial_scales):
    sampler = Sampler(make_time_grid(nfe))
    teacher, fake = (GaussianFlow(MEAN, STD, initial_scales) for _ in range(2))
    objective = DistributionMatching(sampler, teacher.forward, fake, initial_scales)
    optimizers = [OptimizerConfig(0.03, betas=(0.0, 0.99)), OptimizerConfig(0.04, update_count=3)]
    stage = Stage("dmd", objective, batch_size=256, optimizers=optimizers, ema_decay=0.9)
    state = State(AffineFlow(1, 1))
    nn.init.zeros_(state.flow.weight)
    for _ in fit(state, [stage], lambda count: (torch.zeros(count, 1), None), budgets.steps(200)):
        pass
    samples = sampler(state.average, torch.randn(20_000, 1))
    assert float(samples.mean()) == pytest.approx(MEAN, abs=0.05)
    assert float(samples.std()) == pytest.approx(STD, abs=0.05)
    assert int(state.stage_modules["optimizer_1"].step_counts[0]) == 3 * 200
