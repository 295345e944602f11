"""The codec of images in the latent space of a diffusers VAE."""

import json
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from straightflow.config.specs import DataSpec, VaeSpec
from straightflow.data.memmap import release_pages
from straightflow.errors import StraightflowError, require_package
from straightflow.models.codecs.pixels import PixelCodec
from straightflow.networks.frozen import compute_weights_digest
from straightflow.runtime.device import DeviceContext, autocast_to
from straightflow.storage.pretrained import (
    download_diffusers_model,
    get_constructor_arguments,
    load_diffusers_model,
)

TARGET_STD = 0.5
"""That of pixels, for which the networks are tuned."""
PIXELS_PER_BATCH = 2**17
FIT_IMAGE_COUNT = 32
HINT = "Give --vae the name of an AutoencoderKL on the hub, or a directory of one."


class VaeCodec(PixelCodec):
    """uint8 (N, H, W, C) ↔ the VAE's posterior means, with each channel centered and scaled.

    The frozen VAE is saved with the model, which then needs no other file.
    """

    clip_bound = None
    mean: Tensor
    std: Tensor

    def __init__(self, spec: VaeSpec, vae: nn.Module | None = None) -> None:
        super().__init__()
        self.spec = spec
        self.precision = torch.float32
        self.vae: Any = (vae or _import_vae_class()(**spec.config)).requires_grad_(False).eval()
        self.register_buffer("mean", torch.zeros(self.latent_shape[0], 1, 1))
        self.register_buffer("std", torch.ones(self.latent_shape[0], 1, 1))

    @classmethod
    def from_spec(cls, data: DataSpec) -> Self:
        if data.vae is None:
            raise ValueError("latents need a VAE")
        return cls(data.vae)

    @classmethod
    def from_teacher(cls, vae: nn.Module, latent_size: tuple[int, ...]) -> Self:
        """Wrap a teacher's VAE, with the shift and the scale of its configuration."""
        config = get_constructor_arguments(vae)
        if config.get("latents_mean") or config.get("latents_std"):
            raise ValueError("its VAE has a scale for each channel, which is not supported")
        image_size = (side * _compute_stride(config) for side in latent_size)
        codec = cls(VaeSpec(config=config, image_shape=(*image_size, config["in_channels"])), vae)
        codec.mean.fill_(config["shift_factor"] or 0)
        codec.std.fill_(1 / config["scaling_factor"])
        return codec

    @classmethod
    def from_pretrained(cls, source: str, image_shape: tuple[int, ...]) -> Self:
        """Load the VAE at a hub name or a directory, for images of ``image_shape`` (H, W, C)."""
        vae_class = _import_vae_class()
        directory = Path(source).expanduser()
        if not directory.exists():
            directory = download_diffusers_model(source, HINT)
        if (directory / "vae").is_dir():
            directory /= "vae"
        try:
            class_name = json.loads((directory / "config.json").read_bytes())["_class_name"]
            if class_name != vae_class.__name__:
                raise ValueError(f"its class is {class_name}")
            vae = load_diffusers_model(vae_class, directory)
        except (KeyError, OSError, RuntimeError, TypeError, ValueError) as error:
            raise StraightflowError(f"Cannot read the VAE {source}: {error}. {HINT}") from None
        config = get_constructor_arguments(vae)
        stride = _compute_stride(config)
        if any(side % stride for side in image_shape[:2]) or config["in_channels"] < image_shape[2]:
            raise StraightflowError(
                f"This VAE takes {config['in_channels']} channels and sides that are multiples of "
                f"{stride}, and the images have shape {image_shape}. Add --size."
            )
        return cls(VaeSpec(config=config, image_shape=image_shape), vae)

    @property
    def latent_shape(self) -> tuple[int, ...]:
        height, width, _ = self.spec.image_shape
        stride = _compute_stride(self.spec.config)
        return self.spec.config["latent_channels"], height // stride, width // stride

    def fit(self, values: np.ndarray) -> None:
        latents = self.preprocess(values[:: 1 + len(values) // FIT_IMAGE_COUNT])
        self.mean.copy_(latents.mean((0, 2, 3))[:, None, None])
        std = latents.std((0, 2, 3), correction=0)[:, None, None]
        self.std.copy_(std.clamp(min=1e-3) / TARGET_STD)

    @torch.no_grad()
    def preprocess(self, values: np.ndarray) -> Tensor:
        latents = torch.empty(len(values), *self.latent_shape, dtype=torch.float32)
        for start in range(0, len(values), self._batch_size):
            images = super().preprocess(values[start : start + self._batch_size])
            x = super().encode(images.to(self.mean.device))
            x = x.expand(-1, self.spec.config["in_channels"], -1, -1)
            with autocast_to(self.precision, x.device):
                latents[start : start + len(x)] = self.vae.encode(x).latent_dist.mean
            release_pages(values)
        return latents

    def encode(self, preprocessed: Tensor) -> Tensor:
        return (preprocessed.float() - self.mean) / self.std

    @torch.no_grad()
    def decode(self, x: Tensor) -> Tensor:
        x = self.mean + self.std * x
        batches = [x] if torch.compiler.is_exporting() else x.split(self._batch_size)
        with autocast_to(self.precision, x.device):
            pixels = torch.cat([self.vae.decode(batch).sample.float() for batch in batches])
        return super().decode(pixels.mean(1, True) if self.spec.image_shape[2] == 1 else pixels)

    def compute_cache_key(self) -> str:
        return compute_weights_digest(self.vae)

    def configure_device(self, context: DeviceContext) -> None:
        self.precision = context.dtype
        super().configure_device(context)

    @property
    def _batch_size(self) -> int:
        height, width, _ = self.spec.image_shape
        return max(1, PIXELS_PER_BATCH // (height * width))


def _compute_stride(config: dict[str, Any]) -> int:
    return 2 ** (len(config["block_out_channels"]) - 1)


def _import_vae_class() -> Any:
    require_package("diffusers", "A VAE")
    from diffusers import AutoencoderKL

    return AutoencoderKL
