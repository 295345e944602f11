"""The training loop, its state and its optimizer."""

from straightflow.training.loop import Progress, fit
from straightflow.training.stage import Stage
from straightflow.training.state import State

__all__ = ["Progress", "Stage", "State", "fit"]
