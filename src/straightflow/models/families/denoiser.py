"""A denoising network as a flow. Its noise schedule is adapted here, and nowhere else."""

from typing import Any

import torch
from torch import Tensor

from straightflow.flows import Condition, broadcast_like
from straightflow.models.families.schedules import NoiseSchedule
from straightflow.models.flow_model import FlowModel


class DenoiserFlow(FlowModel):
    """The velocity of a network that predicts noise, the sample, v, EDM's mixture or a flow.

    As in a diffusion model's own samplers, its noisiest level a₀·x1 + σ₀·ε counts as pure noise.
    The straight path from there is x_t = a·x1 + σ·ε, with a = t + (1 − t)·a₀ and σ = (1 − t)·σ₀.
    The network receives x_t/√(σ² + a²·σ_data²) at the timestep of the ratio σ/a, and the velocity
    is (x̂1 − x_t)/(1 − t). Every Euler step is then exactly a DDIM step. Beyond its lowest noise
    level, the network is evaluated at that level.

    For a flow with the shift s, x1 is the network's sample divided by s. Uniform times are then
    the shifted noise levels σ = s·(1 − t)/(s·(1 − t) + t), and Euler steps are the network's own.
    """

    log_ratios: Tensor
    timesteps: Tensor

    def __init__(self, schedule: NoiseSchedule, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.schedule = schedule
        self.register_buffer("log_ratios", torch.tensor(schedule.noise_to_signal_ratios).log())
        self.register_buffer("timesteps", torch.tensor(schedule.timesteps).float())

    def predict(self, x: Tensor, timesteps: Tensor, cond: Condition) -> Tensor:
        """Return the network's own output, for an input and timesteps in its own units."""
        raise NotImplementedError

    def forward(self, x: Tensor, t: Tensor, cond: Condition = None, **options: Any) -> Tensor:
        schedule = self.schedule
        timesteps = self.compute_timesteps(t)
        if schedule.prediction == "flow":  # The output is the noise minus the network's sample.
            slope = 1 / schedule.shift - 1
            scale = broadcast_like(1 + slope * t, x)
            output = self.predict(x / scale, timesteps, cond, **options)
            return (slope * x - output / schedule.shift) / scale
        a, sigma = (broadcast_like(scale, x) for scale in self.compute_scales(t))
        data_std = schedule.data_std
        norm = torch.hypot(sigma, a * data_std)
        x1 = output = self.predict(x / norm, timesteps, cond, **options)
        if schedule.prediction == "epsilon":
            x1 = (x - sigma * output) / a
        elif schedule.prediction != "sample":
            sign = 1 if schedule.prediction == "edm" else -1
            x1 = data_std * (a * data_std * x / norm + sign * sigma * output) / norm
        if schedule.clip_range is not None:
            x1 = x1.clamp(-schedule.clip_range, schedule.clip_range)
        return (x1 - x) / broadcast_like(1 - self._clamp_time(t), x)

    def get_initial_scales(self) -> tuple[float, float]:
        if self.schedule.prediction == "flow":
            return super().get_initial_scales()
        ratio = self.schedule.noise_to_signal_ratios[-1]
        a = (ratio**2 + self.schedule.data_std**2) ** -0.5
        return a, ratio * a

    def compute_scales(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """Return a and σ."""
        a, sigma = self.get_initial_scales()
        t = self._clamp_time(t)
        return t + (1 - t) * a, (1 - t) * sigma

    def compute_timesteps(self, t: Tensor) -> Tensor:
        """Return the network's time input, interpolated in log(σ/a), in which EDM's is linear."""
        schedule = self.schedule
        if schedule.prediction == "flow":  # Diffusers runs time from data to noise.
            return schedule.timesteps[0] * (1 - t) / (1 + (1 / schedule.shift - 1) * t)
        a, sigma = self.compute_scales(t)
        log_ratio = (sigma / a).log()
        table = self.log_ratios
        upper = torch.searchsorted(table, log_ratio).clamp(1, len(table) - 1)
        weight = (log_ratio - table[upper - 1]) / (table[upper] - table[upper - 1])
        return torch.lerp(self.timesteps[upper - 1], self.timesteps[upper], weight)

    def _clamp_time(self, t: Tensor) -> Tensor:
        a, sigma = self.get_initial_scales()
        ratio = self.schedule.noise_to_signal_ratios[0]
        return t.clamp(max=(sigma - ratio * a) / (sigma + ratio * (1 - a)))
