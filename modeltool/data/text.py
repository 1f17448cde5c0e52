"""Text files and tables as people and spreadsheets save them."""

import codecs
import csv
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TextIO

from modeltool.core.errors import InputError
from modeltool.core.limits import MAX_TEXT_BYTES, check_limit
from modeltool.data.source import IMAGE_SUFFIXES, is_image_name

Row = tuple[int, list[str]]  # the line number and the cells

_SUFFIX = "|".join(map(re.escape, IMAGE_SUFFIXES))
_PATH_THEN_REST = re.compile(rf"[\"']?(.*?(?:{_SUFFIX}))[\"']?(?:\s+(.*))?", re.IGNORECASE)


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(4)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            return "utf-16"
        if head[1::2] == b"\0\0" or head[0::2] == b"\0\0":
            return "utf-16-le" if head[0] else "utf-16-be"
        file.seek(0)
        try:
            for line in file:
                line.decode("utf-8")
        except UnicodeDecodeError:
            return "cp1252"
    return "utf-8-sig"


def open_text(path: Path) -> TextIO:
    check_limit(path.stat().st_size, MAX_TEXT_BYTES, "bytes of text", path)
    return path.open(encoding=_encoding(path), errors="replace")


def lines(path: Path) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if "\0" in line:
                raise InputError(f"'{path}' is neither text nor a known data format. Save a table as CSV.")
            if text := line.replace("\ufeff", "").replace("\x1a", "").replace("\xa0", " ").strip(" \r\n"):
                yield number, text


def _split(line: str, delimiter: str) -> list[str]:
    if delimiter != " ":
        cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    elif match := _PATH_THEN_REST.fullmatch(line):  # a path may hold spaces, and so may a class name
        rest = (match[2] or "").split()
        cells = [match[1], *(rest if all(number(cell) is not None for cell in rest) else [match[2]])]
    else:
        cells = line.split()
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def rows(path: Path) -> Iterator[Row]:
    """The table's rows. The delimiter is the one under which most lines look like data."""
    try:
        sample = [line for _, line in islice(lines(path), 200)]
        delimiter = max("\t;,| ", key=lambda mark: _plausibility([_split(line, mark) for line in sample]))
        for line_number, line in lines(path):
            cells = _split(line, delimiter)
            is_comment = line.startswith("#") and not any(map(is_image_name, cells[:1]))
            if cells and not is_comment and not re.fullmatch(r'"?sep=."?', line):
                yield line_number, cells
    except csv.Error as error:
        raise InputError(f"'{path}' cannot be read as a table: {error}.") from error


def _plausibility(table: list[list[str]]) -> tuple[int, int]:
    def is_data(cells: list[str]) -> bool:
        return any(map(is_image_name, cells)) or 2 * sum(number(c) is not None for c in cells) >= len(cells) > 0

    widths = Counter(len(cells) for cells in table if is_data(cells))
    return sum(count for width, count in widths.items() if width > 1), widths.total()


def number(cell: str) -> float | None:
    """A number as spreadsheets spell it, decimal comma included."""
    text = cell.replace("−", "-").removeprefix("'")
    try:
        return float(text.replace(",", ".", 1)) if "_" not in text else None
    except ValueError:
        return None


def plain_name(text: str) -> str:
    """For matching names that people typed: no case, and one spelling of accents and spaces."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", text)).strip().casefold()
