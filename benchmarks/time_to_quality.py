"""Train each side with the same time budgets, and score 5,000 samples of each.

python benchmarks/time_to_quality.py DATA --sides peer gan fast "fast --nfe 1" --minutes 0.25 1 5
python benchmarks/time_to_quality.py DATA --sides fast@29a4b18 fast --concurrency 2
"""

import io
import itertools
import json
import os
import shlex
import subprocess
import tarfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from measurement import measure_command, measure_python
from scoring import SAMPLE_COUNT, Scorer, compute_copy_fraction, compute_dinov2_distance

from straightflow.data import charts, read_data
from straightflow.data.outputs import write_samples
from straightflow.storage.metrics_log import read_records


class RunResult(NamedTuple):
    minutes: float
    samples_path: Path
    cost: dict[str, float]


def run_peer(data: Path, budgets: list[float], out: Path) -> Iterator[RunResult]:
    """Its learning rate does not decay, so one run serves every budget."""
    measure_python(Path(__file__).with_name("peer.py"), data, out, SAMPLE_COUNT, *budgets)
    for minutes in budgets:
        yield RunResult(minutes, out / f"peer-{minutes:g}.npy", {})


def run_gan(data: Path, budgets: list[float], out: Path) -> Iterator[RunResult]:
    for minutes in budgets:
        samples_path = out / f"gan-{minutes:g}.npy"
        measure_python(
            Path(__file__).with_name("gan.py"), data, samples_path, SAMPLE_COUNT, minutes
        )
        yield RunResult(minutes, samples_path, {})


BASELINES = {"peer": run_peer, "gan": run_gan}


def extract_source(revision: str, directory: Path) -> Path:
    """Write the package as of the git ``revision`` into ``directory``, and return that."""
    command = ["git", "archive", f"{revision}:src"]
    archive = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    with tarfile.open(fileobj=io.BytesIO(archive)) as file:
        file.extractall(directory, filter="data")
    return directory


def run_recipe(side: str, data: Path, budgets: list[float], out: Path) -> Iterator[RunResult]:
    name, *flags = shlex.split(side)
    recipe, _, revision = name.partition("@")
    stem = side.replace(" ", "")
    source = extract_source(revision, out / f"{stem}-source") if revision else None
    for minutes in budgets:
        run = out / f"{stem}-{minutes:g}"
        options = ("--minutes", minutes, "--recipe", recipe, *flags)
        cost = measure_command("train", data, "--out", run, *options, source=source)
        samples_path = Path(f"{run}.npy")
        measure_command("sample", run, "-n", SAMPLE_COUNT, "--out", samples_path, source=source)
        if not revision:
            records = read_records(run)
            cost["first_step_at"] = records[0]["seconds"]
            cost["watching"] = records[-1]["watching_seconds"]
        yield RunResult(minutes, samples_path, cost)


def run_side(side: str, data: Path, budgets: list[float], out: Path) -> list[RunResult]:
    if side in BASELINES:
        return list(BASELINES[side](out / "data.npy", budgets, out))
    return list(run_recipe(side, data, budgets, out))


def run_sides(
    sides: Sequence[str], concurrency: int, data: Path, budgets: list[float], out: Path
) -> Iterator[tuple[str, list[RunResult]]]:
    """Nothing trains during a yield, so the caller's scoring slows no side."""
    for group in itertools.batched(sides, concurrency):
        with ThreadPoolExecutor(concurrency) as pool:
            futures = [pool.submit(run_side, side, data, budgets, out) for side in group]
        for side, future in zip(group, futures, strict=True):
            yield side, future.result()


def main(
    data: Path,
    /,
    sides: tuple[str, ...] = ("peer", "gan", "fast"),
    minutes: tuple[float, ...] = (5.0,),
    reference: Path | None = None,
    dinov2: bool = True,
    concurrency: int = 1,
    out: Path | None = None,
) -> None:
    """
    Args:
        data: Images, in any format that train reads.
        sides: "peer", "gan", or a recipe followed by any additional flags for train.
            RECIPE@REVISION runs that git revision of the package.
        minutes: The time budgets of each side.
        reference: Images to score against. Default: the training data.
        dinov2: Also score the longest runs under DINOv2's features.
        concurrency: The sides that train at the same time, on equal shares of the cores. Those
            then meet the same load from the rest of a shared machine.
        out: A new directory for the models, samples, image grids and plot.
    """
    out = out or Path("runs", time.strftime("benchmark-%Y%m%d-%H%M%S"))
    out.mkdir(parents=True)
    training_images = read_data(data).values
    real = read_data(reference).values if reference else training_images
    if BASELINES.keys() & sides:
        np.save(out / "data.npy", training_images)
    if concurrency > 1:  # This process has already sized its own thread pool.
        os.environ["OMP_NUM_THREADS"] = str(max(1, os.cpu_count() // concurrency))
    budgets = sorted(minutes)
    scorer = Scorer(real)
    curves = defaultdict(list)
    for side, results in run_sides(sides, concurrency, data, budgets, out):
        for budget, samples_path, cost in results:
            samples = np.load(samples_path)
            write_samples(samples[:144], samples_path.with_suffix(".png"), is_image=True)
            scores = scorer(samples) | {"copies": compute_copy_fraction(samples, training_images)}
            if dinov2 and budget == budgets[-1]:
                scores["dinov2"] = compute_dinov2_distance(samples, real)
            print(json.dumps({"side": side, "minutes": budget, **scores, **cost}), flush=True)
            curves[side].append((round(60 * budget), scores["fd"]))
    ticks = [round(60 * budget) for budget in budgets]
    plot = charts.plot_lines(curves, "seconds of training", "fd (lower is better)", True, ticks)
    (out / "quality.png").write_bytes(plot)


if __name__ == "__main__":
    tyro.cli(main)
