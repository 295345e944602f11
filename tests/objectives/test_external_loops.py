"""Objectives in the training loops of other libraries."""

import numpy as np
import pytest
import torch

from straightflow.couplings import independent
from straightflow.networks import MLP
from straightflow.networks.critics import PlainCritic
from straightflow.objectives import Adversarial, Batch, Consistency, Matching
from straightflow.samplers import Sampler


def make_gaussian_loader(count):
    return torch.utils.data.DataLoader(3 + 0.5 * torch.randn(count * 128, 1), 128)


def assert_samples_gaussian(flow, sampler):
    with torch.no_grad():
        samples = sampler(flow, torch.randn(2000, 1))
    assert (float(samples.mean()), float(samples.std())) == pytest.approx((3, 0.5), abs=0.2)


def test_consistency_learns_under_accelerate():
    from accelerate import Accelerator

    accelerator, flow = Accelerator(cpu=True), MLP(1, 1, width=32, depth=2, knots=[0.5])
    optimizer, objective = torch.optim.Adam(flow.parameters(), 3e-3), Consistency(gap=0.05)
    flow, optimizer, batches = accelerator.prepare(flow, optimizer, make_gaussian_loader(500))
    for batch in batches:
        accelerator.backward(objective(flow, independent(batch)).loss)
        optimizer.step()
        optimizer.zero_grad()
    assert_samples_gaussian(flow, Sampler(fixed=True))


@pytest.mark.filterwarnings("ignore")
def test_adversarial_objective_learns_under_lightning():
    import pytorch_lightning as lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.flow, self.automatic_optimization = MLP(1, 1, width=32, depth=2), False
            self.objective = Adversarial(Matching(), PlainCritic(1, 16), 0.01)

        def configure_optimizers(self):
            return [
                torch.optim.Adam(part.parameters(), 3e-3) for part in (self.flow, self.objective)
            ]

        def training_step(self, real):
            pair = independent(real)
            losses = (
                lambda: self.objective(self.flow, pair).loss,
                lambda: self.objective.critic_losses(self.flow, Batch(pair, real))["critic"],
            )
            for optimizer, loss in zip(self.optimizers(), losses, strict=True):
                optimizer.zero_grad()
                self.manual_backward(loss())
                optimizer.step()

    trainer_options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    lightning.Trainer(accelerator="cpu", max_epochs=1, **trainer_options).fit(
        module := Module(), make_gaussian_loader(400)
    )
    assert_samples_gaussian(module.flow, Sampler(np.linspace(0, 1, 33).tolist()))
