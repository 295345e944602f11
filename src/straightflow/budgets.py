"""Budgets: functions from the step count to the budget fraction, which every schedule follows."""

import time
from collections.abc import Callable

Budget = Callable[[int], float]


def steps(count: int, first_step: int = 0) -> Budget:
    """Return a budget of ``count`` steps after ``first_step``, independent of the clock."""
    return lambda step: (step - first_step) / count


def seconds(duration: float, initial_fraction: float = 0.0) -> Budget:
    """Return a budget that rises from ``initial_fraction`` to 1 in ``duration`` seconds."""
    start = time.monotonic()
    remaining_fraction = 1 - initial_fraction
    return lambda step: (
        initial_fraction + remaining_fraction * (time.monotonic() - start) / duration
    )
