"""A student's LoRA as one file, for diffusers and ComfyUI, and the settings at which it works."""

from pathlib import Path
from typing import TYPE_CHECKING

import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn import functional

from straightflow.errors import StraightflowError
from straightflow.models.families.diffusers_pipeline import model_card
from straightflow.models.families.diffusers_pipeline.flow import PipelineFlow
from straightflow.models.families.diffusers_pipeline.stock_schedulers import (
    compute_flow_options,
    compute_sigmas,
)
from straightflow.networks.lora import LoraFactors, get_lora_factors

if TYPE_CHECKING:
    from straightflow.models.spec import ModelSpec

USAGE_TEMPLATE = """\
```python
import torch
from diffusers import DiffusionPipeline, {scheduler}

pipe = DiffusionPipeline.from_pretrained({teacher})
pipe.scheduler = {construction}
{loading}
{call}
```

In ComfyUI: strength 1, the euler sampler, cfg 1, {guidance}and the sigmas {sigmas}.
"""
PEFT_LOADING = """\
import peft, safetensors.torch
weights = safetensors.torch.load_file({file})
weights = {{name.removeprefix("transformer."): value for name, value in weights.items()}}
layers = [name.partition(".lora_")[0] for name in weights]
config = peft.LoraConfig(r={rank}, lora_alpha={rank}, target_modules=layers)
peft.set_peft_model_state_dict(peft.inject_adapter_in_model(config, pipe.transformer), weights)"""
"""PixArt's pipelines have no ``load_lora_weights``."""


def write_lora(spec: "ModelSpec", flow: PipelineFlow, path: Path) -> str:
    """Write the file, and return the Markdown instructions that its metadata also holds."""
    if reason := find_unsupported_reason(spec, flow):
        raise StraightflowError(f"{reason}. Give --out a directory or an .onnx file.")
    adapters, denoiser_name = get_lora_factors(flow.net), flow.architecture.denoiser_name
    is_unet = denoiser_name == "unet"
    tensors = _pack_kohya_lora(adapters) if is_unet else pack_peft_lora(adapters, denoiser_name)
    usage = describe_usage(spec, flow, path.name)
    save_file(tensors, path, {"format": "pt", "modelspec.usage_hint": usage})
    return usage


def find_unsupported_sampler(spec: "ModelSpec", flow: PipelineFlow) -> str | None:
    network = flow.schedule
    is_edm = network.prediction == "edm" or network.data_std != 1
    if is_edm or network.config.get("time_embedding_type") == "fourier":
        return "Diffusers has no scheduler for a student with EDM preconditioning or Fourier time"
    if spec.sampler.kind == "renoising" and len(spec.sampler.knots) > 1:
        return "Diffusers has no scheduler that adds noise between steps as this recipe does"
    return None


def find_unsupported_reason(spec: "ModelSpec", flow: PipelineFlow) -> str | None:
    if not flow.schedule.lora_rank:
        return "This model was not trained with --lora"
    if flow.text_encoder is None:
        return "Neither diffusers nor ComfyUI loads a LoRA into a pipeline without text"
    if flow.schedule.prediction == "flow" and not flow.architecture.is_shifted_flow:
        return "The LoRA of this flow needs the scheduler and time layer of its exported pipeline"
    return find_unsupported_sampler(spec, flow)


def describe_usage(spec: "ModelSpec", flow: PipelineFlow, file_name: str) -> str:
    """Return Markdown with the code that samples the LoRA on its teacher's pipeline."""
    network, nfe = flow.schedule, len(spec.sampler.knots)
    sigmas = [
        *(round(sigma, 5) for sigma in compute_sigmas(flow, torch.tensor(spec.sampler.knots)))
    ]
    sigmas.append(0.0)
    steps: dict[str, object] = {"num_inference_steps": nfe}
    if flow.architecture.is_shifted_flow:
        scheduler = "FlowMatchEulerDiscreteScheduler"
        options = {name: round(value, 6) for name, value in compute_flow_options(flow, nfe).items()}
        construction = f"{scheduler}({model_card.format_arguments(options)})"
    else:
        # Only with leading spacing does the first call receive the noise unscaled.
        scheduler, steps = "EulerDiscreteScheduler", {"sigmas": sigmas}
        construction = f'{scheduler}.from_config(pipe.scheduler.config, timestep_spacing="leading")'
    file = model_card.quote_json(file_name)
    loading = f'pipe.load_lora_weights(".", weight_name={file})'
    if flow.architecture.denoiser_class == "PixArtTransformer2DModel":
        loading = PEFT_LOADING.format(file=file, rank=network.lora_rank)
    return USAGE_TEMPLATE.format(
        scheduler=scheduler,
        teacher=model_card.quote_teacher(spec),
        construction=construction,
        loading=loading,
        call=model_card.render_call(spec, flow, steps),
        guidance=f"guidance {network.embedded_guidance:g}, " if flow.embeds_guidance else "",
        sigmas=", ".join(f"{sigma:g}" for sigma in sigmas),
    )


def pack_peft_lora(adapters: LoraFactors, denoiser_name: str) -> dict[str, Tensor]:
    """Zero-pad all factors to one rank, because diffusers rescales adapters of other ranks."""
    rank = max(len(a) for _, a in adapters.values())
    tensors = {}
    for name, (b, a) in adapters.items():
        for factor_name, factor, axis in (("A", a, 0), ("B", b, 1)):
            padding = [0] * (2 * (factor.ndim - axis) - 1) + [rank - len(a)]
            padded = functional.pad(factor, padding).contiguous()
            tensors[f"{denoiser_name}.{name}.lora_{factor_name}.weight"] = padded
    return tensors


def _pack_kohya_lora(adapters: LoraFactors) -> dict[str, Tensor]:
    """ComfyUI maps a U-Net's attention layers from these names, and not from peft's."""
    tensors = {}
    for name, (b, a) in adapters.items():
        key = "lora_unet_" + name.replace(".", "_")
        tensors[f"{key}.lora_down.weight"] = a.contiguous()
        tensors[f"{key}.lora_up.weight"] = b.contiguous()
        tensors[f"{key}.alpha"] = torch.tensor(float(len(a)))
    return tensors
