"""Quality against the sampling budget of a mean-flow model, and of a continued run.

python benchmarks/budget_scaling.py IMAGES REFERENCE OUT mean-flow|continuing
"""

import json
from pathlib import Path
from typing import Literal

import numpy as np
import tyro
from measurement import measure_command, measure_python
from scoring import Scorer

import straightflow as sf
from straightflow.data import read_data


def main(
    images: Path,
    reference: Path,
    out: Path,
    part: Literal["mean-flow", "continuing"],
    /,
    minutes: float = 5,
    count: int = 3000,
    peer: bool = True,
) -> None:
    """``images`` is an .npy file. The continued run, and the one beside it, get 3 × ``minutes``."""
    scorer = Scorer(read_data(reference).values)

    def train_and_score(name: str, budget: float, nfes: tuple[int, ...], *flags: str) -> None:
        measure_command("train", images, "--minutes", budget, "--out", out / name, *flags)
        model = sf.load(out / name)
        for nfe in nfes:
            scores = scorer(model.sample(count, nfe=nfe, seed=0).numpy())
            print(json.dumps({"run": name, "minutes": budget, "nfe": nfe, **scores}), flush=True)

    if part == "continuing":
        for name, factor in (("continued", 1), ("continued", 3), ("whole", 3)):
            train_and_score(name, factor * minutes, (2,))
        return
    train_and_score("mean-flow", minutes, (1, 2, 4, 8), "--recipe", "mean-flow")
    if peer:
        measure_python(Path(__file__).with_name("peer_mean_flow.py"), images, out, count, minutes)
        for path in sorted(out.glob("peer-*.npy")):
            print(json.dumps({"run": path.stem, "nfe": 2, **scorer(np.load(path))}))


if __name__ == "__main__":
    tyro.cli(main)
