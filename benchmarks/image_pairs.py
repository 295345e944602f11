"""Super-resolution and colorization under the defaults, scored on held-out images.

python benchmarks/image_pairs.py IMAGES HELD_OUT super-resolution|colorization OUT.png
"""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import torch
import tyro
from torch.nn import functional

import straightflow as sf
from straightflow.cli.process import tune_process
from straightflow.data import read_data
from straightflow.data.images import match_channels
from straightflow.data.outputs import write_samples
from straightflow.metrics.paired import compute_paired_scores

SCALE = 4
HELD_OUT_COUNT = 1000
SHOWN_COUNT = 12
Task = Literal["super-resolution", "colorization"]


def degrade_images(images: np.ndarray, task: Task) -> np.ndarray:
    if task == "colorization":
        return match_channels(images, 1)
    count, height, width, _ = images.shape
    blocks = images.reshape(count, height // SCALE, SCALE, width // SCALE, SCALE, -1)
    return blocks.mean((2, 4), np.float32).round().astype(np.uint8)


def main(images: Path, held_out: Path, task: Task, out: Path, /, minutes: float = 3) -> None:
    """The rows of ``out`` are the input, three samples and the target."""
    tune_process()
    examples, targets = read_data(images).values, read_data(held_out).values[-HELD_OUT_COUNT:]
    model = sf.train(examples, cond=degrade_images(examples, task), minutes=minutes)
    cond = degrade_images(targets, task)
    x = torch.tensor(cond).movedim(3, 1).float()
    x = functional.interpolate(x, targets.shape[1:3], mode="bicubic").clamp(0, 255).round()
    inputs = np.broadcast_to(x.byte().movedim(1, 3).numpy(), targets.shape)
    draws = [model.sample(cond=cond, seed=seed).numpy() for seed in range(3)]
    scores = {
        "input": compute_paired_scores([inputs], targets, is_image=True),
        "samples": compute_paired_scores(draws, targets, is_image=True),
        "between_samples": compute_paired_scores(draws[:1], draws[1], is_image=True),
    }
    print(json.dumps(scores))
    rows = np.concatenate([row[:SHOWN_COUNT] for row in (inputs, *draws, targets)])
    write_samples(rows, out, True, SHOWN_COUNT)


if __name__ == "__main__":
    tyro.cli(main)
