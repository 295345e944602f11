"""Distill a pixel model, score 5,000 two-step samples, and time them against stock diffusers.

python benchmarks/distilled.py google/ddpm-cifar10-32 CIFAR10 --minutes 30
"""

import json
import shlex
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tyro
from diffusers import DDIMPipeline
from measurement import measure_command
from scoring import DEVICE, SAMPLE_COUNT, Scorer, compute_copy_fraction

from straightflow.cli.process import tune_process
from straightflow.data import read_data
from straightflow.data.outputs import write_samples
from straightflow.models.families.diffusers_pipeline.sources import download_pipeline
from straightflow.models.loading import load
from straightflow.storage.hub import is_repository_id

TEACHER_BATCH_SIZE = 32
DDIM_STEPS = 10


def measure_sampling(draw_samples: Callable[[], np.ndarray]) -> tuple[np.ndarray, float]:
    """Return the samples, and the throughput in samples per second."""
    start_time = time.monotonic()
    samples = draw_samples()
    return samples, round(len(samples) / (time.monotonic() - start_time), 2)


def sample_pipeline(pipeline: DDIMPipeline, count: int) -> np.ndarray:
    """Return at least ``count`` images (N, H, W, C) in [0, 1]."""
    outputs = (
        pipeline(batch_size=TEACHER_BATCH_SIZE, num_inference_steps=DDIM_STEPS, output_type="np")
        for _ in range(0, count, TEACHER_BATCH_SIZE)
    )
    return np.concatenate([output.images for output in outputs])


def main(
    teacher: str,
    data: Path,
    /,
    minutes: float = 30.0,
    options: str = "",
    data_free: bool = False,
    stock: int = 64,
    out: Path | None = None,
) -> None:
    """
    Args:
        options: Additional flags for distill.
        data_free: Use ``data`` only for scoring.
        stock: The number of teacher samples, at 10 DDIM steps. From 5,000, they are also scored.
        out: The run directory.
    """
    tune_process()
    out = out or Path("runs", time.strftime("distilled-%Y%m%d-%H%M%S"))
    arguments = ("distill", teacher, "--minutes", minutes, "--out", out)
    arguments += () if data_free else ("--data", data)
    cost = measure_command(*arguments, *shlex.split(options))
    training_images = read_data(data).values
    student = load(out)
    samples, throughput = measure_sampling(lambda: student.sample(SAMPLE_COUNT, seed=0).numpy())
    np.save(out / "scored.npy", samples)
    write_samples(samples[:120], out / "scored.png", is_image=True, columns=20)
    scorer = Scorer(training_images)
    scores = scorer(samples) | {"copies": compute_copy_fraction(samples, training_images)}
    print(json.dumps({"side": "student", **scores, "per_second": throughput, **cost}), flush=True)

    directory = download_pipeline(teacher) if is_repository_id(Path(teacher)) else teacher
    pipeline = DDIMPipeline.from_pretrained(directory).to(DEVICE)
    pipeline.set_progress_bar_config(disable=True)
    samples, throughput = measure_sampling(lambda: sample_pipeline(pipeline, stock))
    scores = {}
    if stock >= SAMPLE_COUNT:
        scores = scorer((255 * samples[:SAMPLE_COUNT]).round().astype(np.uint8))
    print(json.dumps({"side": "stock teacher", **scores, "per_second": throughput}))


if __name__ == "__main__":
    tyro.cli(main)
