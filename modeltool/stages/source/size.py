"""Testing the input size that was assumed for a fine-tuned architecture against the BN statistics and the labels."""

import math
from dataclasses import replace

import numpy as np

from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.errors import InputError
from modeltool.core.messages import warn
from modeltool.core.provenance import Source
from modeltool.core.spec import shape_text
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import runs_on
from modeltool.load.data.dataset import Data
from modeltool.load.data.settings import resolve_inputs
from modeltool.stages.source.evidence import can_gain, clear_gain, divergences, predictions
from modeltool.verify.bn_fit import SAMPLES
from modeltool.verify.decisions.classes import IMAGENET_CLASSES

# Mean divergences over all BN layers. A ResNet that was trained at 128 pixels gives 0.008 there, and 0.03 at 224.
# Pictures from another domain raise the divergence at every size alike.
_FITS, _MARGIN = 0.02, 2
_STRIDE = 32


def with_shown_size(model: TorchModel, data: Data) -> TorchModel:
    """The model at the pictures' own size, if its BN statistics show that it was trained so.

    Any other evidence against the assumed size does not tell the right one, and stops the command.
    """
    settings = model.inputs.preprocess
    class_counts = [architecture.args.get("num_classes") for architecture in model.manifest.architectures]
    is_fine_tuned = any(count not in (None, 0, IMAGENET_CLASSES) for count in class_counts)
    if not (is_fine_tuned and settings and settings.size and settings.size_source is Source.ASSUMED):
        return model
    own_sizes = {framing.original for framing in data.first(SAMPLES).framings if framing}
    is_uniform = len(own_sizes) == 1 and math.prod(min(own_sizes)) < math.prod(settings.size)
    size = (
        own_sizes.pop() if is_uniform else tuple(_STRIDE * max(1, round(side / 2 / _STRIDE)) for side in settings.size)
    )
    tensor = model.inputs.tensors[0]
    shape = (1, tensor.shape[1], *size)
    if not runs_on(model.module, {tensor.name: np.zeros(shape, np.float32)}):
        return model
    inputs = resolve_inputs(model.inputs, (shape_text(shape),), data.options)
    other = replace(data, spec=inputs)
    evidence = _by_statistics(model, data, other)
    if evidence and is_uniform and inputs.preprocess:
        warn(f"The input size is taken to be the pictures' own, {shape_text(size)}, as {evidence} show.")
        shown = replace(inputs.preprocess, size_source=Source.SHOWN)
        return model.with_inputs(replace(inputs, preprocess=shown))
    if evidence := evidence or _by_labels(model, data, other):
        raise InputError(
            f"The checkpoint does not record its input size, and {evidence} speak against the assumed "
            f"{shape_text(settings.size)} and for about {shape_text(size)}. Pass the size of training, as "
            f"--input-shape {shape_text(shape)}."
        )
    return model


def _by_statistics(model: TorchModel, data: Data, other: Data) -> str | None:
    found = divergences(model, other, first_only=False)
    if not found or np.mean(found) > _FITS:
        return None
    assumed = np.mean(divergences(model, data, first_only=False))
    return (
        f"the BN statistics (divergence {assumed:.3f}, and {np.mean(found):.3f})"
        if assumed > _MARGIN * np.mean(found)
        else None
    )


def _by_labels(model: TorchModel, data: Data, other: Data) -> str | None:
    runner = TorchRunner(model)
    assumed = predictions(lambda: runner, data)
    return clear_gain(assumed, predictions(lambda: runner, other)) if can_gain(assumed) else None
