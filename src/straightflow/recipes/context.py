"""The components from which a recipe builds its stages."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from straightflow.config import TrainConfig
from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.specs import DataSpec
from straightflow.couplings import Coupling, independent
from straightflow.errors import StraightflowError
from straightflow.models.flow_model import FlowModel
from straightflow.models.model import Model
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.objectives import Objective
from straightflow.runtime.device import DeviceContext
from straightflow.training import Stage

ARRAY_BATCH_SIZE = 128
IMAGE_CONDITION_BATCH_SIZE = 64
LARGE_IMAGE_BATCH_SIZE = 8
MATCHING_BATCH_SIZE = 32
GPU_BATCH_FACTOR = 4

FeatureExtractors = Mapping[str, nn.Module]
"""A recipe's frozen networks on the training device, by their role."""


def choose_batch_size(
    config: TrainConfig, image_batch_size: int, data: DataSpec, device: DeviceContext
) -> int:
    """Return a stage's batch size, given the one that suits it for images on a CPU."""
    cpu_batch_size = image_batch_size if data.is_image else ARRAY_BATCH_SIZE
    if data.condition.image_fields and not data.is_image:
        cpu_batch_size = IMAGE_CONDITION_BATCH_SIZE
    return config.batch_size or cpu_batch_size * (GPU_BATCH_FACTOR if device.is_cuda else 1)


@dataclass(frozen=True, kw_only=True)
class StageContext:
    """
    Attributes:
        model: The model being trained. Its flow is the moving average.
        feature_bank: The embeddings of training images, if the critic needs them.
        copy_average: Returns a frozen copy of that flow as it is now.
        initial_teacher: The flow that the run started from, if it teaches unchanged.
        guidance: The teacher's scale. It is 1 if a first stage learns from guided examples.
        augmented_example_count: The number of training images, if they may be augmented.
        use_cuda_graph: Whether steps are replayed as CUDA graphs, where their objective allows it.
    """

    config: TrainConfig
    model: Model
    device: DeviceContext
    feature_extractors: FeatureExtractors
    micro_batch: int
    copy_average: Callable[[], FlowModel]
    feature_bank: FeatureBank | None = None
    initial_teacher: FlowModel | None = None
    guidance: float = 1.0
    augmented_example_count: int | None = None
    use_cuda_graph: bool = False

    @property
    def knots(self) -> tuple[float, ...]:
        return self.model.spec.sampler.knots

    def get_teacher(self) -> FlowModel:
        return self.initial_teacher or self.copy_average()

    def get_batch_size(self, image_batch_size: int, max_side: int | None = None) -> int:
        """Above ``max_side``² pixels a CPU makes few steps, and gains from smaller batches."""
        data = self.model.spec.data
        if max_side and not self.device.is_cuda and math.prod(data.shape[1:]) > max_side**2:
            image_batch_size = LARGE_IMAGE_BATCH_SIZE
        return choose_batch_size(self.config, image_batch_size, data, self.device)

    def make_optimizer_config(self, lr_factor: float, **changes: Any) -> OptimizerConfig:
        """Return the family's optimizer at ``lr_factor`` times its flow-matching learning rates."""
        defaults = self.model.spec.network.get_optimizer_defaults(self.model.flow, self.device)
        changes.setdefault("decay_fraction", 1.0)
        return replace(defaults.scale_learning_rates(lr_factor), **changes)

    def make_fine_tuning_config(self, **changes: Any) -> OptimizerConfig:
        """Arrays need sharp boundaries between modes, which take a high learning rate."""
        return self.make_optimizer_config(0.3 if self.model.spec.data.is_image else 1.6, **changes)

    def make_stage(
        self,
        name: str,
        objective: Objective,
        coupling: Coupling = independent,
        *,
        optimizer: OptimizerConfig | None = None,
        critic_optimizer: OptimizerConfig | None = None,
        batch_size: int | None = None,
        teacher: FlowModel | None = None,
        **options: Any,
    ) -> Stage:
        """Return a stage. The default optimizer and batch size are those of flow matching."""
        optimizer = optimizer or self.make_optimizer_config(1.0, decay_fraction=0.5)
        return Stage(
            name,
            objective,
            coupling,
            batch_size=batch_size or self.get_batch_size(MATCHING_BATCH_SIZE),
            optimizers=[optimizer, critic_optimizer] if critic_optimizer else [optimizer],
            # A resumed run loads the initial teacher again, so checkpoints omit it.
            teacher=None if teacher is self.initial_teacher else teacher,
            **options,
        )

    def apply_settings(self, stage: Stage) -> Stage:
        """Return ``stage`` with the user's settings, which override the recipe's."""
        if not isinstance(stage, Stage):
            raise StraightflowError(f"The recipe gave a {type(stage).__name__}. Give it stages.")
        config = self.config
        optimizer, *critic_optimizers = stage.optimizers
        optimizer = optimizer.apply_overrides(config)
        if config.shard:  # Muon needs whole matrices.
            optimizer = replace(optimizer, muon_learning_rate=None)
        return replace(
            stage,
            batch_size=config.batch_size or stage.batch_size,
            optimizers=[optimizer, *critic_optimizers],
            ema_decay=stage.ema_decay if config.ema is None else config.ema,
            micro_batch=min(stage.micro_batch or self.micro_batch, self.micro_batch),
            use_cuda_graph=self.use_cuda_graph and stage.objective.supports_cuda_graph,
        )
