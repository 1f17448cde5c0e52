"""Text files and tables as people and spreadsheets save them."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.files import read_text
from modeltool.load.data.source import (
    LABEL_NAMES,
    SAMPLE_SUFFIXES,
    LabelColumns,
    ReadRequest,
    damaged_if,
    is_sample_name,
    named_labels,
    spread,
)

Row = tuple[int, list[str]]  # the line number and the cells

_SUFFIX = "|".join(map(re.escape, SAMPLE_SUFFIXES))
_QUOTED_CELL = re.compile(r'(?<![^\t\n])"(?:[^"]|"")*+"(?![^\t\n])')
_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2}([.,])\d{3}")
_PATH_THEN_REST = re.compile(rf"[\"']?(.*?(?:{_SUFFIX}))[\"']?(?:\s+(.*))?", re.IGNORECASE)


def lines(path: Path, encoding: str | None) -> Iterator[tuple[int, str]]:
    """Each line that is not blank, with its number."""
    for number, line in enumerate(read_text(path, encoding=encoding).replace("\xa0", " ").split("\n"), 1):
        if text := line.strip(" "):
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


def rows(path: Path, encoding: str | None) -> Iterator[Row]:
    """The rows of a table of paths and numbers: one a line, trimmed, and without comments."""
    numbered = list(lines(path, encoding))
    with damaged_if((csv.Error,), path):
        delimiter = _delimiter([line for _, line in numbered[:200]], "\t;,| ")
        widths = (len(_split(line, delimiter)) for _, line in reversed(numbered) if not line.startswith("#"))
        width = next(filter(None, widths), None)
        for position, (line_number, line) in enumerate(numbered):
            cells = _split(line, delimiter)
            if line.startswith("#") and position == 0 and len(cells) == width and delimiter != " ":
                cells[0] = re.sub(r"^#(\s+|$)", "", cells[0])  # numpy's header, or a column of row numbers
            elif line.startswith("#") and _is_comment(line, cells, width):
                continue
            if cells and not re.fullmatch(r'"?sep=."?', line):
                yield line_number, cells


def _is_comment(line: str, cells: list[str], width: int | None) -> bool:
    """Whether a line that starts with # is no row. A doubtful one counts as a row, so it is used or refused."""
    signs = (len(cells) == width, any(number(cell) is not None for cell in cells), line[1:2] not in " #")
    return sum(signs) < 2 and not any(map(is_sample_name, cells))


def verbatim_rows(path: Path, columns: Sequence[str], encoding: str | None = None) -> tuple[list[Row], str]:
    """The rows and delimiter of a table of free text, whose header names one of `columns`. A cell may span lines."""
    text = read_text(path, encoding=encoding)
    with damaged_if((csv.Error,), path):
        marks = "\t,;" if path.suffix.lower() == ".tsv" else ",\t;"
        delimiter = _delimiter(text.lstrip().split("\n", 5)[:5], marks, columns)
        is_literal = delimiter == "\t" and not _is_quoted_tsv(text)
        quoting: Any = csv.QUOTE_NONE if is_literal else csv.QUOTE_MINIMAL
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, strict=True)
        found: list[Row] = []
        try:
            found.extend((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
        except csv.Error as error:
            line = found[-1][0] + 1 if found else 1
            raise InputError(f"The row from line {line} of '{path}' has a stray quote ({error}). Mend it.") from error
        return found, delimiter


def _is_quoted_tsv(text: str) -> bool:
    """Whether a TSV's quotes enclose cells, as pandas and spreadsheets write them, and are not part of the text.

    Then every quote belongs to a well-formed cell. One that spans both a tab and a line end is two stray quotes.
    """
    cells = _QUOTED_CELL.findall(text)
    spans_rows = any("\t" in cell and "\n" in cell for cell in cells)
    return not spans_rows and sum(cell.count('"') for cell in cells) == text.count('"')


def _delimiter(sample: list[str], marks: str, columns: Sequence[str] = ()) -> str:
    """The mark that sets one of `columns` apart in a header, or else the one under which most lines look like data."""

    def is_data(cells: list[str]) -> bool:
        return any(map(is_sample_name, cells)) or 2 * sum(number(c) is not None for c in cells) >= len(cells) > 0

    def plausibility(mark: str) -> tuple[int, ...]:
        table = [_split(line, mark) for line in sample]
        if columns:  # texts hold every mark, so only the header counts
            headers = ((-at, len(row)) for at, row in enumerate(table) if set(columns) & set(map(plain_name, row)))
            return next(headers, (-len(table),))
        widths = Counter(len(cells) for cells in table if is_data(cells))
        return sum(count for width, count in widths.items() if width > 1), widths.total()

    return max(marks, key=plausibility)


def number(cell: str) -> float | None:
    """Parse a number as spreadsheets spell it, decimal comma included."""
    text = cell.replace("−", "-").removeprefix("'")
    try:
        return float(text.replace(",", ".", 1)) if "_" not in text else None
    except ValueError:
        return None


def require_clear_numbers(cells: Iterable[tuple[int, str]], path: Path) -> None:
    """Refuse 1,234 unless another cell shows that commas are decimal, and 1.234 if one does."""
    doubtful: dict[str, tuple[int, str]] = {}
    has_decimal_commas = False
    for line, cell in cells:
        if match := _THOUSANDS.fullmatch(cell):
            doubtful.setdefault(match[1], (line, cell))
        else:
            has_decimal_commas = has_decimal_commas or "," in cell
    if found := doubtful.get("." if has_decimal_commas else ","):
        raise InputError(
            f"Line {found[0]} of '{path}' has '{found[1]}', which may be a fraction or thousands. "
            "Save the table with decimal points and no thousands separators."
        )


def plain_name(text: str) -> str:
    """Normalise a typed name for matching: no case, and one spelling of accents and spaces."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFC", text)).strip().casefold()


def column_named(header: list[str], wanted: str, path: Path) -> int:
    """The position of the column with this name or number."""
    key = plain_name(wanted)
    if key in header:
        return header.index(key)
    if key.isdecimal() and int(key) > 0:
        return int(key) - 1
    raise InputError(
        f"'{path}' has no column '{wanted}'.{nearest(key, header)} "
        f"Give a name ({some(header) or 'it has no header'}) or a column number, from 1."
    )


def stated_labels(header: list[str], request: ReadRequest, path: Path) -> list[int]:
    """The positions of the columns that --label-key names."""
    keys = request.label_keys(lambda key: key.isdecimal() or plain_name(key) in header)
    return [column_named(header, key, path) for key in keys]


def usual_labels(header: list[str], names: Iterable[str] = LABEL_NAMES) -> list[int]:
    """The position of the column with the most usual of these names, if there is one."""
    return [header.index(name) for name in map(plain_name, names) if name in header][:1]


def column_cells(body: Sequence[Row], column: int, path: Path) -> list[str]:
    for line, cells in body:
        if column >= len(cells) or not cells[column].strip():
            raise InputError(f"Line {line} of '{path}' has nothing in column {column + 1}. Fill or remove it.")
    return [cells[column].strip() for _, cells in body]


def label_columns(
    header: list[str],
    body: Sequence[Row],
    others: Sequence[int],
    chosen: Sequence[int],
    are_stated: bool,
    read: Callable[[list[int]], dict[str, Any]],
) -> LabelColumns:
    """The columns of a table that are no inputs, by the `header` as it was typed, or else by their numbers."""

    def name(at: int) -> str:
        is_named = at < len(header) and header.index(header[at]) == at
        return header[at].strip() if is_named else str(at + 1)

    positions = {name(at): at for at in (*others, *chosen)}

    def glimpse(column: str) -> np.ndarray:
        at, some_rows = positions[column], (body[row][1] for row in spread(len(body)))
        texts = [cells[at].strip() for cells in some_rows if at < len(cells) and cells[at].strip()]
        values = np.array([number(text) for text in texts], np.float64)
        is_number = np.isfinite(values)
        return values[is_number] if 2 * is_number.sum() > len(texts) else np.array(texts, object)

    return LabelColumns(
        tuple(positions),
        tuple(map(name, chosen)),
        are_stated,
        lambda columns: read([positions[column] for column in columns]),
        glimpse,
    )


def labels_in(body: Sequence[Row], columns: Sequence[int], path: Path) -> dict[str, Any]:
    return parse_labels([column_cells(body, at, path) for at in columns], [line for line, _ in body], path)


def parse_labels(columns: list[list[str]], line_numbers: Sequence[int], path: Path) -> dict[str, Any]:
    if not columns:
        return {}
    truth = {"true": 1.0, "false": 0.0}
    parsed = [[truth.get(cell.lower(), number(cell)) for cell in cells] for cells in columns]
    values = np.array(parsed, np.float64).T  # None becomes NaN
    unreadable = ~np.isfinite(values)
    if len(columns) == 1 and unreadable.mean() > 0.5:
        return named_labels(columns[0])
    if unreadable.any():
        row, column = np.argwhere(unreadable)[0]
        fix = "Mend it." if len(columns) == 1 else "Mend it, or name the label column with --label-key."
        raise InputError(f"Line {line_numbers[row]} of '{path}' has '{columns[column][row]}' for a number. {fix}")
    require_clear_numbers((pair for cells in columns for pair in zip(line_numbers, cells, strict=True)), path)
    values = values[:, 0] if len(columns) == 1 else values
    return {"labels": values.astype(np.int64) if (values == values.round()).all() else values}
