"""The eval and compare commands."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

from straightflow.cli.arguments import Compare, Eval
from straightflow.config import format_flag
from straightflow.config.inference import EvaluationConfig
from straightflow.data.outputs import check_output_overlap
from straightflow.errors import StraightflowError, escape_control_characters
from straightflow.evaluation import evaluate

SWEEP_COLUMNS = ("nfe", "frechet", "precision", "recall", "latency_ms", "samples_per_second")
MIN_UNBIASED_COUNT = 1000
MAX_COPY_FRACTION = 0.05


def run_eval(arguments: Eval) -> None:
    settings = {field.name: getattr(arguments, field.name) for field in fields(EvaluationConfig)}
    cond = arguments.cond
    is_path = cond is not None and Path(cond).expanduser().exists()
    settings["cond"] = Path(cond) if cond and is_path else cond
    scores = evaluate(arguments.source, arguments.data, distributed=True, **settings)
    if arguments.json:
        print(json.dumps(scores))
        return
    _print_table(_tabulate_scores(scores))
    if "sweep" in scores:
        _print_table([{name: row[name] for name in SWEEP_COLUMNS} for row in scores["sweep"]])
    if scores["copies"] > MAX_COPY_FRACTION:
        print(f"{scores['copies']:.0%} of the samples copy the data. Train on more data.")
    if min(scores["samples"], scores["references"]) < MIN_UNBIASED_COUNT:
        print("Few examples inflate the Fréchet distance. KID has no such bias.")
    if "picture" in scores:
        print(f"The samples nearest to the data are above their neighbors in {scores['picture']}.")


def run_compare(arguments: Compare) -> None:
    from straightflow.evaluation.comparison import compare_runs  # It imports matplotlib.

    settings = {k: v for k in ("features", "n") if (v := getattr(arguments, k)) is not None}
    if not arguments.runs or (settings and arguments.data is None):
        raise StraightflowError("Give one run or more, and --data if you give --features or -n.")
    plot_path = check_output_overlap(arguments.out, arguments.data)
    runs = [run.expanduser() for run in arguments.runs]
    rows = compare_runs(runs, plot_path, arguments.data, arguments.overwrite, **settings)
    if arguments.json:
        print(json.dumps(rows))
        return
    has_different_data = len({row["data"] for row in rows}) > 1
    hidden_columns = ("features", "samples", *(() if has_different_data else ("data",)))
    table = []
    for row in rows:
        flags = {
            format_flag(k): "default" if v is None else v for k, v in row.pop("settings").items()
        }
        table.append({"run": None} | flags | {k: row[k] for k in row if k not in hidden_columns})
    _print_table(table)
    if has_different_data:
        print("These runs had different data, and scores are comparable only within the same data.")
    for features, count in {(row["features"], row["samples"]) for row in rows if "features" in row}:
        print(f"frechet, precision and recall are of {count:,} samples under {features}.")
    print(f"The plot of validation scores over time is {plot_path}.")


def _tabulate_scores(scores: Mapping[str, Any]) -> list[dict[str, Any]]:
    features = scores["features"]
    both_sets = f"{scores['samples']:,} against {scores['references']:,}"
    samples = f"{scores['samples']:,} samples"
    neighborhood = f"{scores['neighbourhood']:,} of each"
    groups = samples
    if scores["conditions"] > 1:
        groups += f", within {scores['conditions']:,} conditions"
    pairs = f"{scores.get('pairs', 0):,} pairs"
    metrics = {
        "error": ("Mean absolute error", "lower", "raw values", pairs),
        "best_of_k_error": (f"Best-of-{scores.get('k')} error", "lower", "raw values", pairs),
        "psnr": ("PSNR (dB)", "higher", "raw values", pairs),
        "frechet": ("FID" if "fid" in scores else "Fréchet distance", "lower", features, both_sets),
        "inception_score": ("Inception Score", "higher", features, samples),
        "kid": ("KID", "lower", features, both_sets),
        "precision": ("Precision", "higher", features, neighborhood),
        "recall": ("Recall", "higher", features, neighborhood),
        "mss": ("Mean similarity", "lower", features, groups),
        "vendi": ("Vendi score", "higher", features, groups),
        "copies": ("Share of copies", "lower", "raw values", f"{scores['searched']:,} samples"),
        "clip_score": ("CLIP score", "higher", scores.get("clip"), samples),
        "straightness": ("Straightness", "lower", "raw values", "up to 64 trajectories"),
    }
    return [
        {"metric": title, "value": scores[key], "better": better, "features": space, "count": count}
        for key, (title, better, space, count) in metrics.items()
        if key in scores
    ]


def _print_table(rows: Sequence[Mapping[str, Any]]) -> None:
    def format_cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return "" if value is None else escape_control_characters(str(value))

    columns = list(dict.fromkeys(name for row in rows for name in row))
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(format_cell(row.get(name)) for name in columns))
    # A narrower console would truncate numbers.
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)
