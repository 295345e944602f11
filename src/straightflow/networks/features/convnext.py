"""ConvNeXt-atto (Liu et al., 2022), with the ImageNet weights that timm publishes."""

from collections.abc import Mapping
from itertools import islice
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from straightflow.errors import StraightflowError
from straightflow.networks.features.base import (
    WEIGHTS_HINT,
    FeatureExtractor,
    register_imagenet_statistics,
)
from straightflow.storage.pretrained import load_named_weights

REPOSITORY_ID = "timm/convnext_atto.d2_in1k"
CHANNELS = (40, 80, 160, 320)
DEPTHS = (2, 2, 6, 2)
STRIDE = 32
DEFAULT_IMAGE_SIZE = 64
EPSILON = 1e-6


def list_weight_shapes() -> dict[str, tuple[int, ...]]:
    """Return the shape of each published tensor that precedes the classifier, by its key."""
    layers: dict[str, tuple[int, ...]] = {"stem.0": (CHANNELS[0], 3, 4, 4), "stem.1": CHANNELS[:1]}
    shapes: dict[str, tuple[int, ...]] = {}
    for stage, (width, depth) in enumerate(zip(CHANNELS, DEPTHS, strict=True)):
        if stage:
            layers[f"stages.{stage}.downsample.0"] = (CHANNELS[stage - 1],)
            layers[f"stages.{stage}.downsample.1"] = (width, CHANNELS[stage - 1], 2, 2)
        for block in range(depth):
            prefix = f"stages.{stage}.blocks.{block}"
            layers[f"{prefix}.conv_dw"] = (width, 1, 7, 7)
            layers[f"{prefix}.norm"] = (width,)
            layers[f"{prefix}.mlp.fc1"] = (4 * width, width, 1, 1)
            layers[f"{prefix}.mlp.fc2"] = (width, 4 * width, 1, 1)
            shapes[f"{prefix}.gamma"] = (width,)
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    return shapes


class ConvNeXt(FeatureExtractor):
    """The outputs of the four stages, at strides 4 to 32.

    The weights are non-persistent buffers, so checkpoints do not contain them.

    Args:
        hint: The remedy to report if the weights cannot be loaded.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        weights: Path | None = None,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        hint: str = WEIGHTS_HINT,
    ) -> None:
        image_size = image_size or DEFAULT_IMAGE_SIZE
        if image_size < STRIDE:
            raise StraightflowError(
                f"ConvNeXt needs at least {STRIDE} px, and --feature-size is {image_size}."
            )
        name = "ConvNeXt-atto" + (f" from {weights.name}" if weights else "")
        super().__init__(f"{name} at {image_size} px", image_size, CHANNELS, dtype)
        tensors = load_named_weights(REPOSITORY_ID, weights, list_weight_shapes(), hint)
        tensors = {key: tensor.float() for key, tensor in tensors.items()}
        self.stages = nn.ModuleList()
        for stage, depth in enumerate(DEPTHS):
            blocks = (_Block(tensors, f"stages.{stage}.blocks.{index}") for index in range(depth))
            self.stages.append(nn.Sequential(_Downsample(tensors, stage), *blocks))
        register_imagenet_statistics(self)

    def compute_feature_maps(self, images: Tensor) -> list[Tensor]:
        assert self.image_size is not None
        return self.run_stages(images, self.image_size, len(self.stages))

    def run_stages(self, images: Tensor, image_size: int, stage_count: int) -> list[Tensor]:
        """Return the outputs of the first ``stage_count`` stages, at another ``image_size``."""
        if images.shape[2:] != (image_size, image_size):
            is_reduced = max(images.shape[2:]) > image_size
            images = functional.interpolate(
                images, image_size, mode="bilinear", antialias=is_reduced
            )
        h = ((images - self.mean) / self.std).movedim(1, -1).contiguous()
        feature_maps = []
        for stage in islice(self.stages, stage_count):
            h = stage(h)
            feature_maps.append(h.movedim(-1, 1))
        return feature_maps


class _Layer(nn.Module):
    """A function of (N, H, W, C), with constant weights."""

    def register_constants(self, **tensors: Tensor) -> None:
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor, persistent=False)


class _Downsample(_Layer):
    """A convolution on patches, with a layer norm after it in the stem and before it elsewhere."""

    filters: Tensor
    bias: Tensor
    scale: Tensor
    shift: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], stage: int) -> None:
        super().__init__()
        self.is_stem = stage == 0
        prefix = f"stages.{stage}.downsample"
        conv, norm = ("stem.0", "stem.1") if self.is_stem else (f"{prefix}.1", f"{prefix}.0")
        self.register_constants(
            filters=tensors[f"{conv}.weight"].contiguous(memory_format=torch.channels_last),
            bias=tensors[f"{conv}.bias"],
            scale=tensors[f"{norm}.weight"],
            shift=tensors[f"{norm}.bias"],
        )

    def forward(self, h: Tensor) -> Tensor:
        if not self.is_stem:
            h = self._normalize(h)
        h = functional.conv2d(h.movedim(-1, 1), self.filters, self.bias, self.filters.shape[-1])
        return self._normalize(h.movedim(1, -1)) if self.is_stem else h.movedim(1, -1)

    def _normalize(self, h: Tensor) -> Tensor:
        return functional.layer_norm(h, h.shape[3:], self.scale, self.shift, EPSILON)


class _Block(_Layer):
    """h + γ·MLP(norm(depthwise(h))), with γ and the norm's affine map folded into the MLP."""

    filters: Tensor
    bias: Tensor
    input_weight: Tensor
    input_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor

    def __init__(self, tensors: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        first, second = (tensors[f"{prefix}.mlp.fc{i}.weight"].flatten(1) for i in (1, 2))
        gamma = tensors[f"{prefix}.gamma"]
        self.register_constants(
            filters=tensors[f"{prefix}.conv_dw.weight"],
            bias=tensors[f"{prefix}.conv_dw.bias"],
            input_weight=first * tensors[f"{prefix}.norm.weight"],
            input_bias=tensors[f"{prefix}.mlp.fc1.bias"] + first @ tensors[f"{prefix}.norm.bias"],
            output_weight=gamma[:, None] * second,
            output_bias=gamma * tensors[f"{prefix}.mlp.fc2.bias"],
        )

    def forward(self, h: Tensor) -> Tensor:
        radius = min(3, h.shape[1] - 1)  # The outer taps would meet only padding.
        taps = slice(3 - radius, 4 + radius)
        y = functional.conv2d(
            h.movedim(-1, 1), self.filters[..., taps, taps], self.bias, 1, radius, 1, h.shape[3]
        )
        y = functional.layer_norm(y.movedim(1, -1), h.shape[3:], eps=EPSILON)
        y = functional.gelu(functional.linear(y, self.input_weight, self.input_bias))
        return h + functional.linear(y, self.output_weight, self.output_bias)
