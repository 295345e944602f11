"""Column selection and category codes, for tables in any file format."""

import csv
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.data.arrays import check_feature_count, interpret_array
from straightflow.data.dataset import LABEL_KEYS, LoadedData
from straightflow.errors import StraightflowError, escape_control_characters

MAX_CATEGORIES = 1024
MAX_EXACT_INTEGER = 2**53
MAX_LISTED_NAMES = 20
BOOLEANS = frozenset({"true", "false"})
KEY_HINT = "name the columns to use with --key a,b"


def parse_key(key: str | None) -> list[str]:
    """Return the column names in ``--key``, which is one row of CSV."""
    try:
        return [name.strip() for name in next(csv.reader([key or ""], skipinitialspace=True))]
    except csv.Error as error:
        raise StraightflowError(f"Cannot parse --key {key!r}: {error}.") from None


def find_label_column(names: Sequence[str]) -> int | None:
    """Return the index of the column of classes among ``names``, if there is one."""
    return next((index for index, name in enumerate(names) if name.lower() in LABEL_KEYS), None)


def select_columns(
    names: Sequence[str],
    default: list[int],
    key: str | None,
    specs: Sequence[ColumnSpec],
    source: object,
) -> list[int]:
    """Return the indices of the columns to read: by ``specs``, else by ``key``, else ``default``.

    ``specs`` without names match by position.
    """
    indices = default
    if spec_names := [spec.name for spec in specs if spec.name is not None]:
        indices = _find_columns(names, spec_names, source, "Give a table with the model's columns.")
    elif key is not None:
        requested = [key] if key in names else parse_key(key)
        indices = _find_columns(names, requested, source, "Give --key some of them.")
    if not indices:
        raise StraightflowError(f"{source} has no column of data; {KEY_HINT}.")
    if specs and len(specs) != len(indices):
        raise StraightflowError(
            f"{source} has {len(indices)} columns, and {len(specs)} are expected; {KEY_HINT}."
        )
    check_feature_count(len(indices))
    return indices


def _find_columns(
    names: Sequence[str], requested: Sequence[str], source: object, hint: str
) -> list[int]:
    """Return the index of each ``requested`` name. Duplicate names are matched in order."""
    available: dict[str, list[int]] = {}
    for index, name in enumerate(names):
        available.setdefault(name.strip().casefold(), []).append(index)
    indices = []
    for name in requested:
        if not (matches := available.get(name.strip().casefold())):
            raise StraightflowError(
                f"{source} has the columns {list(names[:100])}, and lacks {name!r}. {hint}"
            )
        indices.append(next((index for index in matches if names[index] == name), matches[0]))
        matches.remove(indices[-1])
    return indices


def encode_categories(
    counts: Mapping[str, int], name: str, expected: ColumnSpec | None, source: object
) -> tuple[tuple[str, ...], dict[str, int]]:
    """Return a text column's categories, and the code of each value in ``counts``.

    The categories are those of ``expected``, or else the sorted distinct values, each in its most
    frequent spelling.
    """
    is_boolean = all(value.lower() in BOOLEANS for value in counts)
    # A spreadsheet rewrites True as TRUE, so one file can hold both.
    normalize = str.lower if is_boolean else _normalize_text
    if expected is not None:
        categories = expected.categories
    else:
        if not is_boolean:
            _check_cardinality(counts, name, source)
        by_frequency = sorted(counts, key=lambda value: (counts[value], value))
        spellings = {normalize(value): value for value in by_frequency}
        categories = tuple(spellings[key] for key in sorted(spellings))
    folded_codes = {normalize(text).casefold(): code for code, text in enumerate(categories)}
    codes = {normalize(text): code for code, text in enumerate(categories)}
    value_codes = {}
    for value in counts:
        key = normalize(value)
        if (code := codes.get(key, folded_codes.get(key.casefold()))) is None:
            known = f"one of {list(categories[:MAX_LISTED_NAMES])}" if categories else "a number"
            raise StraightflowError(
                f"{source} has {value!r} in the column {name!r}, where the model expects {known}. "
                "Correct or remove those rows."
            )
        value_codes[value] = code
    return categories, value_codes


def _normalize_text(text: str) -> str:
    """Remove differences that are invisible: in whitespace, and in the encoding of accents."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def _check_cardinality(counts: Mapping[str, int], name: str, source: object) -> None:
    row_count = sum(count for value, count in counts.items() if value)
    distinct_count = len(counts) - ("" in counts)
    singleton_count = sum(count == 1 for value, count in counts.items() if value)
    if singleton_count == row_count or singleton_count > max(5, row_count / 2):
        cause = "It identifies rows, so a model would leak them"
    elif distinct_count > MAX_CATEGORIES:
        cause = f"The limit is {MAX_CATEGORIES:,} categories"
    else:
        return
    example = next(filter(None, counts), "")
    raise StraightflowError(
        f"The column {name!r} of {source} has {distinct_count:,} distinct text values in "
        f"{row_count:,} rows, such as {example[:60]!r}. {cause}. Convert it to plain numbers, or "
        f"{KEY_HINT}."
    )


def build_table(values: np.ndarray, specs: Sequence[ColumnSpec], config: DataConfig) -> LoadedData:
    """Return the table of ``values``, float64 (N, D), whose D columns ``specs`` describes."""
    names = tuple(spec.name for spec in specs if spec.name is not None)
    data = replace(interpret_array(values, config), columns=names, column_specs=tuple(specs))
    descriptions = [
        (f"{index}" if spec.name is None else escape_control_characters(spec.name))
        + (f" ({len(spec.categories)} categories)" if spec.categories else "")
        for index, spec in enumerate(specs[:MAX_LISTED_NAMES])
    ]
    ending = f" and {len(specs) - MAX_LISTED_NAMES:,} more" if specs[MAX_LISTED_NAMES:] else ""
    return data.add_notes(f"Columns: {', '.join(descriptions)}{ending}.")
