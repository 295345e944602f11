"""Train on 80% of a CSV table's complete rows, and compare samples with the data.

python benchmarks/tables.py penguins.csv --minutes 1
"""

import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tyro
from measurement import measure_command
from scipy import stats

from straightflow.storage.metrics_log import read_records

SAMPLE_COUNT = 10_000


def count_invalid_rows(samples: pd.DataFrame, table: pd.DataFrame) -> int:
    """Count rows with an unknown category, a value out of range, or a fraction among integers."""
    is_valid = np.full(len(samples), True)
    for name, column in table.items():
        values = samples[name]
        if not pd.api.types.is_numeric_dtype(column):
            is_valid &= values.isin(column)
            continue
        is_valid &= values.between(column.min(), column.max())
        if (column % 1 == 0).all():
            is_valid &= values % 1 == 0
    return int((~is_valid).sum())


def encode_categories(rows: pd.DataFrame, table: pd.DataFrame) -> np.ndarray:
    columns = [
        rows[name]
        if pd.api.types.is_numeric_dtype(column)
        else np.unique(column).searchsorted(rows[name])
        for name, column in table.items()
    ]
    return np.stack(columns, 1).astype(float)


def main(data: Path, /, minutes: float = 1.0, drop: tuple[str, ...] = (), seed: int = 0) -> None:
    """
    Args:
        drop: Columns to leave out, such as an id.
    """
    table = pd.read_csv(data).drop(columns=list(drop)).dropna().sample(frac=1, random_state=seed)
    training, held_out = table[len(table) // 5 :], table[: len(table) // 5]
    with tempfile.TemporaryDirectory() as directory:
        training_path, run, samples_path = (
            Path(directory, n) for n in ("data.csv", "run", "samples.csv")
        )
        training.to_csv(training_path, index=False)
        cost = measure_command(
            "train", training_path, "--out", run, "--minutes", minutes, "--seed", seed
        )
        measure_command("sample", run, "-n", SAMPLE_COUNT, "--out", samples_path)
        samples = pd.read_csv(samples_path)
        final_record = read_records(run)[-1]
    real, *others = (encode_categories(rows, table) for rows in (training, samples, held_out))
    sample_ks, held_out_ks = (stats.ks_2samp(x, real).statistic for x in others)
    errors = [abs(stats.spearmanr(x).statistic - stats.spearmanr(real).statistic) for x in others]
    result = {
        "shape": training.shape,
        "invalid_rows": count_invalid_rows(samples, training),
        "max_ks": round(sample_ks.max(), 3),
        "max_ks_beyond_held_out": round((sample_ks - held_out_ks).max(), 3),
        "max_rank_correlation_error": round(errors[0].max(), 3),
        "that_of_held_out_rows": round(errors[1].max(), 3),
        **{name: final_record[name] for name in ("copies", "held_out_copies")},
    }
    print(json.dumps(result | cost))


if __name__ == "__main__":
    tyro.cli(main)
