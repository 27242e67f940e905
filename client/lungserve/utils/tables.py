"""Aligned text tables for terminals and logs."""

import io
from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Return left-aligned columns as plain text. Cells are never wrapped or read as markup."""
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(Text(title))
    for row in rows:
        table.add_row(*(Text(str(cell)) for cell in row))
    buffer = io.StringIO()
    Console(file=buffer, width=10_000, color_system=None).print(table)
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())
