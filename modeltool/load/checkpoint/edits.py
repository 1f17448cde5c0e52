"""Replaying a manifest's structural edits on a module.

Modules change in place, class included, so every reference to them sees the change: a second name in
the module tree, or a plain list that `forward` walks.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm
from torch.overrides import TorchFunctionMode

from modeltool.core.errors import InputError, brief
from modeltool.core.manifest import Edit

NORM_TENSORS = ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")
_HOOK_REMOVERS = {WeightNorm: nn.utils.remove_weight_norm, SpectralNorm: nn.utils.remove_spectral_norm}


def apply_edits(root: nn.Module, edits: Iterable[Edit]) -> None:
    for edit in edits:
        try:
            _ACTIONS[edit.action](root.get_submodule(edit.module))
        except (AttributeError, TypeError) as error:
            raise InputError(
                f"The checkpoint was folded at '{edit.module}', which does not fit this architecture "
                f"({brief(error)}). Pass the --arch that it was folded with."
            ) from error


def is_reparametrised(module: nn.Module) -> bool:
    return parametrize.is_parametrized(module, "weight") or bool(_weight_hooks(module)) or _is_pruned(module)


def _is_pruned(module: nn.Module) -> bool:
    return prune.is_pruned(module) and "weight_mask" in module._buffers


def _weight_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in module._forward_pre_hooks.values() if type(hook) in _HOOK_REMOVERS]


def _bake(module: nn.Module) -> None:
    """Turn a weight that weight_norm, spectral_norm or pruning computes into a plain parameter."""
    module.eval()  # in training mode, spectral_norm would take one more power iteration
    if parametrize.is_parametrized(module, "weight"):
        # The parametrised class is shared with deep copies, and removal deletes a property from it.
        shared = type(module)
        module.__class__ = type(shared.__name__, shared.__bases__, dict(vars(shared)))
        parametrize.remove_parametrizations(module, "weight")
    for hook in _weight_hooks(module):
        _HOOK_REMOVERS[type(hook)](module, hook.name)
    if _is_pruned(module):
        prune.remove(module, "weight")
    module._load_state_dict_pre_hooks.clear()
    module._state_dict_hooks.clear()
    weight: Any = module.weight
    if not isinstance(weight, nn.Parameter):
        del module.weight
        module.weight = nn.Parameter(weight.detach())


def _per_channel(module: Any, value: float) -> nn.Parameter:
    like = getattr(module, "running_mean", None)
    if like is not None:
        return nn.Parameter(torch.full_like(like, value))
    transposed = getattr(module, "transposed", False)
    channels = module.weight.shape[1] * module.groups if transposed else module.weight.shape[0]
    return nn.Parameter(module.weight.new_full((channels,), value))


def _strip(module: nn.Module, replacement: type[nn.Module]) -> None:
    for name in NORM_TENSORS:
        module._parameters.pop(name, None)
        module._buffers.pop(name, None)
    module.__class__ = replacement


class _SkipBatchNorm(TorchFunctionMode):
    def __init__(self, owner: nn.Module) -> None:
        super().__init__()
        self.owner = owner

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.batch_norm and args[1] is self.owner.running_mean:
            return args[0]
        return func(*args, **(kwargs or {}))


def _bypass_norm(module: Any) -> None:
    """Make a BN subclass skip its batch_norm call, and still run its own code around that."""
    base = type(module)

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with _SkipBatchNorm(self):
            return base.forward(self, *args, **kwargs)

    like = module.running_mean
    members = {"forward": forward, "is_folded": True, "_load_from_state_dict": nn.Module._load_from_state_dict}
    _strip(module, type(f"Folded{base.__name__}", (base,), members))
    for name, value in zip(NORM_TENSORS, (1, 0, 0, 1), strict=False):
        module.register_buffer(name, torch.full_like(like, value), persistent=False)
    module.register_buffer("num_batches_tracked", None)


_ACTIONS = {
    "bake": _bake,
    "add_weight": lambda module: setattr(module, "weight", _per_channel(module, 1)),
    "add_bias": lambda module: setattr(module, "bias", _per_channel(module, 0)),
    "drop_norm": lambda module: _strip(module, nn.Identity),
    "keep_children": lambda module: _strip(module, nn.Sequential),
    "bypass_norm": _bypass_norm,
}


def is_batch_norm(module: nn.Module) -> bool:
    """Whether the module is a BatchNorm of any class, FrozenBatchNorm included."""
    if isinstance(module, nn.modules.instancenorm._InstanceNorm) or getattr(module, "is_folded", False):
        return False
    has_statistics = {"running_mean", "running_var"} <= {*module._buffers, *module._parameters}
    return has_statistics or isinstance(module, nn.modules.batchnorm._BatchNorm)


def batch_norms(root: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in root.named_modules() if is_batch_norm(module)}
