"""Numbers written with a decimal point or a decimal comma, and with thousands separators."""

import re

MISSING_VALUES = frozenset(
    {"", "-", "--", "–", "—", ".", "?", "na", "n/a", "n.a.", "nan", "none", "null", "nil", "<na>"}
    | {"missing", "#n/a", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "\\n"}
    | {"inf", "-inf", "+inf", "infinity", "-infinity"}
)
SPACE_SEPARATORS = " \u00a0\u202f\u2009'’"
NUMBER_PATTERNS = {
    decimal_mark: re.compile(
        rf"[-+−]?(?=[{decimal_mark}]?\d)"
        rf"(?:\d*|[1-9]\d{{0,2}}([{separator}{SPACE_SEPARATORS}])\d{{3}}(?:\1\d{{3}})*)"
        rf"(?:[{decimal_mark}]\d*)?(?:[eE][-+]?\d+)?"
    )
    for decimal_mark, separator in (".,", ",.")
}
TRANSLATIONS = {
    ".": str.maketrans("−", "-", "," + SPACE_SEPARATORS),
    ",": str.maketrans("−,", "-.", "." + SPACE_SEPARATORS),
}
DECORATED_NUMBER = re.compile(
    r"(?![\d.\s]+$)[-+−(]?([$€£¥₹]\s?)?[-+−]?\d[\d.,\s]*([%$€£¥₹]|USD|EUR|GBP)?[)-]?"
    r'|="[-+\d.,]+"'
)
"""A quantity with a currency, a percent sign or an accounting sign, which is not a category."""
DEFINITE_DECIMAL_POINT = re.compile(r"\.(?!\d{3}$)|^[-+]?(0?|\d{4,})\.", re.MULTILINE)
"""In lines that are valid floats, a point that cannot be a thousands separator."""


def find_decimal_marks(cell: str) -> str:
    """Return the decimal marks under which ``cell`` is a valid number.

    >>> [find_decimal_marks(cell) for cell in ("1.5", "1.234,5", "1.234", "many")]
    ['.', ',', '.,', '']
    """
    return "".join(mark for mark, pattern in NUMBER_PATTERNS.items() if pattern.fullmatch(cell))


def normalize_number(cell: str, decimal_mark: str) -> str:
    """Return the number ``cell`` in the syntax that ``float`` accepts."""
    return cell.translate(TRANSLATIONS[decimal_mark])


def is_number(cell: str) -> bool:
    """Return whether ``cell`` is a finite number under either decimal mark."""
    return bool(NUMBER_PATTERNS["."].fullmatch(cell) or NUMBER_PATTERNS[","].fullmatch(cell))


def is_missing(cell: str) -> bool:
    """Return whether ``cell`` is a conventional marker of a missing or non-finite number."""
    return cell.lower() in MISSING_VALUES
