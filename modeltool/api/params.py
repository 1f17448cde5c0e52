"""`modeltool params`."""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, Unpack

import torch

from modeltool.core.errors import InputError, brief, nearest
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import progress, warn
from modeltool.core.report import Report, with_warnings
from modeltool.formats.table import (
    own_manifest,
)
from modeltool.load.checkpoint.example import with_example
from modeltool.load.checkpoint.open import possible_models
from modeltool.load.checkpoint.packed import Packed, dense
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.options.filters import TensorInfo, matches
from modeltool.options.keywords import ParamsKeywords
from modeltool.options.settings import Settings, parse_settings
from modeltool.options.sources import ModelSource
from modeltool.stages.source.structure import Structure, open_structure
from modeltool.verify.cost import Cost, measure_cost
from modeltool.verify.tensors import Change, TensorStatistics, change, statistics

SORT_KEYS = ("name", "count", "bytes", "min", "max", "mean", "std", "l1", "l2", "sparsity", "change")
_REAL_BUILD_BYTES = 2**29


@dataclass(frozen=True)
class TensorRow(TensorStatistics):
    name: str
    kind: str  # parameter or buffer
    module_type: str | None
    shape: tuple[int, ...]
    dtype: str
    count: int
    bytes: int
    tied_to: str | None  # counted under that name
    change: Change | None


@dataclass(frozen=True)
class ModuleRow:
    name: str
    module_type: str | None
    depth: int
    parameters: int
    macs: int | None
    activation_bytes: int | None


@dataclass(frozen=True)
class NormRow:
    """One BN layer. Each figure is the lowest, the mean and the highest value over its channels."""

    name: str
    channels: int
    mean: tuple[float, ...]
    variance: tuple[float, ...]
    scale: tuple[float, ...] | None
    shift: tuple[float, ...] | None


@dataclass(frozen=True)
class Unmatched:
    only_here: tuple[str, ...]
    only_other: tuple[str, ...]
    other_shape: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class ParamsReport(Report):
    source: str
    parameters: int
    parameter_bytes: int
    buffers: int
    buffer_bytes: int
    macs: int | None  # of the whole model, whatever the filters
    activation_bytes: int | None
    input: str | None
    tensors: tuple[TensorRow, ...]
    modules: tuple[ModuleRow, ...] | None
    batch_norms: tuple[NormRow, ...] | None
    diff: Unmatched | None


@with_warnings
def params(
    model: ModelSource,
    *,
    sort: str | None = None,
    depth: int | None = None,
    bn_view: bool = False,
    channel_norms: bool = False,
    diff: ModelSource | None = None,
    **options: Unpack[ParamsKeywords],
) -> ParamsReport:
    """Counts and statistics of the tensors that pass the filters. Needs no architecture.

    `depth` adds a tree of modules, `bn_view` a row for each BN layer, and `diff` the change from another model.
    """
    settings = parse_settings(options, ParamsKeywords)
    if sort not in (None, *SORT_KEYS):
        raise InputError(f"Cannot sort by '{sort}'.{nearest(str(sort), SORT_KEYS)} Use: {', '.join(SORT_KEYS)}.")
    structure = open_structure(model, settings)
    checkpoint, other = structure.checkpoint, None if diff is None else _open_other(diff, settings)
    infos = [info for info in structure.infos if matches(settings.filter, info)]
    if not infos:
        warn("No tensor passes the filters.")
    first: dict[str, str] = {}
    ties = _ties(structure)
    rows = []
    for info in progress(infos, "Measuring"):
        counted_as = first.setdefault(ties[info.name], info.name)
        rows.append(_row(info, checkpoint, other, None if counted_as == info.name else counted_as, channel_norms))
    counted = {kind: [row for row in rows if row.kind == kind and not row.tied_to] for kind in ("parameter", "buffer")}
    cost, shape = _cost(structure, settings, depth is not None)
    return ParamsReport(
        source=checkpoint.label,
        parameters=sum(row.count for row in counted["parameter"]),
        parameter_bytes=sum(row.bytes for row in counted["parameter"]),
        buffers=sum(row.count for row in counted["buffer"]),
        buffer_bytes=sum(row.bytes for row in counted["buffer"]),
        macs=cost.macs[""] if cost else None,
        activation_bytes=cost.activation_bytes[""] if cost else None,
        input=shape,
        tensors=tuple(sorted(rows, key=lambda row: _sort_key(row, sort)) if sort else rows),
        modules=None if depth is None else _tree(counted["parameter"], structure, cost, depth),
        batch_norms=_norm_rows(infos, checkpoint) if bn_view else None,
        diff=_unmatched(structure, other, settings) if other else None,
    )


def _open_other(source: ModelSource, settings: Settings) -> Structure:
    mending: dict[str, Any] = {"key": None, "rename": {}, "drop": ()} if own_manifest(source) else {}
    return open_structure(source, replace(settings, model=replace(settings.model, **mending)))


def _ties(structure: Structure) -> dict[str, str]:
    """Map each name to the first that holds the same tensor, in the file or in the architecture."""
    ties, first = structure.checkpoint.first_names(), dict[int, str]()
    for name, tensor in structure.model.module.named_parameters(remove_duplicate=False) if structure.model else ():
        if name in ties:
            ties[name] = ties[first.setdefault(id(tensor), name)]
    return ties


def _row(
    info: TensorInfo, checkpoint: Checkpoint, other: Structure | None, tied_to: str | None, norms: bool
) -> TensorRow:
    stored = checkpoint.tensors[info.name]
    twin = other.checkpoint.tensors.get(info.name) if other else None
    return TensorRow(
        name=info.name,
        kind="buffer" if info.is_buffer else "parameter",
        module_type=next(iter(info.module_types), None),
        shape=info.shape,
        dtype=f"int{stored.layout.bits}" if isinstance(stored, Packed) else info.dtype,
        count=stored.shape.numel(),
        bytes=stored.nbytes,
        tied_to=tied_to,
        change=change(twin, stored) if twin is not None and twin.shape == stored.shape else None,
        **vars(statistics(stored, norms)),
    )


def _sort_key(row: TensorRow, key: str) -> Any:
    """Sort names in ascending order, and figures in descending order."""
    if key == "change":
        return -row.change.relative_error if row.change else 1
    return row.name if key == "name" else -getattr(row, key)


def _cost(structure: Structure, settings: Settings, is_wanted: bool) -> tuple[Cost | None, str | None]:
    model = structure.model
    if model is not None and settings.model.example_inputs is not None:
        model = with_example(model, settings.model.example_inputs)
    if model is None or not structure.is_certain or not model.inputs.tensors:
        if is_wanted:
            warn("MACs and activation memory need one architecture and its input: see --arch and --input-shape.")
        return None, None
    specs = model.inputs.tensors
    arrays = seeded_inputs(specs, None, 0)
    is_meta = any(tensor.is_meta for tensor in model.module.parameters())
    is_small = structure.checkpoint.nbytes < _REAL_BUILD_BYTES
    # A run on shapes alone is free, but code that reads values needs the real thing.
    for device in (["meta"] if is_meta else []) + (["cpu"] if is_small or is_wanted or not is_meta else []):
        source = replace(structure.checkpoint, module=None if is_meta else model.module, path=None)
        module = model.module if device == "meta" else next(possible_models(source, settings.model)).module
        try:
            inputs = {name: torch.tensor(array, device=device) for name, array in arrays.items()}
            return measure_cost(module, inputs), ", ".join(map(str, specs))
        except Exception as error:  # the user's own forward may raise anything
            failure = brief(error)
    warn(f"MACs were not counted: the model does not run on {specs[0]} ({failure}). Check --input-shape.")
    return None, None


def _tree(rows: list[TensorRow], structure: Structure, cost: Cost | None, depth: int) -> tuple[ModuleRow, ...]:
    totals: Counter[str] = Counter()
    for row in rows:
        parts = row.name.split(".")[:-1]
        totals.update({".".join(parts[:length]): row.count for length in range(1, min(depth, len(parts)) + 1)})
    types = {info.layer: next(iter(info.module_types), None) for info in structure.infos}
    types |= (
        {name: type(part).__name__ for name, part in structure.model.module.named_modules()} if structure.model else {}
    )
    return tuple(
        ModuleRow(
            name,
            types.get(name),
            name.count(".") + 1,
            count,
            cost.macs[name] if cost else None,
            cost.activation_bytes[name] if cost else None,
        )
        for name, count in totals.items()
    )


def _norm_rows(infos: list[TensorInfo], checkpoint: Checkpoint) -> tuple[NormRow, ...]:
    def span(layer: str, part: str) -> Any:
        stored = checkpoint.tensors.get(f"{layer}.{part}".lstrip("."))
        values = None if stored is None else dense(stored).double()
        return None if values is None else (float(values.min()), float(values.mean()), float(values.max()))

    layers = {info.layer: info.shape[0] for info in infos if info.is_bn and info.shape}
    return tuple(
        NormRow(layer, channels, *(span(layer, part) for part in ("running_mean", "running_var", "weight", "bias")))
        for layer, channels in layers.items()
        if span(layer, "running_mean")
    )


def _unmatched(here: Structure, other: Structure, settings: Settings) -> Unmatched:
    ours, theirs = ({i.name: i.shape for i in side.infos if matches(settings.filter, i)} for side in (here, other))
    return Unmatched(
        only_here=tuple(name for name in ours if name not in theirs),
        only_other=tuple(name for name in theirs if name not in ours),
        other_shape=tuple(name for name in ours if theirs.get(name, ours[name]) != ours[name]),
    )
