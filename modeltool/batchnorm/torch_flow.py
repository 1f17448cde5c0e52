"""From a trace to dataflow: which calls are layers and BNs, and which of those are free to change."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from modeltool.batchnorm.flow import Flow, FlowLayer, Norm, Op, Value, connect
from modeltool.batchnorm.frozen import with_frozen_norms
from modeltool.batchnorm.torch_ops import classify, is_nonzero
from modeltool.batchnorm.trace import Call, Seen, Trace
from modeltool.load.checkpoint.calling import joined
from modeltool.load.checkpoint.edits import batch_norms

_TO_PYTHON = ("__bool__", "__int__", "__float__", "__index__", "item", "tolist", "numpy", "equal", "allclose")
_LAYER = re.compile(r"linear|conv(_transpose)?([123])d")


def build_flow(root: nn.Module, trace: Trace, added: set[str]) -> Flow:
    """Turn a trace into dataflow. `added` names the zero biases that were put in only for the trace."""
    norms = batch_norms(root)
    calls = with_frozen_norms(trace, norms)
    obstacles = _within_reach_of_branches(root, calls) | _obstacles(root, calls)
    by_module_call = defaultdict(list)
    for call in calls:
        for _, number in call.modules:
            by_module_call[number].append(call)
    values: dict[Seen, Value] = {}
    ops = []

    def value(seen: Seen) -> Value:
        return values.setdefault(seen, Value(seen.shape))

    for position, call in enumerate(calls):
        owner = call.modules[-1][0] if call.modules else ""
        if call.name == "batch_norm" and owner in norms:
            op, inputs = (_norm_op(call, owner, norms[owner], by_module_call[call.modules[-1][1]]), call.reads[:1])
            op.input_changes_later = _aliasing_matters(calls, position)
        elif _LAYER.fullmatch(call.name) and call.results:
            op, inputs = _layer_op(call, owner, added), call.reads[:1]
        else:
            op, inputs = classify(call, f"{call.name.strip('_')}{f' in {owner!r}' if owner else ''}")
        if op.norm or op.layer:
            op.obstacle = op.obstacle or next(filter(None, (obstacles.get(s.name) for s in call.reads[1:])), None)
        ops.append(connect(op, [value(seen) for seen in inputs], None))
        for seen in call.reads[len(inputs) :]:
            value(seen).uses.append(op)
        for seen in call.results:
            op.output = value(seen)
            op.output.producer = op
    for title, leaving in (("the model's output", trace.returned), ("a hook or attribute", trace.retained)):
        for seen in leaving:
            value(seen).uses.append(Op("other", title))

    ran, entered = {op.norm.name for op in ops if op.norm}, {name for name, _ in trace.entered}
    idle = {name: "its own code is not plain batch normalisation" for name in norms if name not in ran}
    return Flow(ops, idle | {name: "it did not run" for name in idle if name not in entered})


def _obstacles(root: nn.Module, calls: list[Call]) -> dict[str | None, str]:
    """Find the parameters and buffers that must keep their values, each with the reason."""
    found: dict[str | None, str] = {}
    holders = defaultdict(list)
    for path, module in root.named_modules():
        plain = [(name, item) for name, item in vars(module).items() if isinstance(item, torch.Tensor)]
        for name, tensor in [*module._parameters.items(), *module._buffers.items(), *plain]:
            if tensor is not None and tensor.layout == torch.strided and tensor.numel():
                holders[tensor.untyped_storage().data_ptr()].append(joined(path, name))
    readers = defaultdict(list)
    for call in calls:
        for seen in call.reads:
            readers[seen.storage].append(call)
    for storage, names in holders.items():
        counts = Counter(call.name for call in readers[storage])
        for name in names:
            if len(names) > 1:
                found[name] = f"'{name}' is shared with '{next(other for other in names if other != name)}'"
            elif counts.total() > 1 and len(counts) == 1:
                found[name] = f"'{name.rpartition('.')[0]}' runs {counts.total()} times"
            elif counts.total() > 1:
                found[name] = f"'{name}' is read by {' and '.join(counts)}"
    return found


def _within_reach_of_branches(root: nn.Module, calls: list[Call]) -> dict[str | None, str]:
    """The tensors of layers that a module calls itself, if its code looks at values that come from the input.

    A path that no traced input took may use those layers in another way.
    """
    constant, found = set[Seen](), dict[str | None, str]()
    for call in (call for call in calls if call.modules):
        if all(seen.name or seen in constant for seen in call.reads):
            constant.update(call.results)
        elif call.name in _TO_PYTHON:
            owner = call.modules[-1][0]
            reason = (
                f"{repr(owner) if owner else 'the model'} branches on values, and another path may use it otherwise"
            )
            found |= dict.fromkeys(_called_by(root.get_submodule(owner), owner), reason)
    return found


def _called_by(module: nn.Module, path: str) -> Iterator[str]:
    for name, child in module.named_children():
        yield from (joined(joined(path, name), key) for key in (*child._parameters, *child._buffers))
        if type(child) in (nn.Sequential, nn.ModuleList, nn.ModuleDict):
            yield from _called_by(child, joined(path, name))


def _aliasing_matters(calls: list[Call], position: int) -> bool:
    """Whether a BN's input is overwritten while its output is in use. Without the BN, they are one tensor."""
    source, result = calls[position].reads[0].storage, calls[position].results[0]
    views, is_overwritten = {result}, False
    for call in calls[position + 1 :]:
        reads_result = not views.isdisjoint(call.reads)
        if reads_result and is_overwritten:
            return True
        views.update(seen for seen in call.results if reads_result and seen.storage == result.storage)
        is_overwritten = is_overwritten or source in call.overwrites
    return False


def _norm_op(call: Call, name: str, module: Any, inside: list[Call]) -> Op:
    mean, var, weight, bias = (joined(name, part) for part in ("running_mean", "running_var", "weight", "bias"))
    given = [call.argument(at, key) for at, key in enumerate(("running_mean", "running_var", "weight", "bias"), 1)]
    has_affine = getattr(module, "weight", None) is not None
    expected = [mean, var, weight if has_affine else None, bias if getattr(module, "bias", None) is not None else None]
    obstacle = None
    if given[0] is None or call.argument(5, "training", False):
        obstacle = "it normalises by each batch, not by running statistics"
    elif [seen and (seen.name or "?") for seen in given] != expected:
        obstacle = "it computes its statistics, scale or shift in its own code"
    elif has_affine and expected[3] is None:
        has_affine = False
    norm = Norm(
        name, mean, var, weight, bias, call.argument(7, "eps", 1e-5), has_affine, _removal(call, module, inside)
    )
    if norm.removal == "bypass_norm" and call.function is not nn.functional.batch_norm:
        obstacle = obstacle or "its own code around the normalisation cannot be split from it"
    return Op("norm", f"'{name}'", norm=norm, obstacle=obstacle)


def _removal(call: Call, module: nn.Module, inside: list[Call]) -> Any:
    """Choose the edit that removes the normalisation, and keeps whatever else a subclass does."""
    inside = [other for other in inside if other.name != "_assert"]  # timm's check of the rank computes nothing
    own = [other for other in inside if len(other.modules) == len(call.modules)]
    takes_one_input = module.forward.__code__.co_argcount == 2
    if own != [call] or inside[0] is not call or not takes_one_input:
        return "bypass_norm"
    if type(module).__module__.startswith("timm.") and any(module.children()):
        return "keep_children"  # these run their children in order: drop, then act
    return "bypass_norm" if len(inside) > 1 else "drop_norm"


def _layer_op(call: Call, owner: str, added: set[str]) -> Op:
    weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
    name = weight.name.rpartition(".")[0] if weight.name else owner
    match = _LAYER.fullmatch(call.name)
    assert match is not None
    is_transposed, rank = bool(match[1]), int(match[2] or 0)
    padding = call.argument(4, "padding", 0) if rank else 0
    is_padded = weight.shape[2:] != (1,) * rank if padding == "same" else is_nonzero(padding)
    layer = FlowLayer(
        name=name,
        weight=weight.name or "",
        bias=(bias and bias.name) or "",
        has_bias=bias is not None and bias.name not in added,
        layout="in_out" if is_transposed else "out_in",
        channel_axis=-1 - rank,
        groups=call.argument(6, "groups", 1) if rank else 1,
        sees_whole_kernel=not is_transposed and not is_padded,
    )
    obstacle = None
    if weight.name is None or len(weight.shape) < 2:
        obstacle = "its weight is computed in the forward pass"
    elif bias is None or bias.name is None:
        obstacle = "it ignores its bias, or computes one in the forward pass"
    elif bias.shape != (call.results[0].shape[layer.channel_axis],):
        obstacle = "its bias is not one value a channel"
    return Op("layer", f"'{name or call.name}'", layer=layer, obstacle=obstacle)
