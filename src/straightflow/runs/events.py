"""What ``callback=`` receives."""

import math
from dataclasses import dataclass, field

from straightflow.errors import StraightflowError
from straightflow.models.model import Model


@dataclass
class Response:
    """What a callback has asked of the run."""

    should_stop: bool = False
    score: float | None = None


@dataclass(frozen=True, kw_only=True)
class Event:
    """
    Attributes:
        budget_fraction: The fraction of this command's budget that is spent.
        losses: The means of the latest log entry.
        scores: Those of a validation, and otherwise empty.
        model: The moving average as it is now. Its weights change after the callback returns.
    """

    step: int
    stage: str
    budget_fraction: float
    losses: dict[str, float]
    scores: dict[str, float]
    model: Model = field(repr=False)
    response: Response = field(default_factory=Response, repr=False)

    def stop(self) -> None:
        """End training after this step, and finish the run with the model as it is."""
        self.response.should_stop = True

    def report_score(self, score: float) -> None:
        """Score ``model``. The run returns the weights with the lowest reported score."""
        if not math.isfinite(score):
            raise StraightflowError(f"score={score}: report a finite number.")
        self.response.score = float(score)


@dataclass(frozen=True, kw_only=True)
class LogEvent(Event):
    """An entry of the log, of which a run has about 200."""

    examples_per_second: float


@dataclass(frozen=True, kw_only=True)
class ValidationEvent(Event):
    """A validation, of which a run has up to about 50. The last one ``is_final``."""

    is_final: bool
