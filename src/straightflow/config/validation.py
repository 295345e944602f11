"""Validation of values against the dataclasses that declare them."""

import difflib
from dataclasses import dataclass
from functools import cache
from typing import Any, cast

from straightflow.errors import StraightflowError


@dataclass(frozen=True, kw_only=True)
class StrictConfig:
    """A dataclass whose validation rejects unknown keys, NaN and infinity."""

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012


def format_flag(name: str) -> str:
    return "--" + name.replace("_", "-")


@cache
def _get_adapter(schema: type) -> Any:
    from pydantic import TypeAdapter  # This import would double the time of --help.

    return TypeAdapter(schema)


def validate_config[T](schema: type[T], values: dict[str, Any]) -> T:
    """Build the dataclass ``schema``. An invalid or unknown value raises an error that names it.

    >>> from straightflow.config import TrainConfig
    >>> validate_config(TrainConfig, {"nfe": 0})
    Traceback (most recent call last):
    straightflow.errors.StraightflowError: nfe=0: Input should be greater than or equal to 1.
    """
    adapter = _get_adapter(cast(type, schema))
    try:
        return cast(T, adapter.validate_python(values))
    except ValueError as error:  # pydantic's ValidationError
        detail = cast(Any, error).errors()[0]
    name = ".".join(map(str, detail["loc"]))
    if detail["type"] == "unexpected_keyword_argument":
        known_names = sorted(cast(Any, schema).__dataclass_fields__)
        similar_names = [known for known in known_names if name in known]
        choices = similar_names or difflib.get_close_matches(name, known_names) or known_names
        raise StraightflowError(f"{name} is not a setting. Choose from: {', '.join(choices)}.")
    raise StraightflowError(f"{name}={detail['input']!r}: {detail['msg']}.")
