"""Moving outliers out of the input of Linear layers, and choosing static or dynamic scaling for it.

x Wᵀ + b = ((x − shift) / gain) (W · gain)ᵀ + (b + W shift), so the function stays the same. Some samples give
the candidates for the shift and the gain. On other samples, each is scored by the rounding noise that reaches
the layers' outputs:  step² · ‖W · gain‖²  from the input, and  Σ scale² · Σ variance / gain²  from the weights.

Each candidate also costs passes over its tensors at run time. Noise is counted against the model's mean, and time
against the mean time of its products, so a model pays for scaling where that removes most of its noise.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
import torch

from modeltool.backends.costs import Costs
from modeltool.load.onnxfile.graph import constant, is_constant, is_op, key, operand, set_operand
from modeltool.quantization.layers import Layer, layers_of
from modeltool.quantization.numerics.ranges import LEVELS
from modeltool.quantization.plan import DYNAMIC, STATIC
from modeltool.quantization.qdq.placement import has_int8_kernels
from modeltool.quantization.rewrites.rewrite import Draft, Tensors
from modeltool.quantization.rewrites.transformer.attention import values_layer

_POWERS = ((0.25, 0.25), (0.5, 0.5), (0.75, 0.25))  # of the input's spread, and of the weights' peak
_ZERO_POINTS = torch.tensor([1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 224])
_EXCHANGES = (4, 20)  # 1 % more time must buy this many percent less noise: at first, and at most
_MOST_ADDED = 0.08  # the share of the time that passes may add before their price rises
_MOST_FOR_TIME = 8  # no saving in time is worth more than this many times the noise
_CHANGE_PRICE = 1.03  # the estimate rests on few samples
_WEIGHT_LEVELS = 100  # between ±64 and ±127, with some gain from error feedback


@dataclass(frozen=True)
class Form:
    gain: torch.Tensor | None = None
    shift: torch.Tensor | None = None


@dataclass(frozen=True)
class Choice:
    form: Form
    mode: str
    zero_point: int  # for dynamic scaling
    noise: float  # over the variance of the layers' outputs
    cost: float  # of the extra passes, in integer products


@dataclass(frozen=True, eq=False)
class SharedInput:
    """A tensor, and the layers that read it."""

    value: ir.Value
    layers: list[Layer]
    modes: tuple[str, ...]
    may_change_weights: bool
    is_attention: bool = False  # the layer that makes its values can take the gain over

    def rows(self, tensors: Tensors) -> torch.Tensor:
        values = tensors[self.value.name or ""]
        return values.reshape(-1, values.shape[-1])

    def norm(self) -> ir.Node | None:
        """The LayerNorm whose own scale and bias can take the form over, at no cost."""
        node, readers = self.value.producer(), {layer.node for layer in self.layers}
        is_private = all(use.node in readers or is_op(use.node, "Shape") for use in self.value.uses())
        if node is None or not is_op(node, "LayerNormalization") or not is_private or self.value.is_graph_output():
            return None
        return node if all(value is None or is_constant(value) for value in node.inputs[1:]) else None


def find(draft: Draft) -> Iterator[tuple[SharedInput, Choice]]:
    readers: dict[ir.Value, list[Layer]] = {}
    for layer in layers_of(draft.model.graph):
        if layer.is_dense and draft.plan.layers[layer.name].on_integers and layer.name not in draft.unsmoothed:
            readers.setdefault(layer.input, []).append(layer)
    if not readers:
        return
    inputs, (first, second) = [], draft.two_parts(list(readers))
    for value, layers in readers.items():
        is_open = all(layer.name in draft.open_modes for layer in layers)
        modes = (STATIC, DYNAMIC) if is_open else (draft.plan.layers[layers[0].name].mode,)
        may_change_weights = all(layer.name not in draft.stored_integers for layer in layers)
        is_attention = has_int8_kernels(draft.options) and values_layer(value, draft) is not None
        inputs.append(SharedInput(value, layers, modes, may_change_weights, is_attention))
    moments: list[list[torch.Tensor]] = [[] for _ in inputs]
    for tensors in first:
        for shared, found in zip(inputs, moments, strict=True):
            rows = shared.rows(tensors)
            found.append(torch.stack([rows.mean(0), rows.square().mean(0), *rows.aminmax(dim=0)]))
    trials = [_Trial(shared, torch.stack(found)) for shared, found in zip(inputs, moments, strict=True)]
    for tensors in second:
        for trial in trials:
            trial.add(trial.shared.rows(tensors))
    yield from zip(inputs, _chosen(trials, draft.costs), strict=True)


def _chosen(trials: list["_Trial"], costs: Costs) -> list[Choice]:
    """The choice with the least noise for its time, at a price of time that keeps all within the allowance."""
    offers, products = [trial.choices(costs) for trial in trials], sum(trial.products() for trial in trials)
    usual_noise = float(np.mean([min(choice.noise for choice in choices) for choices in offers]))
    for at, trial in enumerate(trials):
        allowed = [choice for choice in offers[at] if choice.mode in trial.shared.modes]
        most = max(usual_noise, _MOST_FOR_TIME * min(choice.noise for choice in allowed))
        offers[at] = [choice for choice in allowed if choice.noise <= most]
    for exchange in np.geomspace(*_EXCHANGES, 12):
        rate = exchange * usual_noise * len(trials) / max(1, products)
        chosen = [choices[np.argmin([choice.noise + rate * choice.cost for choice in choices])] for choices in offers]
        if sum(choice.cost for choice in chosen) <= _MOST_ADDED * products:
            break
    return chosen


class _Trial:
    def __init__(self, shared: SharedInput, moments: torch.Tensor) -> None:
        self.shared, (mean, square) = shared, moments[:, :2].mean(0)
        low, high = moments[:, 2].amin(0), moments[:, 3].amax(0)
        self.mean, variance = mean, (square - mean**2).clamp(min=0)
        self.extremes = torch.stack([low, high])
        peaks = _floored(self._weights().abs().amax(0))
        self.forms = []
        can_shift = shared.may_change_weights and all(layer.bias_slot for layer in shared.layers)
        for shift in (None, mean) if can_shift else (None,):
            centre = 0 if shift is None else shift
            spreads = torch.maximum(high - centre, centre - low), (square if shift is None else variance).sqrt()
            powers = _POWERS if shared.may_change_weights else ()
            gains = [_floored(spread) ** a / peaks**b for spread in spreads for a, b in powers]
            self.forms += [Form(None, shift), *(Form(gain / gain.median(), shift) for gain in gains)]
        self.steps, self.count = torch.zeros(len(self.forms), len(_ZERO_POINTS)), 0
        self.energy, self.squares, self.weight = self._weights().square().sum(0), torch.zeros_like(mean), 1e-30

    def _weights(self) -> torch.Tensor:
        return torch.cat([layer.matrix()[0] for layer in self.shared.layers])

    def add(self, rows: torch.Tensor) -> None:
        self.extremes = torch.stack(torch.cat([self.extremes, rows]).aminmax(dim=0))
        self.count += len(rows)
        # A few tokens can hold nearly all of the energy. A later norm shrinks those, so they count for less.
        squares = (rows - self.mean).square()
        sizes = squares @ self.energy
        weights = (sizes.median() / sizes).nan_to_num(1).clamp(max=1)
        self.squares, self.weight = self.squares + weights @ squares, self.weight + float(weights.sum())
        for form, total in zip(self.forms, self.steps, strict=True):
            changed = _applied(form, rows)
            low, high = changed.amin(1, keepdim=True), changed.amax(1, keepdim=True)
            total += weights @ torch.maximum(high / (LEVELS - _ZERO_POINTS), -low / _ZERO_POINTS).square()

    def products(self) -> int:
        return self.count * sum(layer.stored.size for layer in self.shared.layers)

    def choices(self, costs: Costs) -> list[Choice]:
        weights, found = self._weights().abs(), []
        (outputs, inputs), energy, variance = weights.shape, self.energy, self.squares / self.weight
        signal = 12 * float((energy * variance).sum()) + 1e-30  # a step's noise is a twelfth of its square
        for form, steps in zip(self.forms, self.steps, strict=True):
            gain = torch.ones_like(energy) if form.gain is None else form.gain
            of_weights = ((weights * gain).amax(1) / _WEIGHT_LEVELS).square().sum() * (variance / gain**2).sum()
            low, high = _applied(form, self.extremes).aminmax()
            static_step = (high.clamp(min=0) - low.clamp(max=0)) / LEVELS
            changes = (form.gain is not None) + (form.shift is not None)
            for mode, square in ((STATIC, static_step**2), (DYNAMIC, steps.min() / self.weight)):
                noise = float(square * (energy * gain**2).sum() + of_weights) * _CHANGE_PRICE**changes / signal
                paid = changes - (self.shared.is_attention and form.gain is not None)
                passes = paid * costs.row_pass_time(inputs) if self.shared.norm() is None else 0
                scaling = costs.row_scaling_time(inputs, outputs) if mode == DYNAMIC else 0
                time = self.count * (passes + scaling)
                found.append(Choice(form, mode, int(_ZERO_POINTS[steps.argmin()]), noise, time))
        return found


def _floored(values: torch.Tensor) -> torch.Tensor:
    """A channel that is nearly dead in a few samples may not be in others."""
    return values.clamp(min=float(values.mean()) / 8 + 1e-12)


def _applied(form: Form, rows: torch.Tensor) -> torch.Tensor:
    rows = rows if form.shift is None else rows - form.shift
    return rows if form.gain is None else rows / form.gain


def apply(match: tuple[SharedInput, Choice], draft: Draft) -> None:
    shared, choice = match
    draft.zero_points |= {key(layer.node): choice.zero_point for layer in shared.layers}
    names = [layer.name for layer in shared.layers if layer.name in draft.open_modes]
    draft.plan = draft.plan.changed({name: replace(draft.plan.layers[name], mode=choice.mode) for name in names})
    if choice.form.gain is not None or choice.form.shift is not None:
        apply_form(shared, choice.form, draft)


def apply_form(shared: SharedInput, form: Form, draft: Draft) -> None:
    draft.smoothed += 1
    value, name, builder = shared.value, f"{shared.value.name}_smooth", draft.builder
    gain = np.float32(1) if form.gain is None else form.gain.numpy()
    shift = np.float32(0) if form.shift is None else form.shift.numpy()
    if (norm := shared.norm()) is not None:
        scale, bias = np.asarray(constant(norm.inputs[1])), constant(operand(norm, 2))
        set_operand(norm, 1, builder.constant(f"{name}.scale", scale / gain))
        set_operand(norm, 2, builder.constant(f"{name}.bias", ((0 * scale if bias is None else bias) - shift) / gain))
    else:
        for op_type, numbers in (("Add", -shift), ("Mul", 1 / gain)):
            if np.ndim(numbers):
                value = builder.node(op_type, [value, builder.constant(f"{name}.numbers", numbers)], name)
                value.type = shared.value.type
    for layer in shared.layers:
        matrix, slot = layer.matrix()[0].numpy(), layer.bias_slot
        if form.shift is not None and slot is not None:
            bias = layer.bias_or_zeros() + matrix.astype(np.float64) @ shift
            set_operand(*slot, builder.constant(f"{layer.name}.bias", bias.astype(np.float32)))
        set_operand(layer.node, 1, builder.constant(f"{layer.name}.weight", layer.as_stored(matrix * gain)))
        set_operand(layer.node, 0, value)
