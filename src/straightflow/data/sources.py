"""Dispatch from a data source to its reader."""

import os
import re
import zipfile
from collections.abc import Sequence, Sized
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.config.common import NativeSizeDataConfig
from straightflow.data.arrays import interpret_array, load_idx, load_numpy
from straightflow.data.coco import read_coco
from straightflow.data.condition_arrays import convert_to_numpy
from straightflow.data.dataset import LABEL_KEYS, LoadedData
from straightflow.data.delimited import TABLE_SUFFIXES
from straightflow.data.directories import (
    ARCHIVE_SUFFIXES,
    IMAGE_SUFFIXES,
    SHARD_SUFFIXES,
    list_file_names,
)
from straightflow.data.file_collections import read_collection, reject_key
from straightflow.data.file_trees import FileTree
from straightflow.data.hub import download_dataset, is_dataset_name
from straightflow.data.images import match_channels
from straightflow.data.items import read_items
from straightflow.data.tables import read_table
from straightflow.errors import StraightflowError

DataSource = str | os.PathLike[str] | np.ndarray | torch.Tensor | Sized


def read_data(
    source: DataSource, config: DataConfig | None = None, *, column_specs: Sequence[ColumnSpec] = ()
) -> LoadedData:
    """Read a path, an array, a tensor or a Dataset.

    With ``column_specs``, a table gives those columns, matched by name, and their category codes.

    >>> read_data(np.zeros((5, 3, 8, 8), np.uint8)).describe()
    '5 color images, 8×8'
    """
    config = config or DataConfig()
    data = _read_source(source, config, column_specs)
    if config.kind == "plain" and data.is_image:  # Image files are decoded under any kind.
        values = interpret_array(data.values, DataConfig(kind="plain")).values
        data = replace(data, values=values, is_image=False)
    if config.labels is not None:
        path = config.labels.expanduser()
        return data.assign_labels(_load_array(path, _find_label_key(path)), path)
    return data


def read_matching_data(
    source: DataSource,
    config: DataConfig,
    is_image: bool,
    shape: tuple[int, ...],
    model_name: object,
    *,
    column_specs: Sequence[ColumnSpec] = (),
    keep_color: bool = False,
) -> LoadedData:
    """Read data (N, *shape) for the model or samples that ``model_name`` names in messages.

    Images are converted to the channel count in ``shape``, and tables to ``column_specs``.
    With ``keep_color``, color images stay in color.
    """
    options = {field.name: getattr(config, field.name) for field in fields(DataConfig)}
    is_large = is_image and max(shape[:2]) > DataConfig.max_native_side
    config = (NativeSizeDataConfig if is_large else DataConfig)(**options)
    data = read_data(source, config, column_specs=column_specs)
    if is_image and data.is_image and data.shape[:2] == shape[:2] and data.shape != shape:
        if keep_color and data.shape[2] > 1:
            return data
        if shape[2] == 1:
            data = data.add_notes("The color images are converted to gray, to match the model.")
        if 1 in (shape[2], data.shape[2]):
            data = replace(data, values=match_channels(data.values, shape[2]))
    if (is_image, shape) != (data.is_image, data.shape):
        is_resizable = is_image and data.is_image and shape[0] == shape[1]
        raise StraightflowError(
            f"{model_name} has {'images' if is_image else 'arrays'} of shape {shape}, and the data "
            f"is {data.describe()}. "
            + (f"Add --size {shape[0]}." if is_resizable else "Give data of that shape.")
        )
    return data


def _read_source(source: DataSource, config: DataConfig, specs: Sequence[ColumnSpec]) -> LoadedData:
    if isinstance(source, str | os.PathLike):
        return _read_path(Path(source).expanduser(), config, specs)
    if isinstance(source, np.ndarray | torch.Tensor):
        reject_key(config)
        return interpret_array(convert_to_numpy(source), config)
    is_sequence = isinstance(source, Sized) and hasattr(source, "__getitem__")
    if not is_sequence or hasattr(source, "keys"):
        raise StraightflowError(
            f"Cannot train on a {type(source).__name__}. Give a path, a NumPy array, a tensor or a "
            "Dataset that has a length."
        )
    return read_items(source, config)


def _read_path(path: Path, config: DataConfig, specs: Sequence[ColumnSpec]) -> LoadedData:
    if not path.exists():
        if not is_dataset_name(path):
            raise StraightflowError(f"{path} does not exist. Check the path to the data.")
        tree, notes = download_dataset(path)
        return read_collection(tree, config, specs).add_notes(*notes)
    if path.is_dir():
        return _read_directory(path, config, specs)
    suffix = path.suffix.lower()
    if suffix in SHARD_SUFFIXES:
        from straightflow.data.shards import read_shards  # Only these files import pyarrow.

        return read_shards([path], config, specs)
    if suffix in IMAGE_SUFFIXES or suffix in ARCHIVE_SUFFIXES:
        return read_collection(FileTree(path.parent, [path.name]), config)
    if suffix in TABLE_SUFFIXES:
        return read_table(path, config, specs)
    if suffix != ".npz":
        reject_key(config)
    return read_coco(path, config) if suffix == ".json" else _read_array_file(path, config)


def _read_directory(path: Path, config: DataConfig, specs: Sequence[ColumnSpec]) -> LoadedData:
    names, output_count = list_file_names(path)
    if output_count and not names:
        raise StraightflowError(
            f"{path} holds only files that Straightflow wrote. To read samples as data, name "
            "their own file or directory."
        )
    data = read_collection(FileTree(path, names), config, specs)
    note = f"{output_count:,} files that Straightflow wrote are left out."
    return data.add_notes(note) if output_count else data


def _read_array_file(path: Path, config: DataConfig) -> LoadedData:
    data = interpret_array(_load_array(path, config.key), config)
    # Data sets in MNIST's layout keep their labels in a second IDX file.
    label_path = path.with_name(re.sub(r"images([-.])idx3", r"labels\1idx1", path.name))
    key = _find_label_key(path)
    if key or (label_path != path and label_path.exists()):
        try:
            return data.assign_labels(_load_array(label_path, key), label_path)
        except StraightflowError as error:  # Unconditional training does not need the labels.
            return data.add_notes(f"No classes are read. {error}")
    return data


def _load_array(path: Path, key: str | None) -> np.ndarray:
    return load_numpy(path, key) if path.suffix.lower() in (".npy", ".npz") else load_idx(path)


def _find_label_key(path: Path) -> str | None:
    if path.suffix.lower() != ".npz" or not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return next((key for key in LABEL_KEYS if f"{key}.npy" in archive.namelist()), None)
