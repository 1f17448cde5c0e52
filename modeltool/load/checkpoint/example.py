"""Example inputs for a torch model: the caller's own, seeded ones, or a guess from its first layer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.core.errors import InputError, ModeltoolError, brief, some
from modeltool.core.examples import Arrays, check_inputs, seeded_inputs
from modeltool.core.spec import FREE, TensorSpec, input_name
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import call


def with_example(model: TorchModel, example: Any) -> TorchModel:
    values = list(example.values()) if isinstance(example, Mapping) else example
    values = list(values) if isinstance(values, list | tuple) else [values]
    if not all(isinstance(value, torch.Tensor | np.ndarray) for value in values):
        raise InputError("example_inputs must be a tensor, or a tuple or dict of tensors.")
    tensors = [torch.as_tensor(value).detach().cpu() for value in values]
    tensors = [tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor for tensor in tensors]
    names = list(example) if isinstance(example, Mapping) else None
    specs = tuple(
        TensorSpec(names[at] if names else input_name(at, len(tensors)), tuple(tensor.shape), str(tensor.numpy().dtype))
        for at, tensor in enumerate(tensors)
    )
    return replace(model.with_inputs(replace(model.inputs, tensors=specs)), example=tuple(tensors))


def example_arrays(model: TorchModel, batch: int | None, seed: int) -> Arrays:
    """Make inputs for a check: the user's real samples if there are any, and otherwise invented ones."""
    if model.samples:
        return check_inputs(model.inputs.tensors, model.samples, batch, seed)
    return invented_arrays(model, batch, seed)


def invented_arrays(model: TorchModel, batch: int | None, seed: int) -> Arrays:
    """Make random inputs, in the range of the samples or the example if the model has either."""
    like = list(model.samples[0].values()) if model.samples else [tensor.numpy() for tensor in model.example or ()]
    specs = model.inputs.tensors
    if model.samples:
        specs = tuple(
            replace(spec, shape=(spec.shape[0], *real.shape[1:])) for spec, real in zip(specs, like, strict=True)
        )
    return seeded_inputs(specs, batch, seed, like or None)


def run(module: nn.Module, arrays: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """Run the module without gradients, on copies of the inputs, since it may change them in place."""
    with torch.no_grad():
        return call(module, list(arrays), [torch.as_tensor(array).clone() for array in arrays.values()])


def runs_on(module: nn.Module, arrays: Mapping[str, Any]) -> bool:
    try:
        run(module, arrays)
    except Exception:  # the user's own forward may raise anything
        return False
    return True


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
        except ModeltoolError:
            raise
        except Exception as error:  # the user's own forward may raise anything
            failure = error
        else:
            return batch
    specs, config = some(model.inputs.tensors), getattr(model.module, "config", None)
    if getattr(config, "is_encoder_decoder", False) and "_embeds" in str(failure):  # it misses the decoder's tokens
        raise InputError(
            f"'{model.label}' generates text with a decoder, which one graph cannot do. Whisper can become a folder: "
            "pass --calib and -o FOLDER. For others, quantize --format pth writes an integer checkpoint."
        ) from failure
    raise InputError(f"'{model.label}' does not run on {specs}: {brief(failure)}. Check --input-shape.") from failure


def returns_each_sample_apart(model: TorchModel) -> bool:
    """Whether the model returns a list with an entry for each sample, as torchvision's detectors do."""
    pair = list(run(model.module, example_arrays(model, 2, 0)))
    if not pair or not all(name.startswith(("output_0", "output_1")) for name in pair):
        return False
    single = example_arrays(model, 1, 0)
    return runs_on(model.module, single) and 2 * len(run(model.module, single)) == len(pair)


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
        if runs_on(model.module, seeded_inputs(specs, 2, 0)):
            return model.with_inputs(replace(model.inputs, tensors=specs))
    return model


def _plausible_shapes(module: nn.Module) -> Iterator[tuple[int, ...]]:
    kinds = nn.modules.conv._ConvNd | nn.Linear | nn.modules.batchnorm._BatchNorm
    for layer in [module for module in module.modules() if isinstance(module, kinds)][:3]:
        if isinstance(layer, nn.modules.conv._ConvNd):
            rank = len(layer.kernel_size)
            for side in (32, 28, 64, 224, 256, 299, 128, 96, 16, 8)[: 10 if rank < 3 else 3]:
                yield (1, layer.in_channels, *[side] * rank)
        elif isinstance(layer, nn.Linear):
            yield (1, layer.in_features)
