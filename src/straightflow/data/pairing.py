"""Conditions that --cond names: a file, a directory of images, or columns of the data itself."""

import os
import posixpath
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.config.common import ConditionDataConfig
from straightflow.config.specs import ConditionField, ConditionSpec
from straightflow.data.arrays import load_numpy
from straightflow.data.columns import build_table, parse_key
from straightflow.data.dataset import LABEL_KEYS, LoadedData
from straightflow.data.images import match_channels
from straightflow.data.memmap import CHUNK_VALUES, concatenate_chunks, take_rows
from straightflow.data.sources import DataSource, read_data
from straightflow.errors import StraightflowError

MAX_CATEGORIES = 1024


class LoadedConditions(NamedTuple):
    """An array or a dict of arrays, and the columns or the files that they were read from."""

    values: Any
    columns: tuple[ColumnSpec, ...] = ()
    file_names: Sequence[str] = ()


def read_paired_data[C: DataConfig](
    source: DataSource,
    cond: str | os.PathLike[str],
    config: C,
    read_examples: Callable[[C], LoadedData],
    expected: ConditionSpec,
) -> tuple[LoadedData, LoadedConditions]:
    """Return the examples of ``source``, and a condition for each.

    Args:
        cond: A path, or the names of columns or arrays in ``source``, separated by commas.
        expected: The condition of the model that will receive them, if it has one yet.
    """
    path = Path(cond).expanduser()
    if path.exists():
        data = read_examples(config)
        return data, read_conditions(path, expected, data)
    is_path = not isinstance(cond, str) or path.suffix.lower() in (".npy", ".npz", ".csv")
    if is_path or "/" in str(cond) or not isinstance(source, str | os.PathLike):
        raise StraightflowError(f"{path} does not exist. Check the path to the conditions.")
    names = parse_key(str(cond))
    source_path = Path(source).expanduser()
    if members := _list_members(source_path):
        others = [name for name in members if name not in (*names, *LABEL_KEYS)]
        data = read_examples(
            replace(config, key=others[0]) if len(others) == 1 and not config.key else config
        )
        return data, _read_members(source_path, names, expected)
    data = read_examples(config)
    try:
        conditions = _read_data_as_conditions(source_path, expected, data, str(cond))
    except StraightflowError as error:
        cause = str(error).replace("--key", "--cond")
        raise StraightflowError(f"--cond {cond} is no path, and no columns. {cause}") from None
    return (_drop_columns(data, names, config) if config.key is None else data), conditions


def read_conditions(
    path: Path, expected: ConditionSpec, examples: LoadedData | None = None
) -> LoadedConditions:
    """Read conditions as a model with ``expected`` takes them, or else one for each example."""
    if not path.exists():
        raise StraightflowError(f"{path} does not exist. Check the path to the conditions.")
    names = [field.name for field in expected.fields if field.name is not None]
    if members := _list_members(path):
        return _read_members(path, names or members, expected)
    if path.suffix.lower() in (".npy", ".npz"):
        conditions = LoadedConditions(load_numpy(path))
    else:
        conditions = _read_data_as_conditions(path, expected, examples)
    if examples is not None and examples.file_names and conditions.file_names:
        conditions = _match_files(conditions, examples, path)
    return conditions._replace(values={names[0]: conditions.values}) if names else conditions


def _list_members(path: Path) -> list[str]:
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return []
    with zipfile.ZipFile(path) as archive:
        return [name.removesuffix(".npy") for name in archive.namelist()]


def _read_members(path: Path, names: list[str], expected: ConditionSpec) -> LoadedConditions:
    members = _list_members(path)
    if missing := [name for name in names if name not in members]:
        raise StraightflowError(f"{path} holds {members}, and no condition {missing[0]!r}.")
    arrays = {name: load_numpy(path, name) for name in names}
    first = arrays[names[0]]
    is_labels = first.ndim == 1 and first.dtype.kind != "f"
    is_dict = len(names) > 1 or (len(members) > 1 and not is_labels)
    if expected.fields and len(names) == 1:
        is_dict = expected.fields[0].name is not None
    return LoadedConditions(arrays if is_dict else first)


def _read_data_as_conditions(
    path: Path, expected: ConditionSpec, examples: LoadedData | None, key: str | None = None
) -> LoadedConditions:
    config = ConditionDataConfig(key=key)
    field = next(iter(expected.image_fields), None)
    is_square = examples is not None and examples.is_image and len({*examples.shape[:2]}) == 1
    if field is not None and field.image_shape[1] == field.image_shape[2]:
        config = replace(config, size=field.image_shape[1])
    elif examples is not None and is_square:
        side = examples.shape[0]
        config = replace(config, max_native_side=side, max_default_side=side)
    data = read_data(path, config, column_specs=expected.columns)
    if data.column_specs:
        return LoadedConditions(_expand_categories(data), data.column_specs)
    if data.is_image and field is None and is_square and data.shape[0] != data.shape[1]:
        data = read_data(path, replace(config, size=min(data.shape[:2])))  # Crop them alike.
    values = _conform_images(data.values, field) if data.is_image and field else data.values
    return LoadedConditions(values, file_names=data.file_names)


def _conform_images(images: np.ndarray, field: ConditionField) -> np.ndarray:
    channel_count, *size = field.image_shape
    if list(images.shape[1:3]) != size or channel_count not in (1, 3):
        return images
    images = match_channels(images, channel_count)
    images = images.transpose(0, 3, 1, 2) if field.image_layout == "channels-first" else images
    return images.reshape(-1, *field.shape)


def _expand_categories(table: LoadedData) -> np.ndarray:
    """Return the columns, with each categorical one as one-hot columns."""
    columns = []
    for spec, values in zip(table.column_specs, table.values.T[..., None], strict=True):
        if len(spec.categories) > MAX_CATEGORIES:
            raise StraightflowError(
                f"The column {spec.name!r} has over {MAX_CATEGORIES:,} categories. Omit it."
            )
        columns.append(values == np.arange(len(spec.categories)) if spec.categories else values)
    return np.concatenate(columns, 1, dtype=np.float64)


def _drop_columns(data: LoadedData, names: list[str], config: DataConfig) -> LoadedData:
    specs = data.column_specs
    kept = [index for index, spec in enumerate(specs) if (spec.name or str(index)) not in names]
    if len(kept) == len(specs):
        return data
    if not kept:
        raise StraightflowError("--cond names every column. Leave some to generate.")
    return build_table(data.values[:, kept], [specs[index] for index in kept], config)


def _match_files(conditions: LoadedConditions, data: LoadedData, path: Path) -> LoadedConditions:
    """Order the condition's files as the data's files of the same names, extensions aside."""
    stems = [posixpath.splitext(name)[0] for name in data.file_names]
    rows: dict[str, int] = {}
    for row, name in enumerate(conditions.file_names):
        if (first := rows.setdefault(posixpath.splitext(name)[0], row)) != row:
            raise StraightflowError(
                f"{path} has both {conditions.file_names[first]} and {name}. Remove one."
            )
    missing = [name for name, stem in zip(data.file_names, stems, strict=True) if stem not in rows]
    extra = [conditions.file_names[rows[stem]] for stem in sorted(rows.keys() - set(stems))]
    for names, location in ((missing, path), (extra, "the data")):
        if names:
            others = f", like {len(names) - 1:,} other files" if names[1:] else ""
            raise StraightflowError(
                f"{names[0]} has no file of the same name in {location}{others}. Add its partner, "
                "or remove it."
            )
    values = conditions.values
    order = np.array([rows[stem] for stem in stems])
    chunks = np.array_split(order, min(len(order), 1 + values.size // CHUNK_VALUES))
    values = concatenate_chunks((take_rows(values, chunk) for chunk in chunks), len(order))
    return LoadedConditions(values, file_names=data.file_names)
