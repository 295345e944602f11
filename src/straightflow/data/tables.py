"""The reader for CSV tables, which have a row for each example."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from straightflow.config import DataConfig
from straightflow.config.columns import ColumnSpec
from straightflow.data.columns import (
    KEY_HINT,
    MAX_EXACT_INTEGER,
    build_table,
    encode_categories,
    find_label_column,
    parse_key,
    select_columns,
)
from straightflow.data.dataset import LoadedData
from straightflow.data.delimited import DelimitedFile, Row, unescape_formula
from straightflow.data.memmap import concatenate_chunks
from straightflow.data.number_formats import (
    DECORATED_NUMBER,
    DEFINITE_DECIMAL_POINT,
    find_decimal_marks,
    is_missing,
    is_number,
    normalize_number,
)
from straightflow.data.table_layout import INTEGER, TableLayout, detect_layout
from straightflow.errors import StraightflowError

CELLS_PER_CHUNK = 2**17
MAX_MIXED_CATEGORIES = 20
INDEX_COLUMN_NAMES = ("", "Unnamed: 0")
"""The names that pandas and R give their row numbers."""
SUMMARY_ROW = re.compile(r"(grand )?totals?:?|sum|mean|average", re.IGNORECASE)


@dataclass
class _Column:
    """A column's state between the passes over a table.

    Attributes:
        is_plain: Whether every cell is a number without thousands separators.
        marks: The points and commas that occur in a plain column.
        is_decimal: Whether a cell has a mark that cannot be a thousands separator.
        counts: The frequency of each cell, for a column that is not plain.
        numbers: The number or category code of each cell in ``counts``.
    """

    index: int
    name: str
    expected: ColumnSpec | None
    is_plain: bool = True
    marks: set[str] = field(default_factory=set)
    is_decimal: bool = False
    counts: Counter[str] = field(default_factory=Counter)
    numbers: dict[str, float] = field(default_factory=dict)
    categories: tuple[str, ...] = ()

    def scan_cells(self, cells: Sequence[str]) -> None:
        """Update ``is_plain`` and the evidence on the decimal mark with ``cells``."""
        text = "\n".join(cells)
        self.marks.update(mark for mark in ".," if mark in text)
        try:
            is_exact = bool(np.abs(self.convert_cells(cells)).max() < MAX_EXACT_INTEGER)
        except ValueError:
            is_exact = False
        self.is_plain = is_exact and len(self.marks) < 2 and "_" not in text  # float accepts 1_0.
        if self.is_plain and self.marks and not self.is_decimal:
            self.is_decimal = bool(DEFINITE_DECIMAL_POINT.search(text.replace(",", ".")))

    def convert_cells(self, cells: Sequence[str]) -> np.ndarray:
        """Return the values of ``cells``, as float64 (n,)."""
        if not self.is_plain:
            return np.array([self.numbers[cell] for cell in cells], float)
        return np.array([x.replace(",", ".") for x in cells] if "," in self.marks else cells, float)


def read_table(path: Path, config: DataConfig, specs: Sequence[ColumnSpec] = ()) -> LoadedData:
    """Read the table at ``path``. With ``specs``, return those columns and their category codes."""
    file = DelimitedFile(str(path), lambda: path.open("rb"))
    spec_names = [spec.name for spec in specs if spec.name is not None]
    layout = detect_layout(file, spec_names or parse_key(config.key) or ["0"] * len(specs))
    names = layout.header or [str(index) for index in range(layout.column_count)]
    label_index = find_label_column(names)
    default = [index for index in range(len(names)) if index != label_index]
    default = default[1:] if names[0] in INDEX_COLUMN_NAMES else default
    matched = specs
    if not layout.header:
        matched = [ColumnSpec(name=None, categories=spec.categories) for spec in specs]
    indices = select_columns(names, default, config.key, matched, path)
    columns = [
        _Column(index, names[index], spec, is_plain=not (spec and spec.categories))
        for index, spec in itertools.zip_longest(indices, specs)
    ]
    reader = _TableReader(file, layout, columns)
    values, labels = reader.read_values(label_index)
    result_specs = specs or [
        ColumnSpec(name=column.name if layout.header else None, categories=column.categories)
        for column in columns
    ]
    data = build_table(values, result_specs, config)
    return data.assign_labels(np.array(labels), path) if labels else data


class _TableReader:
    """Reads ``columns`` in passes over the file, so that plain numbers are never held as text."""

    def __init__(self, file: DelimitedFile, layout: TableLayout, columns: list[_Column]) -> None:
        self.file = file
        self.layout = layout
        self.columns = columns

    def read_values(self, label_index: int | None) -> tuple[np.ndarray, list[str]]:
        """Return the values as float64 (N, D), and the N cells of the label column, if any."""
        row_count = 0
        labels: list[str] = []
        for chunk in self._iterate_chunks():
            row_count += len(chunk[0])
            labels += () if label_index is None else map(unescape_formula, chunk[label_index])
            for column in self.columns:
                if column.is_plain:
                    column.scan_cells(chunk[column.index])
            last_name = chunk[0][-1]
        known_marks: set[str] = set()
        for column in self.columns:
            if column.is_plain and column.is_decimal:
                known_marks |= column.marks
            elif column.marks and (self.layout.delimiter != "," or "," in column.marks):
                column.is_plain = False
        if text_columns := [column for column in self.columns if not column.is_plain]:
            for chunk in self._iterate_chunks():
                for column in text_columns:
                    column.counts.update(chunk[column.index])
            self._resolve_columns(text_columns, known_marks)
        if SUMMARY_ROW.fullmatch(last_name):
            rows = [row for row in self._iterate_rows() if row.cells[0] == last_name]
            if len(rows) == 1:
                raise StraightflowError(
                    f"Line {rows[0].line} of {self.file.name} starts with {last_name!r}, so it is "
                    "a summary and not an example. Remove that line."
                )
        chunks = (
            np.stack([column.convert_cells(chunk[column.index]) for column in self.columns], 1)
            for chunk in self._iterate_chunks()
        )
        return concatenate_chunks(chunks, row_count), labels

    def _iterate_rows(self) -> Iterator[Row]:
        width = self.layout.column_count
        header = self.layout.header
        rows = self.file.iterate_rows(self.layout.delimiter)
        for row in itertools.islice(rows, self.layout.first_row, None):
            if len(row.cells) < width or any(row.cells[width:]):
                raise StraightflowError(
                    f"Line {row.line} of {self.file.name} has {len(row.cells)} cells, and the "
                    f"table has {width} columns: {row.cells[:8]}. Correct or remove that line."
                )
            if row.cells == header and not all(map(is_number, header)):
                raise StraightflowError(
                    f"Line {row.line} of {self.file.name} repeats the header. Remove that line."
                )
            yield row

    def _iterate_chunks(self) -> Iterator[list[tuple[str, ...]]]:
        """Yield consecutive groups of rows, each transposed into its columns."""
        chunk_size = max(16, CELLS_PER_CHUNK // self.layout.column_count)
        for rows in itertools.batched(self._iterate_rows(), chunk_size):
            yield list(zip(*(row.cells for row in rows), strict=False))

    def _resolve_columns(self, columns: list[_Column], plain_marks: set[str]) -> None:
        """Fill in ``numbers`` for ``columns``, as categories or as formatted numbers."""
        numeric = []
        for column in columns:
            cell_marks = {cell: find_decimal_marks(cell) for cell in column.counts}
            if _is_categorical(column, cell_marks):
                self._encode_column(column)
            else:
                numeric.append((column, self._find_column_marks(column, cell_marks)))
        known_marks = plain_marks | {marks for _, marks in numeric if len(marks) == 1}
        for column, marks in numeric:
            mark = marks if len(marks) == 1 else self._choose_decimal_mark(column, known_marks)
            for cell in column.counts:
                text = normalize_number(cell, mark)
                column.numbers[cell] = value = float(text)
                if not math.isfinite(value):
                    raise self._make_cell_error(column, cell, "is not a finite number")
                if INTEGER.fullmatch(text) and int(text) != value:
                    raise self._make_cell_error(column, cell, "float64 cannot hold exactly")

    def _encode_column(self, column: _Column) -> None:
        counts: Counter[str] = Counter()
        for cell, count in column.counts.items():
            counts[unescape_formula(cell)] += count
        column.categories, codes = encode_categories(
            counts, column.name, column.expected, self.file.name
        )
        column.numbers = {cell: codes[unescape_formula(cell)] for cell in column.counts}

    def _find_column_marks(self, column: _Column, cell_marks: dict[str, str]) -> str:
        """Return the decimal marks under which every cell of ``column`` is a number."""
        examples: dict[str, str] = {}
        for cell, marks in cell_marks.items():
            if not marks:
                problem = "marks a missing value" if is_missing(cell) else "is not a plain number"
                raise self._make_cell_error(column, cell, problem)
            examples.setdefault(marks, cell)
        if "." in examples and "," in examples:
            problem = f"has a decimal comma, while {examples['.']!r} has a decimal point"
            raise self._make_cell_error(column, examples[","], problem)
        return min(examples, key=len)

    def _choose_decimal_mark(self, column: _Column, known_marks: set[str]) -> str:
        """Return the mark for a column whose cells, such as 12.500, are valid under both."""
        marked = [cell for cell in column.counts if "." in cell or "," in cell]
        if not marked:
            return "."
        mark = "." if "." in marked[0] else ","
        # A writer that omits the fraction of 950 would also omit the trailing zeros of 12.500.
        is_grouped = len(marked) < len(column.counts) and any(c.endswith("0") for c in marked)
        is_uniform = all(mark in cell for cell in marked)
        if mark == "." and self.layout.delimiter != ";" and not known_marks:
            known_marks = {"."}
        if is_uniform and known_marks == {mark} and not is_grouped:
            return mark
        raise StraightflowError(
            f"Line {self._find_line(column, marked[0])} of {self.file.name} has {marked[0]} in the "
            f"column {column.name!r}, where {mark!r} could mark decimals or thousands. Save the "
            "table with commas between cells, decimal points and no thousands separators."
        )

    def _find_line(self, column: _Column, cell: str) -> int:
        return next(row.line for row in self._iterate_rows() if row.cells[column.index] == cell)

    def _make_cell_error(self, column: _Column, cell: str, problem: str) -> StraightflowError:
        return StraightflowError(
            f"Line {self._find_line(column, cell)} of {self.file.name} has {cell[:60]!r} in the "
            f"column {column.name!r}, which {problem}. Correct or remove that line, or {KEY_HINT}."
        )


def _is_categorical(column: _Column, cell_marks: dict[str, str]) -> bool:
    """Return whether ``column`` holds categories, and not numbers with a few invalid cells."""
    if column.expected is not None:
        return bool(column.expected.categories)
    text_counts = [
        count
        for cell, count in column.counts.items()
        if not (cell_marks[cell] or is_missing(cell) or DECORATED_NUMBER.fullmatch(cell))
    ]
    present_count = sum(count for cell, count in column.counts.items() if not is_missing(cell))
    if 2 * sum(text_counts) > present_count:
        return True
    # Levels such as 1, 2 and "3+" are few, and each is frequent.
    is_frequent = bool(text_counts) and min(text_counts) >= max(3, present_count / 20)
    return is_frequent and len(column.counts) <= MAX_MIXED_CATEGORIES
