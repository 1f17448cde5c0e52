"""CSV files of numeric features, with a label column."""

import functools
from dataclasses import replace
from itertools import islice
from math import prod
from pathlib import Path

import numpy as np

from modeltool.core.errors import InputError, some
from modeltool.core.spec import FREE
from modeltool.load.data.source import ReadRequest, Source
from modeltool.load.data.tables import Row, label_column, number, parse_labels, plain_name, require_clear_numbers, rows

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
    label = label_column(header, request.label_key, path)
    columns = [at for at in range(width) if at != label and header[at : at + 1] not in ([""], ["id"], ["index"])]
    shapes = [tensor.shape[1:] for tensor in request.spec.tensors[:1] if FREE not in tensor.shape[1:]]
    if request.options.input_key:
        columns = [label_column(header, key, path) or 0 for key in request.options.input_key]
    elif label is None and shapes and prod(shapes[0]) == len(columns) - 1:
        raise InputError(f"One column of '{path}' must be the label. Name it or its number with --label-key.")
    if not columns:
        raise InputError(f"'{path}' has no columns but ids and labels. Choose the features with --input-key.")
    if max([*columns, label or 0]) >= width:
        raise InputError(f"'{path}' has only {width} columns. Check --label-key and --input-key.")
    names = tuple(header[at] for at in columns) if header else None
    if names and (known := request.spec.columns) and names != known:
        if sorted(known) == sorted(set(names)) == sorted(names):
            columns = [columns[names.index(name)] for name in known]
        elif not request.options.input_key:
            raise InputError(
                f"'{path}' has the columns {some(names, 12)}, and the model was calibrated with {some(known, 12)}. "
                "Give them the same names, or name them in that order with --input-key."
            )

    features, labels, line_numbers, are_bytes, has_commas = [], [], [], True, False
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
        line_numbers.append(line)
        labels += [] if label is None else [cells[label]]
    if has_commas:
        require_clear_numbers(((n, row[at]) for n, row in islice(table(), first, None) for at in columns), path)
    stacked = np.array(features, np.int16 if are_bytes else np.float32)  # integers may be pixels
    parsed = parse_labels([labels] if labels else [], line_numbers, path)
    return Source(
        len(stacked),
        lambda at: {"features": stacked[at]},
        lambda at: f"line {line_numbers[at]}",
        spec=replace(request.spec, columns=request.spec.columns or names),
        **parsed,
    )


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
