"""Inputs for checking a model: the user's own samples, or seeded ones where there are none."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import TypeVar

import numpy as np

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.limits import MAX_EXAMPLE_ELEMENTS, check_limit
from modeltool.core.spec import FREE, TensorSpec

Arrays = dict[str, np.ndarray]
Output = TypeVar("Output")
_SOUND_LENGTHS = {"input_values": 16_000, "input_features": 128}  # enough for the strides of a speech model


def stated_batch(spec: TensorSpec) -> int:
    return max(1, spec.shape[spec.batch_axis]) if spec.shape and spec.batch_axis is not None else 1


def concrete_shape(spec: TensorSpec, batch: int | None = None) -> tuple[int, ...]:
    """Choose a shape for the input, with its samples first."""
    usual = 16 if len(spec.shape) != 4 else 0 if spec.name.startswith("past") else 224  # a decoder's first step
    usual = _SOUND_LENGTHS.get(spec.name, usual)
    shape = [usual if size == FREE else size for size in spec.sample_shape]
    if spec.shape and spec.batch_axis is not None:
        shape.insert(0, batch or stated_batch(spec))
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
            if model is not None and not np.isfinite(model).all():  # an additive mask
                values = model
            elif model is not None and model.std() > 0:
                values = np.clip(model.mean() + model.std() * values, model.min(), model.max())
        elif model is not None:
            values = model
        elif dtype.kind == "b" or "mask" in spec.name:
            values = np.full(shape, "use_cache" not in spec.name)
        else:  # 0 and 1 are valid in any embedding table; token ids get a few more values
            top = 256 if dtype == np.uint8 else 8 if spec.name == "input_ids" else 2
            values = random.integers(0, top, shape)
        arrays[spec.name] = np.asarray(values, dtype)
    return arrays


def check_inputs(specs: Sequence[TensorSpec], samples: Sequence[Arrays], batch: int | None, seed: int) -> Arrays:
    """Take `batch` of the real samples, others for each seed, or make seeded inputs if there are none."""
    if not samples:
        return seeded_inputs(specs, batch, seed)
    arrays, size = samples[seed % len(samples)], batch or stated_batch(specs[0])
    count = len(next(iter(arrays.values())))
    rows = np.sort((2 * seed + np.arange(size)) % count)  # in their own order, which packed sequences may need
    return {name: array[rows] for name, array in arrays.items()}


def chosen_outputs(outputs: Mapping[str, Output], names: Sequence[str]) -> dict[str, Output]:
    """Keep the outputs that --outputs names, in its order. Without names, keep all."""
    for name in (name for name in names if name not in outputs):
        raise InputError(f"The model has no output '{name}'.{nearest(name, outputs)} It has: {some(outputs, 12)}.")
    return {name: outputs[name] for name in names or outputs}
