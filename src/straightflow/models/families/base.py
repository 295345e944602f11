"""The interface of a model family."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from straightflow.config import StrictConfig, TrainConfig
from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.specs import DataSpec
from straightflow.errors import StraightflowError
from straightflow.models.codecs import Codec
from straightflow.models.conditions import (
    ClassConditioner,
    Conditioner,
    FlatArrayConditioner,
    NullConditioner,
    TextConditioner,
)
from straightflow.models.flow_model import FlowModel
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.runtime.device import DeviceContext

if TYPE_CHECKING:
    from straightflow.models.model import Model
    from straightflow.models.spec import ModelSpec

PUBLISHED_LEARNING_RATE = 4e-4
"""Adam's peak learning rate for the papers' networks, and for a diffusers U-Net of 35M weights."""
MIN_LARGE_WEIGHTS = 1e7
CLASS_EMBEDDING_SUFFIXES = ("labels.table", "class_embedding.weight", "embedding_table.weight")


@dataclass(frozen=True, kw_only=True)
class NetworkRequest:
    """What a family may consider when it designs a run's network.

    Attributes:
        initial_model: The model to start from, which is of the same family.
        is_pretrained: Whether that model has already learned this data.
        net: The user's own network.
        allows_late_start: Whether the recipe can start sampling from a prior at t > 0.
        start_noise_gain: The factor on the noise-to-signal ratio of that start.
        uses_critic_only: Whether a critic alone trains the recipe's final stage.
        regresses_sampler: Whether that stage regresses the whole sampler on a teacher's samples.
        has_end_time: Whether the recipe trains a flow with two times.
        prefers_preconditioning: See ``Recipe``.
        read_examples: Indices below ``example_count`` → examples in the network's units, and their
            class labels or None.
        feature_bank: The embeddings of training images, if the recipe's critic has them.
    """

    config: TrainConfig
    data: DataSpec
    context: DeviceContext
    initial_model: "Model | None"
    is_pretrained: bool
    net: nn.Module | None
    allows_late_start: bool
    start_noise_gain: float
    uses_critic_only: bool
    regresses_sampler: bool = False
    has_end_time: bool = False
    prefers_preconditioning: bool = False
    example_count: int
    read_examples: Callable[[Tensor], tuple[Tensor, Tensor | None]]
    feature_bank: FeatureBank | None = None


@dataclass(frozen=True)
class NetworkDesign:
    """An architecture, the time at which its sampler starts, and its flow's fitted buffers.

    Attributes:
        knots: The sampler's, if they are not evenly spaced from ``start_time``.
    """

    network: "ModelFamily"
    start_time: float = 0.0
    buffers: Mapping[str, Tensor] = field(default_factory=dict)
    knots: tuple[float, ...] | None = None


class Teacher(NamedTuple):
    """A model that another program trained."""

    network: "ModelFamily"
    data: DataSpec
    flow: FlowModel
    codec: Codec | None = None
    supports_guidance: bool = False


@dataclass(frozen=True, kw_only=True)
class ModelFamily(StrictConfig):
    """A subclass is a family of networks. An instance is one architecture, stored with the model.

    Class attributes declare what the family supports:

    Attributes:
        network_names: The values of ``name``, and of ``--network``, that select the family.
        supported_options: Which of width, lora and gradient_checkpointing it reads.
        has_null_class: Whether its class-conditional networks can also learn to be unconditional.
        has_mixture_prior: Whether a fitted mixture approximates its flow before training.
        accepts_augmentation: Whether its flow has the input that ``AugmentedMatching`` needs.
        supports_end_time: Whether its flow can have a second time input.
        is_user_defined: Whether the user supplies the network, when training and when loading.
        compiles_by_default: Whether ``--compile auto`` compiles it in long runs.
        is_thread_safe: Whether several threads may call its flow at once.
    """

    network_names: ClassVar[tuple[str, ...]] = ()
    supported_options: ClassVar[tuple[str, ...]] = ()
    has_null_class: ClassVar[bool] = True
    has_mixture_prior: ClassVar[bool] = False
    accepts_augmentation: ClassVar[bool] = False
    supports_end_time: ClassVar[bool] = False
    is_user_defined: ClassVar[bool] = False
    compiles_by_default: ClassVar[bool] = True
    is_thread_safe: ClassVar[bool] = False

    name: str

    @classmethod
    def is_teacher(cls, path: Path) -> bool:
        """Return whether ``path`` names a model of this family in another program's format."""
        return False

    @classmethod
    def load_teacher(cls, path: Path) -> Teacher:
        raise NotImplementedError

    @classmethod
    def check_data(cls, network_name: str, data: DataSpec) -> None:
        """Raise an error if a network of ``network_name`` cannot model ``data``."""
        if not data.is_image:
            raise StraightflowError(f"--network {network_name} is for images, not plain data.")
        if data.condition.fields:
            raise StraightflowError(f"--network {network_name} takes only class labels as cond.")

    @classmethod
    def design_network(cls, request: NetworkRequest) -> NetworkDesign:
        """Choose the architecture of a new model, or of a student of ``request.initial_model``."""
        raise NotImplementedError

    def build_flow(
        self, spec: "ModelSpec", net: nn.Module | None = None, base: FlowModel | None = None
    ) -> FlowModel:
        """Return the untrained flow, around the user's ``net`` or the frozen parts of ``base``."""
        raise NotImplementedError

    def build_conditioner(self, data: DataSpec, flow: FlowModel) -> Conditioner:
        if flow.text_encoder is not None:
            return TextConditioner(flow.text_encoder)
        if data.condition.fields:
            return FlatArrayConditioner(data)
        classes = data.condition.classes
        return ClassConditioner(classes) if classes else NullConditioner()

    @torch.no_grad()
    def initialize_student(self, student: "Model", teacher: "Model", keep_classes: bool) -> None:
        """Copy the teacher's weights, except for class embeddings unless ``keep_classes``."""
        teacher_parameters = dict(teacher.flow.named_parameters())
        for name, parameter in student.flow.named_parameters():
            is_class_embedding = name.endswith(CLASS_EMBEDDING_SUFFIXES)
            if self.is_inherited(name, teacher) and (keep_classes or not is_class_embedding):
                parameter.copy_(teacher_parameters[name])

    def refit_prior(self, model: "Model", bank: FeatureBank) -> None:
        """Improve a finished model's prior from the larger ``bank`` of a continued run."""

    def is_inherited(self, parameter_name: str, teacher: "Model") -> bool:
        """Return whether ``initialize_student`` copies this parameter whole."""
        return True

    def check_model(self, model: "Model", context: DeviceContext, cond: object) -> None:
        """Raise an error if a new model cannot run. ``cond`` is one example's condition."""

    def get_optimizer_defaults(self, flow: FlowModel, context: DeviceContext) -> OptimizerConfig:
        """Return the optimizer of a flow-matching stage. Other stages scale its learning rates."""
        return OptimizerConfig(PUBLISHED_LEARNING_RATE, max_grad_norm=1.0)

    def get_default_guidance(self) -> float:
        """Return the scale at which a model that supports guidance is usually sampled."""
        return 1.0

    def resize_model(self, model: "Model", size: int) -> None:
        """Make ``model`` generate square images with sides of ``size`` pixels."""
        raise StraightflowError("Only a text model can change its size. Remove --size.")

    def get_lora_rank(self) -> int | None:
        return None

    def predicts_mean(self) -> bool:
        """Return whether its network gives the mean of ``compute_gaussian_velocity``."""
        return False

    def is_lightweight(self) -> bool:
        """Return whether a few hundred samples take negligible time."""
        return False

    def is_large(self, flow: FlowModel) -> bool:
        """Return whether it is a published architecture that costs far more than a critic."""
        return flow.count_weights() >= MIN_LARGE_WEIGHTS

    def describe(self) -> str:
        return self.name

    def export_pipeline(self, model: "Model", directory: Path) -> None:
        """Write ``model`` into the empty ``directory`` as a pipeline for stock diffusers."""
        raise StraightflowError(
            f"Diffusers has no class for the {self.name} network. Use --format onnx."
        )

    def export_lora(self, model: "Model", path: Path) -> str:
        """Write ``model``'s adapters as one file, and return the instructions for using it."""
        raise StraightflowError(
            "This model was not trained with --lora. Give --out a directory or an .onnx file."
        )
