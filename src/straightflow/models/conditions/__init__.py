"""Conditioners: conversions from conditions as users give them to the tensors that flows take."""

from straightflow.models.conditions.arrays import ArrayConditioner, FlatArrayConditioner
from straightflow.models.conditions.base import Conditioner, NullConditioner
from straightflow.models.conditions.classes import ClassConditioner
from straightflow.models.conditions.text import TextConditioner

__all__ = [
    "ArrayConditioner",
    "ClassConditioner",
    "Conditioner",
    "FlatArrayConditioner",
    "NullConditioner",
    "TextConditioner",
]
