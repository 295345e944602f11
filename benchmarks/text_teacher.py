"""Train a small pipeline whose prompts name Fashion-MNIST classes.

python benchmarks/text_teacher.py train-images-idx3-ubyte.gz OUT --family sdxl

It writes OUT/teacher, OUT/prompts.txt and, with a caption beside each image, OUT/images.
"""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import numpy as np
import short_t5
import torch
import tyro
from PIL import Image
from random_pipelines import build_small_pipeline
from torch.nn import functional

import straightflow as sf
from straightflow.config import DataConfig
from straightflow.config.optimizer import OptimizerConfig
from straightflow.data import read_data
from straightflow.flows import NULL_LABEL
from straightflow.networks.features.vgg import VGG
from straightflow.training.optimizers import Optimizer

CLASS_NAMES = ("t-shirt", "trouser", "pullover", "dress", "coat")
CLASS_NAMES += ("sandal", "shirt", "sneaker", "bag", "ankle boot")
PROMPTS = [f"a photo of a {name}" for name in CLASS_NAMES]
SIDE = 32
IMAGE_COUNT = 10_000


def train_module(module: torch.nn.Module, loss: Callable[[], torch.Tensor], seconds: float) -> None:
    """Minimize ``loss`` for ``seconds``, with Muon for the hidden weight matrices."""
    hidden = [w for w in module.parameters() if w.ndim > 1 and 16 <= min(w.shape[:2]) < 200]
    module.get_hidden_weights = lambda: [weight for weight in hidden if len(weight) < 500]
    module.to(memory_format=torch.channels_last)
    config = OptimizerConfig(1.5e-3, 6e-3, decay_fraction=0.7, max_grad_norm=1.0)
    optimizer = Optimizer(module, config)
    start_time, step = time.monotonic(), 0
    while (budget_fraction := (time.monotonic() - start_time) / seconds) < 1:
        with torch.autocast("cpu", enabled=torch.cpu.get_capabilities()["avx512_bf16"]):
            value = loss()
        optimizer.minimize(value, config.compute_lr_scale(step, budget_fraction))
        step += 1
    print(f"{step:,} steps, to a loss of {value.item():.4f}.", flush=True)
    module.to(memory_format=torch.contiguous_format)


def train_denoiser(directory: Path, latents: torch.Tensor, labels: torch.Tensor, seconds: float):
    """Train the denoiser of the pipeline in ``directory`` on scaled ``latents``, and return it."""
    model = sf.load(directory, size=SIDE, device="cpu", precision="fp32")
    flow, tokens = model.flow, model.conditioner.encode(PROMPTS)
    ratios = torch.tensor(flow.schedule.noise_to_signal_ratios)

    def compute_loss() -> torch.Tensor:
        rows = torch.randint(len(latents), (64,))
        x, noise = latents[rows], torch.randn_like(latents[rows])
        cond = tokens[labels[rows]].masked_fill(torch.rand(64, 1) < 0.1, NULL_LABEL)
        if flow.schedule.prediction == "flow":
            sigma = torch.randn(64, 1, 1, 1).add(0.5).sigmoid()
            output = flow.predict(x.lerp(noise, sigma), 1000 * sigma.flatten(), cond)
            return functional.mse_loss(output, noise - x)
        timesteps = torch.randint(len(ratios), (64,))
        ratio = ratios[timesteps].view(-1, 1, 1, 1)
        output = flow.predict((x + ratio * noise) / (1 + ratio**2).sqrt(), timesteps, cond)
        return functional.mse_loss(output, noise)

    train_module(flow.net.requires_grad_(), compute_loss, seconds)
    return flow.net


def main(
    images: Path,
    out: Path,
    /,
    minutes: float = 8.0,
    family: Literal["sd", "sdxl", "sd3", "flux-schnell"] = "sd",
) -> None:
    short_t5.shorten_t5_sequences()
    torch.manual_seed(0)
    data, pipe = (
        read_data(images, DataConfig(size=SIDE)),
        build_small_pipeline(family, 64, SIDE, depth=2),
    )
    labels, vae, features = torch.from_numpy(data.labels), pipe.vae, VGG(layer_indices=(2, 7))
    pixels = (torch.tensor(data.values).permute(0, 3, 1, 2) / 127.5 - 1).expand(-1, 3, -1, -1)

    def compute_vae_loss() -> torch.Tensor:
        x = pixels[torch.randint(len(pixels), (16,))]
        posterior = vae.encode(x).latent_dist
        y = vae.decode(posterior.sample()).sample.float()
        y = torch.where((x == -1) & (y < -1), x, y)  # Black may be overshot, as it is clipped.
        perceptual_loss = sum(map(functional.l1_loss, features(y), features(x)))
        return functional.l1_loss(y, x) + 0.1 * perceptual_loss + 1e-5 * posterior.kl().mean()

    train_module(vae, compute_vae_loss, 60 * minutes * 0.35)
    with torch.no_grad():
        latents = torch.cat([vae.encode(x).latent_dist.mean for x in pixels[:40_000].split(200)])
    vae.register_to_config(scaling_factor=float(1 / latents.std()))
    latents = (latents - (vae.config.shift_factor or 0)) * vae.config.scaling_factor
    pipe.save_pretrained(out / "teacher")
    denoiser = train_denoiser(out / "teacher", latents, labels, 60 * minutes * 0.65)
    denoiser.save_pretrained(out / "teacher" / ("unet" if hasattr(pipe, "unet") else "transformer"))
    (out / "prompts.txt").write_text("\n".join(PROMPTS))
    (out / "images").mkdir(exist_ok=True)
    for index in range(IMAGE_COUNT):
        path = out / "images" / f"{index:05}.png"
        Image.fromarray(np.asarray(data.values[index, ..., 0])).save(path)
        path.with_suffix(".txt").write_text(PROMPTS[labels[index]])


if __name__ == "__main__":
    tyro.cli(main)
