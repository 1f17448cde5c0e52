"""Letting the user's data say what a model takes: its input shapes, and real inputs for every check."""

from dataclasses import replace

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.messages import warn
from modeltool.core.provenance import Fact, Source
from modeltool.core.spec import FREE, Preprocess, TensorSpec, shape_text
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import runs_on
from modeltool.load.data.dataset import Data
from modeltool.load.data.settings import image_shape

_SAMPLES = 8
_STRIDE = 32  # five halvings, as in most encoders


def few_samples(data: Data) -> tuple[Arrays, ...]:
    """Read a few samples from across the data, as one batch for each run of equal shapes."""
    few = replace(data.at_most(_SAMPLES), skipped=set()).in_batches_of(_SAMPLES)
    return tuple(batch.inputs for batch in few.batches())


def usable(samples: tuple[Arrays, ...]) -> tuple[Arrays, ...]:
    """Leave out batches with NaN or +∞. Whatever reads all of the data will name them."""
    return tuple(batch for batch in samples if all(np.all(array < np.inf) for array in batch.values()))


def shaped_like(model: TorchModel, samples: tuple[Arrays, ...]) -> TorchModel:
    """Take the model's input shapes from the samples. A size is free if it was so before, or if it varies."""
    known = {spec.name: spec.shape for spec in model.inputs.tensors}
    tensors = []
    for name, array in samples[0].items():
        stated = known.get(name, ()) if len(known.get(name, ())) == array.ndim else (1, *array.shape[1:])
        sizes = [{batch[name].shape[axis] for batch in samples} for axis in range(1, array.ndim)]
        rest = [
            FREE if old == FREE or len(seen) > 1 else min(seen) for old, seen in zip(stated[1:], sizes, strict=True)
        ]
        tensors.append(TensorSpec(name, (stated[0], *rest), array.dtype.name))
    preprocess = _at_the_size_of(tensors[0], model)
    return model.with_inputs(replace(model.inputs, tensors=tuple(tensors), preprocess=preprocess))


def _at_the_size_of(tensor: TensorSpec, model: TorchModel) -> Preprocess | None:
    """The steps that bring a picture to this input. Arrays that were prepared elsewhere may have another size."""
    settings, shape = model.inputs.preprocess, image_shape(tensor)
    if settings is None or shape is None or FREE in shape[1:] or settings.size in (None, shape[1:]):
        return settings
    if not settings.letterbox and (trained := _size_of_training(model)) and trained.value == settings.size:
        raise InputError(
            f"The data holds arrays of {shape_text(shape[1:])}, and '{model.label}' takes {shape_text(trained.value)} "
            f"by {trained.evidence}. Save them at that size, or pass --input-shape {shape_text(tensor.shape)}."
        )
    return replace(settings, resize=shape[1:], crop=None, cover=False, processor=None, size_source=Source.SHOWN)


def _size_of_training(model: TorchModel) -> Fact[tuple[int, int]] | None:
    try:
        return model.checkpoint.notes.stated.size()
    except InputError:  # its entries conflict, and so a flag has given the size
        return None


def with_working_size(model: TorchModel, samples: tuple[Arrays, ...]) -> TorchModel:
    """Resize images to whole strides if nothing sets their size and the model, like a U-Net, fails on their own."""
    settings, (name, first) = model.inputs.preprocess or Preprocess(), next(iter(samples[0].items()))
    if settings.size or settings.resize or settings.function or len(samples[0]) > 1 or first.ndim != 4:
        return model
    odd = [batch[name][:1] for batch in samples if any(side % _STRIDE for side in batch[name].shape[2:])]
    if all(runs_on(model.module, {name: image}) for image in odd):
        return model
    usual = np.median([batch[name].shape[2:] for batch in samples], axis=0)
    size = tuple(max(1, round(side / _STRIDE)) * _STRIDE for side in usual)
    if not runs_on(model.module, {name: np.zeros((*odd[0].shape[:2], *size), first.dtype)}):
        return model
    warn(f"The model does not run at the images' own size, so they are resized to {shape_text(size)}. See --resize.")
    return model.with_inputs(replace(model.inputs, preprocess=replace(settings, resize=size)))
