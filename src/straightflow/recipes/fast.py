"""The default: a closed-form start, flow matching from there, then training of the sampler."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from straightflow.objectives import Generation, Objective, ReplayBuffer
from straightflow.objectives.matching import make_uniform_time_sampler
from straightflow.recipes.adversarial import GAN_BETAS, GAN_EMA_DECAY, build_adversarial_stage
from straightflow.recipes.base import Recipe
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.context import StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.recipes.matching import build_matching_stages, read_pretraining
from straightflow.recipes.options import OptionReader, Task
from straightflow.recipes.paired import PairedRecipe
from straightflow.recipes.pairs import PAIR_BATCH_SIZE, PairConfig
from straightflow.training import Stage

REALS_PER_FAKE = 4
"""The critic of a large network receives this many real examples per generated one."""


@dataclass(frozen=True, kw_only=True)
class FastRecipe(Recipe):
    """On pixels a critic trains the sampler. Other data has no pretrained features for a critic,
    so the sampler is regressed on the teacher's ODE solutions.

    Attributes:
        adversarial_weight: The weight of a GAN loss beside that regression.
    """

    sampler_kind = "fixed-knots"
    max_nfe = 32  # It backpropagates through every call.

    adversarial_weight: float = 0.0
    is_latent: bool = False

    @classmethod
    def from_options(cls, options: OptionReader, task: Task) -> Recipe:
        if PairedRecipe.suits(options, task):
            return PairedRecipe.from_options(options, task)
        is_pixels = task.data.kind == "pixels"
        guidance = options.read_guidance(task, uses_teacher=not is_pixels)
        if is_pixels:
            critic = CriticConfig.from_options(options, task, is_deep=True)
            pretraining = read_pretraining(
                options, task, 0.45 if critic.kind == "convnext" else 0.5
            )
            return cls(pretraining=pretraining, guidance=guidance, critic=critic)
        pretraining = read_pretraining(options, task, 0.5)
        is_latent = task.data.kind == "latents"
        has_real_latents = is_latent and task.is_pretrained and task.has_data
        weight = options.read("adversarial", 0.1) if has_real_latents else 0.0
        reason = "with --adversarial 0" if has_real_latents else f"in fast on {task.data.kind}"
        return cls(
            pretraining=pretraining,
            guidance=guidance,
            critic=CriticConfig.from_options_if(weight, reason, options, task),
            pairs=_read_pair_config(options, task),
            adversarial_weight=weight,
            is_latent=is_latent,
        )

    @property
    def allows_late_start(self) -> bool:
        return not self.is_latent  # Latents have no critic to correct the prior's errors.

    @property
    def uses_critic_only(self) -> bool:
        return self.pairs is None

    @property
    def unrolls_sampler(self) -> bool:
        return True

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        if self.pairs is not None:
            return self._build_regression_stages(context, self.pairs)
        assert self.critic is not None
        if context.model.spec.network.is_large(context.model.flow) and not self.pretraining:
            return self._build_large_network_stages(context, self.critic)
        return self._build_adversarial_stages(context, self.critic)

    def _build_adversarial_stages(
        self, context: StageContext, critic: CriticConfig
    ) -> Iterator[Stage]:
        first_knot, last_knot = context.knots[0], context.knots[-1]
        # The sampler evaluates the flow only at its knots, so other times matter little.
        times = make_uniform_time_sampler(
            max(0, first_knot - 0.03), last_knot + 0.3 * (1 - last_knot)
        )
        source = CodedExamples.from_context(context)
        yield from build_matching_stages(context, self.pretraining, times, draw=source)
        generation = Generation(context.model.sampler)
        yield build_adversarial_stage(context, critic, generation, source, 1 - self.pretraining)

    def _build_large_network_stages(
        self, context: StageContext, critic: CriticConfig
    ) -> Iterator[Stage]:
        """A network that costs far more than its critic trains in part, on small batches."""
        spec = context.model.spec
        batch_size = context.get_batch_size(4)
        has_classes = bool(spec.data.condition.classes)
        replay = ReplayBuffer(REALS_PER_FAKE * batch_size, spec.data.shape, has_classes)
        trains_all_weights = context.config.shard or spec.network.get_lora_rank()
        # A CUDA graph saves more than truncated steps do, and needs all steps to be identical.
        generation = Generation(
            context.model.sampler, truncation_probability=0.0 if context.use_cuda_graph else 0.5
        )
        yield context.make_stage(
            "adversarial",
            critic.build_objective(context, generation, replay=replay),
            batch_size=batch_size,
            reals_per_pair=REALS_PER_FAKE,
            select_frozen_parameters=(lambda flow: ())
            if trains_all_weights
            else _select_inner_filters,
            optimizer=context.make_optimizer_config(
                0.25, betas=GAN_BETAS, delay_steps=25, warmup_steps=15
            ),
            critic_optimizer=critic.optimizer,
            ema_decay=GAN_EMA_DECAY,
        )

    def _build_regression_stages(self, context: StageContext, pairs: PairConfig) -> Iterator[Stage]:
        times = make_uniform_time_sampler(context.knots[0])
        yield from build_matching_stages(context, self.pretraining, times)
        teacher = context.get_teacher()
        objective: Objective = Generation(context.model.sampler, regress=True)
        if self.critic is not None:
            objective = self.critic.build_objective(
                context, objective, weight=self.adversarial_weight
            )
        yield context.make_stage(
            "distillation",
            objective,
            pairs.build_memory(context, pairs.make_generator(context, teacher, context.guidance)),
            share=1 - self.pretraining,
            batch_size=context.get_batch_size(PAIR_BATCH_SIZE),
            optimizer=context.make_optimizer_config(0.3),
            critic_optimizer=self.critic.optimizer if self.critic else None,
            teacher=teacher,
        )


def _read_pair_config(options: OptionReader, task: Task) -> PairConfig:
    read = partial(PairConfig.from_options, options, task, memory_batches=128)
    has_latent_teacher = task.data.kind == "latents" and task.is_pretrained
    prefers_multistep = has_latent_teacher and not task.is_format_1_run
    if prefers_multistep and options.explicit.get("solver", "multistep") == "multistep":
        # A guided batch of pairs costs several training steps, so the memory also fills slowly.
        return read(solver="multistep", solver_nfe=8, refresh_steps=3, fill_steps=3)
    return read(
        solver_nfe=task.select(images=12, arrays=32), refresh_steps=task.select(images=4, arrays=8)
    )


def _select_inner_filters(flow: nn.Module) -> Iterator[Tensor]:
    """Include their biases, whose gradient a CPU computes only together with the filter's."""
    for layer in flow.modules():
        is_inner = isinstance(layer, nn.Conv2d) and min(layer.weight.shape[:2]) > 8
        if is_inner and layer.kernel_size != (1, 1):
            yield from layer.parameters()
