"""The settings of generated pairs, and the pair memory that recipes build from them."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from straightflow.config.recipe_options import PairSolver
from straightflow.couplings import Generate, PairMemory
from straightflow.errors import StraightflowError
from straightflow.flows import Condition, apply_guidance, split_batches
from straightflow.models.flow_model import FlowModel
from straightflow.models.model import Model
from straightflow.recipes.context import StageContext
from straightflow.recipes.options import OptionReader, Task
from straightflow.runtime.device import DeviceContext
from straightflow.solvers import FINE_STEP_COUNT, solve

PAIR_BATCH_SIZE = 16
"""The batch size of a stage that trains on generated pairs, for images on a CPU."""
MAX_MEMORY_BYTES = 8 * 2**30
MAX_DEFAULT_MEMORY_BYTES = 2**30


@dataclass(frozen=True, kw_only=True)
class PairConfig:
    """
    Attributes:
        solver_nfe: None for rk45, which chooses its own steps.
        memory_batches: ASFM's k.
        refresh_steps: ASFM's freq. With 0, a full memory is never refreshed.
        fill_steps: The steps per generated batch until then.
    """

    solver: PairSolver
    solver_nfe: int | None
    memory_batches: int
    refresh_steps: int
    fill_steps: int

    @classmethod
    def from_options(
        cls,
        options: OptionReader,
        task: Task,
        *,
        solver_nfe: int,
        memory_batches: int,
        refresh_steps: int,
        solver: PairSolver = "euler",
        fill_steps: int = 1,
    ) -> Self:
        """The keyword arguments are the recipe's defaults."""
        solver = options.read("solver", solver)
        if solver == "rk45":
            options.deactivate("with rk45", "solver_nfe")
        default_batches = min(memory_batches, MAX_DEFAULT_MEMORY_BYTES // task.pair_batch_bytes)
        memory_batches = options.read("pair_memory_batches", max(1, default_batches))
        if memory_batches * task.pair_batch_bytes > MAX_MEMORY_BYTES:
            raise StraightflowError(
                f"{memory_batches} batches of pairs would take over {MAX_MEMORY_BYTES // 2**30} "
                "GiB. Lower --pair-memory-batches or --batch-size."
            )
        return cls(
            solver=solver,
            solver_nfe=None if solver == "rk45" else options.read("solver_nfe", solver_nfe),
            memory_batches=memory_batches,
            refresh_steps=options.read("refresh", refresh_steps),
            fill_steps=fill_steps,
        )

    def integrate(
        self, flow: FlowModel, guidance: float, x: Tensor, cond: Condition, start: float = 0.0
    ) -> Tensor:
        """Solve the guided ``flow``'s ODE from ``x`` at ``start`` to t = 1."""
        nfe = self.solver_nfe or FINE_STEP_COUNT
        with flow.force_float32(self.solver == "rk45"):
            guided_flow = apply_guidance(flow, guidance)
            return solve(guided_flow, x, cond, method=self.solver, nfe=nfe, start=start)

    def make_generator(
        self,
        context: StageContext,
        flow: FlowModel,
        guidance: float = 1.0,
        clip_bound: float | None = None,
    ) -> Generate:
        """Return the ODE solver's map along ``flow``, from the sampler's start to t = 1."""
        sampler = context.model.sampler

        def generate(noise: Tensor, cond: Condition) -> Tensor:
            x, cond = sampler.compute_start(noise, cond)
            batches = split_batches(4 * context.micro_batch, x, cond)  # No activations are saved.
            x = torch.cat(
                [self.integrate(flow, guidance, z, c, sampler.times[0]) for z, c in batches]
            )
            return x if clip_bound is None else x.clamp(-clip_bound, clip_bound)

        return generate

    def build_memory(
        self, context: StageContext, generate: Generate, generate_initial: Generate | None = None
    ) -> PairMemory:
        return build_pair_memory(
            context.model,
            context.device,
            generate,
            batch_size=context.get_batch_size(PAIR_BATCH_SIZE),
            memory_batches=self.memory_batches,
            refresh_steps=self.refresh_steps,
            generate_initial=generate_initial,
            fill_steps=self.fill_steps,
        )


def build_pair_memory(
    model: Model,
    context: DeviceContext,
    generate: Generate,
    *,
    batch_size: int,
    memory_batches: int,
    refresh_steps: int,
    generate_initial: Generate | None = None,
    fill_steps: int = 1,
) -> PairMemory:
    """Return a memory for ``model``'s examples, whose generation is divided among the ranks."""
    shape = (batch_size, *model.spec.data.shape)
    distribute = context.distributed.distribute_batches
    return PairMemory(
        distribute(generate),
        torch.empty(shape, dtype=model.codec.pair_dtype, device=context.device),
        memory_batches,
        refresh_steps,
        model.conditioner.make_placeholder(batch_size, context.device),
        generate_initial and distribute(generate_initial),
        fill_steps,
    )
