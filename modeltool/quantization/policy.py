"""From options, filters and overrides to a first plan."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from modeltool.core.errors import InputError, nearest, some
from modeltool.load.onnxfile.describe import node_tensors
from modeltool.load.onnxfile.graph import LAYER_TYPES, is_op, layer_name
from modeltool.options.declare import check_names, pick
from modeltool.options.filters import TensorInfo, matches
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.quantization.fixed_weights import fixed_layers
from modeltool.quantization.layers import Layer, layers_of, obstacle, pool_before
from modeltool.quantization.numerics.rounding import WeightLimits
from modeltool.quantization.plan import (
    DYNAMIC,
    FIXED_WEIGHTS,
    FLOAT,
    REPAIR,
    STATIC,
    WEIGHTS_ONLY,
    Plan,
    Precision,
    Tuning,
    parse_precision,
)
from modeltool.quantization.qdq import embeddings, recurrent
from modeltool.quantization.qdq.solve import on_stored_grid

# Below 8 bits, the smallest layers stay at 8, up to this share of all weights: they cost the most noise a byte.
_SMALL_LAYERS_SHARE = 0.04
_TIMED_NO_FASTER = "timed on this CPU, it is no faster on integers"
_ESTIMATED_NO_FASTER = "by the cost model, integers would make this model hardly any faster"
POOLED_FEATURES = "it reads pooled features, where float is more faithful and costs little"


@dataclass(frozen=True)
class Choices:
    plan: Plan
    pinned: frozenset[str]  # the user chose these precisions, so nothing may change them
    open_modes: frozenset[str]  # these take static or dynamic activations, whichever measures better


def first_plan(
    graph: ir.Graph,
    options: QuantizeOptions,
    chosen: Filter,
    stored_integers: Mapping[str, torch.Tensor],
    has_data: bool,
) -> Choices:
    layers = layers_of(graph)
    infos = {layer.name: node_tensors(layer.node)[0][0] for layer in layers}
    infos |= {layer_name(node): embeddings.describe(node) for node in embeddings.lookups(graph)}
    cells = {layer_name(node): node for node in recurrent.cells(graph)}
    infos |= {name: recurrent.describe(node) for name, node in cells.items()}
    wide = _kept_at_8_bits(layers)
    precisions = {
        layer.name: Precision(8 if layer.name in wide else options.weight_bits, _mode(layer, layers, options, has_data))
        for layer in layers
    }
    plan = Plan({name: precisions.get(name, Precision(8)) for name in infos})
    if options.weights_only or not has_data:
        reason = "--weights-only" if options.weights_only else "without --calib, its activations have no range"
        plan = replace(plan, reasons=dict.fromkeys(infos, reason))
    elif options.deployment.has_only_integers:
        is_wide = options.activation_bits == 16
        plan = plan.changed({name: replace(precision, is_wide=is_wide) for name, precision in precisions.items()})
        # An unusual sample often has one pooled feature far beyond all that calibration saw. A file with integer ends
        # may be for a device without 16 bits, so there the search decides.
        if not options.deployment.has_integer_ends and (head := _classifier_of_pooled_features(layers)):
            plan = plan.changed({head: replace(plan.layers[head], is_wide=True)})
    elif head := _classifier_of_pooled_features(layers):
        plan = plan.changed({head: Precision(8)}, POOLED_FEATURES)
    for name, node in cells.items():
        why_not = "--weights-only" if options.weights_only else recurrent.reason_for_float(node, options)
        plan = plan.changed({name: Precision(8, WEIGHTS_ONLY if why_not else DYNAMIC)}, why_not)
    pinned = set(fixed_layers(layers)) - stored_integers.keys()
    most_exact = Precision(8, STATIC, is_wide=True) if options.deployment.has_only_integers else FLOAT
    plan = plan.changed(dict.fromkeys(pinned, most_exact), FIXED_WEIGHTS)
    for layer in (layer for layer in layers if layer.name in stored_integers):
        pinned.add(layer.name)
        if on_stored_grid(layer, stored_integers[layer.name], np.inf, WeightLimits(127)) is None:
            plan = plan.changed({layer.name: FLOAT}, "its integer weights have a grid that no integer kernel takes")
        else:
            bits = max(2, int(stored_integers[layer.name].abs().max()).bit_length() + 1)
            plan = plan.changed({layer.name: replace(plan.layers[layer.name], bits=bits)})
    left_out = {name: FLOAT for name, info in infos.items() if not matches(chosen, info)}
    plan, pinned = plan.changed(left_out, "the filters leave it out"), pinned | left_out.keys()
    for text in options.override:
        overridden = _override(text, infos)
        plan, pinned = plan.changed(overridden, "an override"), pinned | overridden.keys()
    is_open = options.dynamic is None and options.activation_bits == 8 and options.deployment.is_onnxruntime
    dense = {layer.name for layer in layers if layer.is_dense and plan.layers[layer.name].mode == STATIC}
    return Choices(plan, frozenset(pinned), frozenset(dense - pinned if is_open else ()))


def _mode(layer: Layer, layers: list[Layer], options: QuantizeOptions, has_data: bool) -> str:
    if options.dynamic and layer.is_dense:
        return DYNAMIC
    if not has_data or options.weights_only:
        return WEIGHTS_ONLY
    # Where the kernel scales rows itself, that costs nothing. Only a Gemm that gates a feature map must give integers.
    if options.deployment.scales_rows and options.dynamic is None and layer.is_dense:
        is_gate = is_op(layer.node, "Gemm") and any(later.is_conv for later in layers[layers.index(layer) :])
        return STATIC if is_gate else DYNAMIC
    return STATIC


def _kept_at_8_bits(layers: list[Layer]) -> set[str]:
    kept = {layer.name for layer in layers[:1] + layers[-1:]}
    room = _SMALL_LAYERS_SHARE * sum(layer.stored.size for layer in layers)
    for layer in sorted(layers, key=lambda layer: layer.stored.size):
        room -= layer.stored.size
        if room >= 0 or layer.is_depthwise:
            kept.add(layer.name)
    return kept if len(layers) > 2 else set()


def _classifier_of_pooled_features(layers: list[Layer]) -> str | None:
    """The last layer's name, if it reads a pooled vector. Rounding that would put back noise that pooling removed."""
    return layers[-1].name if layers and pool_before(layers[-1]) else None


def parse_override(text: str) -> tuple[Filter, Precision]:
    """Read GLOB=PRECISION, or FILTER:VALUE;FILTER:VALUE=PRECISION."""
    subject, _, precision = text.rpartition("=")
    place = f"--override '{text}'"
    if not subject:
        raise InputError(f"Cannot read {place}. Write it as 'layer4.*=int4' or 'module-type:Linear=float'.")
    pairs = (part.partition(":") if ":" in part else ("name", "", part) for part in subject.split(";"))
    conditions = {key.strip().replace("-", "_"): value for key, _, value in pairs}
    check_names(conditions, Filter, place=f" in {place}")
    return pick(Filter, conditions, f" in {place}"), parse_precision(precision, place)


def _override(text: str, infos: Mapping[str, TensorInfo]) -> dict[str, Precision]:
    chosen, precision = parse_override(text)
    if not (names := [name for name, info in infos.items() if matches(chosen, info)]):
        raise InputError(f"--override '{text}' matches no layer.{nearest(text, infos)} The layers are {some(infos)}.")
    return dict.fromkeys(names, precision)


def tuned(choices: Choices, tuning: Tuning | None) -> Choices:
    """The choices, with the layers that are as fast in float pinned there."""
    if tuning is None:
        return choices
    reason = _TIMED_NO_FASTER if tuning.cpu else _ESTIMATED_NO_FASTER
    plan = replace(choices.plan.computing_in_float(tuning.in_float, reason), tuning=tuning)
    return Choices(plan, choices.pinned | {*tuning.in_float}, choices.open_modes - {*tuning.in_float})


def replayed(saved: Plan, usual: Choices, optional: Collection[str]) -> Choices:
    """The saved plan, checked against the model's layers. Older plans lack the `optional` ones, which stay float."""
    saved = replace(saved, layers=dict.fromkeys(sorted(usual.plan.layers.keys() & optional), FLOAT) | saved.layers)
    if odd := sorted(saved.layers.keys() ^ usual.plan.layers.keys()):
        raise InputError(f"The plan is for another model: only one of the two has {some(odd)}. Make a new plan.")
    same = {name: why for name, why in usual.plan.reasons.items() if saved.layers[name] == usual.plan.layers[name]}
    return Choices(replace(saved, reasons=same), frozenset(saved.layers), frozenset())


def before_its_search(saved: Plan, usual: Choices) -> Choices:
    """The choices to calibrate with, so that a saved plan gives the model that it gave when it was made."""
    if saved.asked is not None:
        return replace(usual, plan=replace(usual.plan, searched_for=saved.searched_for))
    # A plan that does not say what was asked shows it only in the layers that it left on integers.
    integer = {name: precision for name, precision in saved.layers.items() if precision.on_integers}
    if saved.searched_for == REPAIR:  # which chose run-time ranges, too, only after calibration
        integer = {name: precision for name, precision in integer.items() if name not in usual.open_modes}
    kept = {name: replace(precision, bits=usual.plan.layers[name].bits or 8) for name, precision in integer.items()}
    plan = replace(usual.plan.changed(kept), searched_for=saved.searched_for)
    return replace(usual, plan=plan, open_modes=usual.open_modes - kept.keys())


def is_upgrade_of(plan: Plan, first: Plan) -> bool:
    """Whether a calibration for the `first` plan has measured all that the plan needs."""

    def is_measured(precision: Precision, calibrated: Precision) -> bool:
        modes = (WEIGHTS_ONLY, calibrated.mode, DYNAMIC if calibrated.mode == STATIC else None)
        return precision == FLOAT or (calibrated != FLOAT and precision.mode in modes)

    return all(is_measured(precision, first.layers[name]) for name, precision in plan.layers.items())


def require_possible(plan: Plan, graph: ir.Graph, options: QuantizeOptions, has_data: bool) -> None:
    if all(precision == FLOAT for precision in plan.layers.values()):
        layers = [node for node in graph if is_op(node, *LAYER_TYPES)]
        obstacles = {reason: layer_name(node) for node in layers if (reason := obstacle(node))}
        causes = "".join(f" '{name}' is left out because {reason}." for reason, name in obstacles.items())
        raise InputError(f"The model has no layer that can be quantized.{causes or ' Check the filters, if any.'}")
    for layer in layers_of(graph):
        mode = plan.layers[layer.name].mode
        if options.deployment.has_only_integers and mode != STATIC:
            raise InputError(
                f"--target {options.target} runs every layer on calibrated integers, and '{layer.name}' is to be "
                f"{plan.layers[layer.name]}. For more fidelity, pass --override '{layer.name}=int8-act16'."
            )
        if plan.layers[layer.name].is_wide and not options.deployment.has_only_integers:
            raise InputError(f"'{layer.name}' can have 16-bit activations only with --target litert-int8 or qnn.")
        if mode == STATIC and not has_data:
            raise InputError(f"'{layer.name}' is to have calibrated activations. Pass --calib; it needs no labels.")
        if mode == DYNAMIC and not (layer.is_dense and options.deployment.has_dynamic_layers):
            raise InputError(
                f"'{layer.name}' cannot be dynamic. That is for Linear layers, with --target portable, x86-vnni, arm "
                "or litert."
            )
