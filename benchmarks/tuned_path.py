"""The fast recipe's training and sampling throughput, at each precision and with compilation.

python benchmarks/tuned_path.py DATA
"""

import json
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import Any

import tyro

from straightflow.cli.process import tune_process
from straightflow.config import merge_config
from straightflow.data import DataSource
from straightflow.models.model import Model
from straightflow.runs.assembly import build_runner
from straightflow.runs.plan import build_plan
from straightflow.runs.runner import Hooks
from straightflow.training import Progress

PATHS = {
    "fp32": {"precision": "fp32", "compile": "off"},
    "eager": {"precision": "auto", "compile": "off"},
    "auto": {"precision": "auto", "compile": "auto"},
    "compiled": {"precision": "auto", "compile": "on"},
}
SAMPLE_COUNT = 2000


def measure_training(data: DataSource, **settings: Any) -> tuple[Model, dict[str, float]]:
    """Return the trained model, and each stage's median throughput in examples per second."""
    plan = build_plan(data, merge_config(settings))
    feature_extractors = plan.recipe.load_feature_extractors(plan.context)
    throughputs = defaultdict(list)
    previous_time = time.monotonic()

    def record_throughput(progress: Progress) -> None:
        nonlocal previous_time
        now = time.monotonic()
        throughputs[progress.stage].append(progress.example_count / (now - previous_time))
        previous_time = now

    hooks = Hooks(record_throughput)
    runner = build_runner(plan, feature_extractors, None, None, hooks, time.monotonic())
    model = runner.run()
    return model, {stage: statistics.median(values) for stage, values in throughputs.items()}


def main(
    data: Path,
    /,
    paths: tuple[str, ...] = tuple(PATHS),
    steps: int = 200,
    width: int = 48,
    features: str = "auto",
    allocator: bool = True,
) -> None:
    """
    Args:
        allocator: Tune the allocator as the command line does. sf.train does not tune it.
    """
    if allocator:
        tune_process()
    for path in paths:
        start_time = time.monotonic()
        model, throughputs = measure_training(
            data, steps=steps, width=width, features=features, **PATHS[path]
        )
        end_time = time.monotonic()
        model.sample(SAMPLE_COUNT)
        throughputs["sampling"] = SAMPLE_COUNT / (time.monotonic() - end_time)
        row = {name: round(throughput) for name, throughput in throughputs.items()}
        row["seconds"] = round(end_time - start_time)
        print(json.dumps({"path": path, **row}), flush=True)


if __name__ == "__main__":
    tyro.cli(main)
