"""Consistency-FM, and the plain consistency training that its paper compares it with."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Literal, Self

from straightflow.config.recipe_options import PathName, TimeDistribution
from straightflow.config.specs import SamplerKind
from straightflow.errors import StraightflowError
from straightflow.flows import PATHS, apply_guidance, compute_velocity
from straightflow.objectives import Consistency, Objective
from straightflow.objectives.matching import make_knot_time_sampler, shift_time_sampler
from straightflow.recipes.base import Recipe
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.context import StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.recipes.matching import (
    TIME_SAMPLERS,
    build_matching_stages,
    build_paired_matching_stages,
    read_pretraining,
    read_times,
)
from straightflow.recipes.options import OptionReader, Task
from straightflow.training import Stage

MIN_BF16_GAP = 0.01
"""bfloat16's rounding would dominate the difference across a smaller gap."""


@dataclass(frozen=True, kw_only=True)
class ConsistencyTrainingRecipe(Recipe):
    """Predict the sample itself from any time, with no teacher (Song et al., 2023)."""

    sampler_kind: ClassVar[SamplerKind] = "renoising"

    times: TimeDistribution
    target: Literal["live", "ema"]
    first_gap: float
    gap: float
    floor: float
    at_knots: float
    reduction: Literal["mean", "sum"]

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        return cls(**cls.read_shared_options(options, task))

    @staticmethod
    def read_shared_options(
        options: OptionReader,
        task: Task,
        segment_count: int = 1,
        uses_teacher: bool = False,
        allows_pretraining: bool = True,
        is_paired: bool = False,
    ) -> dict[str, Any]:
        default_pretraining = task.select(images=0.5, arrays=0.15) if allows_pretraining else 0.0
        gap = task.select(images=0.16, arrays=0.08 if uses_teacher else 0.02) / segment_count
        array_floor = 0.03 if allows_pretraining and not task.has_mixture_prior else 1e-3
        floor = task.select(images=0.01, arrays=array_floor)
        at_knots = task.select(images=0.3, arrays=0.0)
        if is_paired:
            default_pretraining, gap, floor, at_knots = 0.5, 0.1 / segment_count, 0.1, 0.3
        pretraining = read_pretraining(options, task, default_pretraining)
        return {
            "pretraining": pretraining,
            "times": read_times(options, task, pretraining),
            "guidance": options.read_guidance(task, uses_teacher),
            "target": options.read("target", "live"),
            "first_gap": options.read(
                "first_gap", options.explicit.get("gap", 0.5 / segment_count)
            ),
            "gap": options.read("gap", gap),
            "floor": options.read("floor", floor),
            "at_knots": options.read("at_knots", at_knots),
            "reduction": options.read("reduction", "mean"),
        }

    @property
    def requires_float32(self) -> bool:
        return self.gap < MIN_BF16_GAP

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        yield from build_matching_stages(context, self.pretraining, TIME_SAMPLERS[self.times])
        objective = Consistency(segments=1, alpha=0.0, **self.make_objective_options(context))
        yield _make_stage(context, "consistency training", objective, share=1 - self.pretraining)

    def make_objective_options(self, context: StageContext) -> dict[str, Any]:
        return {
            "gap": (self.first_gap, self.gap),
            "floor": self.floor,
            "times": make_knot_time_sampler(context.knots, self.at_knots),
            # As a plain function, the average is not saved a second time with the objective.
            "target": partial(compute_velocity, context.model.flow)
            if self.target == "ema"
            else None,
            "reduction": self.reduction,
        }


@dataclass(frozen=True, kw_only=True)
class ConsistencyRecipe(ConsistencyTrainingRecipe):
    """Consistency-FM: one segment per call, distilled or trained directly.

    Attributes:
        is_distilled: Whether the next point comes from a teacher's step, and not from the data.
        is_paired: Whether it trains a preconditioned flow on the data.
        starts_from_prior: Whether the segments may start at t > 0, from the closed-form prior.
        gan_fraction: The final fraction of consistency training that adds the GAN loss.
    """

    sampler_kind = "segments"

    is_distilled: bool
    is_paired: bool
    starts_from_prior: bool
    alpha: float
    boundary: float
    boundary_from: float
    segment_weights: tuple[float, ...]
    gan_fraction: float

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Self:
        path: PathName = options.read("path", "straight")
        is_straight = path == "straight"
        # The first stage of a preconditioned flow has its own distribution of times.
        can_pair = task.is_paired and is_straight and "times" not in options.explicit
        default_next_point = "teacher" if is_straight and not can_pair else "data"
        is_distilled = options.read("next_point", default_next_point) == "teacher"
        is_paired = can_pair and not is_distilled
        gan_fraction = options.read("gan", 0.0)
        has_prior = task.has_mixture_prior and not (
            task.data.condition.fields or task.is_format_1_run
        )
        can_start_late = has_prior and is_straight and task.data.kind == "pixels"
        default_start = "noise" if options.preset else "auto"
        options.deactivate("with this network, path, condition or kind of data", "start")
        recipe = cls(
            path=path,
            is_distilled=is_distilled,
            is_paired=is_paired,
            starts_from_prior=can_start_late and options.read("start", default_start) == "auto",
            alpha=options.read("alpha", 1e-5),
            boundary=options.read("boundary", 1.0),
            boundary_from=options.read("boundary_from", 0.0 if is_straight else 0.5),
            segment_weights=options.read("segment_weights", (1.0,) * task.nfe),
            gan_fraction=gan_fraction,
            critic=CriticConfig.from_options_if(gan_fraction, "without --gan", options, task),
            **cls.read_shared_options(
                options, task, task.nfe, is_distilled, is_straight, is_paired
            ),
        )
        if len(recipe.segment_weights) != task.nfe:
            raise StraightflowError(f"--segment-weights needs {task.nfe} values, one per segment.")
        if not is_straight and (is_distilled or recipe.pretraining):
            raise StraightflowError(
                "--path vp trains directly on data, because flow matching and teachers use the "
                "straight path. Remove --next-point and --pretraining."
            )
        return recipe

    @property
    def uses_teacher(self) -> bool:
        return self.is_distilled

    @property
    def allows_late_start(self) -> bool:
        return self.starts_from_prior

    @property
    def start_noise_gain(self) -> float:
        return 2.0  # The consistency loss keeps the prior's errors, which reduce the diversity.

    @property
    def prefers_preconditioning(self) -> bool:
        return self.is_paired

    @property
    def unrolls_sampler(self) -> bool:
        return self.critic is not None

    @property
    def retains_graph(self) -> bool:
        return self.critic is not None  # The adaptive GAN weight needs two more gradients.

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        start, source = context.knots[0], CodedExamples.from_context(context)
        if self.is_paired:
            yield from build_paired_matching_stages(context, self.pretraining)
        else:
            times = shift_time_sampler(TIME_SAMPLERS[self.times], start)
            yield from build_matching_stages(context, self.pretraining, times, draw=source)
        teacher = context.get_teacher() if self.is_distilled else None
        options: dict[str, Any] = self.make_objective_options(context) | {
            "segments": len(context.knots),
            "start": start,
            "alpha": self.alpha,
            "boundary": self.boundary,
            "weights": self.segment_weights if set(self.segment_weights) != {1} else None,
            "path": PATHS[self.path],
            "teacher": teacher
            and partial(compute_velocity, apply_guidance(teacher, context.guidance)),
        }
        share = 1 - self.pretraining
        yield _make_stage(
            context,
            "consistency",
            Consistency(boundary_from=self.boundary_from, **options),
            share=share * (1 - self.gan_fraction),
            teacher=teacher,
            draw=source,
        )
        if self.critic is not None:
            options["gap"] = self.gap
            inner = Consistency(integrate_to_end=True, **options)
            yield _make_stage(
                context,
                "consistency with a GAN",
                self.critic.build_objective(context, inner, source, loss="hinge", adaptive=True),
                share=share * self.gan_fraction,
                critic_optimizer=self.critic.optimizer,
                teacher=teacher,
                draw=source,
            )


def _make_stage(context: StageContext, name: str, objective: Objective, **options: Any) -> Stage:
    return context.make_stage(
        name,
        objective,
        optimizer=context.make_fine_tuning_config(),
        **options,
    )
