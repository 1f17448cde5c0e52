"""Parquet files, as Hugging Face's datasets library writes them."""

import functools
import json
import re
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, missing_extra
from modeltool.load.data.arrays import choose_keys, label_fields, side_by_side
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.source import (
    TRANSCRIPT_NAMES,
    LabelColumns,
    ReadRequest,
    Source,
    damaged_if,
    split_among,
    spread,
)


def read_parquet(paths: list[Path], request: ReadRequest) -> Source:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise missing_extra("Reading Parquet", "parquet") from None
    splits = [split_among([*re.split(r"[_.-]", path.name), path.parent.name]) for path in paths]
    paths = request.in_split(paths, splits, paths[0].parent)
    with damaged_if((pyarrow.ArrowException,), paths[0]):
        files = [pyarrow.parquet.ParquetFile(path) for path in paths]
    schema = files[0].schema_arrow
    keys = choose_keys(schema.names, request, paths[0])
    chosen = keys.labels
    if not chosen and takes_sound(request.spec):
        chosen = tuple(name for name in TRANSCRIPT_NAMES if name in schema.names)[:1]
    groups = [(file, group) for file in files for group in range(file.num_row_groups)]
    starts = np.cumsum([0, *(file.metadata.row_group(group).num_rows for file, group in groups)])
    lock = threading.Lock()

    @functools.lru_cache(maxsize=4)
    def column(position: int, key: str) -> Any:
        file, group = groups[position]
        return file.read_row_group(group, columns=[key]).column(0)

    def cell(at: int, key: str) -> Any:
        position = int(np.searchsorted(starts, at, "right")) - 1
        with lock, damaged_if((pyarrow.ArrowException,), paths[0]):
            value = column(position, key)[int(at - starts[position])].as_py()
        if isinstance(value, dict) and "bytes" in value:
            value = value["bytes"] or (paths[0].parent / value["path"]).read_bytes()
        if value is None or isinstance(value, str | dict):
            raise InputError(f"Row {at} of '{paths[0]}' has no image or numbers in '{key}'. Check --input-key.")
        return value if isinstance(value, bytes) else np.asarray(value)

    def is_file(key: str) -> bool:
        return pyarrow.types.is_struct(schema.field(key).type)

    def values(key: str) -> list[Any]:
        with lock, damaged_if((pyarrow.ArrowException,), paths[0]):
            return [value for at in range(len(groups)) for value in column(at, key).to_pylist()]

    def filled(key: str) -> np.ndarray:
        found = values(key)
        if None in found:
            raise InputError(f"Row {found.index(None)} of '{paths[0]}' has no '{key}'. Fill or remove it.")
        if len({np.shape(value) for value in found}) > 1:
            raise InputError(f"The rows of '{paths[0]}' differ in the length of '{key}'. Check --label-key.")
        return np.array(found)

    def read(names: Sequence[str]) -> dict[str, Any]:
        if len(names) == 1 and is_file(names[0]):
            return {"target": lambda at: cell(at, names[0])}
        fields = label_fields(side_by_side({name: filled(name) for name in names}, paths[0]))
        return fields | _declared_names(schema, names[0]) if len(names) == 1 else fields

    def glimpse(key: str) -> np.ndarray:
        kind = schema.field(key).type
        if pyarrow.types.is_nested(kind) or pyarrow.types.is_binary(kind) or pyarrow.types.is_temporal(kind):
            return np.empty(0)
        found = [value for value in values(key) if value is not None]
        return np.array([found[at] for at in spread(len(found))])

    return Source(
        int(starts[-1]),
        lambda at: {key: cell(at, key) for key in keys.inputs},
        columns=LabelColumns(keys.others, chosen, keys.are_stated, read, glimpse),
        has_sound=takes_sound(request.spec) and is_file(keys.inputs[0]),
    )


def _declared_names(schema: Any, key: str) -> dict[str, Any]:
    """The class names of a ClassLabel column, which stand in the schema's metadata."""
    try:
        return {"index_names": tuple(json.loads(schema.metadata[b"huggingface"])["info"]["features"][key]["names"])}
    except (KeyError, TypeError, ValueError):
        return {}
