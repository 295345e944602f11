"""Train generators that need only 1 or 2 network calls.

import straightflow as sf

model = sf.train("photos/", minutes=5)
images = model.sample(64)
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from straightflow.errors import StraightflowError

if TYPE_CHECKING:
    from straightflow.evaluation import evaluate
    from straightflow.exports import export
    from straightflow.models.loading import load
    from straightflow.models.model import Model
    from straightflow.recipes.base import Recipe
    from straightflow.runs.api import distill, train
    from straightflow.runs.events import Event, LogEvent, ValidationEvent

__all__ = [
    "Event",
    "LogEvent",
    "Model",
    "Recipe",
    "StraightflowError",
    "ValidationEvent",
    "distill",
    "evaluate",
    "export",
    "load",
    "train",
]
__version__ = "0.1.0.dev0"

_LAZY_MODULES = {
    "Model": "models.model",
    "Recipe": "recipes.base",
    "Event": "runs.events",
    "LogEvent": "runs.events",
    "ValidationEvent": "runs.events",
    "load": "models.loading",
    "train": "runs.api",
    "distill": "runs.api",
    "evaluate": "evaluation",
    "export": "exports",
}


def __getattr__(name: str) -> Any:
    # These modules import torch, which --help must not wait for.
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY_MODULES[name]}"), name)
