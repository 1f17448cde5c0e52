"""CSV files of numeric features, with a label column."""

import functools
from dataclasses import replace
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE
from modeltool.load.data.heads import is_named_after
from modeltool.load.data.source import ReadRequest, Source
from modeltool.load.data.tables import (
    Row,
    column_named,
    label_columns,
    number,
    parse_labels,
    plain_name,
    require_clear_numbers,
    rows,
    stated_labels,
    usual_labels,
)

_GAPS = ("n/a", "#n/a", "na", "null", "none", "missing", "?", "-")


def read_features(path: Path, request: ReadRequest) -> Source:
    request.require_no_split(path)
    table = functools.partial(rows, path, request.encoding)
    top = list(islice(table(), 50))
    first = next((at for at, (_, cells) in enumerate(top) if _is_numeric(cells, top[-1][1])), None)
    if first is None:
        raise InputError(f"'{path}' holds no image paths and no rows of numbers.")
    width = len(top[first][1])
    first = next((at for at in range(first) if _is_data_with_a_gap(top[at][1], top[:at], width)), first)
    header = [plain_name(cell) for cell in top[first - 1][1]] if first else []
    header = header if len(header) == width else []
    stated = stated_labels(header, request, path)
    chosen = stated or usual_labels(header)
    columns = _feature_columns(header, width, chosen, request, path)
    if max([*columns, *chosen]) >= width:
        raise InputError(f"'{path}' has only {width} columns. Check --label-key and --input-key.")
    others = [at for at in range(width) if at not in columns]
    names = tuple(header[at] for at in columns) if header else None
    if names and (known := request.spec.columns) and names != known:
        if sorted(known) == sorted(set(names)) == sorted(names):
            columns = [columns[names.index(name)] for name in known]
        elif not request.options.input_key:
            raise InputError(
                f"'{path}' has the columns {some(names, 12)}, and the model was calibrated with {some(known, 12)}. "
                "Give them the same names, or name them in that order with --input-key."
            )

    features, body, are_bytes, has_commas = [], [], True, False
    kept = sorted({*others, *chosen})
    for line, cells in islice(table(), first, None):
        if len(cells) != width:
            raise InputError(f"Line {line} of '{path}' has {len(cells)} values, and the others {width}.")
        values = _numbers([cells[at] for at in columns])
        if not np.isfinite(values).all():
            bad = columns[int(np.isfinite(values).argmin())]
            raise InputError(
                f"Line {line} of '{path}' has '{cells[bad]}' in column {bad + 1}, not a number. Mend it, or choose "
                "the columns with --input-key."
            )
        are_bytes = are_bytes and bool((values == values.round().clip(0, 255)).all())
        has_commas = has_commas or "," in "".join(cells[at] for at in columns)
        features.append(values)
        body.append((line, [cells[at] for at in kept]))
    if has_commas:
        require_clear_numbers(((n, row[at]) for n, row in islice(table(), first, None) for at in columns), path)
    stacked = np.array(features, np.int16 if are_bytes else np.float32)  # integers may be pixels

    def read(positions: list[int]) -> dict[str, Any]:
        for line, cells in body:
            if empty := [kept[at] + 1 for at in positions if not cells[at]]:
                raise InputError(f"Line {line} of '{path}' has nothing in column {empty[0]}. Fill or remove it.")
        return parse_labels([[cells[at] for _, cells in body] for at in positions], [line for line, _ in body], path)

    kept_header = [top[first - 1][1][at] if header else str(at + 1) for at in kept]
    beside = label_columns(kept_header, body, range(len(kept)), [kept.index(at) for at in chosen], bool(stated), read)
    return Source(
        len(stacked),
        lambda at: {"features": stacked[at]},
        lambda at: f"line {body[at][0]}",
        spec=replace(request.spec, columns=request.spec.columns or names),
        columns=beside,
    )


def _feature_columns(header: list[str], width: int, labels: list[int], request: ReadRequest, path: Path) -> list[int]:
    if request.options.input_key:
        return [column_named(header, key, path) for key in request.options.input_key]
    columns = [at for at in range(width) if at not in labels and header[at : at + 1] not in ([""], ["id"], ["index"])]
    shapes = [tensor.shape[1:] for tensor in (request.spec.tensors or request.spec.guessed)[:1]]
    taken = prod(shapes[0]) if shapes and FREE not in shapes[0] else None
    if header and taken != len(columns):
        outputs = request.output_names()
        labels = labels + [at for at in columns if any(is_named_after(header[at], output) for output in outputs)]
        columns = [at for at in columns if at not in labels]
    if header and request.spec.columns and set(request.spec.columns) < {header[at] for at in columns}:
        return [at for at in columns if header[at] in request.spec.columns]
    is_fixed = bool(request.spec.tensors) and taken is not None and request.options.preprocess is None
    if is_fixed and taken == len(columns) - 1 and not labels:
        raise InputError(f"One column of '{path}' must be the label. Name it or its number with --label-key.")
    if is_fixed and taken is not None and taken < len(columns) and len(request.spec.tensors[0].shape) == 2:
        raise InputError(
            f"'{path}' has {len(columns)} columns of features, and the model takes {taken}. Name each column of "
            "labels with --label-key, or the features with --input-key."
        )
    if not columns:
        raise InputError(f"'{path}' has no columns but ids and labels. Choose the features with --input-key.")
    return columns


def _is_numeric(cells: list[str], later: list[str]) -> bool:
    """Whether a row is data. It may hold text only where a later row does, as in a column of class names."""
    is_text = [number(cell) is None for cell in cells]
    fits = len(cells) == len(later) and all(number(b) is None for a, b in zip(is_text, later, strict=True) if a)
    is_pandas_header = len(cells) > 2 and cells == [str(at) for at in range(len(cells))]
    return (fits or (len(cells) > 1 and not any(is_text))) and not all(is_text) and not is_pandas_header


def _is_data_with_a_gap(cells: list[str], above: list[Row], width: int) -> bool:
    """Whether a row above the first clean one is a sample. A header's numbers, such as wavelengths, run one way."""
    numbers = [value for value in map(number, cells) if value is not None]
    has_gap = any(cell.lower() in _GAPS for cell in cells)
    if len(cells) != width:
        return False
    if any(len(row) == width for _, row in above):
        return has_gap or bool(numbers)
    steps = np.diff(numbers)
    return bool(numbers) and (has_gap or not ((steps > 0).all() or (steps < 0).all()))


def _numbers(cells: list[str]) -> np.ndarray:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        return np.array([number(cell) for cell in cells], np.float32)
