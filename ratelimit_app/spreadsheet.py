"""CSV that a spreadsheet reads as it was meant."""

import csv
import re
from collections.abc import Iterable, Iterator
from io import StringIO


def as_text(cell: str) -> str:
    """Stop a spreadsheet from reading a cell as a formula, even if it splits at semicolons."""
    return re.sub(r"(^|[;\t])(\s*[=+@-])", r"\1'\2", cell)


def lines(rows: Iterable[Iterable[object]]) -> Iterator[str]:
    """One line for each row, without its line ending."""
    buffer = StringIO()
    writer = csv.writer(buffer)
    for row in rows:
        buffer.seek(0)
        buffer.truncate()
        writer.writerow(as_text(cell) if isinstance(cell, str) else cell for cell in row)
        yield buffer.getvalue().removesuffix("\r\n")
