"""Parquet files, as Hugging Face's datasets library writes them."""

import functools
import json
import re
import threading
from pathlib import Path
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, missing_extra
from modeltool.load.data.arrays import choose_keys, label_fields
from modeltool.load.data.audio import takes_sound
from modeltool.load.data.source import TRANSCRIPT_NAMES, ReadRequest, Source, damaged_if, split_among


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
    input_keys, label_key = choose_keys(schema.names, request, paths[0])
    if label_key is None and takes_sound(request.spec):
        label_key = next((name for name in TRANSCRIPT_NAMES if name in schema.names), None)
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

    labels: dict[str, Any] = {}
    if label_key and pyarrow.types.is_struct(schema.field(label_key).type):
        labels = {"target": lambda at: cell(at, label_key)}
    elif label_key:
        values = [value for at in range(len(groups)) for value in column(at, label_key).to_pylist()]
        if None in values:
            raise InputError(f"Row {values.index(None)} of '{paths[0]}' has no '{label_key}'. Fill or remove it.")
        labels = label_fields(np.array(values)) | _declared_names(schema, label_key)
    has_sound = takes_sound(request.spec) and pyarrow.types.is_struct(schema.field(input_keys[0]).type)
    return Source(int(starts[-1]), lambda at: {key: cell(at, key) for key in input_keys}, has_sound=has_sound, **labels)


def _declared_names(schema: Any, key: str) -> dict[str, Any]:
    """The class names of a ClassLabel column, which stand in the schema's metadata."""
    try:
        return {"index_names": tuple(json.loads(schema.metadata[b"huggingface"])["info"]["features"][key]["names"])}
    except (KeyError, TypeError, ValueError):
        return {}
