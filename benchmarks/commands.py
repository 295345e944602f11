"""The wall time of every feature, through the command line and through Python, on two inputs.

python benchmarks/commands.py

The inputs are synthetic drawings: 500 of 16 px, and 20,000 of 64 px. A command's time includes
interpreter start-up. A call's time excludes imports, and uses the default allocator settings.
"""

import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import tyro
from measurement import measure_command
from PIL import Image
from torch.utils.data import StackDataset

from straightflow import distill, editing, evaluate, export, load, train
from straightflow.data import read_data
from straightflow.data.drawings import drawings
from straightflow.data.outputs import write_samples
from straightflow.evaluation.comparison import compare_runs

INPUTS = {"small": (500, 16), "large": (20_000, 64)}
"""Each input's image count and side."""
RECIPES = ("fast", "consistency", "asfm", "flow-matching", "reflow", "mean-flow")


class Case(NamedTuple):
    """A feature's command-line arguments, and the equivalent Python call."""

    name: str
    arguments: list[object]
    call: Callable[[], object]


def iterate_cases(data: Path, directory: Path, sample_count: int, steps: int) -> Iterator[Case]:
    """Yield the cases in dependency order: later ones load the runs that earlier ones train."""
    teacher = directory / "flow-matching"
    model = directory / "fast"
    yield Case("load", ["inspect", data], lambda: read_data(data))
    for recipe in RECIPES:
        python_run = directory / f"{recipe}-python"
        yield Case(
            f"train {recipe}",
            ["train", data, "--recipe", recipe, "--steps", steps, "--out", directory / recipe],
            partial(train, data, recipe=recipe, steps=steps, out=python_run, progress=False),
        )
    yield Case(
        "distill",
        ["distill", teacher, "--data", data, "--steps", steps, "--out", directory / "student"],
        lambda: distill(teacher, data, steps=steps, progress=False),
    )
    dmd_flags = ["--recipe", "dmd", "--steps", steps // 4, "--out", directory / "dmd"]
    yield Case(
        "distill dmd",
        ["distill", teacher, *dmd_flags],
        lambda: distill(teacher, recipe="dmd", steps=steps // 4, progress=False),
    )
    yield Case(
        "continue",
        ["train", data, "--steps", 2 * steps, "--out", model],
        lambda: train(data, steps=2 * steps, out=directory / "fast-python", progress=False),
    )
    yield Case(
        "sample",
        ["sample", model, "-n", sample_count, "--out", directory / "samples.npy"],
        lambda: load(model).sample(sample_count),
    )
    yield Case(
        "eval, which then caches",
        ["eval", model, data, "-n", 500],
        lambda: evaluate(model, data, n=500, progress=False),
    )
    images = read_data(data).values[:4]
    images_path = directory / "inputs.npy"
    np.save(images_path, images)
    yield Case(
        "edit invert",
        ["edit", "invert", directory / "asfm", images_path, "--out", directory / "noise.npy"],
        lambda: editing.invert(load(directory / "asfm"), images),
    )
    yield Case(
        "export",
        ["export", model, "--out", directory / "model.onnx"],
        lambda: export(load(model), directory / "model-python.onnx"),
    )


def iterate_paired_cases(data: Path, directory: Path, steps: int) -> Iterator[Case]:
    """The images are the conditions of their negatives, and the frames of a policy."""
    images = read_data(data).values
    negatives, actions, run = (
        directory / name for name in ("negatives.npy", "actions.npy", "pairs")
    )
    np.save(negatives, 255 - images)
    np.save(actions, images[:, :8, 0].astype(np.float32))
    options = {"steps": steps, "progress": False}
    yield Case(
        "train image pairs",
        ["train", negatives, "--cond", data, "--steps", steps, "--out", run],
        lambda: train(negatives, cond=data, out=directory / "pairs-python", **options),
    )
    np.save(directory / "conditions.npy", images[:500])
    yield Case(
        "sample 500 conditions",
        ["sample", run, "--cond", directory / "conditions.npy", "--out", directory / "pairs.npy"],
        lambda: load(run).sample(cond=images[:500]),
    )
    yield Case(
        "eval pairs",
        [
            "eval",
            run,
            negatives,
            "--cond",
            data,
            "-n",
            100,
            "--features",
            "raw",
            "--references",
            100,
        ],
        lambda: evaluate(run, negatives, cond=data, n=100, features="raw", references=100),
    )
    flags = ["--cond", data, "--steps", steps, "--log-to", "tensorboard"]
    dataset = StackDataset(np.load(actions), images)
    yield Case(
        "train a policy; from Python, on a Dataset and with a callback",
        ["train", actions, *flags, "--out", directory / "policy"],
        lambda: train(dataset, callback=lambda event: None, **options),
    )
    yield Case(
        "compare",
        ["compare", run, directory / "policy", "--out", directory / "compare.png"],
        lambda: compare_runs([run, directory / "policy"], directory / "compare.png"),
    )


def main(
    inputs: tuple[str, ...] = tuple(INPUTS), steps: int = 40, skipped: tuple[str, ...] = ()
) -> None:
    """``skipped`` are the names of features that are not run."""
    for name in inputs:
        count, side = INPUTS[name]
        resized = (Image.fromarray(image).resize((side, side)) for image in drawings(count))
        images = np.stack([np.asarray(image) for image in resized])
        with tempfile.TemporaryDirectory() as directory:
            data = Path(directory, "images")
            write_samples(images, data, is_image=True)
            cases = itertools.chain(
                iterate_cases(data, Path(directory), count, steps),
                iterate_paired_cases(data, Path(directory), steps),
            )
            for case in (case for case in cases if case.name not in skipped):
                cost = measure_command(*case.arguments)
                start_time = time.monotonic()
                case.call()
                cost["python_seconds"] = round(time.monotonic() - start_time, 1)
                print(json.dumps({"input": name, "feature": case.name, **cost}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
