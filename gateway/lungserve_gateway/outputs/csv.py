"""CSV that a spreadsheet opens as text and numbers, never as formulas."""

import csv
import io
from collections.abc import Iterable

Cell = str | float | None


def escape_formula(cell: Cell) -> Cell:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    is_formula = isinstance(cell, str) and (
        cell.startswith(("\t", "\r", "\n")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    )
    return f"'{cell}" if is_formula else cell


def encode_csv(rows: Iterable[Iterable[Cell]]) -> bytes:
    text = io.StringIO()
    # Text is always quoted, or a spreadsheet that splits on semicolons would split it.
    csv.writer(text, quoting=csv.QUOTE_NONNUMERIC).writerows(
        map(escape_formula, row) for row in rows
    )
    # Excel reads UTF-8 only after a byte order mark.
    return text.getvalue().encode("utf-8-sig")
