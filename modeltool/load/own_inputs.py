"""A checkpoint's inputs and classes, as its own entries state them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from modeltool.core.examples import seeded_inputs
from modeltool.core.provenance import Source
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.load.checkpoint.example import first_layer_spec, runs_on
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.data.settings import image_shape
from modeltool.load.stated_inputs import with_stated_classes, with_stated_colours, with_stated_size
from modeltool.options.settings import Settings


def own_inputs(checkpoint: Checkpoint, module: nn.Module | None, settings: Settings) -> InputSpec:
    """The manifest's inputs, in which what the checkpoint states replaces the defaults of its architecture."""
    inputs, stated = checkpoint.manifest.inputs, checkpoint.notes.stated
    if not stated.entries:
        return inputs
    widths = {shape[0] for shape in checkpoint.shapes.values() if shape}
    inputs = with_stated_classes(inputs, stated, settings, widths)
    tensor = next(iter(inputs.tensors or _first_layer(checkpoint, module)), None)
    if tensor is None or (shape := image_shape(tensor)) is None:
        return inputs

    def takes(sized: TensorSpec) -> bool:
        """Where nothing else says that the model takes one picture, the entry may be about something else."""
        if inputs.tensors or module is None or any(parameter.is_meta for parameter in module.parameters()):
            return True
        return runs_on(module, seeded_inputs([sized], None, 0))

    def is_inside(mean: tuple[float, ...]) -> bool:
        return any(mean[0] and _equals(held, mean) for held in _constants(checkpoint, module))

    sized = with_stated_size(inputs, stated, settings, tensor, takes)
    found = with_stated_colours(sized, stated, settings, shape[0], is_inside)
    if module is None and found.preprocess and found.preprocess != sized.preprocess:
        # Without the code, nothing shows that the model does not normalise by itself. Data can still refute this.
        return replace(found, preprocess=replace(found.preprocess, source=Source.ASSUMED))
    return found


def _first_layer(checkpoint: Checkpoint, module: nn.Module | None) -> tuple[TensorSpec, ...]:
    if module is not None:
        return first_layer_spec(module)
    first = next((shape for shape in checkpoint.shapes.values() if len(shape) > 1 and shape[0] > 1), ())
    return (TensorSpec("input", (1, first[1], FREE, FREE)),) if len(first) == 4 else ()


def _constants(checkpoint: Checkpoint, module: nn.Module | None) -> Iterator[object]:
    """What the model holds under a name for a mean. A BN layer's running mean is learnt, and so is none."""
    named: Iterable[tuple[str, object]] = checkpoint.tensors.items()
    if module is not None:
        attributes = (pair for part in module.modules() for pair in vars(part).items())
        named = (*named, *module.named_buffers(), *attributes)
    return (value for name, value in named if "mean" in name.lower() and not name.endswith("running_mean"))


def _equals(held: object, mean: tuple[float, ...]) -> bool:
    if isinstance(held, Packed) or not isinstance(held, torch.Tensor | list | tuple | float):
        return False
    if isinstance(held, torch.Tensor):
        held = [] if held.is_meta or held.numel() > 4 else held.flatten().tolist()
    values = [value for value in np.ravel(np.array(held, object)) if isinstance(value, int | float)]
    return len(values) > 0 and len(mean) in (1, len(values)) and bool(np.allclose(values, mean, atol=1e-3))
