"""The description of a table's columns, shared by readers, models and writers."""

from dataclasses import dataclass

from straightflow.config.validation import StrictConfig


@dataclass(frozen=True, kw_only=True)
class ColumnSpec(StrictConfig):
    """One column of a table.

    Attributes:
        name: The column's header, or None if the table has no header.
        categories: The text of the codes 0 to K - 1. Empty for a numeric column.
    """

    name: str | None
    categories: tuple[str, ...] = ()
