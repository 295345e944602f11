"""The time and peak memory of LoRA steps at a family's real size, with random weights.

python benchmarks/stable_diffusion.py --family sdxl --options "--size 512"

``peak_gb`` is the host's memory, and ``peak_cuda_gb`` the most that torch reserved on the GPU.
``--emulate-bf16`` measures the bf16 path on a CPU that lacks it: tensors are stored in bf16, and
each matrix product and convolution converts its operands to fp32, which adds a little memory.
"""

import json
import shlex
import tempfile
from pathlib import Path
from typing import Literal

import torch
import tyro
from measurement import measure_python
from random_pipelines import build_sdxl, build_stable_diffusion

COMMAND_SCRIPT = """
import sys, torch
from straightflow.cli import main
output_path = sys.argv.pop(1)
main()
with open(output_path, "w") as file:
    print(torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0, file=file)
"""
EMULATION_SCRIPT = """
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

class Float32Kernels(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_slow = any(name in function.__name__ for name in ("mm.", "convolution", "attention"))
        if not is_slow or args[0].dtype != torch.bfloat16:
            return function(*args, **kwargs or {})
        outputs = function(*tree_map_only(torch.Tensor, torch.Tensor.float, args), **kwargs or {})
        return tree_map_only(torch.Tensor, torch.Tensor.bfloat16, outputs)

Float32Kernels().__enter__()
"""
UNET_CONFIG = {"sample_size": 64}
SDXL_UNET_CONFIG = {
    "sample_size": 128,
    "block_out_channels": (320, 640, 1280),
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
    "transformer_layers_per_block": (1, 2, 10),
    "attention_head_dim": (5, 10, 20),
    "addition_time_embed_dim": 256,
}
VAE_CONFIG = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "sample_size": 512}
TEXT_ENCODER_CONFIG = {
    "vocab_size": 49408,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
}


SECOND_TEXT_ENCODER_CONFIG = {
    "vocab_size": 49408,
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 20,
    "projection_dim": 1280,
}


def write_random_teacher(directory: Path, family: str) -> int:
    """Write the pipeline, SDXL in float16, and return the parameter count of its U-Net."""
    if family == "sd":
        teacher = build_stable_diffusion(UNET_CONFIG, VAE_CONFIG, TEXT_ENCODER_CONFIG)
    else:
        text_configs = TEXT_ENCODER_CONFIG, SECOND_TEXT_ENCODER_CONFIG
        teacher = build_sdxl(SDXL_UNET_CONFIG, VAE_CONFIG, *text_configs).to(dtype=torch.float16)
    teacher.save_pretrained(directory)
    return sum(parameter.numel() for parameter in teacher.unet.parameters())


def main(
    family: Literal["sd", "sdxl"] = "sd",
    rank: int = 64,
    steps: int = 2,
    emulate_bf16: bool = False,
    options: str = "",
) -> None:
    with tempfile.TemporaryDirectory() as directory:
        teacher, prompts, run = (
            Path(directory, name) for name in ("teacher", "prompts.txt", "run")
        )
        parameter_count = write_random_teacher(teacher, family)
        prompts.write_text("a photo of a cat")
        arguments = ["distill", teacher, "--prompts", prompts, "--lora", rank, "--batch-size", 1]
        arguments += ["--steps", steps, *shlex.split(options), "--out", run]
        script = COMMAND_SCRIPT
        if emulate_bf16:
            script = EMULATION_SCRIPT + script
            arguments += ["--precision", "bf16"]
        cost = measure_python("-c", script, peak_file := run.with_name("peak"), *arguments)
        cost["peak_cuda_gb"] = round(int(peak_file.read_text()) / 1e9, 2)
        file_mb = round((run / "model.safetensors").stat().st_size / 1e6)
    print(json.dumps({"unet_weights": parameter_count, "file_mb": file_mb, **cost}))


if __name__ == "__main__":
    tyro.cli(main)
