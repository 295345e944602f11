"""Distill a user's own flow and DDPM modules, each conditional with two uneven modes.

python benchmarks/module_teachers.py
"""

import itertools
import json

import torch
import tyro
from diffusers import DDPMScheduler
from torch import nn

import straightflow as sf

LEFT_SHARE = 0.3
MODE_STD = 0.1


class Denoiser(nn.Module):
    """A flow, or with ``level_count`` a noise predictor that indexes a table by its timestep."""

    def __init__(self, level_count=None):
        super().__init__()
        times = None if level_count is None else torch.arange(level_count) / level_count
        self.register_buffer("times", times)
        layers = [nn.Linear(11, 64), nn.SiLU(), nn.Linear(64, 64), nn.SiLU()]
        self.layers = nn.Sequential(*layers, nn.Linear(64, 64), nn.SiLU(), nn.Linear(64, 2))

    def forward(self, x, t, cond):
        t = t if self.times is None else self.times[t]
        angles = t[:, None] * torch.tensor([1.5, 3, 6, 12])
        return self.layers(torch.cat([x, cond, angles.sin(), angles.cos()], 1))


def draw_examples(count):
    """Two modes at (±1.5, 1 + cond), which are neither standardized nor within a clip range."""
    cond = 2 * torch.rand(count, 1) - 1
    first = torch.where(torch.rand(count, 1) < LEFT_SHARE, -1.5, 1.5)
    return torch.cat([first, 1 + cond], 1) + MODE_STD * torch.randn(count, 2), cond


def train_teacher(scheduler, step_count=1000):
    module = Denoiser(scheduler and len(scheduler))
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    for step in range(step_count):
        optimizer.param_groups[0]["lr"] = 0.015 * (1 - step / step_count)
        x, cond = draw_examples(256)
        target = noise = torch.randn_like(x)
        if scheduler is None:
            t = torch.rand(len(x))
            noisy, target = noise.lerp(x, t[:, None]), x - noise
        else:
            t = torch.randint(len(scheduler), (len(x),))
            noisy = scheduler.add_noise(x, noise, t)
        optimizer.zero_grad()
        (module(noisy, t, cond) - target).square().mean().backward()
        optimizer.step()
    return module


def score_samples(model: sf.Model) -> dict[str, float]:
    """Return the fraction of samples within 4 standard deviations of a mode, and the left's."""
    cond = torch.linspace(-0.8, 0.8, 4000)[:, None]
    samples = model.sample(cond=cond, seed=0)
    offsets = torch.cat([samples[:, :1].abs() - 1.5, samples[:, 1:] - 1 - cond], 1)
    return {
        "in_mode": round(float((offsets.norm(dim=1) < 4 * MODE_STD).float().mean()), 3),
        "left_share": round(float((samples[:, 0] < 0).float().mean()), 3),
    }


def main(steps: int = 4000, recipes: tuple[str, ...] = ("fast",)) -> None:
    torch.manual_seed(0)
    data, cond = draw_examples(4000)
    for name, scheduler in {"flow": None, "ddpm": DDPMScheduler()}.items():
        module = train_teacher(scheduler, 3000)
        for recipe, nfe in itertools.product(recipes, (1, 2)):
            options = {"recipe": recipe, "nfe": nfe, "steps": steps, "progress": False}
            student = sf.distill(module, data, cond=cond, scheduler=scheduler, **options)
            result = {"teacher": name, "recipe": recipe, "nfe": nfe, **score_samples(student)}
            print(json.dumps(result), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
