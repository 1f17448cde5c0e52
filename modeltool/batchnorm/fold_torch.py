"""Folding the BN layers of a torch module."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from modeltool.batchnorm.algebra import Folded
from modeltool.batchnorm.check_torch import checker
from modeltool.batchnorm.plan import FoldPlan, Rules
from modeltool.batchnorm.search import Outcome, Subject, fold_verified
from modeltool.batchnorm.torch_flow import build_flow
from modeltool.batchnorm.trace import trace
from modeltool.core.examples import Arrays
from modeltool.core.manifest import Edit
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.calling import joined
from modeltool.load.checkpoint.edits import apply_edits, batch_norms, is_reparametrised
from modeltool.load.checkpoint.example import example_arrays, invented_arrays, runs_on, usable_batch, with_guessed_shape
from modeltool.load.checkpoint.packed import Packed, Stored
from modeltool.load.checkpoint.safe_construction import clone
from modeltool.load.checkpoint.size_branches import other_paths


def fold_module(model: TorchModel, rules: Rules) -> Outcome[TorchModel]:
    """Fold what can be folded. The result's module stays in float32, even where its checkpoint has 16 bits."""
    if not batch_norms(model.module):
        return Outcome(model, FoldPlan((), {}), 0.0)
    runnable = model if model.inputs.tensors else with_guessed_shape(model)
    batch = usable_batch(runnable, 2)
    given = dict(zip(example_arrays(runnable, None, 0), model.example or (), strict=False))
    first = example_arrays(runnable, batch, 0)
    observed = [first, given or _other_values(runnable, batch and 1, 1)]
    # The folded module takes any size, so the paths that other sizes take count too.
    batches = {name: [0] for name, array in first.items() if array.ndim}
    positions = {name: range(2, array.ndim) for name, array in first.items()}
    others = [branch.inputs for branch in other_paths(model.module, first, [batches, positions])]
    observed += others

    probe, baked, added = _prepared(model.module, may_bake=not rules.keep_layers)
    state = {name: tensor for name, tensor in probe.state_dict().items() if name not in added}
    stored = model.checkpoint.tensors
    flows = [build_flow(probe, trace(probe, inputs), added) for inputs in observed]
    for op in (op for flow in flows for op in flow.ops):
        needed = [op.layer.weight] if op.layer else [op.norm.mean, op.norm.var] if op.norm else []
        if not op.obstacle and not all(name in state for name in needed):
            op.obstacle = "its tensors are not part of the state dict"

    def dtype_of(name: str) -> torch.dtype:
        owner = name.rpartition(".")[0]
        relatives = (
            tensor
            for key, tensor in stored.items()
            if key.startswith(joined(owner, "")) and tensor.dtype.is_floating_point
        )
        return (stored[name] if name in stored else next(relatives)).dtype

    def build(plan: FoldPlan, tensors: Folded) -> TorchModel:
        return _build(model, _edits(plan, tensors, rules, baked, set(state)), tensors, dtype_of)

    checks = [example_arrays(runnable, batch, 2), _other_values(runnable, batch and 3, 3), *others]
    subject = Subject(flows, state.get, dtype_of, build, checker(model, checks))
    on_grid = {name for name, tensor in stored.items() if isinstance(tensor, Packed)}
    return fold_verified(subject, replace(rules, on_grid=on_grid))


def _other_values(model: TorchModel, batch: int | None, seed: int) -> Arrays:
    """Make inputs of another batch size and distribution, to reach branches that depend on either."""
    arrays = invented_arrays(model, batch, seed)
    if not model.example and not model.samples:
        arrays = {name: np.abs(array) / 2 if array.dtype.kind == "f" else array for name, array in arrays.items()}
    # Some models refuse a batch of one, any other size than the stated one, or values that no real input has.
    return arrays if runs_on(model.module, arrays) else example_arrays(model, usable_batch(model, 2), seed)


def _prepared(module: nn.Module, may_bake: bool) -> tuple[nn.Module, set[str], set[str]]:
    """Copy the module with plain weights and a bias in every layer, so a trace shows which biases are used."""
    probe = clone(module)
    layers = {n: m for n, m in probe.named_modules() if isinstance(m, nn.modules.conv._ConvNd | nn.Linear)}
    baked = {name for name, layer in layers.items() if may_bake and is_reparametrised(layer)}
    unbiased = [name for name, layer in layers.items() if layer.bias is None]
    apply_edits(probe, [*(Edit("bake", name) for name in baked), *(Edit("add_bias", name) for name in unbiased)])
    return probe, baked, {joined(name, "bias") for name in unbiased}


def _edits(plan: FoldPlan, tensors: Folded, rules: Rules, baked: set[str], present: set[str]) -> list[Edit]:
    if rules.keep_layers:
        return []
    gone = {fold.norm.name for fold in plan.folds}
    changed = [name.rpartition(".") for name in tensors.values if name.rpartition(".")[0] not in gone]
    edits = [Edit("bake", owner) for owner, _, leaf in changed if owner in baked and leaf == "weight"]
    for owner, _, leaf in changed:
        if joined(owner, leaf) not in present:
            edits.append(Edit("add_weight" if leaf == "weight" else "add_bias", owner))
    return edits + [Edit(fold.norm.removal, fold.norm.name) for fold in plan.folds]


def _build(model: TorchModel, edits: list[Edit], tensors: Folded, dtype_of: Callable[[str], torch.dtype]) -> TorchModel:
    """Build the folded model. Its module holds the unrounded results; its checkpoint has the stored types."""
    module, before = clone(model.module), model.checkpoint.tensors
    apply_edits(module, edits)
    state: Any = module.state_dict(keep_vars=True)
    results: dict[int, Stored] = {}
    for name in tensors.values.keys() & state.keys():
        state[name].data.copy_(tensors.values[name])
        old = before.get(name)
        if isinstance(old, Packed):
            results[id(state[name])] = _rescaled(old, tensors.row_factors[name])
        else:
            results[id(state[name])] = tensors.values[name].to(dtype_of(name))
    # A module that is registered under two names has each tensor under two keys.
    after = {name: results.get(id(tensor), before.get(name)) for name, tensor in state.items()}
    manifest = replace(model.manifest, edits=(*model.manifest.edits, *edits))
    kept = {name: stored for name, stored in after.items() if stored is not None}
    return replace(model, module=module, checkpoint=replace(model.checkpoint, tensors=kept, manifest=manifest))


def _rescaled(packed: Packed, factors: torch.Tensor) -> Packed:
    """Multiply each row of an integer tensor by its factor. Only the scales change, never the codes."""
    scale = (packed.scale * factors[:, None]).float()
    zero_point = None if packed.zero_point is None else packed.zero_point.expand_as(scale).contiguous()
    return replace(packed, scale=scale, zero_point=zero_point)
