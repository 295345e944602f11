"""A comparison of several runs."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from straightflow.data import DataSource, charts
from straightflow.data.directories import RUN_FILE
from straightflow.errors import StraightflowError
from straightflow.evaluation.scores import evaluate
from straightflow.storage.files import check_overwrite, open_output
from straightflow.storage.metrics_log import read_records
from straightflow.storage.migrations import migrate_settings

EVALUATION_KEYS = ("frechet", "precision", "recall", "copies", "features", "samples")
DIGEST_KEYS = ("cond", "init", "net", "vae", "scheduler")
OMITTED_KEYS = ("version", "recipe", "nfe", "data", "previous")


def compare_runs(
    runs: Sequence[Path],
    plot_path: Path,
    data: DataSource | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> list[dict[str, Any]]:
    """Return a row per run, and plot their validation scores. ``data`` adds eval's metrics."""
    if plot_path.suffix.lower() != ".png":
        raise StraightflowError(f"Cannot write the plot to {plot_path}. Give a .png file.")
    check_overwrite(plot_path, overwrite)
    rows = []
    curves = {}
    identities = []
    data_numbers: dict[str, int] = {}
    for run in runs:
        records = read_records(run) if run.is_dir() else []
        try:
            identity = json.loads((run / RUN_FILE).read_bytes())
            row = {"run": str(run), "recipe": identity["recipe"], "nfe": identity["nfe"]}
            row |= {"steps": records[-1]["step"], "seconds": records[-1]["seconds"]}
        except (OSError, LookupError, TypeError, ValueError):
            raise StraightflowError(
                f"{run} is not the directory of a run that has started."
            ) from None
        curve = [(r["seconds"], r["score"]) for r in records if r.get("score") is not None]
        curves[str(run)] = curve
        row["finished"] = "final" in records[-1]
        row["data"] = data_numbers.setdefault(
            identity["data"] or identity["init"], len(data_numbers) + 1
        )
        row["score"] = curve[-1][1] if curve else None
        rows.append(row)
        identities.append(identity)
    for row, differences in zip(rows, _find_differences(identities), strict=True):
        row["settings"] = differences
    for run, row in zip(runs, rows, strict=True):
        if data is not None and row["finished"]:
            scores = evaluate(run, data, **settings)
            row |= {key: scores[key] for key in EVALUATION_KEYS}
    with open_output(plot_path, overwrite) as file:
        file.write(charts.plot_lines(curves, "seconds of training", "score", True))
    return rows


def _find_differences(identities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return each run's values of the settings that differ. None is a recipe's default.

    Inputs are known by their digests, so they are numbered.
    """
    identities = list(map(migrate_settings, identities))
    differences: list[dict[str, Any]] = [{} for _ in identities]
    for name in dict.fromkeys(name for identity in identities for name in identity):
        values = [identity.get(name) for identity in identities]
        if name in OMITTED_KEYS or all(value == values[0] for value in values):
            continue
        if name in DIGEST_KEYS:
            digests = list(dict.fromkeys(filter(None, values)))
            values = [value and f"#{1 + digests.index(value)}" for value in values]
        for run_differences, value in zip(differences, values, strict=True):
            run_differences[name] = value
    return differences
