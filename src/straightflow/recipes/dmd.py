"""Distribution matching distillation."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from straightflow.flows import apply_guidance, compute_velocity
from straightflow.objectives import DistributionMatching
from straightflow.recipes.base import Recipe
from straightflow.recipes.context import StageContext
from straightflow.recipes.matching import TIME_SAMPLERS, build_matching_stages, read_pretraining
from straightflow.recipes.options import OptionReader, Task
from straightflow.training import Stage

BETAS = (0.0, 0.99)
"""Momentum would make the student overshoot a target that moves with it."""
EMA_DECAY = 0.97


@dataclass(frozen=True, kw_only=True)
class DmdRecipe(Recipe):
    """DMD2: the sampler follows the teacher's score, less that of its own samples.

    Attributes:
        fake_updates: Updates of the network of the student's samples, for each of the student's.
        fake_learning_rate: That network's, or None for the family's flow-matching rate.
    """

    sampler_kind = "fixed-knots"
    max_nfe = 32  # It backpropagates through every call.

    fake_updates: int
    fake_learning_rate: float | None

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        return cls(
            pretraining=read_pretraining(options, task, 0.5),
            guidance=options.read_guidance(task, uses_teacher=True),
            fake_updates=options.read("fake_updates", 5),
            fake_learning_rate=options.read("critic_learning_rate", None),
        )

    @property
    def uses_teacher(self) -> bool:
        return True

    @property
    def requires_real_examples(self) -> bool:
        return self.pretraining > 0

    @property
    def unrolls_sampler(self) -> bool:
        return True

    @property
    def extra_weight_copies(self) -> int:
        return 4  # The second network, its two moments, and the validator's snapshot.

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        yield from build_matching_stages(context, self.pretraining, TIME_SAMPLERS["uniform"])
        teacher = context.get_teacher()
        fake = context.copy_average()
        for weight in fake.parameters():
            weight.requires_grad_(weight.is_floating_point())
        objective = DistributionMatching(
            context.model.sampler,
            # As a plain function, the teacher is not saved a second time with the objective.
            partial(compute_velocity, apply_guidance(teacher, context.guidance)),
            fake,
            (0.0, 1.0) if self.pretraining else teacher.get_initial_scales(),
        )
        fake_optimizer = context.make_optimizer_config(
            1.0, decay_fraction=0.0, muon_learning_rate=None, update_count=self.fake_updates
        )
        if self.fake_learning_rate is not None:
            fake_optimizer = replace(fake_optimizer, learning_rate=self.fake_learning_rate)
        yield context.make_stage(
            "distribution matching",
            objective,
            share=1 - self.pretraining,
            batch_size=context.get_batch_size(8),
            optimizer=context.make_optimizer_config(0.3, betas=BETAS, momentum=0.5),
            critic_optimizer=fake_optimizer,
            ema_decay=EMA_DECAY,
            teacher=teacher,
        )
