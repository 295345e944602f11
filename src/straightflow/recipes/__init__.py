"""Recipes: sequences of stages, composed from couplings and objectives.

This module imports no torch, so that ``--help`` can list the names.
"""

import pkgutil
from typing import TYPE_CHECKING

from straightflow.errors import StraightflowError

if TYPE_CHECKING:
    from straightflow.recipes.base import Recipe

RECIPES = {
    "fast": "fast:FastRecipe",
    "consistency": "consistency:ConsistencyRecipe",
    "asfm": "straightening:AsfmRecipe",
    "mean-flow": "mean_flow:MeanFlowRecipe",
    "dmd": "dmd:DmdRecipe",
    "flow-matching": "matching:FlowMatchingRecipe",
    "reflow": "straightening:ReflowRecipe",
    "ot-cfm": "matching:OtCfmRecipe",
    "consistency-training": "consistency:ConsistencyTrainingRecipe",
}


def get_recipe_class(name: str) -> "type[Recipe]":
    if name not in RECIPES:
        choices = ", ".join(map(repr, RECIPES))
        raise StraightflowError(f"recipe={name!r} is not a recipe. Choose from: {choices}.")
    return pkgutil.resolve_name(f"{__name__}.{RECIPES[name]}")
