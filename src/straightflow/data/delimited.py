"""Delimited text: rows of cells in, and spreadsheet-safe cells out."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO, NamedTuple

from straightflow.errors import StraightflowError

TABLE_SUFFIXES = (".csv", ".tsv")
DELIMITERS = "\t;|,"
"""Commas come last, because beside another delimiter they may be decimal marks."""
HEAD_ROW_COUNT = 200
MAX_HEAD_CELLS = 2**18
END_MARKER = "\0end"
FORMULA = re.compile(r"'*\s*[=+\-@](?![\d.]*$)|'*\s*[=@]")
"""Text that a spreadsheet would evaluate, or the escaped form of such text."""


class Row(NamedTuple):
    """A row's last line number, and its cells without surrounding whitespace."""

    line: int
    cells: list[str]


class DelimitedFile(NamedTuple):
    """UTF-8 text with a row on each line. ``name`` identifies it in error messages."""

    name: str
    open_binary: Callable[[], BinaryIO]

    def iterate_rows(self, delimiter: str) -> Iterator[Row]:
        """Yield the rows that are not blank."""
        try:
            with io.TextIOWrapper(self.open_binary(), "utf-8-sig", newline="") as file:
                # The marker ends up inside a cell if that cell's quote is never closed.
                lines = itertools.chain(file, [END_MARKER])
                reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                previous_line = 0
                for cells in reader:
                    if cells and cells[-1].endswith(END_MARKER):
                        if cells != [END_MARKER]:
                            raise csv.Error(f"the quote in line {previous_line + 1} is not closed")
                    elif any(cells := list(map(str.strip, cells))):
                        yield Row(reader.line_num, cells)
                    previous_line = reader.line_num
        except (OSError, UnicodeError, csv.Error) as error:
            raise StraightflowError(
                f"Cannot read {self.name}: {error}. Save it as UTF-8 CSV."
            ) from None

    def read_head(self, delimiter: str) -> list[Row]:
        """Return the first rows, from which the layout is inferred."""
        head = []
        cell_count = 0
        for row in itertools.islice(self.iterate_rows(delimiter), HEAD_ROW_COUNT):
            if "\0" in row.cells[0]:
                raise StraightflowError(f"{self.name} holds NUL bytes. Save it as UTF-8 CSV.")
            head.append(row)
            cell_count += len(row.cells)
            if cell_count > MAX_HEAD_CELLS and len(head) >= 12:
                break
        return head

    def detect_delimiter(self) -> str:
        """Return the delimiter that splits most rows into the same number of cells."""
        split_lines = {}
        for delimiter in DELIMITERS:
            try:
                head = self.read_head(delimiter)
            except StraightflowError:  # A wrong delimiter can misplace quotes, or exceed a limit.
                continue
            if (width := find_modal_width(head)) > 1:
                split_lines[delimiter] = {row.line for row in head[:12] if len(row.cells) == width}
        # A character inside a text column splits the rows too, but not the header.
        for delimiter, lines in split_lines.items():
            if not any(lines < other_lines for other_lines in split_lines.values()):
                return delimiter
        return ","


def find_modal_width(rows: Sequence[Row]) -> int:
    """Return the most frequent cell count in ``rows``. Later rows win a tie."""
    widths = Counter(len(row.cells) for row in reversed(rows))
    return max(widths, key=widths.__getitem__, default=0)


def format_text_cell(text: str) -> str:
    """Return ``text`` as a CSV cell that a spreadsheet does not evaluate.

    >>> print(format_text_cell("=1+1"), format_text_cell("-1"), format_text_cell("a,b"))
    '=1+1 -1 "a,b"
    """
    if FORMULA.match(text):
        text = "'" + text
    if re.search(r'[,;|"\t\r\n]', text):
        return '"' + text.replace('"', '""') + '"'
    return text


def unescape_formula(cell: str) -> str:
    """Return ``cell`` without the apostrophe that ``format_text_cell`` adds."""
    return cell[1:] if cell.startswith("'") and FORMULA.match(cell) else cell
