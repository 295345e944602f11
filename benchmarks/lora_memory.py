"""The memory of a LoRA step for each family at its real size, computed without real tensors.

python benchmarks/lora_memory.py --rank 64

The step backpropagates through two calls at batch 1, in bfloat16 with gradient checkpointing.
Torch's fake tensors give each allocation's size, so kernels' workspaces are not counted.
"""

import json
import weakref

import torch
import tyro
from stable_diffusion import SDXL_UNET_CONFIG
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from straightflow.flows import list_tensors
from straightflow.models.families.diffusers_pipeline.architectures import (
    ARCHITECTURES,
    DenoiserInput,
)
from straightflow.networks.lora import count_lora_weights, inject_lora
from straightflow.runs.memory import TRAINED_WEIGHT_COPIES

VAE_BYTES = 4 * 84e6
SDXL = SDXL_UNET_CONFIG | {"cross_attention_dim": 2048, "use_linear_projection": True}
SDXL |= {"addition_embed_type": "text_time", "projection_class_embeddings_input_dim": 2816}
SD3_TEXT = {"encoder_hidden_states": (333, 4096), "pooled_projections": (2048,)}


def make_sd3_config(depth: int) -> dict:
    sizes = {"num_layers": depth, "num_attention_heads": depth}
    return sizes | {"caption_projection_dim": 64 * depth, "pos_embed_max_size": 192}


MODELS = {
    "sd": (
        "StableDiffusionPipeline",
        {"cross_attention_dim": 768, "sample_size": 64},
        {"encoder_hidden_states": (77, 768)},
    ),
    "sdxl": (
        "StableDiffusionXLPipeline",
        SDXL,
        {"encoder_hidden_states": (77, 2048), "text_embeds": (1280,)},
    ),
    "sd3-medium": ("StableDiffusion3Pipeline", make_sd3_config(24), SD3_TEXT),
    "sd3.5-large": ("StableDiffusion3Pipeline", make_sd3_config(38), SD3_TEXT),
    "flux": (
        "FluxPipeline",
        {},
        {"encoder_hidden_states": (512, 4096), "pooled_projections": (768,)},
    ),
    "pixart": (
        "PixArtAlphaPipeline",
        {"caption_channels": 4096, "sample_size": 64},
        {"encoder_hidden_states": (120, 4096), "encoder_attention_mask": (120,)},
    ),
    "dit": ("DiTPipeline", {"out_channels": 8, "sample_size": 64}, None),
}
"""The pipeline, the denoiser's arguments that differ from its defaults, and its text's shapes."""


class AllocationTracker(TorchDispatchMode):
    """Records the peak size of the storages that operations create and that are still alive."""

    def __init__(self) -> None:
        super().__init__()
        self.storages = weakref.WeakSet()
        self.live_bytes = self.peak_bytes = 0

    def release(self, byte_count: int) -> None:
        self.live_bytes -= byte_count

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        inputs = {tensor.untyped_storage() for tensor in list_tensors((args, kwargs))}
        outputs = function(*args, **kwargs or {})
        for storage in (tensor.untyped_storage() for tensor in list_tensors(outputs)):
            if storage not in inputs and storage not in self.storages:
                self.storages.add(storage)
                self.live_bytes += storage.nbytes()
                weakref.finalize(storage, self.release, storage.nbytes())
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        return outputs


def compute_memory(name: str, rank: int, size: int) -> dict[str, float]:
    pipeline, config, text_shapes = MODELS[name]
    architecture = ARCHITECTURES[pipeline]
    with torch.device("meta"):
        net = architecture.build_denoiser(config, 0 if text_shapes else 1000)
        channel_count = architecture.get_latent_shape(net.config)[0]
        weight_count = sum(weight.numel() for weight in net.parameters())
        lora_count = count_lora_weights(net, rank, architecture.lora_layers)
        net = inject_lora(net, rank, architecture.lora_layers).eval()
    net.enable_gradient_checkpointing()
    with FakeTensorMode():
        for module in net.modules():
            for key, weight in list(module.named_parameters(recurse=False)):
                module.register_parameter(key, torch.nn.Parameter(torch.empty(weight.shape)))
            for key, weight in list(module.named_buffers(recurse=False)):
                dtype = torch.bfloat16 if weight.ndim > 1 else torch.float32
                module.register_buffer(key, torch.empty(weight.shape, dtype=dtype))
        cond = torch.zeros(1, dtype=torch.long)
        if text_shapes:
            cond = {key: torch.zeros(1, *shape) for key, shape in text_shapes.items()}
        x = torch.zeros(1, channel_count, size // 8, size // 8)
        with AllocationTracker() as tracker:
            for _ in range(2):
                with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
                    inputs = DenoiserInput(x, torch.ones(1), cond, (size, size), None)
                    x = x + architecture.predict(net, inputs)[:, :channel_count]
            x.sum().backward()
    # The tracker has counted the gradient.
    state_bytes = 2 * weight_count + 4 * (TRAINED_WEIGHT_COPIES - 1) * lora_count + VAE_BYTES
    return {
        "weights_millions": round(weight_count / 1e6),
        "lora_millions": round(lora_count / 1e6),
        "peak_gb": round((state_bytes + tracker.peak_bytes) / 1e9, 1),
    }


def main(names: tuple[str, ...] = tuple(MODELS), rank: int = 64, size: int = 512) -> None:
    for name in names:
        print(json.dumps({"model": name, **compute_memory(name, rank, size)}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
