"""What differs between diffusers pipelines: their components, and how their denoiser is called.

Each class follows the source of the pipeline that it names.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn

from straightflow.errors import require_package
from straightflow.networks.text import HIDDEN_STATES, Embeddings

Config = dict[str, Any]
"""A denoiser's constructor arguments."""
PipelineName = Literal[
    "StableDiffusionPipeline",
    "StableDiffusionXLPipeline",
    "StableDiffusion3Pipeline",
    "FluxPipeline",
    "PixArtAlphaPipeline",
    "PixArtSigmaPipeline",
    "DiTPipeline",
]

ATTENTION_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "ff.net.0.proj", "ff.net.2", "proj_out")
UNET_LAYERS = (*ATTENTION_LAYERS, "proj_in", "conv", "conv1", "conv2", "conv_shortcut")
JOINT_LAYERS = (
    *ATTENTION_LAYERS,
    *("add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"),
    *("ff_context.net.0.proj", "ff_context.net.2", "norm1.linear"),
)


class DenoiserInput(NamedTuple):
    """
    Attributes:
        cond: Class labels, text embeddings or None.
        image_size: The height and width in pixels.
        guidance: The scale, for a network that takes it as an input.
    """

    x: Tensor
    timesteps: Tensor
    cond: Any
    image_size: tuple[int, int]
    guidance: float | None


class Architecture:
    """A pipeline of a ``UNet2DModel``, with or without classes and a VAE, and the others' base.

    Attributes:
        denoiser_name: The denoiser's argument in the pipeline's constructor.
        encoder_classes: The text encoders' classes by argument name.
        optional_encoders: Those that a pipeline may omit.
        fixed_components: Arguments of the pipeline's constructor that have one value here.
        unsupported_options: Denoiser options that need an input which is not supplied.
        guidance: The pipeline's default scale, or None if it has no unconditional input.
        is_shifted_flow: Whether the pipeline applies its VAE's shift_factor and its scheduler's
            shift, and so needs a flow-matching scheduler.
        uses_stock_scheduler: Whether a teacher's default solver is its pipeline's scheduler.
        has_size_option: Whether changing sample_size leaves the denoiser's function unchanged.
        text_width_option: The denoiser option that gives the width of the text's hidden states.
        max_token_count: The last tokenizer's length, if it is not the tokenizer's own.
        lora_layers: Attention alone cannot turn a denoiser into a generator, so these cover all
            inner layers.
        time_modules: The name suffixes of a timestep's sinusoids and of the layer that reads them.
        call_options: Arguments without which the pipeline would change the size or the prompt.
    """

    title = "U-Net"
    denoiser_name = "unet"
    denoiser_class = "UNet2DModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {}
    optional_encoders: tuple[str, ...] = ()
    fixed_components: ClassVar[Mapping[str, Any]] = {}
    unsupported_options: tuple[str, ...] = (
        "class_embed_type",
        "addition_embed_type",
        "time_cond_proj_dim",
    )
    guidance: float | None = None
    is_shifted_flow = False
    uses_stock_scheduler = False
    has_size_option = True
    text_width_option = "cross_attention_dim"
    max_token_count: int | None = None
    lora_layers: tuple[str, ...] = (*UNET_LAYERS, "time_emb_proj")
    time_modules = ("time_proj", "time_embedding.linear_1")
    call_options: ClassVar[Mapping[str, Any]] = {}

    def import_denoiser_class(self) -> Any:
        require_package("diffusers", "This network")
        import diffusers

        return getattr(diffusers, self.denoiser_class)

    def build_denoiser(self, config: Config, class_count: int = 0) -> Any:
        return self.import_denoiser_class()(**config | self.make_class_options(class_count))

    def make_class_options(self, class_count: int) -> Config:
        return {"num_class_embeds": class_count or None} if self.denoiser_name == "unet" else {}

    def get_class_count(self, config: Config) -> int:
        return config.get("num_class_embeds") or 0

    def get_latent_shape(self, config: Config) -> tuple[int, ...]:
        """Return (C, H, W) at the pipeline's default size."""
        size = config["sample_size"]
        return config["in_channels"], *((size, size) if isinstance(size, int) else size)

    def get_patch_size(self, config: Config) -> int:
        """Return the number that must divide a latent's sides."""
        return config.get("patch_size") or 1

    def adapt_denoiser(self, net: nn.Module) -> None:
        """Remove any behavior of training mode that the recipes supply themselves."""

    def encode_prompt(self, pipe: Any, prompt: str | None, device: torch.device) -> Embeddings:
        """Embed ``prompt`` with the pipeline's own method. None is its default negative prompt."""
        raise NotImplementedError

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        return net(inputs.x, inputs.timesteps, inputs.cond, return_dict=False)[0]

    def make_sigmas(self, nfe: int) -> list[float] | None:
        """Return the unshifted noise levels, if the pipeline passes its own to its scheduler."""
        return None


class StableDiffusion(Architecture):
    title = "Stable Diffusion"
    denoiser_class = "UNet2DConditionModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {"text_encoder": "CLIPTextModel"}
    fixed_components: ClassVar[Mapping[str, Any]] = {
        "safety_checker": None,
        "feature_extractor": None,
        "requires_safety_checker": False,
    }
    guidance = 7.5

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        return net(inputs.x, inputs.timesteps, inputs.cond[HIDDEN_STATES], return_dict=False)[0]


class StableDiffusionXL(Architecture):
    title = "SDXL"
    denoiser_class = "UNet2DConditionModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "CLIPTextModelWithProjection",
    }
    fixed_components: ClassVar[Mapping[str, Any]] = {"add_watermarker": False}
    unsupported_options = ("class_embed_type", "time_cond_proj_dim")
    guidance = 5.0
    uses_stock_scheduler = True

    def encode_prompt(self, pipe: Any, prompt: str | None, device: torch.device) -> Embeddings:
        # The default negative prompt is all zeros under force_zeros_for_empty_prompt.
        is_negative = prompt is None
        outputs = pipe.encode_prompt(
            prompt or "", device=device, do_classifier_free_guidance=is_negative
        )
        hidden_states, pooled = outputs[is_negative::2]
        return {HIDDEN_STATES: hidden_states, "text_embeds": pooled}

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        x, timesteps, cond, size, _ = inputs
        # The original size, the crop's corner and the target size.
        time_ids = x.new_tensor([*size, 0, 0, *size]).expand(len(x), -1)
        added = {"text_embeds": cond["text_embeds"], "time_ids": time_ids}
        return net(x, timesteps, cond[HIDDEN_STATES], added_cond_kwargs=added).sample


class Transformer(Architecture):
    denoiser_name = "transformer"
    unsupported_options = ()
    uses_stock_scheduler = True
    has_size_option = False


class StableDiffusion3(Transformer):
    title = "SD3"
    denoiser_class = "SD3Transformer2DModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {
        "text_encoder": "CLIPTextModelWithProjection",
        "text_encoder_2": "CLIPTextModelWithProjection",
        "text_encoder_3": "T5EncoderModel",
    }
    optional_encoders = ("text_encoder_3",)
    guidance = 7.0
    is_shifted_flow = True
    has_size_option = True  # Its position table is among its weights.
    text_width_option = "joint_attention_dim"
    max_token_count = 256
    lora_layers = JOINT_LAYERS

    def encode_prompt(self, pipe: Any, prompt: str | None, device: torch.device) -> Embeddings:
        hidden_states, _, pooled, _ = pipe.encode_prompt(
            prompt or "", None, None, device=device, do_classifier_free_guidance=False
        )
        return {HIDDEN_STATES: hidden_states, "pooled_projections": pooled}

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        return net(inputs.x, timestep=inputs.timesteps, **inputs.cond).sample


class Flux(Transformer):
    """Its transformer takes each 2×2 patch of a latent as one token."""

    title = "FLUX.1"
    denoiser_class = "FluxTransformer2DModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {
        "text_encoder": "CLIPTextModel",
        "text_encoder_2": "T5EncoderModel",
    }
    guidance = 3.5
    is_shifted_flow = True
    text_width_option = "joint_attention_dim"
    max_token_count = 512
    lora_layers = (*JOINT_LAYERS, "proj_mlp", "norm.linear")

    def get_latent_shape(self, config: Config) -> tuple[int, ...]:
        return config["in_channels"] // 4, 128, 128

    def get_patch_size(self, config: Config) -> int:
        return 2

    def encode_prompt(self, pipe: Any, prompt: str | None, device: torch.device) -> Embeddings:
        hidden_states, pooled, _ = pipe.encode_prompt(prompt or "", None, device=device)
        return {HIDDEN_STATES: hidden_states, "pooled_projections": pooled}

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        from diffusers import FluxPipeline

        x, timesteps, cond, _, guidance = inputs
        height, width = x.shape[2:]
        tokens = net(
            FluxPipeline._pack_latents(x.contiguous(), *x.shape),
            timestep=timesteps / 1000,
            guidance=None if guidance is None else x.new_full((len(x),), guidance),
            img_ids=FluxPipeline._prepare_latent_image_ids(
                len(x), height // 2, width // 2, x.device, x.dtype
            ),
            txt_ids=x.new_zeros(cond[HIDDEN_STATES].shape[1], 3),
            **cond,
        ).sample
        return FluxPipeline._unpack_latents(tokens, height, width, 1)

    def make_sigmas(self, nfe: int) -> list[float]:
        return [1 - index / nfe for index in range(nfe)]


class PixArtAlpha(Transformer):
    title = "PixArt"
    denoiser_class = "PixArtTransformer2DModel"
    encoder_classes: ClassVar[Mapping[str, str]] = {"text_encoder": "T5EncoderModel"}
    guidance = 4.5
    text_width_option = "caption_channels"
    max_token_count = 120
    lora_layers = (*ATTENTION_LAYERS, "adaln_single.linear")
    time_modules = ("emb.time_proj", "emb.timestep_embedder.linear_1")
    call_options: ClassVar[Mapping[str, Any]] = {
        "use_resolution_binning": False,
        "clean_caption": False,
    }

    def encode_prompt(self, pipe: Any, prompt: str | None, device: torch.device) -> Embeddings:
        hidden_states, mask, _, _ = pipe.encode_prompt(
            prompt or "", False, device=device, max_sequence_length=self.max_token_count
        )
        return {HIDDEN_STATES: hidden_states, "encoder_attention_mask": mask}

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        x, timesteps, cond, (height, width), _ = inputs
        sizes = x.new_tensor([height, width, height / width]).repeat(len(x), 1)
        added = {"resolution": sizes[:, :2], "aspect_ratio": sizes[:, 2:]}
        return net(x, timestep=timesteps, added_cond_kwargs=added, **cond).sample


class PixArtSigma(PixArtAlpha):
    max_token_count = 300


class DiT(Transformer):
    """The label after its last class is the unconditional one."""

    title = "DiT"
    denoiser_class = "DiTTransformer2DModel"
    guidance = 4.0
    lora_layers = (*ATTENTION_LAYERS, "norm1.linear", "proj_out_1", "proj_out_2")
    time_modules = PixArtAlpha.time_modules

    def make_class_options(self, class_count: int) -> Config:
        return {"num_embeds_ada_norm": class_count}

    def get_class_count(self, config: Config) -> int:
        return config["num_embeds_ada_norm"]

    def adapt_denoiser(self, net: nn.Module) -> None:
        for name, module in net.named_modules():
            if name.endswith("class_embedder"):  # Each block would drop a tenth of the labels.
                module.dropout_prob = 0  # type: ignore[assignment]

    def predict(self, net: Any, inputs: DenoiserInput) -> Tensor:
        labels = inputs.cond.where(inputs.cond >= 0, net.config.num_embeds_ada_norm)
        return net(inputs.x, inputs.timesteps, labels, return_dict=False)[0]


ARCHITECTURES: dict[str | None, Architecture] = {
    None: Architecture(),
    "StableDiffusionPipeline": StableDiffusion(),
    "StableDiffusionXLPipeline": StableDiffusionXL(),
    "StableDiffusion3Pipeline": StableDiffusion3(),
    "FluxPipeline": Flux(),
    "PixArtAlphaPipeline": PixArtAlpha(),
    "PixArtSigmaPipeline": PixArtSigma(),
    "DiTPipeline": DiT(),
}
"""By the pipeline's class. A pipeline of a ``UNet2DModel`` may have any class."""
