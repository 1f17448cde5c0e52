"""Tables, and the figures in them, as plain text, Markdown or CSV."""

import csv
import io
from collections.abc import Iterable, Sequence
from typing import Any

from tabulate import tabulate

from modeltool.core.text import csv_cell, markdown_cell, printable


def figure(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else printable(str(value))


def size(count: int, like: int = 0) -> str:
    """Bytes in the largest unit that they fill, or in that of `like` if two digits of them would still show."""
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale or (like >= scale and count >= scale / 10):
            return f"{count / scale:.2f} {unit}"
    return f"{count} B"


def table(headers: Sequence[str], rows: Iterable[Sequence[Any]], style: str = "table") -> str:
    listed = list(rows)
    if style == "csv":
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows([headers, *([csv_cell(c) for c in row] for row in listed)])
        return text.getvalue().rstrip("\n")
    if not listed:
        return ""
    is_number = [all(not isinstance(cell, str) for cell in column) for column in zip(*listed, strict=True)]
    cells = [[markdown_cell(figure(c)) if style == "markdown" else figure(c) for c in row] for row in listed]
    return tabulate(
        cells,
        [markdown_cell(name) if style == "markdown" else printable(name) for name in headers],
        "pipe" if style == "markdown" else "simple",
        disable_numparse=True,
        colalign=["right" if numeric else "left" for numeric in is_number],
    )


def facts(*pairs: tuple[str, Any]) -> str:
    """Aligned names and values. Those with no value are left out."""
    shown = [(name, figure(value)) for name, value in pairs if value not in (None, "")]
    width = max((len(name) for name, _ in shown), default=0)
    return "\n".join(f"{printable(name):<{width}}  {value}" for name, value in shown)


def blocks(*parts: str | None) -> str:
    return "\n\n".join(part for part in parts if part)
