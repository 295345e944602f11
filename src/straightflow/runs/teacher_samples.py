"""The teacher's own samples, which replace the data in a run without any."""

import math
from functools import partial

import torch
from torch import Tensor

from straightflow.couplings import Generate
from straightflow.flows import Condition, apply_guidance, map_tensors, split_batches
from straightflow.models.model import Model
from straightflow.recipes.context import choose_batch_size
from straightflow.recipes.pairs import PAIR_BATCH_SIZE, build_pair_memory
from straightflow.runs.batch_sources import BatchSource
from straightflow.runs.plan import Plan
from straightflow.solvers import solve

EULER_NFE = 24
MULTISTEP_NFE_AT_32_PX = 8
"""They are more accurate than ``EULER_NFE``. They grow with the side's square root, so that the
first call's noise-to-signal ratio grows with the side."""
POOL_BATCHES = 128
POOL_REFRESH_STEPS = 16
FILL_STEPS_PER_CALL = 0.7
"""Training steps per teacher's call while the pool fills. Each side then takes half of the time."""


class TeacherSamplePool(BatchSource):
    """A pool of the teacher's samples, of which one batch at a time is replaced."""

    def __init__(self, plan: Plan, teacher: Model, model: Model) -> None:
        super().__init__()
        recipe = plan.recipe
        sample_teacher, nfe = _make_solver(plan, teacher)
        clip_bound = model.codec.clip_bound

        def generate(noise: Tensor, cond: Condition) -> Tensor:
            batches = split_batches(teacher.sample_batch_size, noise, cond)
            x = torch.cat([sample_teacher(*batch) for batch in batches])
            return x if clip_bound is None else x.clamp(-clip_bound, clip_bound)

        self.generate = generate
        self.draw_labels = teacher.conditioner.draw_examples
        self.prompts = plan.cond
        self.shape = plan.data_spec.shape
        self.device = plan.context.device
        batch_size = choose_batch_size(plan.config, PAIR_BATCH_SIZE, plan.data_spec, plan.context)
        self.pool_batch_size = min(batch_size, teacher.sample_batch_size)
        self.pool = None
        if recipe.requires_real_examples:
            # A large teacher would take most of a short run to fill the pool at once.
            fill_steps = min(POOL_REFRESH_STEPS, math.ceil(FILL_STEPS_PER_CALL * nfe))
            self.pool = build_pair_memory(
                model,
                plan.context,
                generate,
                batch_size=self.pool_batch_size,
                memory_batches=POOL_BATCHES,
                refresh_steps=POOL_REFRESH_STEPS,
                fill_steps=1 if model.spec.network.is_lightweight() else fill_steps,
            )

    def forward(self, batch_size: int) -> tuple[Tensor, Condition]:
        zeros = torch.zeros(batch_size, *self.shape, dtype=torch.float32, device=self.device)
        if self.pool is None:
            return zeros, self.draw_conditions(batch_size)
        return self.pool(zeros, self.draw_conditions(self.pool_batch_size))[1:]

    def draw_reference(self, count: int) -> tuple[Tensor, Condition]:
        noise = torch.randn(count, *self.shape, device=self.device)
        cond = self.draw_conditions(count)
        return self.generate(noise, cond), cond

    def draw_conditions(self, count: int) -> Condition:
        if self.prompts is None:
            cond = self.draw_labels(count)
        else:
            cond = self.prompts[torch.randint(len(self.prompts), (count,))]
        return map_tensors(lambda tensor: tensor.to(self.device), cond)


def _make_solver(plan: Plan, teacher: Model) -> tuple[Generate, int]:
    """Return the teacher's guided map from noise to samples, and its number of calls."""
    recipe, data = plan.recipe, plan.data_spec
    is_ode = teacher.spec.sampler.is_ode
    flow, nfe = apply_guidance(teacher.flow, recipe.guidance), EULER_NFE
    if not recipe.requires_real_examples and (pairs := recipe.pairs) is not None:
        nfe = pairs.solver_nfe or nfe
        if is_ode:  # Validation then compares with samples like its pairs.
            return partial(pairs.integrate, teacher.flow, recipe.guidance), nfe
    elif plan.task.has_large_teacher and data.kind == "pixels":
        nfe = round(MULTISTEP_NFE_AT_32_PX * math.sqrt(max(32, *data.shape[1:]) / 32))
        if is_ode:
            return partial(solve, flow, method="multistep", nfe=nfe), nfe
    return partial(teacher.sampler, flow, nfe=nfe), nfe
