"""What a traced torch call does to channels, for calls that are neither a layer nor a BN."""

import re
from collections.abc import Callable

import torch

from modeltool.batchnorm.flow import Op
from modeltool.batchnorm.trace import Call, Seen

_RESHAPES = ("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as",
             "contiguous", "clone", "detach")  # fmt: skip
_MOVES = ("permute", "transpose", "swapaxes", "movedim", "t", "narrow", "select", "__getitem__", "flip", "roll",
          "pixel_shuffle", "pixel_unshuffle", "channel_shuffle")  # fmt: skip
_POOL = re.compile(r"(adaptive_)?(avg|max)_pool([123])d")


def classify(call: Call, title: str) -> tuple[Op, list[Seen]]:
    """Describe a call as an op, with the tensors that a fold may follow through it."""
    other: tuple[Op, list[Seen]] = Op("other", title), []
    if len(call.results) != 1 or not call.reads or "out" in call.kwargs:
        return other
    first, result, name = call.reads[0], call.results[0], call.name
    if first.dtype != result.dtype:
        return other
    if name in ("cat", "concat", "concatenate") and all(len(read.shape) == len(result.shape) for read in call.reads):
        axis = call.argument(1, "dim", call.kwargs.get("axis", 0)) % len(result.shape)
        return Op("concat", title, axes=(axis,)), call.reads
    if name in ("add", "add_", "__add__", "__iadd__", "__radd__"):
        is_plain = len(call.args) == len(call.reads) == 2 and not call.kwargs
        return (Op("add", title), call.reads) if is_plain and first.shape == call.reads[1].shape else other
    if call.overwrites or call.args[:1] != (first,):
        return other
    if name in _RESHAPES:
        return Op("move", title, move=lambda labels: labels.reshape(result.shape)), [first]
    if len(call.reads) > 1:
        return other
    if name in _MOVES or (name == "pad" and _pads_with_own_values(call)):
        return Op("move", title, move=_replay(call)), [first]
    if axes := _pooled_axes(call):
        return Op("maximum" if "max" in name else "average", title, axes=axes), [first]
    return other


def _replay(call: Call) -> Callable[[torch.Tensor], torch.Tensor]:
    # Padding takes only floats, and float64 holds any element count exactly.
    return lambda labels: call.function(labels.double(), *call.args[1:], **call.kwargs).long()


def _pads_with_own_values(call: Call) -> bool:
    return call.argument(2, "mode", "constant") != "constant" or not any(size > 0 for size in call.argument(1, "pad"))


def _pooled_axes(call: Call) -> tuple[int, ...]:
    """The axes over which the call takes a maximum, or a mean whose weights sum to one."""
    rank = len(call.reads[0].shape)
    if match := _POOL.fullmatch(call.name):
        if call.name.startswith("avg"):
            counts_padding = is_nonzero(call.argument(3, "padding", 0)) and call.argument(5, "count_include_pad", True)
            if counts_padding or call.argument(6, "divisor_override"):
                return ()
        return tuple(range(rank - int(match[3]), rank))
    if call.name == "interpolate":
        return tuple(range(2, rank))
    if call.name == "mean" and (axes := call.argument(1, "dim")) is not None:
        return tuple(sorted(axis % rank for axis in ([axes] if isinstance(axes, int) else axes)))
    return ()


def is_nonzero(padding: object) -> bool:
    return any(padding) if isinstance(padding, tuple | list) else padding not in (0, "valid")
