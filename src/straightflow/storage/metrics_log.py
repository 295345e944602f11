"""The locations of a run's metrics log and previews, and reading them back."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

METRICS_FILE = "metrics.jsonl"
PREVIEW_DIRECTORY = "previews"

Record = dict[str, Any]


def read_records(run_directory: Path) -> list[Record]:
    """Return the log's records, skipping any line that a killed process left incomplete."""
    records = []
    with suppress(FileNotFoundError):
        for line in (run_directory / METRICS_FILE).read_bytes().splitlines():
            with suppress(ValueError):
                records.append(json.loads(line))
    return [r for r in records if isinstance(r, dict) and {"step", "seconds"} <= r.keys()]


def get_preview_path(run_directory: Path, step: int) -> Path:
    return run_directory / PREVIEW_DIRECTORY / f"step-{step:09}.png"


def list_previews(run_directory: Path) -> dict[int, Path]:
    """Return the previews' paths by step, in ascending order."""
    paths = sorted((run_directory / PREVIEW_DIRECTORY).glob(f"step-{'[0-9]' * 9}.png"))
    return {int(path.stem.removeprefix("step-")): path for path in paths}


def read_last_record(run_directory: Path, step_budget: int | None) -> Record:
    """Return the last record of a finished run. Without a log, it has only the ``step_budget``."""
    return (read_records(run_directory) or [{"step": step_budget or 0}])[-1]
