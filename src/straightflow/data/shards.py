"""The reader for Parquet and Arrow shards, which reads one batch of rows at a time."""

import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.data.annotations import CAPTION_KEYS, extract_caption, normalize_key
from straightflow.data.arrays import interpret_array
from straightflow.data.columns import (
    KEY_HINT,
    MAX_EXACT_INTEGER,
    build_table,
    encode_categories,
    find_label_column,
    select_columns,
)
from straightflow.data.dataset import LoadedData
from straightflow.data.images import ImageSource, decode_images
from straightflow.data.memmap import concatenate_chunks
from straightflow.errors import StraightflowError

BATCH_SIZE = 256
TABLE_BATCH_SIZE = 8192
ARROW_FILE_MAGIC = b"ARROW1"
READ_ERRORS = (pa.ArrowException, AttributeError, OSError, KeyError, TypeError, ValueError)


def read_shards(
    shards: Sequence[Path], config: DataConfig, specs: Sequence[ColumnSpec] = ()
) -> LoadedData:
    """Read one column of images or numbers, or a table of scalar columns, from ``shards``."""
    with _translate_read_errors(shards[0]):
        schema = _read_schema(shards[0])
        label_name, classes = _find_labels(schema, config.key)
    fields = _select_fields(schema, config.key, label_name, specs, shards[0])
    count = sum(map(count_rows, shards))
    if count == 0:
        raise StraightflowError(f"{shards[0]} has no rows, and so holds no examples.")
    if specs or len(fields) > 1 or _is_text(fields[0].type):
        data = _read_table(shards, fields, count, config, specs)
    elif _is_image(fields[0].type):
        data = decode_images(lambda: _iterate_images(shards, fields[0].name), count, config)
    else:
        chunks = _iterate_arrays(shards, fields[0].name)
        data = interpret_array(concatenate_chunks(chunks, count), config)
    names = {normalize_key(name): name for name in schema.names}
    caption_name = next((names[key] for key in CAPTION_KEYS if key in names), None)
    if caption_name is not None and caption_name not in data.columns:
        data = replace(
            data, captions=lambda: list(map(extract_caption, _iterate_cells(shards, caption_name)))
        )
    labels = list(_iterate_cells(shards, label_name)) if label_name else []
    if not labels or not all(isinstance(label, int | str) for label in labels):
        return data
    if not classes:
        return data.assign_labels(np.array(labels), shards[0])
    if set(labels) <= set(range(len(classes))):  # The hub marks an unlabeled example by -1.
        return replace(data, classes=classes, labels=np.array(labels, np.int64))
    return data


def has_images(shard: Path) -> bool:
    """Return whether ``shard`` has a column of encoded images."""
    with _translate_read_errors(shard):
        return any(_is_image(field.type) for field in _read_schema(shard))


def count_rows(shard: Path) -> int:
    """Return the number of rows in ``shard``."""
    with _translate_read_errors(shard):
        if not _is_parquet(shard):
            return sum(map(len, _iterate_arrow_batches(shard)))
        # Some writers leave the footer's own total at 0.
        metadata = pq.read_metadata(shard)
        return sum(metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))


def iterate_parquet_records(open_binary: Callable[[], BinaryIO], path: Path) -> Iterator[Any]:
    """Yield each row of a Parquet file as a dict. ``path`` names it in error messages."""
    with _translate_read_errors(path), open_binary() as file:
        for batch in pq.ParquetFile(file).iter_batches(BATCH_SIZE):
            yield from batch.to_pylist()


@contextmanager
def _translate_read_errors(shard: Path) -> Iterator[None]:
    try:
        yield
    except READ_ERRORS as error:
        raise StraightflowError(
            f"Cannot read {shard}: {str(error).rstrip('.')}. Every shard must be a complete file "
            "with the same columns, of images or of numbers in one shape."
        ) from None


def _is_parquet(shard: Path) -> bool:
    return shard.suffix.lower() == ".parquet"


def _open_arrow(shard: Path) -> Any:
    """Return a reader for either of Arrow's IPC formats: file (Feather 2) or stream."""
    file = pa.memory_map(str(shard))
    is_file_format = file.read(len(ARROW_FILE_MAGIC)) == ARROW_FILE_MAGIC
    file.seek(0)
    return pa.ipc.open_file(file) if is_file_format else pa.ipc.open_stream(pa.OSFile(str(shard)))


def _iterate_arrow_batches(shard: Path) -> Iterator[Any]:
    reader = _open_arrow(shard)
    if isinstance(reader, pa.ipc.RecordBatchFileReader):
        return map(reader.get_batch, range(reader.num_record_batches))
    return iter(reader)


def _read_schema(shard: Path) -> Any:
    return pq.read_schema(shard) if _is_parquet(shard) else _open_arrow(shard).schema


def _iterate_batches(
    shards: Sequence[Path], names: list[str], size: int = BATCH_SIZE
) -> Iterator[tuple[Path, Any]]:
    """Yield (shard, batch) pairs, where a batch has the columns ``names`` and 1 to size rows."""
    for shard in shards:
        with _translate_read_errors(shard):
            if missing := set(names).difference(_read_schema(shard).names):
                raise ValueError(f"it lacks the column {min(missing)!r}")
            if _is_parquet(shard):
                batches = pq.ParquetFile(shard).iter_batches(size, columns=names)
            else:
                batches = _iterate_arrow_batches(shard)
            for batch in batches:
                batch = batch.select(names)
                batch.validate(full=True)  # Invalid offsets in an Arrow file would be dereferenced.
                for start in range(0, len(batch), size):
                    yield shard, batch.slice(start, size)


def _iterate_cells(shards: Sequence[Path], name: str) -> Iterator[Any]:
    for _, batch in _iterate_batches(shards, [name]):
        yield from batch[name].to_pylist()


def _iterate_images(shards: Sequence[Path], name: str) -> Iterator[ImageSource]:
    for shard in shards:
        for row, cell in enumerate(_iterate_cells([shard], name)):
            # A cell's path is never opened, so that a downloaded file cannot choose what is read.
            content = cell["bytes"] if isinstance(cell, dict) else cell
            yield ImageSource(f"row {row} of {shard}", content or b"")


def _iterate_arrays(shards: Sequence[Path], name: str) -> Iterator[np.ndarray]:
    for shard, batch in _iterate_batches(shards, [name]):
        with _translate_read_errors(shard):
            # A null becomes NaN, which is later refused by its index.
            values = np.array(batch[name].to_pylist(), np.float64)
        yield values


def _read_table(
    shards: Sequence[Path],
    fields: list[Any],
    count: int,
    config: DataConfig,
    specs: Sequence[ColumnSpec],
) -> LoadedData:
    codes = {}
    result_specs = []
    for index, field in enumerate(fields):
        expected = specs[index] if specs else None
        categories: tuple[str, ...] = ()
        if _is_text(field.type) or (expected and expected.categories):
            counts = Counter(map(_format_category, _iterate_cells(shards, field.name)))
            categories, codes[field.name] = encode_categories(
                counts, field.name, expected, shards[0]
            )
        elif not _is_number(field.type):
            raise StraightflowError(
                f"The column {field.name!r} of {shards[0]} has type {field.type}, which is not a "
                f"number, a boolean or text. Convert it, or {KEY_HINT}."
            )
        result_specs.append(expected or ColumnSpec(name=field.name, categories=categories))

    def convert_column(shard: Path, column: Any, name: str) -> np.ndarray:
        if name in codes:
            return np.array([codes[name][_format_category(x)] for x in column.to_pylist()], float)
        with _translate_read_errors(shard):
            original = column.to_numpy(zero_copy_only=False)
            values = original.astype(np.float64)
        if not np.isfinite(values).all():
            problem = "a missing or non-finite value"
        elif original.dtype.kind in "iu" and any(
            int(float(x)) != int(x) for x in original[np.abs(values) >= MAX_EXACT_INTEGER]
        ):
            problem = "an integer that float64 cannot hold exactly"
        else:
            return values
        raise StraightflowError(
            f"{shard} has {problem} in the column {name!r}. Correct it, or {KEY_HINT}."
        )

    names = [field.name for field in fields]
    chunks = (
        np.stack([convert_column(shard, batch[name], name) for name in names], 1)
        for shard, batch in _iterate_batches(shards, names, TABLE_BATCH_SIZE)
    )
    return build_table(concatenate_chunks(chunks, count), result_specs, config)


def _format_category(value: Any) -> str:
    return "" if value is None else str(value)


def _get_value_type(data_type: Any) -> Any:
    return data_type.value_type if pa.types.is_dictionary(data_type) else data_type


def _is_text(data_type: Any) -> bool:
    return str(_get_value_type(data_type)) in ("string", "large_string", "string_view", "bool")


def _is_number(data_type: Any) -> bool:
    checks = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
    return any(check(_get_value_type(data_type)) for check in checks)


def _is_image(data_type: Any) -> bool:
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return str(data_type) in ("binary", "large_binary", "binary_view")


def _select_fields(
    schema: Any, key: str | None, label_name: str | None, specs: Sequence[ColumnSpec], shard: Path
) -> list[Any]:
    """Return one field of any type, or several scalar fields."""
    default = [index for index, field in enumerate(schema) if _is_image(field.type)]
    default = default or [
        index
        for index, name in enumerate(schema.names)
        if name != label_name and not name.startswith("__index_level_")  # The index of pandas.
    ]
    indices = select_columns(schema.names, default or [0], key, specs, shard)
    fields = [schema.field(index) for index in indices]
    if len(fields) > 1 and any(pa.types.is_nested(f.type) or _is_image(f.type) for f in fields):
        raise StraightflowError(f"{shard} has the columns {schema.names}. Choose one with --key.")
    return fields


def _find_labels(schema: Any, key: str | None) -> tuple[str | None, tuple[str, ...]]:
    """Return the name of the class column, if any, and the class names in the schema."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    names = [name for name in schema.names if name != key]
    for name, feature in metadata.get("info", {}).get("features", {}).items():
        if name in names and isinstance(feature, dict) and feature.get("_type") == "ClassLabel":
            return name, tuple(map(str, feature.get("names", ())))
    index = find_label_column(names)
    return None if index is None else names[index], ()
