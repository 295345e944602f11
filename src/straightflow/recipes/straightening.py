"""Recipes that straighten a flow by training it on the pairs that it generates."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from straightflow.config.recipe_options import TimeDistribution
from straightflow.networks.features import LPIPS
from straightflow.objectives import Matching, Objective, Perceptual
from straightflow.objectives.matching import make_knot_time_sampler
from straightflow.recipes.base import Recipe
from straightflow.recipes.context import FeatureExtractors, StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.recipes.matching import (
    TIME_SAMPLERS,
    build_matching_stages,
    read_pretraining,
    read_times,
)
from straightflow.recipes.options import OptionReader, Task
from straightflow.recipes.pairs import PAIR_BATCH_SIZE, PairConfig
from straightflow.runtime.device import DeviceContext
from straightflow.training import Stage


@dataclass(frozen=True, kw_only=True)
class StraighteningRecipe(Recipe):
    sampler_kind = "straight-ode"

    pairs: PairConfig
    times: TimeDistribution
    at_knots: float
    floor: float

    @staticmethod
    def read_shared_options(
        options: OptionReader, task: Task, *, memory_batches: int, refresh_steps: int
    ) -> dict[str, Any]:
        pretraining = read_pretraining(options, task, task.select(images=0.35, arrays=0.15))
        return {
            "pretraining": pretraining,
            "times": read_times(options, task, pretraining),
            "guidance": options.read_guidance(task, uses_teacher=True),
            "at_knots": options.read("at_knots", 0.7),
            "floor": options.read("floor", task.select(images=0.0, arrays=0.01)),
            "pairs": PairConfig.from_options(
                options,
                task,
                solver_nfe=task.select(images=12, arrays=48),
                memory_batches=memory_batches,
                refresh_steps=refresh_steps,
            ),
        }

    def build_matching_objective(self, context: StageContext) -> Objective:
        return Matching(make_knot_time_sampler(context.knots, self.at_knots), self.floor)


@dataclass(frozen=True, kw_only=True)
class ReflowRecipe(StraighteningRecipe):
    """A k-rectified flow (Liu et al., 2023): each round's pairs come from the previous round."""

    rectifications: int

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        memory_batches = task.select(images=512, arrays=256)
        return cls(
            rectifications=options.read("rectifications", 2),
            **cls.read_shared_options(
                options, task, memory_batches=memory_batches, refresh_steps=0
            ),
        )

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        yield from build_matching_stages(context, self.pretraining, TIME_SAMPLERS[self.times])
        for k in range(2, self.rectifications + 1):
            teacher = context.get_teacher() if k == 2 else context.copy_average()
            guidance = context.guidance if k == 2 else 1.0  # The first round learns the guidance.
            yield context.make_stage(
                f"{k}-rectified flow",
                self.build_matching_objective(context),
                self.pairs.build_memory(
                    context, self.pairs.make_generator(context, teacher, guidance)
                ),
                share=(1 - self.pretraining) / (self.rectifications - 1),
                batch_size=context.get_batch_size(PAIR_BATCH_SIZE),
                optimizer=context.make_fine_tuning_config(),
                teacher=teacher,
            )


@dataclass(frozen=True, kw_only=True)
class AsfmRecipe(StraighteningRecipe):
    """Adversarial Self Flow Matching.

    Attributes:
        adversarial_weight: λ1.
        lpips_weight: λ2.
        lpips_features: The weights of LPIPS's VGG-16: auto or a path.
    """

    adversarial_weight: float
    lpips_weight: float
    lpips_features: str

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        has_critic = bool(options.explicit.get("adversarial", True))
        critic = CriticConfig.from_options_if(has_critic, "with --adversarial 0", options, task)
        # This critic corrects a flow quickly, which a small memory passes on to the pairs sooner.
        is_convnext = critic is not None and critic.kind == "convnext"
        adversarial_weight = options.read("adversarial", 0.5 if is_convnext else 0.1)
        lpips_weight = options.read("lpips", 0.0) if task.data.kind == "pixels" else 0.0
        options.deactivate("without --lpips", "lpips_features")
        return cls(
            adversarial_weight=adversarial_weight,
            critic=critic,
            lpips_weight=lpips_weight,
            lpips_features=options.read("lpips_features", "auto") if lpips_weight else "auto",
            **cls.read_shared_options(
                options,
                task,
                memory_batches=task.select(images=32 if is_convnext else 96, arrays=128),
                refresh_steps=task.select(images=8, arrays=32),
            ),
        )

    def load_feature_extractors(self, context: DeviceContext) -> FeatureExtractors:
        extractors = dict(super().load_feature_extractors(context))
        if self.lpips_weight:
            extractors["lpips"] = LPIPS(self.lpips_features, context.dtype).to(context.device)
        return extractors

    def extract_features(self, extractors: FeatureExtractors, x: Tensor) -> list[object]:
        distances = [extractors["lpips"](x, x.detach())] if self.lpips_weight else []
        return [*super().extract_features(extractors, x), *distances]

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        yield from build_matching_stages(context, self.pretraining, TIME_SAMPLERS[self.times])
        yield asfm(self, context)


def asfm(recipe: AsfmRecipe, context: StageContext) -> Stage:
    """Return the stage of ASFM's Algorithm 1."""
    pairs = recipe.pairs
    objective = recipe.build_matching_objective(context)
    if recipe.lpips_weight:
        objective = Perceptual(objective, context.feature_extractors["lpips"], recipe.lpips_weight)
    clip_bound = None
    if recipe.critic is not None:
        weight = recipe.adversarial_weight
        objective = recipe.critic.build_objective(context, objective, weight=weight, loss="hinge")
        # A critic that receives clipped images lets backgrounds drift past the bound. Unclipped
        # pairs would then put real images outside the flow's range, where they cannot be inverted.
        clip_bound = objective.bound
    # Guiding the average would compound at every refresh, so a teacher fills the memory once.
    teacher = context.get_teacher() if context.guidance != 1 or context.initial_teacher else None
    generate_initial = teacher and pairs.make_generator(context, teacher, context.guidance)
    generate = pairs.make_generator(context, context.model.flow, clip_bound=clip_bound)
    return context.make_stage(
        "self-training",
        objective,
        pairs.build_memory(context, generate, generate_initial),
        share=1 - recipe.pretraining,
        batch_size=context.get_batch_size(PAIR_BATCH_SIZE),
        # A partly straightened field maps noise incorrectly, so updates wait for a full memory.
        optimizer=context.make_fine_tuning_config(delay_steps=pairs.memory_batches),
        critic_optimizer=recipe.critic.optimizer if recipe.critic else None,
        teacher=teacher,
    )
