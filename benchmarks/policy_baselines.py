"""A network as a user might write it, and a diffusers DDPM policy."""

import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from diffusers import DDIMScheduler, DDPMScheduler
from policy_tasks import Demonstrations, Observations, Policy
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

import straightflow as sf
from straightflow.flows import cache_condition

TRAIN_TIMESTEPS = 100
DDIM_STEPS = 10
LEARNING_RATE = 2e-3


class UserNetwork(nn.Module):
    """An MLP with a small CNN for any camera. It exposes no encoder, so each call runs the CNN."""

    def __init__(self, data: Demonstrations, width: int = 256) -> None:
        super().__init__()
        states = torch.from_numpy(data.observations["state"])
        self.register_buffer("mean", states.mean(0))
        self.register_buffer("std", states.std(0).clamp(min=0.01))
        action_size = data.actions[0].size
        input_size = action_size + 16 + states.shape[1]
        if "frame" in data.observations:
            self.cnn = nn.Sequential(
                *(nn.Conv2d(3, 16, 4, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 4, 2, 1), nn.SiLU()),
                *(nn.Conv2d(32, 32, 4, 2, 1), nn.SiLU(), nn.Flatten(), nn.Linear(512, 64)),
            )
            input_size += 64
        hidden = [layer for _ in range(2) for layer in (nn.Linear(width, width), nn.SiLU())]
        self.mlp = nn.Sequential(
            nn.Linear(input_size, width), nn.SiLU(), *hidden, nn.Linear(width, action_size)
        )

    def forward(self, x: Tensor, t: Tensor, cond: dict[str, Tensor]) -> Tensor:
        phases = 1.5 * t[:, None] * torch.arange(1, 9)
        inputs = [x.flatten(1), phases.sin(), phases.cos(), (cond["state"] - self.mean) / self.std]
        if "frame" in cond:
            inputs.append(self.cnn(cond["frame"].permute(0, 3, 1, 2) / 127.5 - 1))
        return self.mlp(torch.cat(inputs, 1)).view_as(x)


class BuiltInNoisePredictor(nn.Module):
    """The built-in network, with its preconditioning, as a predictor of the scheduler's noise."""

    def __init__(self, model: sf.Model, scheduler: Any) -> None:
        super().__init__()
        self.flow = model.flow.requires_grad_()
        self.signal_variances = scheduler.alphas_cumprod

    def forward(self, x: Tensor, fraction: Tensor, cond: Any) -> Tensor:
        variances = self.signal_variances[(fraction * TRAIN_TIMESTEPS).round().long(), None, None]
        scales = variances.sqrt() + (1 - variances).sqrt()
        t = variances.sqrt() / scales
        return x / scales - t * self.flow(x / scales, t.flatten(), cond)


def train_ddpm(data: Demonstrations, net: nn.Module | None, seconds: float, seed: int) -> Policy:
    """Train as Diffusion Policy does (Chi et al., 2023), and sample by DDIM."""
    scheduler = DDPMScheduler(
        num_train_timesteps=TRAIN_TIMESTEPS,
        beta_schedule="squaredcos_cap_v2",
        clip_sample=net is not None,
    )
    actions = torch.from_numpy(data.actions)
    encode: Callable[[Observations], Any] = _convert_observations
    if net is None:
        options = {"recipe": "flow-matching", "steps": 1, "seed": seed, "progress": False}
        model = sf.train(data.actions, cond=data.observations, **options)
        net, encode = BuiltInNoisePredictor(model, scheduler), model.conditioner.encode
        center, scale = model.codec.mean.float(), model.codec.std.float()
    else:
        low, high = actions.amin((0, 1)), actions.amax((0, 1))
        center, scale = (high + low) / 2, (high - low) / 2
    average = AveragedModel(
        net, avg_fn=lambda old, new, n: old.lerp(new, (9 / (11 + n)).clamp(1e-3))
    )
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=1e-6, fused=True)
    batch_size = 64 if "frame" in data.observations else 128
    torch.manual_seed(seed)
    start_time = time.monotonic()
    while (progress := (time.monotonic() - start_time) / seconds) < 1:
        schedule = min(1, 50 * progress) * (1 + math.cos(math.pi * progress)) / 2
        optimizer.param_groups[0]["lr"] = LEARNING_RATE * schedule
        rows = torch.randint(len(actions), (batch_size,)).numpy()
        x = (actions[rows] - center) / scale.clamp(min=1e-6)
        noise, timesteps = torch.randn_like(x), torch.randint(TRAIN_TIMESTEPS, (batch_size,))
        cond = encode({name: values[rows] for name, values in data.observations.items()})
        output = net(scheduler.add_noise(x, noise, timesteps), timesteps / TRAIN_TIMESTEPS, cond)
        nn.functional.mse_loss(output, noise).backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        average.update_parameters(net)
    ddim = DDIMScheduler.from_config(scheduler.config)
    ddim.set_timesteps(DDIM_STEPS)

    @torch.no_grad()
    def act(observations: Observations) -> np.ndarray:
        cond = cache_condition(getattr(average.module, "flow", None), encode(observations))
        x = torch.randn(len(observations["state"]), *actions.shape[1:])
        for timestep in ddim.timesteps:
            fractions = (timestep / TRAIN_TIMESTEPS).expand(len(x))
            x = ddim.step(average.module(x, fractions, cond), timestep, x).prev_sample
        return (center + scale * x).numpy()

    return act


def _convert_observations(observations: Observations) -> dict[str, Tensor]:
    return {name: torch.from_numpy(values) for name, values in observations.items()}
