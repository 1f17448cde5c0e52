"""Example inputs for a torch model: the caller's own, seeded ones, or a guess from its first layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.calling import call
from modeltool.core.errors import InputError, brief, some
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.spec import FREE, TensorSpec, input_name


def with_example(model: TorchModel, example: Any) -> TorchModel:
    values = list(example.values()) if isinstance(example, Mapping) else example
    values = list(values) if isinstance(values, list | tuple) else [values]
    if not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        raise InputError("example_inputs must be a tensor, or a tuple or dict of tensors.")
    tensors = [torch.as_tensor(value).detach().cpu() for value in values]
    tensors = [one.float() if one.dtype in (torch.float16, torch.bfloat16) else one for one in tensors]
    names = list(example) if isinstance(example, Mapping) else None
    specs = tuple(
        TensorSpec(names[at] if names else input_name(at, len(tensors)), tuple(one.shape), str(one.numpy().dtype))
        for at, one in enumerate(tensors)
    )
    return replace(model.with_inputs(replace(model.inputs, tensors=specs)), example=tuple(tensors))


def example_arrays(model: TorchModel, batch: int | None, seed: int) -> Arrays:
    like = model.example and [tensor.numpy() for tensor in model.example]
    return seeded_inputs(model.inputs.tensors, batch, seed, like or None)


def run(module: nn.Module, arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Run the module without gradients, on copies of the inputs, since it may change them in place."""
    with torch.no_grad():
        return call(module, list(arrays), [torch.as_tensor(array).clone() for array in arrays.values()])


def usable_batch(model: TorchModel, wish: int) -> int | None:
    """Return `wish` if the model runs at that batch size, or None if it runs only on the stated shapes."""
    if not model.inputs.tensors:
        raise InputError(
            f"The input shape of '{model.label}' is not known. Pass it, as in "
            "--input-shape 1x3x224x224 (in Python: input_shape= or example_inputs=)."
        )
    for batch in (wish, None):
        arrays = example_arrays(model, batch, 0)
        try:
            run(model.module, arrays)
        except Exception as error:  # the user's own forward may raise anything
            failure = error
        else:
            return batch
    specs = some(model.inputs.tensors)
    raise InputError(f"'{model.label}' does not run on {specs}: {brief(failure)}. Check --input-shape.") from failure


def first_layer_spec(module: nn.Module) -> tuple[TensorSpec, ...]:
    """Infer the input's rank and channels from the first layer, if that is a convolution."""
    first = next((m for m in module.modules() if isinstance(m, nn.modules.conv._ConvNd | nn.Linear)), None)
    if not isinstance(first, nn.modules.conv._ConvNd):
        return ()
    return (TensorSpec("input", (1, first.in_channels, *[FREE] * len(first.kernel_size))),)


def with_guessed_shape(model: TorchModel) -> TorchModel:
    """Give the model some input shape on which it runs, if one is found. It serves a trace, never an export."""
    for shape in _plausible_shapes(model.module):
        specs = (TensorSpec("input", shape),)
        try:
            run(model.module, seeded_inputs(specs, 2, 0))
        except Exception:  # a wrong guess may fail in any way
            continue
        return model.with_inputs(replace(model.inputs, tensors=specs))
    return model


def _plausible_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    kinds = nn.modules.conv._ConvNd | nn.Linear | nn.modules.batchnorm._BatchNorm
    for layer in [one for one in module.modules() if isinstance(one, kinds)][:3]:
        if isinstance(layer, nn.modules.conv._ConvNd):
            rank = len(layer.kernel_size)
            for side in (32, 28, 64, 224, 256, 299, 128, 96, 16, 8)[: 10 if rank < 3 else 3]:
                yield (1, layer.in_channels, *[side] * rank)
        elif isinstance(layer, nn.Linear):
            yield (1, layer.in_features)
