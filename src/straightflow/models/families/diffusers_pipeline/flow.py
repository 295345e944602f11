"""A diffusers denoiser as a flow."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from straightflow.flows import Condition, apply_guidance
from straightflow.models.families.denoiser import DenoiserFlow
from straightflow.models.families.diffusers_pipeline.architectures import DenoiserInput
from straightflow.networks.frozen import copy_sharing_frozen_weights, get_frozen_weights
from straightflow.networks.lora import count_lora_weights
from straightflow.networks.text import TextEncoder
from straightflow.runtime.device import DeviceContext, autocast_to

if TYPE_CHECKING:
    from straightflow.models.families.diffusers_pipeline import DiffusersSpec

ADM_CONFIG = {
    "block_out_channels": [192, 384, 576, 768],
    "layers_per_block": 3,
    "attention_head_dim": 64,
    "attn_norm_num_groups": 32,
    "down_block_types": ["ResnetDownsampleBlock2D", *["AttnDownBlock2D"] * 3],
    "up_block_types": [*["AttnUpBlock2D"] * 3, "ResnetUpsampleBlock2D"],
    "downsample_type": "resnet",
    "upsample_type": "resnet",
    "resnet_time_scale_shift": "scale_shift",
}
"""Dhariwal and Nichol's network for ImageNet at 64 px, as a ``UNet2DModel``."""
MIN_WEIGHTS_TO_SAVE_MEMORY = 3e8
"""From this size, activations are recomputed, and frozen matrices are stored as they compute."""


class PipelineFlow(DenoiserFlow):
    """
    Attributes:
        latent_stride: Pixels per latent position, along each side.
        scheduler: A teacher's stock scheduler, if that is its default solver.
    """

    net: Any
    schedule: "DiffusersSpec"

    def __init__(
        self,
        network: "DiffusersSpec",
        net: nn.Module,
        text_encoder: TextEncoder | None = None,
        latent_stride: int = 1,
        is_teacher: bool = False,
        scheduler: Any = None,
    ) -> None:
        super().__init__(network)
        self.architecture = network.architecture
        self.embeds_guidance = network.embedded_guidance is not None
        self.net = net
        self.text_encoder = text_encoder
        self.latent_stride = latent_stride
        self.is_teacher = is_teacher
        self.scheduler = scheduler

    def supports_cuda_graph(self) -> bool:
        # The text cache is keyed on the host, and recomputing a block reads the RNG state there.
        has_dropout = any(isinstance(layer, nn.Dropout) and layer.p for layer in self.net.modules())
        is_unet = self.schedule.pipeline is None
        return is_unet and not (has_dropout or self.net.is_gradient_checkpointing)

    def configure_gradient_checkpointing(self, mode: str) -> bool:
        is_large = self.count_weights() >= MIN_WEIGHTS_TO_SAVE_MEMORY
        if enabled := mode == "on" or (mode == "auto" and is_large):
            self.net.enable_gradient_checkpointing()
        return enabled

    def get_frozen_dtype(self, context: DeviceContext) -> torch.dtype:
        is_large = self.count_weights() >= MIN_WEIGHTS_TO_SAVE_MEMORY
        return context.dtype if is_large else torch.float32

    def count_trained_weights(self, lora_rank: int | None) -> int:
        if lora_rank and not self.schedule.lora_rank:
            return count_lora_weights(self.net, lora_rank, self.architecture.lora_layers)
        return super().count_trained_weights(lora_rank)

    def configure_device(self, context: DeviceContext) -> None:
        self._convert_weights(self.get_frozen_dtype(context), context.device)
        if self.text_encoder is not None:
            self.text_encoder.configure_device(context)
        super().configure_device(context)

    @contextmanager
    def force_float32(self, enabled: bool = True) -> Iterator[None]:
        if enabled:
            self._convert_weights(torch.float32, self.timesteps.device)
        with super().force_float32(enabled):
            yield

    def copy(self) -> Self:
        return copy_sharing_frozen_weights(self)

    def predict(
        self, x: Tensor, timesteps: Tensor, cond: Condition, guidance: float | None = None
    ) -> Tensor:
        inputs = DenoiserInput(
            x.contiguous(memory_format=torch.channels_last),
            timesteps,
            cond if self.text_encoder is None else self.text_encoder(cond),
            (self.latent_stride * x.shape[2], self.latent_stride * x.shape[3]),
            self.schedule.embedded_guidance if guidance is None else guidance,
        )
        with autocast_to(self.precision, x.device):
            output = self.architecture.predict(self.net, inputs)
        return output[:, : x.shape[1]].float()  # Any further channels are a learned variance.

    def make_default_solver(
        self, nfe: int, guidance: float
    ) -> Callable[[Tensor, Condition], Tensor] | None:
        if self.scheduler is None:
            return None
        predict = apply_guidance(self.predict, guidance)
        if self.embeds_guidance:
            predict = partial(self.predict, guidance=guidance)
        options: dict[str, Any] = {}
        if self.scheduler.config.get("use_dynamic_shifting"):
            options["mu"] = math.log(self.schedule.shift)
        if sigmas := self.architecture.make_sigmas(nfe):
            options["sigmas"] = sigmas

        def solve(noise: Tensor, cond: Condition) -> Tensor:
            scheduler = type(self.scheduler).from_config(self.scheduler.config)
            scheduler.set_timesteps(nfe, device=noise.device, **options)
            scale_input = getattr(scheduler, "scale_model_input", lambda x, timestep: x)
            x = noise * getattr(scheduler, "init_noise_sigma", 1)
            for timestep in scheduler.timesteps:
                output = predict(scale_input(x, timestep), timestep.expand(len(x)), cond)
                x = scheduler.step(output, timestep, x).prev_sample
            return x / self.schedule.shift

        return solve

    def _convert_weights(self, frozen_dtype: torch.dtype, device: torch.device) -> None:
        """Convert one tensor at a time, so that neither device holds a second copy of them all."""
        is_base = self.is_teacher and not self.schedule.lora_rank
        frozen = set(get_frozen_weights(self.net).values())
        for weight in (*self.net.parameters(), *self.net.buffers()):
            is_frozen_matrix = weight.ndim > 1 and (weight in frozen or is_base)
            dtype = frozen_dtype if is_frozen_matrix else torch.float32
            if weight.is_floating_point() and weight.dtype != dtype:
                weight.data = weight.data.to(device, dtype)


def prepare_denoiser[M: nn.Module](network: "DiffusersSpec", net: M) -> M:
    """Adapt a new or loaded denoiser. Its computed position tables become part of its state."""
    network.architecture.adapt_denoiser(net)
    for module in net.modules():
        for name, buffer in list(module.named_buffers(recurse=False)):
            module.register_buffer(name, buffer)
    return net
