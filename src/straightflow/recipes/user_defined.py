"""A user's own recipe: a subclass of ``Recipe``, an instance of one, or a function."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from straightflow.errors import StraightflowError
from straightflow.recipes.base import Recipe
from straightflow.recipes.context import StageContext
from straightflow.training import Stage

BuildStages = Callable[[StageContext], Iterable[Stage]]
UserRecipe = Recipe | type[Recipe]
PLAIN_TYPES = (bool, int, float, str, type(None))


@dataclass(frozen=True, kw_only=True)
class FunctionRecipe(Recipe):
    """Its stages train an instantaneous velocity."""

    function: BuildStages

    def build_stages(self, context: StageContext) -> Iterator[Stage]:
        stages = self.function(context)
        return iter([stages] if isinstance(stages, Stage) else stages)


def convert_user_recipe(recipe: Any) -> UserRecipe:
    if isinstance(recipe, Recipe) or (isinstance(recipe, type) and issubclass(recipe, Recipe)):
        return recipe
    if isinstance(recipe, type) or not callable(recipe):
        raise StraightflowError(
            f"recipe is a {type(recipe).__name__}. Give a name, a subclass of Recipe, an instance "
            "of one, or a function from a StageContext to stages."
        )
    return FunctionRecipe(function=recipe)


def get_recipe_name(recipe: UserRecipe) -> str:
    named: Any = recipe.function if isinstance(recipe, FunctionRecipe) else recipe
    named = named.func if isinstance(named, partial) else named
    return getattr(named, "__name__", type(named).__name__)


def describe_recipe_settings(recipe: Recipe) -> dict[str, Any]:
    """Return those of its attributes that are plain values, which identify a run."""

    def is_plain(value: object) -> bool:
        values = value if isinstance(value, tuple | list) else [value]
        return all(isinstance(each, PLAIN_TYPES) for each in values)

    defaults = vars(Recipe())
    values = vars(recipe) | getattr(getattr(recipe, "function", None), "keywords", {})
    return {k: v for k, v in values.items() if is_plain(v) and (k, v) not in defaults.items()}
