"""What a run writes as it trains: metrics.jsonl, previews, the report and trackers' records."""

import json
import math
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from straightflow.data.outputs import write_samples
from straightflow.models.model import Model
from straightflow.runs.early_stopping import CopyReport
from straightflow.runs.log_entries import LogEntry
from straightflow.runs.plan import Plan
from straightflow.runs.run_directory import SAMPLES_FILE
from straightflow.runs.trackers import open_tracker
from straightflow.runs.validator import ValidationResult
from straightflow.storage.files import open_atomic, translate_write_errors
from straightflow.storage.metrics_log import (
    METRICS_FILE,
    get_preview_path,
    list_previews,
    read_records,
)
from straightflow.training import Progress

FINAL_KEYS = ("final", "kept", "sweep", "watching_seconds")
TRACKED_KEYS = (
    "score",
    "error",
    "best_of_k_error",
    "psnr",
    "callback_score",
    "examples_per_second",
)
REPORT_INTERVAL_SECONDS = 100
MAX_PREVIEW_TIME_FRACTION = 0.005
"""Previews are skipped while they have taken more of the run than this, because plots are slow."""


class MetricsLogger:
    """The log of the run in ``directory``, continued after ``step``. Later records are dropped.

    Args:
        start_time: When the command started, on the monotonic clock.

    Attributes:
        overhead_seconds: The time that this command has spent on validation and logging.
    """

    def __init__(
        self, directory: Path, plan: Plan, model: Model, step: int, start_time: float
    ) -> None:
        self.directory = directory
        self.plan = plan
        self.model = model
        records = [
            # The final record of a run that continues becomes an ordinary validation.
            {name: value for name, value in record.items() if name not in FINAL_KEYS}
            for record in read_records(directory)
            if record["step"] <= step
        ]
        with open_atomic(directory / METRICS_FILE) as file:
            file.write("".join(f"{json.dumps(record)}\n" for record in records).encode())
        for preview_step, path in list_previews(directory).items():
            if preview_step > step:
                path.unlink()
        self.origin_time = start_time - (records[-1]["seconds"] if records else 0)
        self.stage = records[-1].get("stage") if records else None
        self.report_time = time.monotonic()
        self.preview_seconds = 0.0
        self.overhead_seconds = 0.0
        settings = json.loads(json.dumps(plan.collect_settings()))
        self.trackers = [
            open_tracker(name, directory, settings, step) for name in sorted(plan.config.trackers)
        ]

    def log_entries(self, entries: Iterable[LogEntry]) -> None:
        for entry in entries:
            self.stage = entry.stage
            self._write_record(**entry._asdict())

    def log_validation(self, progress: Progress, result: ValidationResult) -> None:
        self._write_record(progress.step, **result.to_record())
        if self.preview_seconds <= MAX_PREVIEW_TIME_FRACTION * self._get_elapsed_seconds():
            self._write_preview(progress.step, result)
        if time.monotonic() - self.report_time >= REPORT_INTERVAL_SECONDS:
            self._write_report(
                f"{progress.budget_fraction:.0%} of the budget, at step {progress.step:,}"
            )

    def log_callback_score(self, step: int, score: float) -> None:
        self._write_record(step, callback_score=score)

    def finish(
        self,
        step: int,
        result: ValidationResult,
        kept_step: int | None,
        sweep: dict[int, float],
        copy_report: CopyReport | None,
    ) -> None:
        """``kept_step`` is the step whose weights replaced the final ones, if any did."""
        self._write_record(
            step,
            **result.to_record(),
            final=True,
            kept=kept_step or step,
            **(copy_report._asdict() if copy_report else {}),
            sweep={nfe: score for nfe, score in sweep.items() if math.isfinite(score)},
            watching_seconds=round(self.overhead_seconds, 2),
            network=self.model.spec.network.describe(),
        )
        preview_path = self._write_preview(step, result)
        with open_atomic(self.directory / SAMPLES_FILE) as file:
            file.write(preview_path.read_bytes())
        fallback = "" if kept_step is None else f", with the weights of step {kept_step:,}"
        self._write_report(f"finished after {step:,} steps{fallback}", result)

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()

    def _get_elapsed_seconds(self) -> float:
        return time.monotonic() - self.origin_time

    def _write_record(self, step: int, **values: Any) -> None:
        seconds = round(self._get_elapsed_seconds(), 2)
        record = {"step": step, "seconds": seconds, "stage": self.stage, **values}
        path = self.directory / METRICS_FILE
        with translate_write_errors(path), path.open("a") as file:
            file.write(f"{json.dumps(record)}\n")
        scalars = {f"loss/{name}": loss for name, loss in values.get("losses", {}).items()}
        scalars |= {name: values[name] for name in TRACKED_KEYS if values.get(name) is not None}
        for tracker in self.trackers:
            tracker.log_scalars(scalars, step)

    def _write_preview(self, step: int, result: ValidationResult) -> Path:
        start = time.monotonic()
        data = self.model.spec.data
        samples = result.samples
        if data.is_image:
            cost = max(data.sample_shape) * (4 if data.vae else 1)
            samples = samples[: 64 if cost <= 64 else 16 if cost <= 512 else 4]
        path = get_preview_path(self.directory, step)
        decoded = self.model.codec.decode(samples.nan_to_num()).numpy(force=True)
        write_samples(decoded, path, data.is_image, overwrite=True)
        for tracker in self.trackers:
            tracker.log_image(path, step)
        self.preview_seconds += time.monotonic() - start
        return path

    def _write_report(self, status: str, final_result: ValidationResult | None = None) -> None:
        from straightflow.runs.report import write_report  # It imports matplotlib, which is slow.

        seconds = self._get_elapsed_seconds()
        write_report(self.directory, self.plan, self.model, status, seconds, final_result)
        self.report_time = time.monotonic()
