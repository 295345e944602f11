"""Pipelines of each family's own classes, with random weights and one token per character."""

import string

import diffusers
import transformers
from tokenizers.pre_tokenizers import ByteLevel

LATENT_STRIDE = 4
STABLE_DIFFUSION_BETAS = {
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "beta_schedule": "scaled_linear",
}
SMALL_CLIP = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SMALL_CLIP |= {"num_attention_heads": 2, "max_position_embeddings": 24, "projection_dim": 32}
T5_WIDTH = 64


def build_vae(block_out_channels: tuple[int, ...], **config) -> diffusers.AutoencoderKL:
    return diffusers.AutoencoderKL(
        block_out_channels=block_out_channels,
        down_block_types=["DownEncoderBlock2D"] * len(block_out_channels),
        up_block_types=["UpDecoderBlock2D"] * len(block_out_channels),
        **config,
    )


def build_clip(config: dict, suffix: str = "", has_projection: bool = False) -> dict:
    """Return the pipeline arguments text_encoder{suffix} and tokenizer{suffix}."""
    alphabet = sorted(ByteLevel.alphabet())
    word_ends = [f"{symbol}</w>" for symbol in alphabet]
    tokens = [*alphabet, *word_ends, "<|startoftext|>", "<|endoftext|>"]
    special_tokens = {"bos_token_id": len(tokens) - 2, "eos_token_id": len(tokens) - 1}
    config = transformers.CLIPTextConfig(**{"vocab_size": len(tokens)} | special_tokens | config)
    class_name = "CLIPTextModelWithProjection" if has_projection else "CLIPTextModel"
    vocabulary = {token: index for index, token in enumerate(tokens)}
    return {
        f"text_encoder{suffix}": getattr(transformers, class_name)(config).eval(),
        f"tokenizer{suffix}": transformers.CLIPTokenizer(
            vocabulary, [], model_max_length=config.max_position_embeddings
        ),
    }


def build_t5(suffix: str = "") -> dict:
    tokens = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    config = transformers.T5Config(
        vocab_size=len(tokens), d_model=T5_WIDTH, d_kv=8, d_ff=32, num_layers=1, num_heads=1
    )
    vocabulary = [(token, -1.0) for token in tokens]
    return {
        f"text_encoder{suffix}": transformers.T5EncoderModel(config).eval(),
        f"tokenizer{suffix}": transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0),
    }


def build_stable_diffusion(unet: dict, vae: dict, text: dict, **schedule):
    return diffusers.StableDiffusionPipeline(
        vae=build_vae(**vae),
        **build_clip(text),
        unet=diffusers.UNet2DConditionModel(cross_attention_dim=text["hidden_size"], **unet),
        scheduler=diffusers.DDIMScheduler(
            clip_sample=False, steps_offset=1, **schedule | STABLE_DIFFUSION_BETAS
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def build_sdxl(unet: dict, vae: dict, text: dict, text_2: dict):
    unet = {"addition_time_embed_dim": 8, "use_linear_projection": True} | unet
    added_width = 6 * unet["addition_time_embed_dim"] + text_2["projection_dim"]
    return diffusers.StableDiffusionXLPipeline(
        vae=build_vae(**vae),
        **build_clip(text),
        **build_clip(text_2, "_2", has_projection=True),
        unet=diffusers.UNet2DConditionModel(
            cross_attention_dim=text["hidden_size"] + text_2["hidden_size"],
            addition_embed_type="text_time",
            projection_class_embeddings_input_dim=added_width,
            **unet,
        ),
        scheduler=diffusers.EulerDiscreteScheduler(
            timestep_spacing="leading", steps_offset=1, **STABLE_DIFFUSION_BETAS
        ),
    )


def build_small_pipeline(family: str, width: int, side: int, depth: int = 1, **schedule):
    """Return a pipeline for images of ``side`` pixels. FLUX.1's default side is always 512.

    Args:
        width: The denoiser's channels.
        depth: A transformer's blocks of each kind.
        schedule: Options of Stable Diffusion's scheduler.
    """
    size = side // LATENT_STRIDE
    vae = {"block_out_channels": (width // 4, width // 2, width // 2), "norm_num_groups": 4}
    vae |= {"sample_size": side, "mid_block_add_attention": False}
    unet = {
        "sample_size": size,
        "block_out_channels": (width, width * 3 // 2),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
        "layers_per_block": 1,
        "attention_head_dim": 2,
        "norm_num_groups": 4,
    }
    if family == "sd":
        return build_stable_diffusion(unet, vae, SMALL_CLIP, **schedule)
    if family == "sdxl":
        return build_sdxl(unet, vae, SMALL_CLIP, SMALL_CLIP)
    blocks = {"num_layers": depth, "num_attention_heads": width // 16, "attention_head_dim": 16}
    learned_variance = {"sample_size": size, "in_channels": 4, "out_channels": 8, **blocks}
    if family == "dit":
        transformer = diffusers.DiTTransformer2DModel(**learned_variance)
        scheduler = diffusers.DDIMScheduler(clip_sample=False)
        return diffusers.DiTPipeline(transformer.eval(), build_vae(**vae), scheduler)
    if family == "pixart":
        return diffusers.PixArtAlphaPipeline(
            transformer=diffusers.PixArtTransformer2DModel(
                caption_channels=T5_WIDTH, cross_attention_dim=width, **learned_variance
            ),
            vae=build_vae(**vae),
            scheduler=diffusers.DPMSolverMultistepScheduler(),
            **build_t5(),
        )
    vae |= {"shift_factor": 0.1, "use_quant_conv": False, "use_post_quant_conv": False}
    if family == "sd3":
        return diffusers.StableDiffusion3Pipeline(
            transformer=diffusers.SD3Transformer2DModel(
                sample_size=size,
                in_channels=4,
                out_channels=4,
                joint_attention_dim=T5_WIDTH,
                caption_projection_dim=width,
                pooled_projection_dim=2 * SMALL_CLIP["projection_dim"],
                pos_embed_max_size=size,
                qk_norm="rms_norm",  # This and the second attention are those of SD3.5.
                dual_attention_layers=(0,),
                **blocks | {"num_layers": depth + 1},  # Its last block has no text output.
            ),
            vae=build_vae(**vae),
            scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            **build_clip(SMALL_CLIP, has_projection=True),
            **build_clip(SMALL_CLIP, "_2", has_projection=True),
            **build_t5("_3"),
        )
    return diffusers.FluxPipeline(
        transformer=diffusers.FluxTransformer2DModel(
            in_channels=16,
            num_single_layers=depth,
            joint_attention_dim=T5_WIDTH,
            pooled_projection_dim=SMALL_CLIP["hidden_size"],
            guidance_embeds=family != "flux-schnell",
            axes_dims_rope=(4, 6, 6),
            **blocks,
        ),
        vae=build_vae(**vae),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True),
        **build_clip(SMALL_CLIP),
        **build_t5("_2"),
    )
