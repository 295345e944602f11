"""MeanFlow: one model that samples in any number of calls."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Self

from straightflow.flows import apply_guidance, compute_velocity
from straightflow.objectives import Generation, MeanFlow
from straightflow.objectives.matching import make_uniform_time_sampler
from straightflow.recipes.adversarial import build_adversarial_stage
from straightflow.recipes.base import Recipe
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.consistency import MIN_BF16_GAP
from straightflow.recipes.context import StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.recipes.matching import build_matching_stages
from straightflow.recipes.options import OptionReader, Task
from straightflow.training import Stage

MATCHING_FRACTION = 0.3
GAN_STEP_COUNTS = (1, 2, 2, 3, 4, 4, 6, 8, 8, 8)


@dataclass(frozen=True, kw_only=True)
class MeanFlowRecipe(Recipe):
    """Flow matching, then mean velocities. On pixels a critic then trains several step counts.

    Attributes:
        is_distilled: Whether the instantaneous velocity comes from a teacher, not from the data.
        at_knots: The probability that a jump starts at the first knot, and that it ends at 1.
        gan_fraction: The critic's fraction of the budget that follows flow matching.
    """

    sampler_kind = "two-time"

    is_image: bool
    is_distilled: bool
    first_gap: float
    gap: float
    floor: float
    at_knots: float
    gan_fraction: float

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        prefers_teacher = task.is_pretrained or not task.data.is_image
        next_point = options.read("next_point", "teacher" if prefers_teacher else "data")
        is_distilled = next_point == "teacher"
        gan_fraction = options.read("gan", 0.8) if task.data.kind == "pixels" else 0.0
        pretraining = 0.0 if task.is_pretrained else 0.25 if gan_fraction else 0.4
        return cls(
            pretraining=options.read("pretraining", pretraining),
            guidance=options.read_guidance(task, is_distilled),
            is_image=task.data.is_image,
            is_distilled=is_distilled,
            first_gap=options.read(
                "first_gap", options.explicit.get("gap", 0.25 if task.data.is_image else 0.1)
            ),
            gap=options.read("gap", task.select(images=0.04, arrays=0.02)),
            # On the data's own pairs, downweighting large errors would shift the modes' shares.
            floor=options.read("floor", 0.03 if is_distilled or task.data.is_image else 0.0),
            at_knots=options.read("at_knots", 0.3),
            gan_fraction=gan_fraction,
            critic=CriticConfig.from_options_if(gan_fraction, "without --gan", options, task),
        )

    @property
    def uses_teacher(self) -> bool:
        return self.is_distilled

    @property
    def allows_late_start(self) -> bool:
        # On images, only a critic corrects the prior's errors. On plain data, a jump from t = 0
        # would have to cancel the sharp instantaneous velocity of a mixture that fits well.
        return self.critic is not None or not self.is_image

    @property
    def unrolls_sampler(self) -> bool:
        return self.critic is not None

    @property
    def requires_float32(self) -> bool:
        return self.gap < MIN_BF16_GAP

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        start, source = context.knots[0], CodedExamples.from_context(context)
        times = make_uniform_time_sampler(start)
        yield from build_matching_stages(context, self.pretraining, times, draw=source)
        teacher = context.get_teacher() if self.is_distilled else None
        objective = MeanFlow(
            teacher and partial(compute_velocity, apply_guidance(teacher, context.guidance)),
            (self.first_gap, self.gap),
            matching_fraction=MATCHING_FRACTION,
            boundary_fraction=self.at_knots,
            start=start,
            floor=self.floor,
        )
        share = 1 - self.pretraining
        yield context.make_stage(
            "mean flow",
            objective,
            share=share * (1 - self.gan_fraction),
            optimizer=context.make_fine_tuning_config(),
            teacher=teacher,
            draw=source,
        )
        if self.critic is not None:
            generation = Generation(context.model.sampler, step_counts=GAN_STEP_COUNTS)
            yield build_adversarial_stage(
                context, self.critic, generation, source, share * self.gan_fraction
            )
