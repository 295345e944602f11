"""Training progress for people: a live bar on a terminal, and a periodic line in a log."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import rich.console
import rich.progress

from straightflow.training import Progress

LIVE_INTERVAL_SECONDS = 0.5
LOG_INTERVAL_SECONDS = 15.0

logger = logging.getLogger(__name__)


@contextmanager
def track_progress(show_bar: bool) -> Iterator[Callable[[Progress], None]]:
    """Yield a function to call with each of the loop's reports."""
    console = rich.console.Console(stderr=True)
    is_interactive = show_bar and (console.is_terminal or console.is_jupyter)
    bar = rich.progress.Progress(
        rich.progress.BarColumn(20),
        rich.progress.TextColumn("{task.description}", markup=False),
        console=console,
        auto_refresh=False,
        transient=True,
        redirect_stdout=False,
        disable=not is_interactive,
    )
    task = bar.add_task("", total=1)
    interval = LIVE_INTERVAL_SECONDS if is_interactive else LOG_INTERVAL_SECONDS
    first: tuple[float, float] | None = None
    last_time = 0.0
    stage = ""
    example_count = 0

    def update(progress: Progress) -> None:
        nonlocal first, last_time, stage, example_count
        now = time.monotonic()
        example_count += progress.example_count
        if progress.skipped_count:
            logger.info("Skipped a non-finite update near step %s.", f"{progress.step:,}")
        if progress.stage != stage:
            stage = progress.stage
            logger.info("Stage %s: %s.", stage, format_hyperparameters(progress.hyperparameters))
        if first is None:
            first = now, progress.budget_fraction
            last_time = now
            example_count = 0
        if now - last_time < interval:
            return
        seconds_per_budget = (now - first[0]) / max(progress.budget_fraction - first[1], 1e-9)
        minutes, seconds = divmod(round(seconds_per_budget * (1 - progress.budget_fraction)), 60)
        line = (
            f"{stage}: {progress.budget_fraction:.0%}, {minutes}:{seconds:02} left, "
            f"step {progress.step:,}, {example_count / (now - last_time):,.0f} examples/s"
        )
        if is_interactive:
            bar.update(task, completed=progress.budget_fraction, description=line, refresh=True)
        else:
            logger.info(line)
        last_time = now
        example_count = 0

    if is_interactive:
        with bar:
            yield update
    else:
        yield update


def format_hyperparameters(hyperparameters: dict[str, float]) -> str:
    """
    >>> format_hyperparameters({"batch_size": 4096, "learning_rate": 1 / 300})
    'batch size 4096, learning rate 0.00333'
    """
    return ", ".join(
        f"{name.replace('_', ' ')} {value if isinstance(value, int) else format(value, '.3g')}"
        for name, value in hyperparameters.items()
    )
