"""Train on the first images of a data set, and measure how well the model generalizes.

python benchmarks/small_data.py IMAGES --counts 50 300 3000
"""

import json
import time
from pathlib import Path

import numpy as np
import torch
import tyro
from measurement import measure_command
from membership import compute_prior_aucs
from scoring import Scorer, compute_copy_fraction

import straightflow as sf
from straightflow.data import read_data
from straightflow.data.outputs import write_samples
from straightflow.metrics.copies import make_thumbnails

HELD_OUT_COUNT = 2000


def score_run(run: Path, training: np.ndarray, held_out: np.ndarray) -> dict[str, float]:
    """The distance ratio is the samples' median distance to ``training`` over ``held_out``'s."""
    model = sf.load(run, device="cpu")
    samples = model.sample(len(held_out), seed=1).numpy()
    write_samples(samples[:144], Path(f"{run}.png"), is_image=True)
    sample_distance, held_out_distance = (
        torch.cdist(make_thumbnails(images), make_thumbnails(training)).amin(1).median()
        for images in (samples, held_out)
    )
    encoded = (model.codec.encode(model.codec.preprocess(x)) for x in (training, held_out))
    return {
        "copies": compute_copy_fraction(samples, training),
        "distance_ratio": round(float(sample_distance / held_out_distance), 2),
        **Scorer(held_out)(samples),
        **compute_prior_aucs(model.flow, *encoded),
    }


def main(
    data: Path,
    /,
    counts: tuple[int, ...] = (50, 300, 3000),
    minutes: float = 5.0,
    out: Path | None = None,
) -> None:
    """The last 2,000 images of ``data`` are held out."""
    out = out or Path("runs", time.strftime("small-data-%Y%m%d-%H%M%S"))
    out.mkdir(parents=True)
    images = read_data(data).values
    images, held_out = images[:-HELD_OUT_COUNT], images[-HELD_OUT_COUNT:]
    for count in counts:
        run = out / str(count)
        np.save(f"{run}.npy", images[:count])
        cost = measure_command("train", f"{run}.npy", "--out", run, "--minutes", minutes)
        scores = score_run(run, images[:count], held_out)
        print(json.dumps({"count": count, **scores, **cost}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
