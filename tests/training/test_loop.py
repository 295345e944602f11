"""The training loop and its budgets."""

import pytest
import torch
from torch import nn

from straightflow import StraightflowError, budgets
from straightflow.config.optimizer import OptimizerConfig
from straightflow.networks import MLP
from straightflow.networks.critics import Critic, ProjectionHead
from straightflow.objectives import Adversarial, Matching
from straightflow.training import Stage, State, fit


def draw_batch(count):
    return torch.randn(count, 2), None


def test_persistent_nonfinite_steps_are_reported_and_end_the_run():
    def draw_infinite_batch(count):
        return torch.randn(count, 2) / 0, None

    state = State(MLP(2, 2, width=8))
    reports = fit(state, [Stage("", Matching())], draw_infinite_batch, budgets.steps(999))
    assert next(reports).skipped_count == 1
    with pytest.raises(StraightflowError, match="diverged"):
        list(reports)
    assert all(weight.isfinite().all() for weight in state.parameters())


def test_stages_get_their_shares_and_keep_the_callers_rng_state():
    shares = {"a": 0.1, "b": 0.2, "c": 0.7}
    stages = [Stage(name, Matching(), share=share) for name, share in shares.items()]
    state = State(MLP(2, 2, width=8))
    rng_state = torch.get_rng_state()
    names = [progress.stage for progress in fit(state, stages, draw_batch, budgets.steps(10))]
    assert "".join(names) == "abbccccccc"
    assert torch.equal(rng_state, torch.get_rng_state())


def test_time_budget_follows_the_clock(monkeypatch):
    now = 100.0
    monkeypatch.setattr(budgets.time, "monotonic", lambda: now)
    budget = budgets.seconds(10, initial_fraction=0.5)
    now += 4
    assert budget(123) == pytest.approx(0.7)


@pytest.mark.parametrize("micro_batch", [3, 4])
def test_accumulated_gradients_match_the_whole_batch(micro_batch):
    def train_flow(micro_batch):
        torch.manual_seed(0)
        state = State(MLP(2, 2, width=8))
        critic = Critic([ProjectionHead(nn.Identity(), nn.Linear(2, 1, bias=False))])
        objective = Adversarial(Matching(lambda u: 0 * u + 0.5), critic)
        optimizers = [OptimizerConfig(max_grad_norm=0.01), OptimizerConfig()]
        stage = Stage("", objective, batch_size=10, optimizers=optimizers, micro_batch=micro_batch)
        reports = list(fit(state, [stage], draw_batch, budgets.steps(5)))
        return reports[-1].losses, state.flow.state_dict()

    actual_losses, actual_weights = train_flow(micro_batch)
    expected_losses, expected_weights = train_flow(None)
    assert actual_losses == pytest.approx(expected_losses, rel=1e-4)
    torch.testing.assert_close(actual_weights, expected_weights, atol=1e-6, rtol=0)
