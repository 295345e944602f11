"""What the built-in flows share: the network, its input layout, and the condition's encoders."""

import math
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor, nn

from straightflow.config.specs import DataSpec, SamplerSpec, is_time_first
from straightflow.flows import Condition
from straightflow.models.flow_model import FlowModel
from straightflow.networks import MLP, SequenceNet, Transformer, UNet
from straightflow.networks.condition_encoder import ImageCondition, ImageEncoder, align_images
from straightflow.networks.sequences import get_sequence_layout
from straightflow.runtime.device import autocast_to

if TYPE_CHECKING:
    from straightflow.models.families.mixture_residual import MixtureResidualSpec

INPUT_GAIN = 1.5
"""Scales an image to about the standard deviation of the noise."""

BackboneName = Literal["unet", "transformer", "mlp", "sequence"]
Backbone = UNet | Transformer | SequenceNet | MLP


class BackboneFlow(FlowModel):
    """Its network maps ``input_count`` arrays in the data's shape to two more.

    With images in its condition, ``cond`` is an ``ImageCondition``. Each image's features extend
    its vector, and those that are aligned with the example are input channels too.
    """

    net: Backbone

    def build_network(
        self, network: "MixtureResidualSpec", data: DataSpec, sampler: SamplerSpec, input_count: int
    ) -> None:
        self.backbone_name = network.name
        self.net = _build_backbone(network, data, sampler, input_count)
        if image_fields := data.condition.image_fields:
            self.has_condition_encoder = True
            self.net.image_encoders = nn.ModuleList(
                ImageEncoder(field.image_shape, network.encoder_width) for field in image_fields
            )
            self.aligned_indices = [*map(image_fields.index, data.aligned_fields)]
            self.image_size = data.sample_shape[:2]
            self.downscale = _get_downscale(data)

    def supports_cuda_graph(self) -> bool:
        return True

    def get_hidden_weights(self) -> list[Tensor]:
        return self.net.get_hidden_weights()

    def encode_condition(self, cond: ImageCondition) -> ImageCondition:
        """Return the extended vector, and the aligned images on the network's grid."""
        encoders = self.net.get_submodule("image_encoders").children()
        with autocast_to(self.precision, cond.images[0].device):
            features = [
                encoder(x).float() for encoder, x in zip(encoders, cond.images, strict=True)
            ]
        vector = torch.cat(features if cond.vector is None else [cond.vector, *features], 1)
        if not self.aligned_indices:
            return ImageCondition(vector, ())
        aligned = [cond.images[index] for index in self.aligned_indices]
        return ImageCondition(vector, (align_images(aligned, self.image_size, self.downscale),))

    def call_network(
        self, inputs: list[Tensor], network_time: Tensor, cond: Condition
    ) -> list[Tensor]:
        """Return both outputs in float32. ``cond`` has passed through any encoder."""
        x = inputs[0]
        if isinstance(cond, ImageCondition):
            inputs = inputs + [INPUT_GAIN * aligned for aligned in cond.images]
            cond = cond.vector
        with autocast_to(self.precision, x.device):
            output = self.net(torch.cat([*map(self._to_backbone, inputs)], 1), network_time, cond)
        return [self._from_backbone(half, x) for half in output.float().chunk(2, 1)]

    def _to_backbone(self, x: Tensor) -> Tensor:
        """Return ``x`` with its channels on axis 1."""
        if self._is_transposed(x):
            return x.reshape(x.shape[0], x.shape[1], -1).mT
        return x.reshape(x.shape[0], -1) if self.backbone_name == "mlp" else x

    def _from_backbone(self, output: Tensor, x: Tensor) -> Tensor:
        return (output.mT if self._is_transposed(x) else output).reshape_as(x)

    def _is_transposed(self, x: Tensor) -> bool:
        return self.backbone_name == "sequence" and is_time_first(x.shape[1:])


def _get_downscale(data: DataSpec) -> int:
    """Return the pixels along a side of one position of the network's input."""
    return data.sample_shape[0] // data.shape[1] if data.is_image else 1


def _build_backbone(
    network: "MixtureResidualSpec", data: DataSpec, sampler: SamplerSpec, input_count: int
) -> Backbone:
    options: dict[str, Any] = {
        "width": network.width,
        "depth": network.depth,
        "knots": sampler.discontinuities,
        "class_count": len(data.condition.classes),
        "condition_size": data.condition.vector_size
        + 2 * network.encoder_width * len(data.condition.image_fields),
        "has_end_time": network.has_end_time,
    }
    if network.name == "mlp":
        return MLP(input_count * math.prod(data.shape), 2 * math.prod(data.shape), **options)
    options["patch"] = network.patch
    if network.name == "sequence":
        length, channel_count = get_sequence_layout(data.shape)
        return SequenceNet(input_count * channel_count, 2 * channel_count, length, **options)
    channel_count, *size = data.shape
    aligned_count = sum(field.image_shape[0] for field in data.aligned_fields)
    aligned_count *= _get_downscale(data) ** 2
    sizes = (input_count * channel_count + aligned_count, 2 * channel_count, size)
    options["code_size"] = network.code_size
    if network.name == "transformer":
        return Transformer(*sizes, **options)
    return UNet(
        *sizes,
        levels=network.levels,
        outer_levels=network.outer_levels,
        **options,
    )
