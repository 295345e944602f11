"""The training loop. It knows no method's name, accesses no file and prints nothing."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from straightflow.budgets import Budget
from straightflow.errors import StraightflowError
from straightflow.flows import select_rows
from straightflow.objectives import Batch
from straightflow.runtime.device import DeviceContext
from straightflow.runtime.randomness import fork_seeded_rng
from straightflow.training.stage import DrawBatch, Stage
from straightflow.training.state import State
from straightflow.training.step import TrainingStep

MAX_CONSECUTIVE_NONFINITE_STEPS = 50
GRAPH_STEPS_PER_REPORT = 16
"""CUDA graph replays that are queued between reports, each of which waits for the device."""
BUDGET_TOLERANCE = 1e-9
SHARE_TOLERANCE = 1e-6


class Progress(NamedTuple):
    """A report from the loop. The counts cover the steps since the previous report.

    Attributes:
        hyperparameters: The stage's batch size and peak learning rates.
    """

    stage: str
    step: int
    budget_fraction: float
    losses: dict[str, float]
    example_count: int
    skipped_count: int
    has_critic: bool
    hyperparameters: dict[str, float]
    is_last_stage: bool = True


def fit(
    state: State,
    stages: Iterable[Stage],
    draw: DrawBatch,
    budget: Budget,
    *,
    seed: int = 0,
    context: DeviceContext | None = None,
) -> Iterator[Progress]:
    """Train ``state`` through ``stages``, whose shares sum to 1. The result is ``state.average``.

    ``state`` can be saved at every yield. A stage is requested only when the previous one has
    ended, so a generator of stages can use the weights trained so far.

    Args:
        context: Where ``state`` and the batches are; by default, the flow's device in float32.
    """
    context = context or DeviceContext(next(state.flow.parameters()).device)
    distributed = context.distributed
    remaining_stages = iter(stages)
    end = 0.0

    def get_budget_fraction() -> float:
        return distributed.all_reduce_max(budget(state.step))[0]

    for index in itertools.count():
        with fork_seeded_rng(context.device, seed, 0, index):  # A stage may initialize a critic.
            if (stage := next(remaining_stages, None)) is None:
                break
        start = end
        end += stage.share
        if stage.share < 0 or end > 1 + SHARE_TOLERANCE:
            break
        if index < state.stage_index:
            continue
        if index > state.stage_index:
            state.inherited_share = max(0.0, start - get_budget_fraction())
        start -= state.inherited_share
        share = stage.share + state.inherited_share
        training_step = _enter_stage(state, stage, index, context, seed)
        steps_per_report = GRAPH_STEPS_PER_REPORT if stage.use_cuda_graph else 1
        nonfinite_step_count = 0
        while (
            not state.is_stage_stopped
            and (budget_fraction := get_budget_fraction()) < end - BUDGET_TOLERANCE
        ):
            finite_flags: list[Tensor] = []
            while len(finite_flags) < steps_per_report and budget_fraction < end - BUDGET_TOLERANCE:
                with fork_seeded_rng(context.device, seed, state.step):
                    batch = _draw_batch(
                        stage, stage.draw or draw, (budget_fraction - start) / share
                    )
                    losses, is_finite = training_step(batch)
                finite_flags.append(is_finite)
                state.step += 1
                state.stage_step += 1
                budget_fraction = get_budget_fraction()
            skipped_count = len(finite_flags) - int(torch.stack(finite_flags).sum())
            is_all_skipped = skipped_count == len(finite_flags)
            nonfinite_step_count = nonfinite_step_count + skipped_count if is_all_skipped else 0
            if nonfinite_step_count >= MAX_CONSECUTIVE_NONFINITE_STEPS:
                raise StraightflowError(
                    f"Training diverged: stage {stage.name!r} had {nonfinite_step_count} "
                    "consecutive non-finite steps. Lower --learning-rate or use --precision fp32, "
                    "with a new --out."
                )
            yield Progress(
                stage=stage.name,
                step=state.step,
                budget_fraction=min(budget_fraction, 1.0),
                losses={name: float(distributed.all_reduce_mean(x)) for name, x in losses.items()},
                example_count=len(finite_flags) * stage.batch_size,
                skipped_count=skipped_count,
                has_critic=len(stage.optimizers) > 1,
                hyperparameters=training_step.get_hyperparameters(),
                is_last_stage=end > 1 - SHARE_TOLERANCE,
            )
    if stage is not None or end < 1 - SHARE_TOLERANCE:
        raise StraightflowError(f"The stages' shares sum to {end:g}. Give shares that sum to 1.")


def _enter_stage(
    state: State, stage: Stage, index: int, context: DeviceContext, seed: int
) -> TrainingStep:
    if stage.batch_size < (world_size := context.distributed.world_size):
        raise StraightflowError(
            f"batch_size={stage.batch_size} is less than the {world_size} processes. "
            "Raise --batch-size."
        )
    training_step = TrainingStep(state, stage, context, seed)
    components = {
        "objective": stage.objective,
        "coupling": stage.coupling,
        "teacher": stage.teacher,
    }
    optimizers = {f"optimizer_{i}": each for i, each in enumerate(training_step.optimizers)}
    state.enter_stage(index, components | optimizers)
    return training_step


def _draw_batch(stage: Stage, draw: DrawBatch, progress: float) -> Batch:
    real, cond, *indices = draw(stage.batch_size * stage.reals_per_pair)
    examples = real, cond
    if stage.reals_per_pair > 1:
        examples = select_rows(examples, slice(stage.batch_size))
    return Batch(stage.coupling(*examples), real, cond, progress, *indices)
