"""What each tensor of a checkpoint is: from the architecture where there is one, or else from its name."""

import re

from torch import nn

from modeltool.load.checkpoint.edits import is_batch_norm
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.options.filters import TensorInfo

_BUFFER_NAME = re.compile(
    r"running_\w+|num_batches_tracked|\w*(mask|_ids|_index)|inv_freq|_?(weight_)?u|anchors?(_grid)?"
)
_RECURRENT = re.compile(r"(weight|bias)_(ih|hh)(_l\d+\w*)?")


def describe_tensors(checkpoint: Checkpoint, module: nn.Module | None) -> list[TensorInfo]:
    return [
        TensorInfo(name, tuple(stored.shape), str(stored.dtype).removeprefix("torch."), *role)
        for name, stored in checkpoint.tensors.items()
        for role in [_guess(name, checkpoint) if module is None else _look_up(name, module)]
    ]


def _look_up(name: str, root: nn.Module) -> tuple[tuple[str, ...], bool, bool, bool]:
    path, _, leaf = name.rpartition(".")
    try:
        owner = root.get_submodule(path)
    except AttributeError:  # a state_dict hook made this key up
        return (), False, False, True
    parameter = owner._parameters.get(leaf)
    types = tuple(kind.__name__ for kind in type(owner).__mro__ if kind not in (nn.Module, object))
    return types, parameter is None, is_batch_norm(owner), parameter is not None and parameter.requires_grad


def _guess(name: str, checkpoint: Checkpoint) -> tuple[tuple[str, ...], bool, bool, bool]:
    path, dot, leaf = name.rpartition(".")
    is_buffer = bool(_BUFFER_NAME.fullmatch(leaf)) or not checkpoint.tensors[name].dtype.is_floating_point
    is_bn = f"{path}{dot}running_var" in checkpoint.tensors
    weight = checkpoint.tensors.get(f"{path}{dot}weight")
    rank = 0 if weight is None else len(weight.shape)
    types: tuple[str, ...] = ()
    if is_bn:
        types = ("BatchNorm", "BatchNorm1d", "BatchNorm2d", "BatchNorm3d")  # the tensors cannot tell which
    elif _RECURRENT.fullmatch(leaf):
        types = ("RNN", "GRU", "LSTM")
    elif rank >= 2:
        types = (f"Conv{rank - 2}d" if rank > 2 else "Embedding" if "embed" in path.lower() else "Linear",)
    if (saved := checkpoint.outline.get(checkpoint.prefix + path)) is not None:  # a pickled module knows better
        types, is_buffer = (saved.class_name, *types), leaf in saved.members("_buffers")
    return types, is_buffer, is_bn, not is_buffer
