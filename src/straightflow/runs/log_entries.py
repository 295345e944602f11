"""Averaging the loop's reports into the entries of a run's log."""

import math
import time
from collections import defaultdict
from typing import NamedTuple

from straightflow.training import Progress

ENTRY_COUNT = 200
"""The approximate number of entries in a run, however long it is."""


class LogEntry(NamedTuple):
    """The mean losses, and the counts, of the steps since the previous entry."""

    step: int
    stage: str
    budget_fraction: float
    losses: dict[str, float]
    examples_per_second: float
    skipped: int
    hyperparameters: dict[str, float]


class LossAverager:
    """Every rank ends its entries at the same steps."""

    def __init__(self) -> None:
        self.pending: list[Progress] = []
        self.flushed_fraction = 0.0
        self.flush_time = time.monotonic()

    def add(self, progress: Progress, ends_entry: bool) -> list[LogEntry]:
        """Return the entries that are complete. None spans two stages."""
        entries = self.flush() if self.pending and self.pending[0].stage != progress.stage else []
        self.pending.append(progress)
        is_due = progress.budget_fraction - self.flushed_fraction >= 1 / ENTRY_COUNT
        return entries + (self.flush() if ends_entry or is_due else [])

    def flush(self) -> list[LogEntry]:
        if not self.pending:
            return []
        reports, self.pending = self.pending, []
        losses = defaultdict(list)
        for progress in reports:
            for name, loss in progress.losses.items():
                if math.isfinite(loss):
                    losses[name].append(loss)
        now, last = time.monotonic(), reports[-1]
        seconds, self.flush_time = now - self.flush_time, now
        self.flushed_fraction = last.budget_fraction
        entry = LogEntry(
            step=last.step,
            stage=last.stage,
            budget_fraction=round(last.budget_fraction, 5),
            losses={name: sum(values) / len(values) for name, values in losses.items()},
            examples_per_second=sum(each.example_count for each in reports) / (seconds + 1e-9),
            skipped=sum(each.skipped_count for each in reports),
            hyperparameters=last.hyperparameters,
        )
        return [entry]
