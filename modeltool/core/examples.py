"""Seeded inputs, for running a model where there is no data."""

from collections.abc import Sequence
from math import prod

import numpy as np

from modeltool.core.limits import MAX_EXAMPLE_ELEMENTS, check_limit
from modeltool.core.spec import FREE, TensorSpec

Arrays = dict[str, np.ndarray]


def concrete_shape(spec: TensorSpec, batch: int | None = None) -> tuple[int, ...]:
    usual = 224 if len(spec.shape) == 4 else 16
    shape = [size if size != FREE else usual if axis else 1 for axis, size in enumerate(spec.shape)]
    if batch is not None and shape:
        shape[0] = batch
    check_limit(prod(shape), MAX_EXAMPLE_ELEMENTS, "elements in one input", spec)
    return tuple(shape)


def seeded_inputs(
    specs: Sequence[TensorSpec], batch: int | None, seed: int, like: Sequence[np.ndarray] | None = None
) -> Arrays:
    """Make random inputs; `batch=None` keeps the stated shapes. Floats take the scale of `like`, others its values."""
    random = np.random.default_rng(seed)
    arrays = {}
    for position, spec in enumerate(specs):
        shape, dtype = concrete_shape(spec, batch), np.dtype(spec.dtype)
        model = None if like is None else np.resize(like[position], shape)
        if dtype.kind == "f":
            values: np.ndarray = np.asarray(random.standard_normal(shape, np.float32))
            if model is not None and model.std() > 0:
                values = np.clip(model.mean() + model.std() * values, model.min(), model.max())
        elif model is not None:
            values = model
        elif dtype.kind == "b" or "mask" in spec.name:
            values = np.ones(shape)
        else:  # 0 and 1 are valid in any embedding table; token ids get a few more values
            top = 256 if dtype == np.uint8 else 8 if spec.name == "input_ids" else 2
            values = random.integers(0, top, shape)
        arrays[spec.name] = np.asarray(values, dtype)
    return arrays
