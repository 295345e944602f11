"""Flow matching, as a recipe and as the first stage of most others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.recipe_options import TimeDistribution
from straightflow.couplings import Coupling, add_condition_dropout, independent, transport
from straightflow.objectives import Matching
from straightflow.objectives.augmentation import AugmentedMatching
from straightflow.objectives.matching import (
    TimeSampler,
    make_logit_normal_time_sampler,
    make_uniform_time_sampler,
)
from straightflow.recipes.base import Recipe
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.context import MATCHING_BATCH_SIZE, StageContext
from straightflow.recipes.options import OptionReader, Task
from straightflow.training import Stage
from straightflow.training.stage import DrawBatch

MIN_PRETRAINING_WITHOUT_PRIOR = 0.45
MAX_AUGMENTED_EXAMPLES = 10_000
MAX_FULL_BATCH_SIDE = 96
"""A larger image's many positions already average the gradient."""
TIME_SAMPLERS: dict[TimeDistribution, TimeSampler] = {
    "uniform": make_uniform_time_sampler(),
    "logit-normal": make_logit_normal_time_sampler(0.3),
}


@dataclass(frozen=True, kw_only=True)
class FlowMatchingRecipe(Recipe):
    """Regress the velocity: a 1-rectified flow."""

    sampler_kind = "ode"
    drops_conditions = True

    times: TimeDistribution

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        times = read_times(options, task)
        return cls(times=times, guidance=options.read_guidance(task, uses_teacher=False))

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        return build_matching_stages(context, 1.0, TIME_SAMPLERS[self.times])


@dataclass(frozen=True, kw_only=True)
class OtCfmRecipe(FlowMatchingRecipe):
    """Flow matching on optimal transport within each batch (Tong et al., 2024)."""

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        times: TimeDistribution = options.read("times", "uniform")
        return cls(times=times, guidance=options.read_guidance(task, uses_teacher=False))

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        return build_matching_stages(context, 1.0, TIME_SAMPLERS[self.times], transport)


def read_pretraining(options: OptionReader, task: Task, default: float) -> float:
    """Return the fraction of the budget for a first stage of flow matching."""
    if default and not (task.has_mixture_prior or task.data.is_image):
        default = max(default, MIN_PRETRAINING_WITHOUT_PRIOR)
    return options.read("pretraining", 0.0 if task.is_pretrained else default)


def read_times(options: OptionReader, task: Task, share: float = 1.0) -> TimeDistribution:
    """Return the distribution of t for a flow-matching stage that has ``share`` of the budget."""
    default: TimeDistribution = "logit-normal" if task.data.is_image else "uniform"
    if share == 0:
        options.deactivate("without a flow-matching stage", "times")
        return default
    return options.read("times", default)


def build_matching_stages(
    context: StageContext,
    share: float,
    times: TimeSampler,
    coupling: Coupling = independent,
    draw: DrawBatch | None = None,
    optimizer: OptimizerConfig | None = None,
) -> Iterator[Stage]:
    """Yield a flow-matching stage, unless its ``share`` of the budget is 0."""
    if share == 0:
        return
    will_be_guided = context.model.spec.supports_guidance or context.guidance != 1
    objective = Matching(times)
    count = context.augmented_example_count
    if (
        count
        and count <= MAX_AUGMENTED_EXAMPLES
        and context.model.spec.network.accepts_augmentation
    ):
        objective = AugmentedMatching(times, count / context.device.distributed.world_size)
    has_codes = isinstance(draw, CodedExamples)
    yield context.make_stage(
        "flow matching",
        objective,
        add_condition_dropout(coupling) if will_be_guided else coupling,
        share=share,
        batch_size=context.get_batch_size(
            MATCHING_BATCH_SIZE, MAX_FULL_BATCH_SIDE if has_codes else None
        ),
        draw=draw,
        optimizer=optimizer,
    )


def build_paired_matching_stages(context: StageContext, share: float) -> Iterator[Stage]:
    """Yield the first stage of a preconditioned flow, which is no later stage's teacher.

    Near t = 1 its loss would mostly amplify the error of a mean that x_t already reveals.
    """
    last_knot = max(0.5, context.knots[-1])
    times = make_uniform_time_sampler(0.0, last_knot + 0.4 * (1 - last_knot))
    # A user's network may have no normalization, and can then fail at the higher rate.
    lr_factor = 1.0 if context.model.spec.network.is_user_defined else 2.0
    optimizer = context.make_optimizer_config(lr_factor, decay_fraction=0.3)
    return build_matching_stages(context, share, times, optimizer=optimizer)
