"""Distribution matching distillation (DMD2; Yin et al., 2024), without its optional GAN loss."""

import torch
from torch import Tensor, nn

from straightflow.flows import Condition, Flow, Pair, broadcast_like, interpolate, jump
from straightflow.objectives.base import (
    Batch,
    Losses,
    Objective,
    ObjectiveOutput,
    Phase,
    StageProgress,
    compute_mean_square,
)
from straightflow.objectives.matching import Matching, make_uniform_time_sampler
from straightflow.samplers import Sampler

TIME_RANGE = (0.02, 0.98)
MIN_RELATIVE_SCALE = 0.25
"""In few dimensions an example's own scale can be near 0, so the batch's mean bounds it."""


class DistributionMatching(Objective):
    """Descend KL(student ‖ teacher) between noised samples, averaged over noise levels.

    A sample x of ``sampler`` is noised to x_t. The difference between the two distributions'
    scores there is proportional to that between their estimates of the clean sample, so x receives
    the gradient

        (x̂_fake − x̂_teacher) / mean|x − x̂_teacher|.

    ``fake`` learns the student's distribution by flow matching, in the second phase. Only the
    pair's noise and condition are read.

    Args:
        teacher: A flow, with any guidance applied.
        fake: A trainable flow, at first equal to the unguided teacher.
        initial_scales: a₀ and σ₀, if the teacher's paths start from a₀·x + σ₀·noise.
    """

    def __init__(
        self,
        sampler: Sampler,
        teacher: Flow,
        fake: nn.Module,
        initial_scales: tuple[float, float] = (0.0, 1.0),
    ) -> None:
        super().__init__()
        self.sampler = sampler
        self.teacher = teacher
        self.fake = fake
        self.initial_scales = initial_scales
        self.times = make_uniform_time_sampler(*TIME_RANGE)
        self.matching = Matching(self.times)

    def forward(self, flow: Flow, pair: Pair, progress: StageProgress = 1.0) -> ObjectiveOutput:
        sample = self.sampler(flow, pair.x0, pair.cond)
        with torch.no_grad():
            x0, x, cond = self._pair_with_noise(sample, pair.cond)
            t = self.times(torch.rand(len(x), device=x.device))
            xt = interpolate(x0, x, t)
            teacher_estimate = jump(self.teacher, xt, t, 1.0, cond)
            scale = (x - teacher_estimate).abs().reshape(len(x), -1).mean(1)
            scale = scale.clamp(min=MIN_RELATIVE_SCALE * scale.mean() + 1e-8)
            difference = jump(self.fake, xt, t, 1.0, cond) - teacher_estimate
            target = x - difference / broadcast_like(scale, x)
        loss = compute_mean_square(sample - target).mean() / 2
        return ObjectiveOutput({"distribution": loss}, sample)

    def compute_fake_losses(self, flow: Flow, batch: Batch) -> Losses:
        """Return the flow-matching loss of ``fake`` on new samples of the student."""
        x0, _, cond = batch.pair
        with torch.no_grad():
            sample = self.sampler(flow, torch.randn_like(x0), cond)
        return {"fake": self.matching(self.fake, self._pair_with_noise(sample, cond)).loss}

    def get_phases(self, flow: nn.Module) -> list[Phase]:
        fake_phase = Phase(self.fake, lambda batch: self.compute_fake_losses(flow, batch))
        return [*super().get_phases(flow), fake_phase]

    def _pair_with_noise(self, x: Tensor, cond: Condition) -> Pair:
        a, sigma = self.initial_scales
        return Pair(a * x + sigma * torch.randn_like(x), x, cond)
