"""Named arrays as a data set: which split, which are inputs, and which holds the labels."""

import functools
import mmap
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.messages import warn
from modeltool.core.spec import TensorSpec
from modeltool.load.data.heads import is_named_after
from modeltool.load.data.source import (
    GLIMPSED,
    LABEL_NAMES,
    LabelColumns,
    ReadRequest,
    Source,
    named_labels,
    split_among,
    spread,
)

INPUT_NAMES = ("x", "image", "images", "img", "imgs", "data", "input", "inputs", "features", "pixel_values",
               "audio")  # fmt: skip
_HELD_LABEL_ELEMENTS = 2**24
_ORDERS_OF_FOUR = {  # with the positions of the training inputs and labels, and of the test ones
    ("x_train", "y_train", "x_test", "y_test"): (0, 1, 2, 3),
    ("x_train", "x_test", "y_train", "y_test"): (0, 2, 1, 3),
}


@dataclass(frozen=True)
class Unopened:
    """An array in an archive, which is opened only if it is chosen."""

    shape: tuple[int, ...]
    dtype: np.dtype
    open: Callable[[], np.ndarray]


@dataclass(frozen=True)
class Keys:
    """What the named parts of a sample are."""

    inputs: list[str]
    others: tuple[str, ...]
    labels: tuple[str, ...]  # among the others
    are_stated: bool  # the labels, by --label-key


def from_arrays(arrays: Mapping[str, Any], request: ReadRequest, source: object) -> Source:
    wanted, shares_input = request.options.input_key, any(tensor.batch_axis is None for tensor in request.spec.tensors)
    arrays = {name: array for name, array in arrays.items() if array.shape or shares_input}
    if not (wanted and all(key in arrays for key in wanted)):
        arrays = _one_split(_name_positional(arrays, request, source), request, source)
    elif not request.options.label_key and (twin := _twin(wanted[0])) in arrays.keys() - wanted:
        arrays = arrays | {"y": arrays[twin]}
    keys = choose_keys(list(arrays), request, source)
    # One of several inputs may be a state with nothing in it yet, as a decoder's past is.
    may_be_empty = any(0 not in arrays[key].shape for key in keys.inputs)
    inputs = {key: _opened(arrays[key], f"'{key}' in '{source}'", "biuf", may_be_empty) for key in keys.inputs}
    inputs = _samples_first(inputs, request.spec.tensors)
    size = _common_length(inputs, source)

    @functools.cache
    def column(key: str) -> np.ndarray:
        array = _opened(arrays[key], f"'{key}' in '{source}'", "biufUS", may_be_empty=False)
        _common_length(inputs | {key: array}, source)
        return array

    def glimpse(key: str) -> np.ndarray:
        return column(key)[spread(size, GLIMPSED if column(key).ndim < 3 else 4)]

    def read(names: Sequence[str]) -> dict[str, Any]:
        return label_fields(side_by_side({name: column(name) for name in names}, source))

    def has_a_value_each(array: Any) -> bool:
        return array.shape[:1] == (size,) and 0 not in array.shape and array.dtype.kind in "biufUS"

    names = tuple(key for key in keys.others if key in keys.labels or has_a_value_each(arrays[key]))
    columns = LabelColumns(names, keys.labels, keys.are_stated, read, glimpse)
    return Source(size, lambda at: {key: _row(inputs[key], at) for key in keys.inputs}, columns=columns)


def _opened(array: Any, place: str, kinds: str, may_be_empty: bool) -> np.ndarray:
    if array.dtype.kind not in kinds:
        raise InputError(f"{place} holds {array.dtype}, not numbers. Save a numeric array.")
    if 0 in array.shape[1:] and not may_be_empty:
        raise InputError(f"{place} has the shape {array.shape}, so its samples are empty.")
    return array.open() if isinstance(array, Unopened) else array


def _common_length(arrays: Mapping[str, np.ndarray], source: object) -> int:
    first = next(iter(arrays.values()))
    if len({array.shape[:1] for array in arrays.values()}) > 1 or not first.ndim:
        lengths = some(f"{key} has {len(np.atleast_1d(array))}" for key, array in arrays.items())
        raise InputError(f"The arrays in '{source}' differ in length: {lengths}. Check --input-key and --label-key.")
    return len(first)


def side_by_side(columns: Mapping[str, Any], source: object) -> Any:
    """The labels of one output: a column as it is, or several as a row of numbers for each sample."""
    if len(columns) == 1:
        return next(iter(columns.values()))
    arrays = [np.asarray(column) for column in columns.values()]
    if any(array.dtype.kind not in "biuf" or array.ndim > 2 for array in arrays):
        raise InputError(
            f"{some(columns)} of '{source}' are all for one output, so they must hold numbers. Check --label-key."
        )
    return np.column_stack(arrays)


def _samples_first(arrays: dict[str, np.ndarray], tensors: Sequence[TensorSpec]) -> dict[str, np.ndarray]:
    """Give each input one row a sample. It may come in the model's own layout, or once for all samples."""
    if len(arrays) != len(tensors):
        return arrays
    keys = [tensor.name for tensor in tensors] if all(tensor.name in arrays for tensor in tensors) else list(arrays)
    axes = [tensor.batch_axis for tensor in tensors]
    count = next((len(arrays[key]) for key, axis in zip(keys, axes, strict=True) if axis == 0 and arrays[key].ndim), 0)
    laid_out = {}
    for key, tensor, axis in zip(keys, tensors, axes, strict=True):
        array = arrays[key]
        if axis is None and array.ndim == len(tensor.shape):
            array = np.broadcast_to(array, (count, *array.shape))
        elif axis is None and array.size == 1:
            array = np.broadcast_to(array, (count, *tensor.shape))
        elif axis and array.ndim == len(tensor.shape) and array.shape[:1] == tensor.shape[:1]:
            array = np.moveaxis(array, axis, 0) if array.shape[axis] == count else array
        laid_out[key] = array
    return laid_out


def _row(array: np.ndarray, at: int) -> np.ndarray:
    """Copy a row out. The pages of a mapped file are then let go, or memory would grow with the data."""
    row = np.array(array[at])
    if isinstance(array, np.memmap) and array.mode == "r" and array.flags.c_contiguous and os.name == "posix":
        array._mmap.madvise(mmap.MADV_DONTNEED)  # type: ignore[attr-defined]
    return row


def _twin(key: str) -> str:
    return re.sub(r"(?<![a-z])(x|X|images)(?![a-z])", lambda m: "labels" if len(m[0]) > 1 else "y", key)


def label_fields(array: Any) -> dict[str, Any]:
    if array.ndim > 2 or (array.ndim == 2 and prod(array.shape) > _HELD_LABEL_ELEMENTS):
        return {"target": lambda at: _row(array, at)}
    labels = np.array(array)
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    return named_labels(labels.astype(str).tolist()) if labels.dtype.kind in "US" else {"labels": labels}


def choose_keys(names: list[str], request: ReadRequest, source: object, stated: tuple[str, ...] | None = None) -> Keys:
    """`stated` are those of the --label-key that are among these names, where others may be elsewhere."""
    stated = request.label_keys(names.__contains__) if stated is None else stated
    for key in (*request.options.input_key, *stated):
        if key not in names:
            raise InputError(f"'{source}' has no '{key}'.{nearest(key, names)} It has: {some(names, 12)}.")
    lowered = {name.lower(): name for name in names}
    inputs = list(request.options.input_key)
    needed = [name for name in request.model_inputs if name in names or name != "token_type_ids"]
    if not inputs and all(name in names for name in needed):
        inputs = needed
    usual = [lowered[name] for name in LABEL_NAMES if name in lowered and lowered[name] not in inputs]
    labels = stated or tuple(usual[:1])
    rest = [name for name in names if name not in labels]
    inputs = inputs or _inputs_among(rest, request)
    if not inputs:
        outputs = request.output_names()
        inputs = _inputs_among([name for name in rest if not any(is_named_after(name, o) for o in outputs)], request)
    if not inputs:
        raise InputError(
            f"Cannot tell the inputs in '{source}' among {some(names, 12) or 'no arrays'}. "
            "Name them with --input-key, and the labels with --label-key."
        )
    others = tuple(name for name in names if name in labels or name not in inputs)
    return Keys(inputs, others, labels, bool(stated))


def _inputs_among(names: list[str], request: ReadRequest) -> list[str]:
    if len(names) == max(1, len(request.model_inputs)):
        return names
    if len(request.model_inputs) > 1:
        return []
    lowered = {name.lower(): name for name in names}
    return [lowered[name] for name in INPUT_NAMES if name in lowered][:1]


def _name_positional(arrays: dict[str, Any], request: ReadRequest, source: object) -> dict[str, Any]:
    """Name the arrays that np.savez(file, a, b, ...) or a tuple leaves unnamed."""
    if set(request.options.label_key) & arrays.keys() or list(arrays) != [f"arr_{at}" for at in range(len(arrays))]:
        return arrays
    listed = list(arrays.values())
    if len(listed) == len(request.model_inputs) > 1:
        return dict(zip(request.model_inputs, listed, strict=True))
    if len(listed) == len(request.model_inputs) + 1 > 2:
        return dict(zip([*request.model_inputs, "y"], listed, strict=True))
    if len(listed) == 2:
        return {"x": listed[0], "y": listed[1]}
    if len(listed) != 4:
        return arrays
    # Keras orders them x, y, x, y and scikit-learn x, x, y, y. Both put the training set first.
    lengths, shapes = [array.shape[:1] for array in listed], [array.shape[1:] for array in listed]
    fitting = [
        names
        for names, (x, y, other_x, other_y) in _ORDERS_OF_FOUR.items()
        if (lengths[x], lengths[other_x], shapes[x], shapes[y])
        == (lengths[y], lengths[other_y], shapes[other_x], shapes[other_y])
    ]
    if len(fitting) != 1:
        raise InputError(
            f"'{source}' has four unnamed arrays, and their shapes do not show which to score. Save them with names, "
            "as x_test and y_test, or choose two with --input-key arr_2 --label-key arr_3."
        )
    if request.split is None:
        warn(f"'{source}' has four unnamed arrays; by their shapes they are {', '.join(fitting[0])}.")
    return dict(zip(fitting[0], listed, strict=True))


def _one_split(arrays: dict[str, Any], request: ReadRequest, source: object) -> dict[str, Any]:
    by_split: dict[str, dict[str, Any]] = {}
    for name, array in arrays.items():
        words = re.split(r"[_./-]", name)
        if split := split_among(words):
            by_split.setdefault(split, {})["_".join(w for w in words if w != split) or "x"] = array
    if not by_split:
        request.require_no_split(source)
        return arrays
    named = {key: array for key, array in arrays.items() if key in request.options.label_key}
    return by_split[request.choose_split(by_split, source)] | named


def as_arrays(value: Any) -> dict[str, Any] | None:
    """Turn a tensor or array, or a tuple or dict of them, into arrays by name."""
    if hasattr(value, "shape"):
        return {"x": to_numpy(value)}
    if isinstance(value, Mapping):
        return {str(key): to_numpy(item) for key, item in value.items() if hasattr(item, "shape")}
    if isinstance(value, tuple) and value and all(hasattr(item, "shape") for item in value):
        return {f"arr_{at}": to_numpy(item) for at, item in enumerate(value)}
    return None


def to_numpy(value: Any) -> np.ndarray:
    if hasattr(value, "detach"):
        value = value.detach().cpu()
        value = value.float() if str(value.dtype) == "torch.bfloat16" else value
        return value.numpy()
    return np.asarray(value)
