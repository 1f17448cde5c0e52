"""Recognising FrozenBatchNorm, which never calls batch_norm."""

import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from modeltool.batchnorm.trace import Call, Seen, Trace
from modeltool.load.checkpoint.calling import joined

_ARITHMETIC = re.compile(r"_*r?(add|sub|mul|div|truediv|pow|sqrt|neg|reshape|view|unsqueeze|getitem|to)_*")
_FROZEN_EPS = 1e-5  # DETR's frozen BN keeps it in a local variable; `_is_affine` checks the guess


def with_frozen_norms(trace: Trace, norms: dict[str, Any]) -> list[Call]:
    """Replace the arithmetic of each FrozenBatchNorm by one batch_norm call, where the two are equal."""
    own = defaultdict(list)
    for call in trace.calls:
        if call.modules and call.modules[-1][0] in norms:
            own[call.modules[-1][1]].append(call)
    replaced: dict[Call, Call | None] = {}
    for number, calls in own.items():
        name, source = trace.entered[number]
        tensors = {seen.name: seen for call in calls for seen in call.reads if seen.name}
        if source is None or not all(_ARITHMETIC.fullmatch(call.name) and not call.overwrites for call in calls):
            continue
        arguments = [tensors.get(joined(name, part)) for part in ("running_mean", "running_var", "weight", "bias")]
        reads = [source, *filter(None, arguments)]
        made = {seen for call in calls for seen in call.results}
        eps = getattr(norms[name], "eps", _FROZEN_EPS)
        is_closed = all(seen in made or seen in reads for call in calls for seen in call.reads)
        if is_closed and _is_affine(calls, source, norms[name], eps):
            merged = replace(calls[-1], name="batch_norm", function=None, args=(source, *arguments), reads=reads)
            replaced |= dict.fromkeys(calls) | {calls[-1]: replace(merged, kwargs={"eps": eps})}
    return [found for call in trace.calls if (found := replaced.get(call, call)) is not None]


def _is_affine(calls: list[Call], source: Seen, module: Any, eps: float) -> bool:
    """Replay the calls on a small probe, and compare with batch_norm."""
    if len(source.shape) < 2 or module.running_mean.shape != source.shape[1:2]:
        return False
    shape = (3, source.shape[1], *[1] * (len(source.shape) - 2))
    probe = 10 * torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=source.dtype)
    known = {source: probe}

    def look_up(seen: Seen) -> torch.Tensor:
        return known[seen] if seen in known else getattr(module, (seen.name or "").rpartition(".")[2])

    with torch.no_grad():
        for call in calls:
            args, kwargs = tree_map_only(Seen, look_up, (call.args, call.kwargs))
            known[call.results[0]] = result = call.function(*args, **kwargs)
        weight, bias = getattr(module, "weight", None), getattr(module, "bias", None)
        scale = (module.running_var + eps).rsqrt() * (1 if weight is None else weight)
        expected = ((probe.movedim(1, -1) - module.running_mean) * scale + (0 if bias is None else bias)).movedim(-1, 1)
    return result.shape == shape and torch.allclose(
        result, expected, rtol=1e-4, atol=1e-5 * float(expected.abs().max())
    )
