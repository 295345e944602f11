"""Inference of a CSV table's delimiter, header and first data row."""

import itertools
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from straightflow.data.arrays import MAX_FEATURES, check_feature_count
from straightflow.data.dataset import LABEL_KEYS
from straightflow.data.delimited import DelimitedFile, Row, find_modal_width, unescape_formula
from straightflow.data.number_formats import (
    find_decimal_marks,
    is_missing,
    is_number,
    normalize_number,
)
from straightflow.errors import StraightflowError

UNIT_SYMBOL = (
    r"([kMGmcdnµμuh]?(m|g|s|l|L|V|A|W|Wh|J|N|Pa|Hz|B|mol|bar|cal|Ω)|°?[CFK]|deg ?[CF]?|°|%|[$€£]"
    r"|h|hr|min|sec|d|yr|t|lbs?|oz|in|ft|mi|mph|rad|rpm|bpm|ppm|ppb|px|pcs|psi|dB|mmHg|USD|EUR|GBP"
    r"|(?i:unit|count|percent|year|month|day|hour|minute|second|degree|dollar|euro|meter|metre"
    r"|gram|kilogram|liter|litre|pound|volt|point)s?)(\^?-?[23²³])?"
)
UNIT = re.compile(rf"[\[(].*[\])]|-|(1|{UNIT_SYMBOL})([/·* ]{UNIT_SYMBOL})+|{UNIT_SYMBOL}")
TITLE = re.compile(r"^#|:$|:\s|\b(19|20)\d\d\b|^(?i:title|report|export|source|generated|created)")
INTEGER = re.compile(r"[-+]?\d+")
MIN_ROWS_FOR_STATISTICS = 5
ONE_COLUMN_DELIMITER = ";"
"""Reading with this delimiter keeps the decimal commas of a one-column table inside the cells."""


class TableLayout(NamedTuple):
    """Where a table is in its file.

    Attributes:
        header: The column names, or [] if there is no header.
        first_row: The index of the first data row, among the rows that are not blank.
    """

    delimiter: str
    header: list[str]
    first_row: int
    column_count: int


def detect_layout(file: DelimitedFile, expected_names: Collection[str] = ()) -> TableLayout:
    """Return the layout of ``file``, or raise if it is ambiguous.

    A row that holds all ``expected_names`` is the header, unless they are column indices.
    """
    delimiter = file.detect_delimiter()
    head = file.read_head(delimiter)
    if not head:
        raise StraightflowError(f"{file.name} has no rows. Give a table.")
    width = find_modal_width(head)
    if not expected_names and width > MAX_FEATURES + 2:  # Row numbers and labels do not count.
        check_feature_count(width)
    if delimiter == "," and _is_decimal_comma_column(head, expected_names, file.name):
        delimiter = ONE_COLUMN_DELIMITER
        head = file.read_head(delimiter)
    header_index, first_row = _find_header(head, expected_names, file.name)
    if first_row == len(head):
        raise StraightflowError(f"{file.name} has no rows of data below its header. Give a table.")
    filled_width = find_modal_width([_trim_row(row) for row in head[first_row:]])
    if header_index is None:
        return TableLayout(delimiter, [], first_row, filled_width)
    header = _trim_row(head[header_index]).cells
    header[0] = re.sub(r"^#\s+", "", header[0])  # numpy.savetxt writes its header as a comment.
    if len(header) + 1 == filled_width and all(
        row.cells[0] == str(number) for number, row in enumerate(head[first_row:], 1)
    ):
        header.insert(0, "")  # R writes no header cell above its row numbers.
    return TableLayout(delimiter, list(map(unescape_formula, header)), first_row, len(header))


def _trim_row(row: Row) -> Row:
    width = max(index for index, cell in enumerate(row.cells) if cell) + 1
    return Row(row.line, row.cells[:width])


def _is_decimal_comma_column(head: list[Row], expected_names: Collection[str], name: str) -> bool:
    """Return whether the rows, split at commas, are one column of numbers such as 1,5."""
    preamble = list(itertools.takewhile(lambda row: not is_number(row.cells[0]), head))
    body = head[len(preamble) :]
    pairs = [row for row in body if len(row.cells) > 1]
    if not pairs or not all("," in find_decimal_marks(",".join(row.cells)) for row in body):
        return False
    if preamble:
        return all(len(row.cells) == 1 for row in preamble)
    if len(pairs) < len(body) or any(re.match(r"0\d", row.cells[1]) for row in pairs):
        return True
    if not expected_names and all(row.cells[1] for row in pairs):
        raise StraightflowError(
            f"Line {pairs[0].line} of {name} has {','.join(pairs[0].cells)}, which could be two "
            "columns or one number with a decimal comma. Add a header that names each column."
        )
    return False


def _find_header(
    head: list[Row], expected_names: Collection[str], name: str
) -> tuple[int | None, int]:
    """Return the indices in ``head`` of the header, if there is one, and the first data row."""
    sample = head[len(head) // 2 :]
    width = find_modal_width(head + sample)
    sample = [row for row in sample if len(row.cells) == width] or head[-1:]
    columns = list(zip(*(row.cells for row in sample), strict=True))
    filled = [index for index, column in enumerate(columns) if all(column)]
    numeric = [
        index
        for index, column in enumerate(columns)
        if sum(map(is_number, column)) >= max(1, sum(not is_missing(cell) for cell in column) / 2)
    ]

    def is_full(row: Row) -> bool:
        # The name of a first column of row numbers may be empty.
        cell_count = sum(map(bool, row.cells)) + (not row.cells[0])
        # A header that lacks a few names is still no title. It is refused later.
        is_header_like = cell_count > max(2, width / 2) and not any(map(is_number, row.cells))
        return cell_count >= len(filled) or is_header_like

    def is_data(row: Row) -> bool:
        if not numeric:
            return is_full(row)
        cells = [row.cells[index] for index in numeric if index < len(row.cells)]
        if len(cells) < len(numeric):
            return len(row.cells) > 1 and all(map(is_number, row.cells))
        if not all(is_number(cell) or is_missing(cell) for cell in cells):
            return False
        # A title or a row of units leaves the numeric columns empty.
        return any(cell not in ("", "-") for cell in cells)

    first_row = next((index for index, row in enumerate(head) if is_data(row)), len(head))
    candidates = [index for index in range(first_row) if is_full(head[index])]
    if not candidates:
        if first_row < len(head) and _is_header(head[first_row:], numeric, expected_names, name):
            candidates = [first_row]
        else:
            return None, _skip_titles(head, first_row, name)
    header_index = _choose_header(head, candidates, expected_names, name)
    cells = head[header_index].cells
    if any(is_number(cell) and not INTEGER.fullmatch(cell) for cell in cells[:1]) and not all(
        map(is_number, cells)
    ):
        return None, header_index  # A data row with an invalid cell is refused later.
    first_row = max(first_row, header_index + 1)
    if first_row + 1 < len(head) and header_index + 1 == first_row and numeric:
        first_row += not is_data(head[first_row]) and _is_units_row(head[first_row])
    # Below the header, only rows without numbers are skipped. Other rows are validated as data.
    for index in range(header_index + 1, first_row):
        has_text_column = any(index not in numeric for index in filled)
        is_data_row = has_text_column or any(map(is_number, head[index].cells))
        if is_data_row and not _is_units_row(head[index]):
            return header_index, index
    return header_index, first_row


def _skip_titles(head: list[Row], first_row: int, name: str) -> int:
    """Return ``first_row``, after checking that no row above it is an incomplete table row."""
    for row in head[:first_row]:
        cells = [cell for cell in row.cells if cell]
        if all(map(is_number, cells)):
            raise StraightflowError(
                f"Line {row.line} of {name} has {cells[:8]}, which does not fill the table's "
                "columns. Complete or remove that line."
            )
    return first_row


def _is_units_row(row: Row) -> bool:
    cells = [cell for cell in row.cells if cell]
    unit_count = sum(bool(UNIT.fullmatch(cell)) for cell in cells)
    return 2 * unit_count >= len(cells) and not any(map(is_number, cells))


def _choose_header(
    head: list[Row], candidates: list[int], expected_names: Collection[str], name: str
) -> int:
    """Return the header's index among ``candidates``, which also hold titles and units."""
    for index in candidates if expected_names else ():
        if set(expected_names) <= set(head[index].cells):
            return index

    def is_title(index: int) -> bool:
        # Some writers put a blank line after every row.
        gaps = [after.line - row.line for row, after in itertools.pairwise(head[index:])]
        return gaps[0] > min(gaps[1:], default=1) or any(map(TITLE.search, head[index].cells))

    def has_numbers(index: int) -> bool:
        return any(map(is_number, head[index].cells))

    last = candidates[-1]
    if len(candidates) > 1 and _is_units_row(head[last]):
        candidates = candidates[:-1]
    candidates = [index for index in candidates if not has_numbers(index)] or candidates[:1]
    candidates = [index for index in candidates[:-1] if not is_title(index)] + candidates[-1:]
    if len(candidates) > 1:
        first, second = (head[index] for index in candidates[:2])
        raise StraightflowError(
            f"The header of {name} could be line {first.line}, {first.cells[:8]}, or line "
            f"{second.line}, {second.cells[:8]}. Remove the line that is a title or units."
        )
    return candidates[0]


def _is_header(
    rows: list[Row], numeric: list[int], expected_names: Collection[str], name: str
) -> bool:
    """Return whether ``rows[0]``, which has the types of a data row, is a header."""
    cells = rows[0].cells
    body = [row.cells for row in rows[1:] if len(row.cells) >= len(cells)]
    if expected_names and set(expected_names) <= set(map(unescape_formula, cells)):
        indices = {str(index) for index in range(len(cells))}
        if not set(expected_names) <= indices:
            return True
    if any(cell.lower() in LABEL_KEYS for cell in cells):
        return True
    text = [index for index, cell in enumerate(cells) if cell and index not in numeric]
    recurring_count = sum(any(row[index] == cells[index] for row in body) for index in text)
    if not numeric:
        return 2 * recurring_count <= len(text) - 1
    named = [index for index in numeric if index < len(cells) and (index or cells[0])]
    if recurring_count or not body or not named or not all(is_number(cells[i]) for i in named):
        return False
    if not cells[0] and all(row[0] for row in body) and _is_range([cells[i] for i in named]):
        return True
    columns = [[row[index] for row in body if is_number(row[index])] for index in named]
    verdict = _classify_numeric_row([cells[index] for index in named], columns, bool(text))
    if verdict is None:
        raise StraightflowError(
            f"Line {rows[0].line} of {name} has {cells[:8]}, which could be a header of numbers or "
            "a row of data. Give the table a header whose names start with a letter."
        )
    return verdict


def _is_range(cells: Sequence[str]) -> bool:
    """Return whether ``cells`` are 0, 1, 2, …: the header that pandas gives an array."""
    return list(cells) == [str(index) for index in range(len(cells))]


def _parse_numbers(cells: Sequence[str]) -> np.ndarray:
    return np.array([normalize_number(cell, find_decimal_marks(cell)[0]) for cell in cells], float)


def _classify_numeric_row(
    cells: list[str], columns: list[list[str]], has_unique_text: bool
) -> bool | None:
    """Return True if ``cells`` name ``columns``, False if they are data, and None if ambiguous.

    Numeric names, such as years or wavelengths, are ordered, and differ from the values below them
    in magnitude or in format.
    """
    if not all(columns):
        return False
    values = _parse_numbers(cells)
    steps = np.diff(values)
    is_ordered = bool((steps > 0).all() or (steps < 0).all())
    is_integral = all(map(INTEGER.fullmatch, cells))
    if not is_ordered and not (is_integral and len(set(cells)) == len(cells)):
        return False
    has_statistics = min(map(len, columns)) >= MIN_ROWS_FOR_STATISTICS
    integer_shares = [sum(bool(INTEGER.fullmatch(c)) for c in col) / len(col) for col in columns]
    if len(cells) > 1 and _is_range(cells) and min(integer_shares) < 1:
        return True if max(integer_shares) < 1 or len(cells) > 2 or not has_statistics else None
    is_years = is_integral and is_ordered and bool(((values >= 1800) & (values <= 2100)).all())
    numbers = [_parse_numbers(column) for column in columns]
    is_outside = all(
        not column.min() - np.ptp(column) <= value <= column.max() + np.ptp(column)
        for value, column in zip(values, numbers, strict=True)
    )
    if not has_statistics:
        return is_years and is_outside
    differs_in_format = is_integral and max(integer_shares) < 0.2
    if is_outside and (differs_in_format or is_years or (is_ordered and len(cells) > 1)):
        return True
    is_regular = len(cells) > 2 and bool(np.allclose(steps, steps[0]))
    is_regular = is_regular or (is_years and len(cells) > 1)
    if is_regular and (differs_in_format or (has_unique_text and is_years)):
        return True
    if is_regular and (is_years or len(cells) > 3 or _is_range(cells)):
        other_steps = np.diff([column[: min(map(len, numbers))] for column in numbers], axis=0)
        return False if np.isclose(other_steps, steps[:, None]).all(0).any() else None
    return None if is_ordered and differs_in_format and max(integer_shares) == 0 else False
