"""The built-in family: a fitted mixture's closed-form velocity, plus a learned residual."""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Self, cast

import torch
from annotated_types import Ge, Le
from torch import nn

from straightflow.config import validate_config
from straightflow.config.common import Count
from straightflow.config.optimizer import MUON_TO_ADAM_RATIO, OptimizerConfig
from straightflow.config.specs import DataSpec
from straightflow.errors import StraightflowError
from straightflow.mixture import MAX_SUBCOMPONENTS, Mixture
from straightflow.models.families.base import (
    ModelFamily,
    NetworkDesign,
    NetworkRequest,
)
from straightflow.models.families.mixture_residual import sizing
from straightflow.models.families.mixture_residual.backbone import BackboneName
from straightflow.models.families.mixture_residual.codes import CodePrior
from straightflow.models.families.mixture_residual.flow import MixtureResidualFlow
from straightflow.models.families.mixture_residual.preconditioned import PreconditionedBackboneFlow
from straightflow.models.flow_model import FlowModel
from straightflow.networks.critics.feature_bank import FeatureBank
from straightflow.runtime.device import DeviceContext

if TYPE_CHECKING:
    from straightflow.models.model import Model
    from straightflow.models.spec import ModelSpec

ARRAY_BACKBONES = ("mlp", "sequence")
MLP_MUON_BLOCK_ROWS = 64
SEGMENT_EMBEDDING = "net.time.segments"
INTERVAL_EMBEDDING = "net.time.interval.weight"

LayerCount = Annotated[int, Ge(1), Le(16)]


@dataclass(frozen=True, kw_only=True)
class MixtureResidualSpec(ModelFamily):
    """
    Attributes:
        width: Channels at the U-Net's first level, or the MLP's hidden units.
        depth: Blocks at each of the U-Net's levels, or in the MLP.
        patch: The side of the patches that the network works on.
        levels: The U-Net's number of resolutions.
        outer_levels: Its additional resolutions, finer and narrower than those.
        code_size: The dimensions of a latent code, or 0 for none.
        code_component_count: The Gaussians of the mixture from which codes are drawn.
        embedding_size: The dimensions of the embeddings from which codes are computed.
        component_count: The mixture's number of Gaussians, or 0 for a preconditioned flow.
        rank: The principal directions of each.
        subcomponent_count: The subcomponents of each, in a model of format 1.
        has_lookahead: Whether the network also receives the endpoint of the mixture's own flow.
        has_end_time: Whether it has a second time input.
        encoder_width: The channels of the encoder of each image in the condition.
    """

    network_names = ("auto", "unet", "transformer", *ARRAY_BACKBONES)
    supported_options = ("width",)
    has_mixture_prior = True
    accepts_augmentation = True
    supports_end_time = True
    is_thread_safe = True

    name: BackboneName
    width: Count
    depth: LayerCount
    patch: Annotated[int, Ge(1), Le(2048)] = 1
    levels: LayerCount = 1
    outer_levels: Annotated[int, Ge(0), Le(4)] = 0
    code_size: Annotated[int, Ge(0), Le(sizing.MAX_CODE_SIZE)] = 0
    code_component_count: Annotated[int, Ge(1), Le(sizing.MAX_COMPONENTS)] = 1
    embedding_size: Annotated[int, Ge(0), Le(4096)] = 0
    component_count: Annotated[int, Ge(0)]
    rank: Count = 1
    subcomponent_count: Annotated[int, Ge(0), Le(MAX_SUBCOMPONENTS)] = 0
    has_lookahead: bool = False
    has_end_time: bool = False
    encoder_width: Annotated[int, Ge(0), Le(1024)] = 0

    @classmethod
    def check_data(cls, network_name: str, data: DataSpec) -> None:
        if network_name != "auto" and data.is_image == (network_name in ARRAY_BACKBONES):
            usage = "plain data, not images" if data.is_image else "images, not plain data"
            raise StraightflowError(f"--network {network_name} is for {usage}.")
        if network_name == "sequence" and not data.shape:
            raise StraightflowError("--network sequence needs examples that have a length.")

    @classmethod
    def design_network(cls, request: NetworkRequest) -> NetworkDesign:
        initial_model = request.initial_model
        if initial_model is not None and initial_model.spec.network.predicts_mean():
            return NetworkDesign(initial_model.spec.network)
        if request.prefers_preconditioning and initial_model is None:
            backbone = sizing.choose_backbone(request, allows_codes=False)
            return NetworkDesign(validate_config(cls, backbone | {"component_count": 0}))
        # A late start determines much of a sample, so the prior must know the sample's condition.
        allows_late_start = request.allows_late_start and not request.data.condition.fields
        if initial_model is not None and request.is_pretrained:
            network = initial_model.spec.network
            assert isinstance(network, cls)
            # Its network is a residual to its own prior.
            prior = nn.ModuleDict(dict(initial_model.flow.named_children()))
            del prior["net"]
        else:
            network, prior = cls._design_and_fit(request, allows_codes=allows_late_start)
        mixture = prior["mixture"]
        assert isinstance(mixture, Mixture)
        start_time = 0.0
        if allows_late_start and not mixture.has_shared_components():
            gain = request.start_noise_gain * (sizing.CODED_NOISE_GAIN if network.code_size else 1)
            start_time = sizing.choose_start_time(mixture, gain)
        elif initial_model is None:
            network = replace(network, has_lookahead=request.data.is_image)
        network = replace(network, has_end_time=network.has_end_time or request.has_end_time)
        return NetworkDesign(network, start_time, prior.state_dict())

    @classmethod
    def _design_and_fit(
        cls, request: NetworkRequest, allows_codes: bool
    ) -> tuple[Self, nn.ModuleDict]:
        inherited = vars(request.initial_model.spec.network) if request.initial_model else None
        backbone = inherited or sizing.choose_backbone(request, allows_codes)
        mixture_sizes = sizing.choose_mixture(request, backbone.get("code_size", 0))
        network = validate_config(cls, backbone | mixture_sizes)
        prior = network._fit_prior(request)
        # A code from a component that classes share could contradict the sample's class.
        if (
            network.code_size
            and not inherited
            and cast(Mixture, prior["mixture"]).has_shared_components()
        ):
            return cls._design_and_fit(request, allows_codes=False)
        return network, prior

    def build_mixture(self, data: DataSpec) -> Mixture:
        return Mixture(
            self.component_count,
            self.rank,
            math.prod(data.shape),
            len(data.condition.classes),
            self.subcomponent_count,
        )

    def build_code_prior(self, data: DataSpec) -> CodePrior | None:
        if not self.code_size:
            return None
        return CodePrior(self._build_code_mixture(data), self.embedding_size, math.prod(data.shape))

    def refit_prior(self, model: "Model", bank: FeatureBank) -> None:
        """Networks train on real codes, so the mixture of codes can change under a trained one."""
        prior = cast(MixtureResidualFlow, model.flow).code_prior if self.code_size else None
        component_count = sizing.count_max_components(bank.distinct_count)
        if prior is None or component_count < self.code_component_count:
            return
        network, data = replace(self, code_component_count=component_count), model.spec.data
        model.spec = replace(model.spec, network=network)
        prior.mixture = network._build_code_mixture(data)
        prior.to(bank.device).fit_mixture(bank)

    def _build_code_mixture(self, data: DataSpec) -> Mixture:
        rank = min(self.rank, self.code_size)
        return Mixture(self.code_component_count, rank, self.code_size, len(data.condition.classes))

    def _fit_prior(self, request: NetworkRequest) -> nn.ModuleDict:
        """Return the flow's fitted modules, by their attribute names."""
        device, bank = request.context.device, request.feature_bank
        count = sizing.count_fit_examples(request, self.code_size)
        mixture = self.build_mixture(request.data).to(device)
        prior = nn.ModuleDict({"mixture": mixture})
        if bank is not None and (code_prior := self.build_code_prior(request.data)) is not None:
            prior["code_prior"] = code_prior.to(device)
            previous = request.initial_model and request.initial_model.flow.code_prior
            code_prior.fit(bank, cast(CodePrior | None, previous))
            x, labels = bank.read(torch.arange(count))
            x = x - code_prior.decode(code_prior.encode(bank.embeddings[:count])).view(x.shape)
            mixture.fit(x, labels, int(code_prior.decoder.any(1).sum()) / bank.distinct_count)
        else:
            x, labels = request.read_examples(torch.randperm(request.example_count)[:count])
            if request.config.flip:
                x[::2] = x[::2].flip(3)
            mixture.fit(x, labels)
        return prior

    def build_flow(
        self, spec: "ModelSpec", net: nn.Module | None = None, base: FlowModel | None = None
    ) -> FlowModel:
        flow_class = PreconditionedBackboneFlow if self.predicts_mean() else MixtureResidualFlow
        return flow_class(self, spec.data, spec.sampler)

    def is_inherited(self, parameter_name: str, teacher: "Model") -> bool:
        if parameter_name == INTERVAL_EMBEDDING:
            return cast(MixtureResidualSpec, teacher.spec.network).has_end_time
        return parameter_name != SEGMENT_EMBEDDING

    @torch.no_grad()
    def initialize_student(self, student: "Model", teacher: "Model", keep_classes: bool) -> None:
        super().initialize_student(student, teacher, keep_classes)
        # The first row is added at every time, and each other row from its knot on.
        has_same_knots = (
            student.spec.sampler.discontinuities == teacher.spec.sampler.discontinuities
        )
        rows = slice(None if has_same_knots else 1)
        embedding = teacher.flow.get_parameter(SEGMENT_EMBEDDING)
        student.flow.get_parameter(SEGMENT_EMBEDDING)[rows] = embedding[rows]

    def get_optimizer_defaults(self, flow: FlowModel, context: DeviceContext) -> OptimizerConfig:
        """Wider networks train for longer, at lower learning rates."""
        muon_learning_rate = (0.8 if self.name == "transformer" else 0.4) / max(32, self.width)
        has_small_batches = self.name == "mlp" and not context.is_cuda
        return OptimizerConfig(
            muon_learning_rate / MUON_TO_ADAM_RATIO,
            muon_learning_rate,
            block_rows=MLP_MUON_BLOCK_ROWS if has_small_batches else None,
        )

    def predicts_mean(self) -> bool:
        return not self.component_count

    def is_lightweight(self) -> bool:
        return True

    def is_large(self, flow: FlowModel) -> bool:
        return False

    def describe(self) -> str:
        return f"{self.name} of width {self.width} and depth {self.depth}"
