"""The stage in which a critic alone trains a sampler of images."""

from dataclasses import replace

from straightflow.networks.critics.pyramid import MAX_SINGLE_LEVEL_SIDE
from straightflow.objectives import Generation
from straightflow.recipes.coded_examples import CodedExamples
from straightflow.recipes.context import StageContext
from straightflow.recipes.critics import CriticConfig
from straightflow.training import Stage

GAN_BETAS = (0.0, 0.99)
GAN_EMA_DECAY = 0.97


def build_adversarial_stage(
    context: StageContext,
    critic: CriticConfig,
    generation: Generation,
    source: CodedExamples | None,
    share: float,
) -> Stage:
    max_side = MAX_SINGLE_LEVEL_SIDE if critic.kind == "convnext" else None
    schedule = {"delay_steps": 15, "warmup_steps": 15}
    optimizer = context.make_optimizer_config(0.1, betas=GAN_BETAS, momentum=0.5, **schedule)
    # Codes preserve the diversity that a higher rate would lose.
    if source is not None:
        optimizer = context.make_optimizer_config(1.0, betas=(0.5, 0.99), momentum=0.6, **schedule)
        # At the same factor, Adam destabilizes the first and last layers on larger images.
        optimizer = replace(optimizer, learning_rate=optimizer.learning_rate / 4)
    return context.make_stage(
        "adversarial",
        critic.build_objective(context, generation, source),
        draw=source,
        share=share,
        batch_size=context.get_batch_size(16, max_side),
        optimizer=optimizer,
        critic_optimizer=critic.optimizer,
        ema_decay=GAN_EMA_DECAY,
    )
