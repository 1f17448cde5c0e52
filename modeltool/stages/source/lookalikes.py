"""Choosing among architectures with equal keys and shapes, by evidence or not at all."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.errors import InputError, some
from modeltool.core.manifest import Architecture
from modeltool.core.messages import warn
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.detect import ambiguous
from modeltool.load.checkpoint.example import example_arrays, with_guessed_shape
from modeltool.load.data.dataset import Data
from modeltool.verify.bn_fit import SAMPLES, mismatches
from modeltool.verify.difference import differences, worst_error

_SAME = 1e-5
# The best fit must be good in itself, and the next must be this many times worse.
_GOOD_FIT, _MARGIN = 0.15, 1.5


def choose(models: Iterable[TorchModel], open_data: Callable[[TorchModel], Data] | None) -> TorchModel:
    """Pick the model that the weights belong to, or refuse. `open_data` preprocesses the data for a candidate."""
    families: list[TorchModel] = []
    architectures: list[Architecture] = []
    for model in models:
        architectures += model.manifest.architectures
        if not any(_same_function(first, model) for first in families):
            families.append(model)
    if len(families) == 1:
        return families[0]
    if open_data is not None:
        fits = [_misfit(model, open_data(model)) for model in families]
        best, second = np.argsort(fits)[:2]
        if fits[best] < _GOOD_FIT and fits[second] > _MARGIN * fits[best]:
            names = [model.manifest.architectures[0].name for model in families]
            others = some(f"{name} {fit:.3f}" for name, fit in zip(names, fits, strict=True) if name != names[best])
            warn(
                f"Took {names[best]}, whose activations on your data best match the stored BN statistics "
                f"(divergence {fits[best]:.3f}; {others}). Pass --arch to be sure."
            )
            return families[best]
    raise ambiguous(families[0].label, tuple(architectures), "they compute different functions")


def are_one_function(models: Iterator[TorchModel]) -> bool:
    first = next(models)
    return all(_same_function(first, other) for other in models)


def _same_function(first: TorchModel, second: TorchModel) -> bool:
    inputs = example_arrays(first if first.inputs.tensors else with_guessed_shape(first), None, 0)
    try:
        return worst_error(differences([(TorchRunner(first)(inputs), TorchRunner(second)(inputs))])) < _SAME
    except InputError:
        return False


def _misfit(model: TorchModel, data: Data) -> float:
    batch = data.first(SAMPLES)
    found = mismatches(model, batch.inputs) if len(batch.ids) >= SAMPLES // 2 else []
    return float(np.nan_to_num(np.mean(found), nan=np.inf)) if found else np.inf
