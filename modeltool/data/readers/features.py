"""CSV files of numeric features, with a label column."""

from itertools import chain, islice
from math import prod
from pathlib import Path

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.spec import FREE
from modeltool.data.source import ReadRequest, Source
from modeltool.data.tables import label_column, number, parse_labels, plain_name, rows


def read_features(path: Path, request: ReadRequest) -> Source:
    request.require_no_split(path)
    table = rows(path)
    top = list(islice(table, 50))
    first = next((at for at, (_, cells) in enumerate(top) if _is_numeric(cells, top[-1][1])), None)
    if first is None:
        raise InputError(f"'{path}' holds no image paths and no rows of numbers.")
    width = len(top[first][1])
    header = [plain_name(cell) for cell in top[first - 1][1]] if first else []
    header = header if len(header) == width else []
    label = label_column(header, request.label_key, path)
    columns = [at for at in range(width) if at != label and header[at : at + 1] not in ([""], ["id"], ["index"])]
    shapes = [one.shape[1:] for one in request.spec.tensors[:1] if FREE not in one.shape[1:]]
    if request.options.input_key:
        columns = [label_column(header, key, path) or 0 for key in request.options.input_key]
    elif label is None and shapes and prod(shapes[0]) == len(columns) - 1:
        raise InputError(f"One column of '{path}' must be the label. Name it or its number with --label-key.")
    if max([*columns, label or 0]) >= width:
        raise InputError(f"'{path}' has only {width} columns. Check --label-key and --input-key.")

    features, labels, line_numbers, are_bytes = [], [], [], True
    for line, cells in chain(top[first:], table):
        if len(cells) != width:
            raise InputError(f"Line {line} of '{path}' has {len(cells)} values, and the others {width}.")
        values = _numbers([cells[at] for at in columns])
        if not np.isfinite(values).all():
            bad = columns[int(np.isfinite(values).argmin())]
            raise InputError(f"Line {line} of '{path}' has '{cells[bad]}' in column {bad + 1}, not a number.")
        are_bytes = are_bytes and bool((values == values.round().clip(0, 255)).all())
        features.append(values)
        line_numbers.append(line)
        labels += [] if label is None else [cells[label]]
    stacked = np.array(features, np.int16 if are_bytes else np.float32)  # integers may be pixels
    parsed = parse_labels([labels] if labels else [], line_numbers, path)
    return Source(
        len(stacked),
        lambda at: {"features": stacked[at]},
        lambda at: f"line {line_numbers[at]}",
        **parsed,
    )


def _is_numeric(cells: list[str], later: list[str]) -> bool:
    """Whether a row is data. It may hold text only where a later row does, as in a column of class names."""
    is_text = [number(cell) is None for cell in cells]
    fits = len(cells) == len(later) and all(number(b) is None for a, b in zip(is_text, later, strict=True) if a)
    is_pandas_header = len(cells) > 2 and cells == [str(at) for at in range(len(cells))]
    return (fits or (len(cells) > 1 and not any(is_text))) and not all(is_text) and not is_pandas_header


def _numbers(cells: list[str]) -> np.ndarray:
    try:
        return np.array(cells, np.float32)
    except ValueError:
        return np.array([number(cell) for cell in cells], np.float32)
