"""Distill the pipeline of text_teacher.py with each recipe, and score the students and the teacher.

python benchmarks/text_students.py OUT train-images-idx3-ubyte.gz t10k-images-idx3-ubyte.gz

``follows`` is the fraction of samples that a linear probe on ResNet-18 features assigns to the
class of their prompt.
"""

import itertools
import json
import shlex
from pathlib import Path
from typing import Literal

import numpy as np
import short_t5
import torch
import tyro
from diffusers import DiffusionPipeline, FluxPipeline
from measurement import measure_python
from scoring import REFERENCE_COUNT, Scorer
from text_teacher import PROMPTS, SIDE
from torch.nn import functional

from straightflow.config import DataConfig
from straightflow.data import read_data
from straightflow.data.outputs import write_samples
from straightflow.models.loading import load

TEACHER_BATCH_SIZE = 100


class LinearProbe:
    """A linear classifier on the embeddings of ``scorer``, fitted to ``images`` and ``labels``."""

    def __init__(self, scorer: Scorer, images: np.ndarray, labels: np.ndarray) -> None:
        self.scorer = scorer
        features = scorer.embed_images(images).cpu().clone()
        targets = torch.tensor(labels)
        layer = torch.nn.Linear(features.shape[1], len(PROMPTS))
        optimizer = torch.optim.Adam(layer.parameters(), 1e-2)
        for _ in range(500):
            optimizer.zero_grad()
            functional.cross_entropy(layer(features), targets).backward()
            optimizer.step()
        self.layer = layer.requires_grad_(False)

    def compute_accuracy(self, images: np.ndarray, labels: np.ndarray) -> float:
        predictions = self.layer(self.scorer.embed_images(images).cpu()).argmax(1).numpy()
        return round(float((predictions == labels).mean()), 3)


def read_labeled_images(path: Path, count: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    data = read_data(path, DataConfig(size=SIDE))
    if data.labels is None:
        raise SystemExit(f"{path} has no class labels. Give labeled images.")
    return data.values[:count], data.labels[:count]


def main(
    directory: Path,
    training: Path,
    test: Path,
    /,
    minutes: float = 3.0,
    guidance: float = 7.5,
    count: int = 5000,
    options: str = "",
    sides: tuple[Literal["full", "lora"], ...] = ("full", "lora"),
    recipes: tuple[str, ...] = ("fast",),
) -> None:
    short_t5.shorten_t5_sequences()
    test_images, test_labels = read_labeled_images(test)
    scorer = Scorer(test_images)
    probe = LinearProbe(scorer, *read_labeled_images(training, 2 * REFERENCE_COUNT))
    real_accuracy = probe.compute_accuracy(test_images, test_labels)
    print(json.dumps({"side": "real", "follows": real_accuracy}), flush=True)
    count += -count % TEACHER_BATCH_SIZE
    labels = np.arange(count) % len(PROMPTS)
    prompts = [PROMPTS[label] for label in labels]

    def report_scores(side: str, samples: np.ndarray, **cost: float) -> None:
        write_samples(samples[:60], directory / f"{side}.png", is_image=True, columns=len(PROMPTS))
        scores = {"follows": probe.compute_accuracy(samples, labels), **scorer(samples)}
        print(json.dumps({"side": side, **scores, **cost}), flush=True)

    teacher = directory / "teacher"
    pipeline = DiffusionPipeline.from_pretrained(teacher)
    pipeline.set_progress_bar_config(disable=True)
    torch.manual_seed(0)
    for steps in (20, 2):
        settings = {"num_inference_steps": steps, "guidance_scale": guidance, "output_type": "np"}
        settings |= {"height": SIDE, "width": SIDE}
        if isinstance(pipeline, FluxPipeline):  # The small one has no guidance input.
            settings |= {"true_cfg_scale": guidance, "negative_prompt": [""] * TEACHER_BATCH_SIZE}
        batches = [
            pipeline(prompts[start : start + TEACHER_BATCH_SIZE], **settings).images
            for start in range(0, count, TEACHER_BATCH_SIZE)
        ]
        report_scores(f"teacher-{steps}", (255 * np.concatenate(batches)).round().astype(np.uint8))
    students = {
        "full": ("--data", directory / "images"),
        "lora": ("--prompts", directory / "prompts.txt", "--lora", 16),
    }
    shared_options = ("--minutes", minutes, "--guidance", guidance, *shlex.split(options))
    for side, recipe in itertools.product(sides, recipes):
        run = directory / f"{side}-{recipe}"
        arguments = (*students[side], *shared_options, "--size", SIDE, "--recipe", recipe)
        cost = measure_python(short_t5.__file__, "distill", teacher, *arguments, "--out", run)
        report_scores(run.name, load(run).sample(cond=prompts, seed=0).numpy(), **cost)


if __name__ == "__main__":
    tyro.cli(main)
