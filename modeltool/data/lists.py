"""Label lists: a table with a column of image paths."""

import unicodedata
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, nearest, some
from modeltool.data.source import (
    LABEL_NAMES,
    ReadRequest,
    Source,
    choose_split,
    image_files,
    is_image_name,
    named_labels,
    read_file,
    require_no_split,
)
from modeltool.data.text import Row, number, plain_name, rows

_IGNORED_COLUMNS = ("", "id", "index", "unnamed: 0", "split")


def read_list(path: Path, request: ReadRequest, images: Path | None = None) -> Source:
    table = list(rows(path))
    first = next((at for at, (_, cells) in enumerate(table) if any(map(is_image_name, cells))), None)
    if first is None:
        raise InputError(f"'{path}' lists no images. Each line needs a path with its suffix, then a label.")
    column = next(at for at, cell in enumerate(table[first][1]) if is_image_name(cell))
    header, body = _header(table[:first], len(table[first][1]), path), table[first:]
    body = [row for row in body if not header or [plain_name(cell) for cell in row[1]] != header]
    for line, cells in body:
        if column >= len(cells) or not is_image_name(cells[column]):
            raise InputError(f"Line {line} of '{path}' names no image: '{' '.join(cells)}'. Mend or remove it.")
    if "split" in header:
        splits = column_cells(body, header.index("split"), path)
        chosen = choose_split(splits, request, path)
        body = [row for row, split in zip(body, splits, strict=True) if split == chosen]
    else:
        require_no_split(request, path)
    paths = _locate([(line, cells[column]) for line, cells in body], path, images)
    others = [at for at in range(max(len(cells) for _, cells in body)) if at != column]
    others = [at for at in others if any(at < len(cells) and cells[at] for _, cells in body)]
    columns = [column_cells(body, at, path) for at in _label_columns(header, others, request, path)]
    if len(columns) == 1 and all(map(is_image_name, columns[0])):
        masks = _locate([(row[0], cell) for row, cell in zip(body, columns[0], strict=True)], path, images)
        return image_files(paths, target=lambda at: read_file(masks[at]))
    return image_files(paths, **parse_labels(columns, [line for line, _ in body], path))


def _header(above: list[Row], width: int, path: Path) -> list[str]:
    if not above or len(above[-1][1]) < width:
        return []
    line, cells = above[-1]
    if number(cells[-1]) is not None and len(cells) == width and number(cells[0]) is None and cells[0]:
        raise InputError(f"Line {line} of '{path}' looks like a sample, but '{cells[0]}' is no image name.")
    return [plain_name(cell) for cell in cells]


def _label_columns(header: list[str], others: list[int], request: ReadRequest, path: Path) -> list[int]:
    if request.label_key is not None or (header and len(others) > 1):
        named = label_column(header, request, path)
        if named is not None:
            return [named]
        return [at for at in others if at >= len(header) or header[at] not in _IGNORED_COLUMNS]
    return [at for at in others if header[at : at + 1] != ["split"]]


def label_column(header: list[str], request: ReadRequest, path: Path) -> int | None:
    if request.label_key is None:
        return next((header.index(name) for name in map(plain_name, LABEL_NAMES) if name in header), None)
    key = plain_name(request.label_key)
    if key in header:
        return header.index(key)
    if key.isdigit() and int(key) > 0:
        return int(key) - 1
    raise InputError(
        f"'{path}' has no column '{request.label_key}'.{nearest(key, header)} "
        f"Give a name ({some(header) or 'it has no header'}) or a column number, from 1."
    )


def column_cells(body: Sequence[Row], column: int, path: Path) -> list[str]:
    for line, cells in body:
        if column >= len(cells) or not cells[column]:
            raise InputError(f"Line {line} of '{path}' has nothing in column {column + 1}. Fill or remove it.")
    return [cells[column] for _, cells in body]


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
    values = values[:, 0] if len(columns) == 1 else values
    return {"labels": values.astype(np.int64) if (values == values.round()).all() else values}


def _locate(names: list[tuple[int, str]], listing: Path, images: Path | None) -> list[Path]:
    beside = listing.parent
    bases = [images] if images else []
    bases += [beside, *(beside / name for name in ("images", "data", listing.stem)), Path()]

    def find(base: Path, name: str) -> Path | None:
        name = name.replace("\\", "/")
        spellings = (base / unicodedata.normalize(form, name) for form in ("NFC", "NFD"))
        return base / name if (base / name).is_file() else next(filter(Path.is_file, spellings), None)

    base = max(bases, key=lambda base: sum(find(base, name) is not None for _, name in names[:20]))
    found = [find(base, name) for _, name in names]
    if missing := [f"'{name}' (line {line})" for (line, name), p in zip(names, found, strict=True) if p is None]:
        raise InputError(f"'{listing}' names missing files: {some(missing, 3)}. Paths start at the list's folder.")
    return [path for path in found if path]
