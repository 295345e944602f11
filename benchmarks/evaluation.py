"""eval's metrics on corrupted data, and its time and memory from 1,000 to 50,000 images.

python benchmarks/evaluation.py LABELED_IMAGES
"""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import tyro
from measurement import measure_command
from scipy.ndimage import gaussian_filter

import straightflow as sf
from straightflow.data import read_data

METRICS = ("frechet", "kid", "precision", "recall", "vendi", "copies")


def report_cost(directory: Path, fake: np.ndarray, real: np.ndarray, *options: object) -> None:
    """Print the cost of eval with an empty feature cache, and then with a populated one."""
    paths = directory / "fake.npy", directory / "real.npy"
    for path, values in zip(paths, (fake, real), strict=True):
        np.save(path, values)
    for run in ("first", "again"):
        cost = measure_command("eval", *paths, *options)
        print(json.dumps({"images": len(fake), "run": run, **cost}), flush=True)


def main(
    data: Path,
    /,
    counts: tuple[int, ...] = (5000, 50_000),
    features: str = "resnet50.a1_in1k",
    feature_size: int = 32,
) -> None:
    """
    Args:
        data: At least 50,000 images with classes.
        counts: The image counts of the large runs.
        features: Their feature extractor. The default has Inception's width, and suits a CPU.
        feature_size: That extractor's input side.
    """
    dataset = read_data(data)
    if dataset.labels is None:
        raise SystemExit(f"{data} has no class labels. Give labeled images.")
    images = dataset.values
    real = images[:1000]
    held_out = images[1000:2000]
    noise = np.random.default_rng(0).normal(0, 12, held_out.shape)
    sample_sets = {
        "held out": held_out,
        "noise": (held_out + noise).clip(0, 255).astype(np.uint8),
        "blur": gaussian_filter(held_out, (0, 0.8, 0.8, 0)),
        "half of the classes": images[1000:][dataset.labels[1000:] % 2 == 0][:1000],
        "the data itself": real,
    }
    with tempfile.TemporaryDirectory() as directory:
        os.environ["STRAIGHTFLOW_CACHE"] = directory
        report_cost(Path(directory), held_out, real)
        for name, samples in sample_sets.items():
            scores = sf.evaluate(samples, real, progress=False)
            print(json.dumps({"samples": name} | {key: round(scores[key], 3) for key in METRICS}))
        options = ("--features", features, "--feature-size", feature_size)
        for count in counts:
            mirrored = images[-count:, :, ::-1]
            report_cost(Path(directory), mirrored, images[:count], *options)


if __name__ == "__main__":
    tyro.cli(main)
