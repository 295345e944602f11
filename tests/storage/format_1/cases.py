"""The runs whose files commit 29a4b18 wrote into this directory, in format 1.

Each case has a finished model, and some have a run that was stopped in its last stage.
``expected.npz`` holds the samples that this commit drew from each model and each resumed run.
The files must never be written again by a later commit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

RNG = np.random.default_rng(0)
IMAGES = RNG.integers(256, size=(200, 2, 2), dtype=np.uint8).repeat(2, 1).repeat(2, 2)
COLOR_IMAGES = RNG.integers(256, size=(12, 8, 8, 3), dtype=np.uint8)
POINTS = RNG.normal([100, -3], [20, 0.1], (200, 2))
SEQUENCES = RNG.normal(5, 2, (60, 8, 2))
LABELS = np.arange(200) % 2 + 3
OBSERVATIONS = {
    "state": RNG.normal(50, 5, (200, 2)).astype(np.float32),
    "frame": RNG.integers(256, size=(200, 2, 2), dtype=np.uint8),
}
PROMPTS = ["a coat", "a bag"]


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(9, 2)
        with torch.no_grad():
            self.layer.weight.copy_(torch.linspace(-0.3, 0.3, 18).view(2, 9))
            self.layer.bias.zero_()

    def forward(self, x, t, cond):
        if isinstance(cond, dict):
            cond = torch.cat([cond["state"] / 50, cond["frame"].flatten(1) / 255], 1)
        else:
            cond = cond[:, None].expand(-1, 6) / 4
        return self.layer(torch.cat([x, t[:, None], cond], 1))


class Case(NamedTuple):
    """``teacher``, and a ``vae`` among the options, name entries of this directory."""

    data: Any
    options: dict[str, Any]
    sample_cond: Any = None
    teacher: str | None = None
    make_net: Callable[[], nn.Module | None] = lambda: None
    stop_step: int | None = None


FIRST_OBSERVATIONS = {name: values[:4] for name, values in OBSERVATIONS.items()}
SMALL = {"width": 8, "batch_size": 4, "steps": 8}
PAIRS = {"pair_memory_batches": 2, "solver_nfe": 2}
STUDENT = {"steps": 4, "batch_size": 2, "learning_rate": 1e-2, "warmup": 1}

CASES = {
    "cells": Case(IMAGES, SMALL | {"features": "none", "warmup": 1}, stop_step=6),
    "transformer": Case(
        IMAGES,
        SMALL | {"network": "transformer", "recipe": "consistency", "cond": LABELS},
        sample_cond=4,
        stop_step=6,
    ),
    "sequence": Case(SEQUENCES, SMALL | {"recipe": "consistency-training"}),
    "array-conditions": Case(
        POINTS,
        SMALL | PAIRS | {"recipe": "asfm", "cond": OBSERVATIONS, "max_grad_norm": 0.5},
        sample_cond=FIRST_OBSERVATIONS,
        stop_step=6,
    ),
    "custom": Case(
        POINTS,
        PAIRS | {"recipe": "reflow", "cond": OBSERVATIONS, "steps": 8, "batch_size": 4},
        sample_cond=FIRST_OBSERVATIONS,
        make_net=Policy,
    ),
    "custom-student": Case(
        POINTS,
        PAIRS | STUDENT | {"cond": OBSERVATIONS},
        sample_cond=FIRST_OBSERVATIONS,
        teacher="custom.safetensors",
        make_net=Policy,
        stop_step=2,
    ),
    "custom-classes": Case(
        POINTS, {"recipe": "consistency", "cond": LABELS, "steps": 8}, 3, make_net=Policy
    ),
    "vae": Case(COLOR_IMAGES, SMALL | {"recipe": "flow-matching", "vae": "text-teacher"}),
    "diffusers": Case(
        None, STUDENT | {"recipe": "consistency"}, 1, teacher="pixel-teacher", stop_step=2
    ),
    "lora": Case(
        None,
        PAIRS | STUDENT | {"lora": 1, "cond": PROMPTS},
        sample_cond=PROMPTS * 2,
        teacher="text-teacher",
        stop_step=2,
    ),
}
