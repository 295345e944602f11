"""The family of diffusers pipelines: pixel and latent U-Nets, and latent transformers."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal, Self

import torch
from torch import nn

from straightflow.config import validate_config
from straightflow.config.common import GuidanceScale, LoraRank
from straightflow.config.optimizer import OptimizerConfig
from straightflow.config.specs import DataSpec, SamplerSpec
from straightflow.errors import StraightflowError, require_package
from straightflow.models.codecs import VaeCodec
from straightflow.models.families.base import (
    PUBLISHED_LEARNING_RATE,
    ModelFamily,
    NetworkDesign,
    NetworkRequest,
    Teacher,
)
from straightflow.models.families.diffusers_pipeline.architectures import (
    ARCHITECTURES,
    Architecture,
    Config,
    PipelineName,
)
from straightflow.models.families.diffusers_pipeline.export import write_pipeline
from straightflow.models.families.diffusers_pipeline.flow import (
    ADM_CONFIG,
    PipelineFlow,
    prepare_denoiser,
)
from straightflow.models.families.diffusers_pipeline.loading import read_pipeline
from straightflow.models.families.diffusers_pipeline.lora_export import write_lora
from straightflow.models.families.diffusers_pipeline.sources import is_pipeline_path
from straightflow.models.families.schedules import NoiseSchedule
from straightflow.models.flow_model import FlowModel
from straightflow.networks.frozen import copy_sharing_frozen_weights
from straightflow.networks.lora import inject_lora
from straightflow.runtime.device import DeviceContext
from straightflow.samplers import make_time_grid

if TYPE_CHECKING:
    from straightflow.models.model import Model
    from straightflow.models.spec import ModelSpec

MAX_CRITIC_RATIO = 6.5
"""The σ/a at which a student that a critic trains starts, for images of up to 32 px.

Along a direction in which the data has the standard deviation s, the first call's estimate varies
by s·r/(s² + r²) of that, at the ratio r. From much more noise, all but the few principal
directions are lost, colors among them, and the critic is slow to recover them. s grows with an
image's side.
"""
CRITIC_KNOT_EXPONENT = 1.5
"""Such a student's knots are this power of an even grid. From less noise, its later calls cannot
add the variety that the first one lost."""
LORA_LEARNING_RATE_FACTOR = 3


@dataclass(frozen=True, kw_only=True)
class DiffusersSpec(ModelFamily, NoiseSchedule):
    """A diffusers denoiser, and the conventions in which it was trained.

    Attributes:
        pipeline: Selects the architecture. None is any pipeline of a ``UNet2DModel``.
        config: The denoiser's constructor arguments.
        log_shift_per_position: The increase of ln(shift) for each further latent position.
        embedded_guidance: The guidance scale, for a network that takes it as an input.
        lora_rank: The rank of its adapters, if only they are trained.
    """

    network_names = ("adm", "diffusers")
    supported_options = ("lora", "gradient_checkpointing")
    has_null_class = False
    compiles_by_default = False  # Compilation takes minutes, and gains nothing on a CPU.

    name: Literal["adm", "diffusers"] = "diffusers"
    pipeline: PipelineName | None = None
    config: Config
    log_shift_per_position: float = 0.0
    embedded_guidance: GuidanceScale | None = None
    lora_rank: LoraRank | None = None

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.pipeline]

    @classmethod
    def is_teacher(cls, path: Path) -> bool:
        return is_pipeline_path(path)

    @classmethod
    def load_teacher(cls, path: Path) -> Teacher:
        pipeline = read_pipeline(path)
        network = validate_config(cls, pipeline.network_fields)
        flow = PipelineFlow(
            network,
            prepare_denoiser(network, pipeline.denoiser),
            pipeline.text_encoder,
            _compute_latent_stride(pipeline.data),
            is_teacher=True,
            scheduler=pipeline.scheduler,
        )
        supports_guidance = network.architecture.guidance is not None
        return Teacher(network, pipeline.data, flow, pipeline.codec, supports_guidance)

    @classmethod
    def design_network(cls, request: NetworkRequest) -> NetworkDesign:
        channel_count, *size = request.data.shape
        if request.initial_model is None:
            require_package("diffusers", "--network adm")
            sizes = {
                "in_channels": channel_count,
                "out_channels": channel_count,
                "sample_size": size,
            }
            return NetworkDesign(cls(name="adm", config=ADM_CONFIG | sizes))
        teacher = request.initial_model.spec.network
        assert isinstance(teacher, cls)
        if teacher.pipeline == "DiTPipeline" and not request.data.condition.classes:
            raise StraightflowError("A DiT needs class labels. Add --conditional.")
        student = teacher.derive_student(request.data.shape if request.uses_critic_only else None)
        if teacher.embedded_guidance is not None and request.initial_model.spec.is_external:
            guidance = request.config.guidance
            guidance = teacher.get_default_guidance() if guidance is None else guidance
            student = replace(student, embedded_guidance=guidance)
        student = replace(student, lora_rank=request.config.lora or teacher.lora_rank)
        # The schedulers of an exported flow can only shift an even grid.
        if not request.uses_critic_only or student.prediction == "flow":
            return NetworkDesign(student)
        knots = _choose_critic_knots(request.config.nfe, request.initial_model.spec.sampler)
        return NetworkDesign(student, knots=knots)

    def derive_student(self, critic_image_shape: tuple[int, ...] | None = None) -> Self:
        """
        Args:
            critic_image_shape: The shape (C, H, W) of its images, if only a critic trains it.
        """
        if not critic_image_shape:
            return self.derive_student_schedule()
        side = math.sqrt(math.prod(critic_image_shape[1:]))
        return self.derive_student_schedule(MAX_CRITIC_RATIO * max(1, side / 32))

    def build_flow(
        self, spec: "ModelSpec", net: nn.Module | None = None, base: FlowModel | None = None
    ) -> FlowModel:
        text_encoder = None
        if spec.base is not None:
            if not isinstance(base, PipelineFlow) or base.schedule.pipeline != self.pipeline:
                raise ValueError("the base is another kind of model")
            text_encoder = base.text_encoder
        if self.lora_rank is None or not isinstance(base, PipelineFlow):
            class_count = len(spec.data.condition.classes)
            net = prepare_denoiser(self, self.architecture.build_denoiser(self.config, class_count))
        elif base.schedule.lora_rank:
            net = copy_sharing_frozen_weights(base.net).requires_grad_()
        else:
            net = inject_lora(base.net, self.lora_rank, self.architecture.lora_layers)
        return PipelineFlow(self, net, text_encoder, _compute_latent_stride(spec.data))

    def resize_model(self, model: "Model", size: int) -> None:
        data, codec, flow = model.spec.data, model.codec, model.flow
        if not data.condition.text:
            return super().resize_model(model, size)
        assert isinstance(codec, VaeCodec)
        assert isinstance(flow, PipelineFlow)
        multiple = flow.latent_stride * self.architecture.get_patch_size(self.config)
        max_size = multiple * (self.config.get("pos_embed_max_size") or math.inf)
        if size % multiple or not multiple <= size <= max_size:
            limit = f", up to {max_size}" if math.isfinite(max_size) else ""
            raise StraightflowError(f"size={size}: give a multiple of {multiple}{limit}.")
        codec.spec = replace(codec.spec, image_shape=(size, size, codec.spec.image_shape[2]))
        shape = codec.latent_shape
        added_position_count = math.prod(shape[1:]) - math.prod(data.shape[1:])
        factor = math.exp(self.log_shift_per_position * added_position_count)
        codec.std *= factor
        flow.schedule = replace(self, shift=self.shift * factor)
        data = replace(data, shape=shape, vae=codec.spec)
        model.spec = replace(model.spec, data=data, network=flow.schedule)

    @torch.no_grad()
    def initialize_student(self, student: "Model", teacher: "Model", keep_classes: bool) -> None:
        super().initialize_student(student, teacher, keep_classes)
        if not self.lora_rank:  # SD3's position table is a buffer that its files hold.
            for name, buffer in student.flow.net.named_buffers():
                buffer.copy_(teacher.flow.net.get_buffer(name))

    def is_inherited(self, parameter_name: str, teacher: "Model") -> bool:
        return ".lora_" not in parameter_name or teacher.spec.network.get_lora_rank() is not None

    def get_optimizer_defaults(self, flow: FlowModel, context: DeviceContext) -> OptimizerConfig:
        learning_rate = PUBLISHED_LEARNING_RATE * min(10, (3.5e7 / flow.count_weights()) ** 0.65)
        learning_rate *= LORA_LEARNING_RATE_FACTOR if self.lora_rank else 1
        return OptimizerConfig(learning_rate, max_grad_norm=1.0)

    def get_default_guidance(self) -> float:
        # FLUX.1-schnell has no guidance input, and its pipeline applies no other guidance.
        is_unguided = self.config.get("guidance_embeds") is False
        return 1.0 if is_unguided else self.architecture.guidance or 1.0

    def get_lora_rank(self) -> int | None:
        return self.lora_rank

    def describe(self) -> str:
        title = self.architecture.title if self.pipeline else self.name
        return title + (f" with a LoRA of rank {self.lora_rank}" if self.lora_rank else "")

    def export_pipeline(self, model: "Model", directory: Path) -> None:
        assert isinstance(model.flow, PipelineFlow)
        write_pipeline(model, model.flow, directory)

    def export_lora(self, model: "Model", path: Path) -> str:
        assert isinstance(model.flow, PipelineFlow)
        return write_lora(model.spec, model.flow, path)


def _choose_critic_knots(nfe: int, initial_sampler: SamplerSpec) -> tuple[float, ...]:
    if initial_sampler.kind == "fixed-knots" and len(initial_sampler.knots) == nfe:
        return initial_sampler.knots  # Its network has been trained at these alone.
    return tuple(t**CRITIC_KNOT_EXPONENT for t in make_time_grid(nfe)[:-1])


def _compute_latent_stride(data: DataSpec) -> int:
    return data.sample_shape[0] // data.shape[1]
