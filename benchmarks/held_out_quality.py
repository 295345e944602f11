"""Train one recipe, and score it under three networks that no recipe trains against.

python benchmarks/held_out_quality.py INPUTS OUT --options="--recipe asfm"

INPUTS holds the unpacked files of pack_inputs.py. Nothing is downloaded.
"""

import json
import shlex
from pathlib import Path

import numpy as np
import tyro
from measurement import measure_command
from scoring import (
    SAMPLE_COUNT,
    Scorer,
    compute_copy_fraction,
    compute_dinov2_distance,
    compute_distance,
)

import straightflow as sf
from straightflow.data.outputs import write_samples


def main(
    inputs: Path, out: Path, /, minutes: float = 5.0, options: str = "", count: int = 50_000
) -> None:
    """
    Args:
        options: Additional flags for train.
        count: The samples, and real images, for the Inception distance. It bounds the others' too.
    """
    images_path = inputs / "images.npy"
    flags = ("--minutes", minutes, "--features", inputs / "convnext.safetensors")
    cost = measure_command("train", images_path, "--out", out, *flags, *shlex.split(options))
    images = np.load(images_path)
    samples, real = sf.load(out).sample(count, seed=0).numpy(), images[:count]
    write_samples(samples[:144], out / "scored.png", is_image=True)
    scores = Scorer(real, inputs / "resnet18.safetensors")(samples[:SAMPLE_COUNT])
    scores["copies"] = compute_copy_fraction(samples[:SAMPLE_COUNT], images)
    scores["dinov2"] = compute_dinov2_distance(samples, real, inputs / "dinov2")
    print(json.dumps({"options": options, "minutes": minutes, **scores, **cost}), flush=True)
    distance = compute_distance(
        samples, real, "inception_v3.tv_in1k", inputs / "inception.safetensors"
    )
    print(json.dumps({"inception_distance": distance, "count": count}))


if __name__ == "__main__":
    tyro.cli(main)
