"""Fixing the sizes that a model leaves free, for a file that takes one shape only."""

from collections.abc import Mapping
from dataclasses import replace

from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.spec import FREE, InputSpec
from modeltool.options.groups import DataOptions

_USUAL_TOKENS = 128


def with_sizes_of(inputs: InputSpec, sample_shapes: Mapping[str, tuple[int, ...]]) -> InputSpec:
    """The inputs, where those that are named take these shapes beside their batch axis."""
    tensors = list(inputs.tensors)
    for at, spec in enumerate(tensors):
        if len(sizes := sample_shapes.get(spec.name, ())) == len(spec.shape) - 1 and FREE in spec.sample_shape:
            axis = spec.batch_axis or 0
            tensors[at] = replace(spec, shape=(*sizes[:axis], spec.shape[axis], *sizes[axis:]))
    return replace(inputs, tensors=tuple(tensors))


def with_fixed_length(model: Model, options: DataOptions) -> Model:
    """A text model whose texts are cut and padded to one length. This comes before the data is opened."""
    inputs = model.inputs
    free = [spec.name for spec in inputs.tensors if spec.sample_shape == (FREE,)]
    if not (free and inputs.takes_tokens and inputs.has_processor):
        return model
    length = options.max_tokens or min(_USUAL_TOKENS, inputs.max_tokens or _USUAL_TOKENS)
    if not options.max_tokens:
        warn(f"A LiteRT file has fixed shapes, so texts are cut or padded to {length} tokens. See --max-tokens.")
    return model.with_inputs(with_sizes_of(inputs, dict.fromkeys(free, (length,))))


def with_fixed_shapes(model: Model) -> Model:
    """The model with the shapes of its samples, where these all have the same."""
    seen = [{name: array.shape[1:] for name, array in batch.items()} for batch in model.samples]
    if not seen or any(shapes != seen[0] for shapes in seen):
        return model
    names = (spec.name for spec in model.inputs.tensors)
    return model.with_inputs(with_sizes_of(model.inputs, dict(zip(names, seen[0].values(), strict=False))))
