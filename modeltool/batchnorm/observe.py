"""Watching the inputs of BN layers, and the context managers built on that.

No module is ever put in training mode, so dropout and stochastic depth stay off, inside BN subclasses too.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from modeltool.batchnorm.moments import Moments
from modeltool.load.checkpoint.calling import hooked
from modeltool.load.checkpoint.edits import batch_norms

MeanAndVariance = tuple[torch.Tensor, torch.Tensor]


def tracking_layers(module: nn.Module) -> dict[str, Any]:
    return {name: layer for name, layer in batch_norms(module).items() if layer.running_mean is not None}


@contextmanager
def restoring_modes(module: nn.Module) -> Iterator[None]:
    modes = [(part, part.training) for part in module.modules()]
    try:
        yield
    finally:
        for part, was_training in modes:
            part.training = was_training


class _Intercept(TorchFunctionMode):
    """Shows `visit` the tensor that reaches batch_norm. A hook would miss what a subclass does to it first."""

    def __init__(self, layers: Mapping[str, Any], visit: Callable[[str, torch.Tensor], MeanAndVariance | None]) -> None:
        super().__init__()
        self.names, self.visit = {id(layer.running_mean): name for name, layer in layers.items()}, visit

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = self.names.get(id(args[1])) if func is nn.functional.batch_norm else None
        if name is not None and (own := self.visit(name, args[0])) is not None:
            args = (args[0], *(value.to(args[1]) for value in own))
        return func(*args, **(kwargs or {}))


@contextmanager
def observing(layers: Mapping[str, Any], see: Callable[[str, Moments], None], by_batch: bool) -> Iterator[None]:
    """Report each layer's input. With `by_batch`, the layer also normalises by it, as in training."""

    def visit(name: str, values: torch.Tensor) -> MeanAndVariance | None:
        moments = Moments.of(values)
        see(name, moments)
        # One value a channel has no variance, so that batch goes through the stored statistics.
        return (moments.mean, moments.squares / moments.count) if by_batch and moments.count > 1 else None

    # FrozenBatchNorm reads its buffers itself, so they are swapped for the length of its call.
    frozen = {layer: name for name, layer in layers.items() if not isinstance(layer, nn.modules.batchnorm._BatchNorm)}
    stored: dict[Any, MeanAndVariance] = {}

    def enter(layer: Any, arguments: tuple[torch.Tensor, ...]) -> None:
        stored[layer] = layer.running_mean.data, layer.running_var.data
        if own := visit(frozen[layer], arguments[0]):
            layer.running_mean.data, layer.running_var.data = (value.to(stored[layer][0]) for value in own)

    def leave(layer: Any, *_: Any) -> None:
        layer.running_mean.data, layer.running_var.data = stored.pop(layer)

    others = {name: layer for name, layer in layers.items() if layer not in frozen}
    try:
        with hooked(frozen, enter, leave), torch.no_grad(), _Intercept(others, visit):
            yield
    finally:  # torch skips `leave` when a pass is interrupted
        for layer in list(stored):
            leave(layer)


def pooling_into(pooled: dict[str, Moments]) -> Callable[[str, Moments], None]:
    def see(name: str, moments: Moments) -> None:
        pooled[name] = pooled[name] + moments if name in pooled else moments

    return see


def store(layer: Any, mean: torch.Tensor, variance: torch.Tensor) -> None:
    layer.running_mean.data.copy_(mean)
    layer.running_var.data.copy_(variance)


def store_all(layers: Mapping[str, Any], pooled: Mapping[str, Moments]) -> set[str]:
    usable = {name for name, moments in pooled.items() if moments.count > 1}
    for name in usable:
        store(layers[name], pooled[name].mean, pooled[name].variance)
    return usable


@contextmanager
def recalibrating_bn(module: nn.Module) -> Iterator[nn.Module]:
    """Re-estimate the module's BN statistics, in place, from the batches that run inside the block.

    They are stored when the block ends. After an exception they stay as they were. All modes are restored.
    """
    layers, pooled = tracking_layers(module), dict[str, Moments]()
    with restoring_modes(module), observing(layers, pooling_into(pooled), by_batch=True):
        yield module.eval()
    store_all(layers, pooled)


@contextmanager
def frozen_bn(module: nn.Module) -> Iterator[nn.Module]:
    """Keep the BN statistics as they are inside the block, even after `module.train()`.

    The layers normalise by their stored statistics, and their scale and shift still get gradients. All
    modes are restored.
    """

    def freeze(layer: nn.Module, _: Any) -> None:
        layer.training = False

    layers = tracking_layers(module).values()
    with restoring_modes(module), hooked(layers, freeze):
        for layer in layers:
            layer.training = False
        yield module
