"""The default under a numeric condition: flow matching, then the energy score of the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Self

from straightflow.config.recipe_options import PairOptions
from straightflow.objectives import EnergyScore, Objective
from straightflow.objectives.energy import make_norm_distance, make_pyramid_distance
from straightflow.recipes.base import Recipe
from straightflow.recipes.context import StageContext
from straightflow.recipes.critics import CRITIC_OPTIONS, CriticConfig
from straightflow.recipes.matching import build_paired_matching_stages
from straightflow.recipes.options import OptionReader, Task
from straightflow.training import Stage

ADVERSARIAL_WEIGHT = 0.01


@dataclass(frozen=True, kw_only=True)
class PairedRecipe(Recipe):
    """Every step learns from real pairs, so no part of the budget imitates an unfinished teacher.

    Attributes:
        repulsion: See ``EnergyScore``.
        adversarial_weight: The weight of a GAN loss beside the energy score.
    """

    sampler_kind = "fixed-knots"

    repulsion: float
    adversarial_weight: float

    @staticmethod
    def suits(options: OptionReader, task: Task) -> bool:
        requests_pairs = any(field.name in options.explicit for field in fields(PairOptions))
        return task.is_paired and not requests_pairs

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        options.read_guidance(task, uses_teacher=False)
        weight, reason = 0.0, f"in fast on {task.data.kind}"
        if task.data.kind == "pixels":
            # A critic raises the error and halves the steps, so it runs only if it is configured.
            requests_critic = any(
                options.explicit.get(name, "none") != "none" for name in CRITIC_OPTIONS
            )
            weight = options.read("adversarial", ADVERSARIAL_WEIGHT if requests_critic else 0.0)
            reason = "with --adversarial 0"
        return cls(
            pretraining=options.read("pretraining", task.select(images=0.2, arrays=0.7)),
            repulsion=options.read("repulsion", task.select(images=0.5, arrays=0.9)),
            adversarial_weight=weight,
            critic=CriticConfig.from_options_if(weight, reason, options, task),
        )

    @property
    def prefers_preconditioning(self) -> bool:
        return True

    @property
    def unrolls_sampler(self) -> bool:
        return True

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        yield from build_paired_matching_stages(context, self.pretraining)
        is_image = context.model.spec.data.is_image
        distance = make_pyramid_distance() if is_image else make_norm_distance()
        objective: Objective = EnergyScore(context.model.sampler, distance, self.repulsion)
        if self.critic is not None:
            objective = self.critic.build_objective(
                context, objective, weight=self.adversarial_weight
            )
        yield context.make_stage(
            "energy score",
            objective,
            share=1 - self.pretraining,
            # Each example takes two samples.
            batch_size=max(1, context.get_batch_size(32) // 2),
            micro_batch=max(1, context.micro_batch // 2),
            optimizer=context.make_optimizer_config(2.0 if is_image else 1.0),
            critic_optimizer=self.critic.optimizer if self.critic else None,
        )
