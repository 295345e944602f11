"""Run a few optimizer steps of every pixel preset at its full network size, on random data.

python benchmarks/presets.py

Each preset starts from a teacher with random weights. A row gives the command's time and peak
memory, and the fraction of the parameter tensors that training changed.
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import tyro
from diffusers import DDPMPipeline, EDMEulerScheduler, UNet2DModel
from measurement import measure_command

import straightflow as sf
from straightflow.config import validate_config
from straightflow.config.presets import PRESETS, PresetName
from straightflow.config.specs import DataSpec, SamplerSpec
from straightflow.models.families.diffusers_pipeline.flow import ADM_CONFIG
from straightflow.models.families.score import ScoreSpec
from straightflow.models.spec import ModelSpec

PIXEL_PRESETS = tuple(name for name, preset in PRESETS.items() if "network" in preset)


def write_random_teacher(network: str, size: int, path: Path) -> None:
    if network == "adm":
        unet = UNet2DModel(sample_size=size, num_class_embeds=1000, **ADM_CONFIG)
        DDPMPipeline(unet, EDMEulerScheduler()).save_pretrained(path)
        return
    spec = ModelSpec(
        recipe=None,
        data=DataSpec(kind="pixels", shape=(3, size, size)),
        network=validate_config(ScoreSpec, {"name": network}),
        sampler=SamplerSpec(kind="ode", knots=(0.0,)),
    )
    model = sf.Model(spec)
    with torch.no_grad():
        # The residual branches' zero-initialized output layers would otherwise block gradients.
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    model.save(path)


def main(presets: tuple[PresetName, ...] = PIXEL_PRESETS, batch_size: int = 2) -> None:
    for name in presets:
        preset = PRESETS[name]
        size = preset["size"]
        with tempfile.TemporaryDirectory() as directory:
            data, teacher, run = (Path(directory, part) for part in ("data.npz", "teacher", "run"))
            images = np.random.default_rng(0).integers(256, size=(4, size, size, 3), dtype="u1")
            np.savez(data, images=images, labels=np.arange(4))
            write_random_teacher(preset["network"], size, teacher)
            # Four steps reach the last quarter of the budget, which adds the GAN loss.
            steps = 4 if "gan" in preset else 2
            options: list[object] = ["--steps", steps, "--batch-size", batch_size]
            options += ["--solver", "euler", "--solver-nfe", 1] if "solver" in preset else []
            options += ["--preset", name, "--init", teacher, "--out", run]
            cost = measure_command("train", data, *options)
            initial, final = (list(sf.load(path).parameters()) for path in (teacher, run))
            is_changed = [not torch.equal(a, b) for a, b in zip(initial, final, strict=True)]
            row = {
                "preset": name,
                "parameters": sum(parameter.numel() for parameter in final),
                "moved": round(np.mean(is_changed), 3),
            }
            print(json.dumps(row | cost), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
