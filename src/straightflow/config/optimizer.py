"""The hyperparameters of one optimizer in one stage."""

from dataclasses import dataclass, replace
from typing import Self

from straightflow.config.training import OptimizationConfig

MUON_TO_ADAM_RATIO = 3


@dataclass(frozen=True)
class OptimizerConfig:
    """
    Attributes:
        learning_rate: Adam's peak learning rate.
        muon_learning_rate: Muon's, for the weights that the module's ``get_hidden_weights()``
            returns. With None, or without that method, Adam trains all parameters.
        betas: Adam's.
        momentum: Muon's.
        delay_steps: Initial steps with no update.
        warmup_steps: The steps of linear warm-up that follow.
        decay_fraction: The final fraction of the stage over which the learning rate decays to 0.
        max_grad_norm: The norm to which the gradient is clipped.
        weight_decay: Decoupled weight decay. Each step multiplies every weight by
            1 − weight_decay × Adam's current learning rate.
        block_rows: Muon orthogonalizes blocks of this many rows, where that divides a matrix. A
            whole matrix costs as much as a batch of several times its width.
        update_count: The updates in each step, each from a new evaluation of the loss.
    """

    learning_rate: float = 1e-3
    muon_learning_rate: float | None = None
    betas: tuple[float, float] = (0.9, 0.99)
    momentum: float = 0.9
    delay_steps: int = 0
    warmup_steps: int = 20
    decay_fraction: float = 0.5
    max_grad_norm: float | None = None
    weight_decay: float = 0.0
    block_rows: int | None = None
    update_count: int = 1

    def compute_lr_scale(self, step: int, progress: float) -> float:
        """Return the fraction of the peak learning rate at a stage's ``step`` and ``progress``.

        >>> [OptimizerConfig().compute_lr_scale(step, step / 1000) for step in (0, 100, 750)]
        [0.05, 1.0, 0.5]
        """
        # However few steps a stage has, its warm-up ends after a fifth of them.
        warmup = max((step + 1 - self.delay_steps) / self.warmup_steps, 10 * progress - 1, 0.0)
        decay = (1 - progress) / self.decay_fraction if self.decay_fraction else 1.0
        return min(1.0, warmup) * min(1.0, decay)

    def scale_learning_rates(self, factor: float) -> Self:
        muon = self.muon_learning_rate and factor * self.muon_learning_rate
        return replace(self, learning_rate=factor * self.learning_rate, muon_learning_rate=muon)

    def apply_overrides(self, overrides: OptimizationConfig) -> Self:
        """Return this configuration with the values that the user has set."""
        config = replace(
            self,
            max_grad_norm=overrides.max_grad_norm or self.max_grad_norm,
            weight_decay=overrides.weight_decay,
        )
        if (learning_rate := overrides.learning_rate) is not None:
            muon = MUON_TO_ADAM_RATIO * learning_rate
            config = replace(config, learning_rate=learning_rate, muon_learning_rate=muon)
        if overrides.optimizer == "adam":
            config = replace(config, muon_learning_rate=None, betas=(0.9, 0.999))
        if overrides.warmup is not None:
            config = replace(config, delay_steps=0, warmup_steps=overrides.warmup)
        if overrides.lr_decay_fraction is not None:
            config = replace(config, decay_fraction=overrides.lr_decay_fraction)
        return config
