"""The scores and wall time of one run in a single process, and under torchrun in two.

python benchmarks/processes.py IMAGES
"""

import itertools
import json
import tempfile
from pathlib import Path

import tyro
from measurement import measure_python
from scoring import SAMPLE_COUNT, Scorer

from straightflow.data import read_data
from straightflow.models.loading import load

LAUNCHERS = {1: (), 2: ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)}


def main(
    data: Path,
    /,
    recipes: tuple[str, ...] = ("fast",),
    steps: int = 600,
    seeds: tuple[int, ...] = (0, 1, 2),
) -> None:
    scorer = Scorer(read_data(data).values)
    for recipe, seed in itertools.product(recipes, seeds):
        for process_count, launcher in LAUNCHERS.items():
            with tempfile.TemporaryDirectory() as run:
                arguments = ("train", data, "--recipe", recipe, "--steps", steps, "--seed", seed)
                cost = measure_python(*launcher, "-m", "straightflow", *arguments, "--out", run)
                scores = scorer(load(run).sample(SAMPLE_COUNT, seed=0).numpy())
            row = {"recipe": recipe, "seed": seed, "processes": process_count, **scores}
            print(json.dumps(row | {"seconds": cost["seconds"]}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
