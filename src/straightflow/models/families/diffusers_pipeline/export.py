"""A student as a pipeline of diffusers' own classes, which gives our samples for the same noise."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from straightflow.errors import StraightflowError, require_package
from straightflow.models.codecs import VaeCodec
from straightflow.models.families.diffusers_pipeline import lora_export
from straightflow.models.families.diffusers_pipeline.flow import PipelineFlow
from straightflow.models.families.diffusers_pipeline.model_card import LORA_FILE, render_model_card
from straightflow.models.families.diffusers_pipeline.stock_schedulers import build_scheduler
from straightflow.networks.frozen import assign_weights, collect_weights
from straightflow.networks.lora import LoraFactors, get_lora_factors
from straightflow.storage.pretrained import silence_transformers

if TYPE_CHECKING:
    from straightflow.models.model import Model
    from straightflow.models.spec import ModelSpec

TEXT_MODEL_PREFIX = "text_model."
ONNX_HINT = "Use --format onnx."
MAX_FLOAT32_WEIGHTS = 3e9
"""A larger denoiser is written in the dtype in which it is held."""


def write_pipeline(model: "Model", flow: PipelineFlow, directory: Path) -> None:
    """Write the pipeline, its model card and any text LoRA into the empty ``directory``."""
    spec, network, architecture = model.spec, flow.schedule, flow.architecture
    if spec.is_external:
        raise StraightflowError(
            "This is already a diffusers pipeline. Distill it, and export that."
        )
    if reason := find_unsupported_reason(spec, flow):
        is_traceable = flow.text_encoder is None or flow.text_encoder.is_traceable
        raise StraightflowError(f"{reason}. {ONNX_HINT if is_traceable else 'Use another recipe.'}")
    require_package("diffusers", "--format diffusers")
    import diffusers

    knots = torch.tensor(spec.sampler.knots, device=model.device)
    scheduler = build_scheduler(flow, knots)
    denoiser = _build_denoiser(flow, spec)
    adapters = get_lora_factors(flow.net)
    if not architecture.is_shifted_flow:  # Those schedulers give the student's own timesteps.
        scheduler.set_timesteps(len(knots))
        adapters |= _fit_time_adapters(flow, denoiser, knots, scheduler.timesteps)
    for name, (b, a) in adapters.items():
        weight = denoiser.get_parameter(f"{name}.weight")
        update = (b.flatten(1) @ a.flatten(1)).view_as(weight)
        weight.data = (weight.data + update).to(weight.dtype)

    components = {architecture.denoiser_name: denoiser, "scheduler": scheduler}
    if isinstance(model.codec, VaeCodec):
        components["vae"] = _build_vae(model.codec, flow)
    if flow.text_encoder is not None:
        components |= flow.text_encoder.get_components()
    pipeline_class = getattr(diffusers, network.pipeline or _select_pixel_pipeline(spec, flow))
    with silence_transformers():
        pipeline_class(**components, **architecture.fixed_components).save_pretrained(directory)
    for name, class_name in architecture.encoder_classes.items():
        if class_name == "CLIPTextModel":
            _save_clip_weights(components[name], directory / name)
    has_lora_file = bool(network.lora_rank) and hasattr(pipeline_class, "load_lora_weights")
    if has_lora_file:
        tensors = lora_export.pack_peft_lora(adapters, architecture.denoiser_name)
        save_file(tensors, directory / LORA_FILE, {"format": "pt"})
    model_card = render_model_card(
        spec,
        flow,
        lora_scheduler=type(scheduler).__name__ if has_lora_file else None,
        lora_usage=None
        if lora_export.find_unsupported_reason(spec, flow)
        else lora_export.describe_usage(spec, flow, "lora.safetensors"),
    )
    (directory / "README.md").write_text(model_card, encoding="utf-8")


def find_unsupported_reason(spec: "ModelSpec", flow: PipelineFlow) -> str | None:
    if reason := lora_export.find_unsupported_sampler(spec, flow):
        return reason
    if spec.data.vae and not flow.schedule.pipeline:
        return "Diffusers has no current pipeline for a U-Net's latents without text"
    if spec.data.condition.classes and spec.data.shape[1] != spec.data.shape[2]:
        return "Diffusers has no pipeline for class-conditional images that are not square"
    return None


def _select_pixel_pipeline(spec: "ModelSpec", flow: PipelineFlow) -> str:
    if spec.data.condition.classes:
        return "ConsistencyModelPipeline"
    return "DDPMPipeline" if flow.schedule.prediction == "flow" else "DDIMPipeline"


def _save_clip_weights(encoder: nn.Module, directory: Path) -> None:
    """Write the weights under their published names, which every transformers version reads.

    Recent versions save them without ``TEXT_MODEL_PREFIX``. Earlier ones then load none of them.
    """
    weights = {
        TEXT_MODEL_PREFIX + name.removeprefix(TEXT_MODEL_PREFIX): weight
        for name, weight in encoder.state_dict().items()
    }
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def _fit_time_adapters(
    flow: PipelineFlow, denoiser: Any, knots: Tensor, scheduler_timesteps: Tensor
) -> LoraFactors:
    """Return the minimum-norm update B·A of each layer that reads a timestep's sinusoids.

    With it, the layer's output at ``scheduler_timesteps`` is its old one at the student's own.
    """
    sinusoid_suffix, layer_suffix = flow.architecture.time_modules
    adapters = {}
    for name, sinusoids in denoiser.named_modules():
        if not f".{name}".endswith(f".{sinusoid_suffix}"):
            continue
        expected = sinusoids(flow.compute_timesteps(knots).cpu()).double().T
        actual = sinusoids(scheduler_timesteps).double().T
        inverse = torch.linalg.pinv(actual, rtol=1e-4)
        if torch.dist(inverse @ actual, torch.eye(len(knots))) > 1e-3:
            raise StraightflowError(
                f"This network's time embedding cannot distinguish nfe={len(knots)} steps. "
                "Distill it with a lower --nfe."
            )
        layer_name = name.removesuffix(sinusoid_suffix) + layer_suffix
        weight = denoiser.get_parameter(f"{layer_name}.weight").detach().float()
        adapters[layer_name] = weight @ (expected - actual).float(), inverse.float()
    return adapters


def _build_denoiser(flow: PipelineFlow, spec: "ModelSpec") -> Any:
    """Return the denoiser without adapters. A U-Net loses the channels of a learned variance."""
    channels, height, width = spec.data.shape
    architecture, config = flow.architecture, dict(flow.schedule.config)
    weights = {k.replace(".base_layer", ""): v for k, v in collect_weights(flow.net).items()}
    if flow.count_weights() <= MAX_FLOAT32_WEIGHTS:
        weights = {name: weight.float() for name, weight in weights.items()}
    if architecture.denoiser_name == "unet":
        weights |= {k: v[:channels] for k, v in weights.items() if k.startswith("conv_out.")}
        config["out_channels"] = channels
    if architecture.has_size_option:
        config["sample_size"] = height if height == width else (height, width)
    with torch.device("meta"):
        denoiser = architecture.build_denoiser(config, len(spec.data.condition.classes))
    return assign_weights(denoiser, weights)


@torch.no_grad()
def _build_vae(codec: VaeCodec, flow: PipelineFlow) -> Any:
    """Fold what the pipeline's own scale and shift leave of the codec's into the 1×1 convolutions.

    The VAE's latent is then gain·z + offset, where z is what the pipeline passes to it.
    """
    config = dict(codec.spec.config)
    if not flow.architecture.is_shifted_flow:
        config["shift_factor"] = None  # These pipelines ignore it.
    with torch.device("meta"):
        vae = type(codec.vae)(**config)
    vae = assign_weights(vae, collect_weights(codec.vae))
    gain = codec.std.flatten().cpu() * config["scaling_factor"] / flow.schedule.shift
    offset = codec.mean.flatten().cpu() - gain * (config["shift_factor"] or 0)
    if max((gain - 1).abs().max(), offset.abs().max()) < 1e-5:
        return vae
    encoder, decoder = vae.quant_conv, vae.post_quant_conv
    if encoder is None or decoder is None:
        raise StraightflowError(
            "The latents were rescaled for other data, which this VAE cannot express. Export a "
            "model that distill made from the pipeline."
        )
    mean_bias, log_variance_bias = encoder.bias.chunk(2)
    encoder.bias.data = torch.cat([(mean_bias - offset) / gain, log_variance_bias - 2 * gain.log()])
    encoder.weight.data = encoder.weight / torch.cat([gain, gain**0]).view(-1, 1, 1, 1)
    decoder.bias.data = decoder.bias + decoder.weight.flatten(1) @ offset
    decoder.weight.data = decoder.weight * gain.view(1, -1, 1, 1)
    return vae
