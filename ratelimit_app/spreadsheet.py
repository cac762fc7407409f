"""Writes CSV in which a spreadsheet takes no text for a formula."""

import csv
import re
from collections.abc import Iterable, Iterator
from types import SimpleNamespace


def lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """One line for each row, without its line ending."""
    writer = csv.writer(SimpleNamespace(write=str))  # `writerow` returns what `write` returns.
    for row in rows:
        cells = (_as_text(cell) if isinstance(cell, str) else cell for cell in row)
        yield writer.writerow(cells).removesuffix("\r\n")


def _as_text(cell: str) -> str:
    """Stop a spreadsheet from reading a cell as a formula, even if it splits at semicolons."""
    return re.sub(r"(^|[;\t])(\s*[=+@-])", r"\1'\2", cell)
