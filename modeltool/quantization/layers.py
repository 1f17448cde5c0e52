"""A Conv, ConvTranspose, Gemm or MatMul node as a matrix product: groups × outputs × columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import cast

import numpy as np
import onnx_ir as ir
import torch

from modeltool.load.onnxfile.graph import (
    LAYER_TYPES,
    attribute,
    bias_add,
    constant,
    is_constant,
    is_op,
    layer_name,
    operand,
    sole_consumer,
)


def obstacle(node: ir.Node) -> str | None:
    """Why a node of one of the layer types has no weights to quantize."""
    weight, bias = constant(node.inputs[1]), operand(node, 2)
    if weight is None:
        return "it multiplies two activations" if is_op(node, "MatMul") else "its weight is computed"
    if weight.dtype != np.float32:
        return f"its weight is {weight.dtype}, not float32"
    if is_constant(node.inputs[0]) or (is_op(node, "MatMul") and weight.ndim != 2) or not weight.size:
        return "it is not a matrix of weights applied to an activation"
    if bias is not None and not (is_constant(bias) and np.ndim(constant(bias)) == 1):  # type: ignore[arg-type]
        return "its bias is not one constant a channel"
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1) != 1 or attribute(node, "beta", 1) != 1:
        return "it scales or transposes its operands"
    return None


def is_layer(node: ir.Node) -> bool:
    return is_op(node, *LAYER_TYPES) and obstacle(node) is None


def layers_of(graph: ir.Graph) -> list["Layer"]:
    return [Layer(node) for node in graph if is_layer(node)]


@dataclass(frozen=True, eq=False)
class Layer:
    node: ir.Node

    @property
    def name(self) -> str:
        return layer_name(self.node)

    @property
    def is_dense(self) -> bool:
        return is_op(self.node, "Gemm", "MatMul")

    @property
    def input(self) -> ir.Value:
        return cast(ir.Value, self.node.inputs[0])

    @property
    def stored(self) -> np.ndarray:
        return np.asarray(constant(self.node.inputs[1]))

    @property
    def is_conv(self) -> bool:
        return is_op(self.node, "Conv")

    @property
    def groups(self) -> int:
        return attribute(self.node, "group", 1) if self.is_conv else 1

    @property
    def output_axis(self) -> int:
        """The axis of the stored weight that gets a scale for each index."""
        return 0 if self.is_conv or attribute(self.node, "transB", 0) else 1

    @property
    def columns(self) -> int:
        return self.stored.size // self.stored.shape[self.output_axis]

    @property
    def is_depthwise(self) -> bool:
        return self.is_conv and self.groups > 1 and self.stored.shape[:2] == (self.groups, 1)

    @property
    def is_padded(self) -> bool:
        return attribute(self.node, "auto_pad", "NOTSET").startswith("SAME") or any(attribute(self.node, "pads", ()))

    def by_input(self, vector: np.ndarray) -> np.ndarray:
        """One number for each input channel of a convolution, laid out to broadcast against its weight."""
        outputs, width, *kernel = self.stored.shape
        grouped = np.broadcast_to(vector, self.groups * width).reshape(self.groups, width)
        return grouped.repeat(outputs // self.groups, 0).reshape(outputs, width, *[1] * len(kernel))

    def by_output(self, vector: np.ndarray) -> np.ndarray:
        return vector.reshape([-1 if axis == self.output_axis else 1 for axis in range(self.stored.ndim)])

    @property
    def has_patches(self) -> bool:
        return not is_op(self.node, "ConvTranspose")

    @property
    def bias_slot(self) -> tuple[ir.Node, int] | None:
        """Where the bias is, or could be put."""
        return bias_add(self.node) if is_op(self.node, "MatMul") else (self.node, 2)

    @property
    def skip_path(self) -> ir.Value | None:
        """The tensor that is added to the layer's output."""
        output = (self.bias_slot[0] if self.bias_slot else self.node).outputs[0]
        node = sole_consumer(output)
        others = [value for value in node.inputs if value is not output] if node and is_op(node, "Add") else []
        return others[0] if others and not is_constant(others[0]) else None

    def bias(self) -> np.ndarray | None:
        return None if self.bias_slot is None else constant(operand(*self.bias_slot))

    def bias_or_zeros(self) -> np.ndarray:
        return np.zeros(self.stored.shape[self.output_axis], np.float32) if (bias := self.bias()) is None else bias

    def matrix(self) -> torch.Tensor:
        weight = torch.tensor(np.moveaxis(self.stored, self.output_axis, 0))
        return weight.reshape(self.groups, len(weight) // self.groups, -1)

    def as_stored(self, matrix: np.ndarray) -> np.ndarray:
        shape = np.moveaxis(self.stored, self.output_axis, 0).shape
        return np.ascontiguousarray(np.moveaxis(matrix.reshape(shape), 0, self.output_axis))

    def partners(self) -> torch.Tensor:
        """For each column, the one whose product the x86 kernel adds to its own first, or −1.

        The kernel runs over the taps, and within each tap over the channels, two at a time.
        """
        taps, columns = prod(self.stored.shape[2:]), self.columns
        order = torch.arange(columns).view(-1, taps).T.flatten()
        firsts, seconds = order[0 : columns - 1 : 2], order[1::2]
        partners = torch.full((columns,), -1)
        partners[firsts], partners[seconds] = seconds, firsts
        return partners

    def pads(self, sizes: tuple[int, ...]) -> list[int]:
        """Before and after each spatial axis, in ONNX's order."""
        return window_pads(self.node, self.stored.shape[2:], sizes)

    def _windows(self, values: torch.Tensor) -> torch.Tensor:
        """A view of samples × positions… × channels × taps…"""
        rank, pads = values.ndim - 2, self.pads(tuple(values.shape[2:]))
        last_axis_first = [pads[at + side] for at in range(rank)[::-1] for side in (0, rank)]
        values = torch.nn.functional.pad(values, last_axis_first) if any(pads) else values
        for axis, (reach, step, gap) in enumerate(_window_axes(self.node, self.stored.shape[2:])):
            values = values.unfold(2 + axis, reach, step)[..., ::gap]
        return values.movedim(1, 1 + rank)

    def patch_sum(self, values: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The sum of all patches, as groups × columns, and their number."""
        if not self.is_conv:
            rows = values.reshape(-1, values.shape[-1])
            return rows.sum(0, keepdim=True).double(), len(rows)
        windows = self._windows(values.sum(0, keepdim=True))
        positions = list(range(values.ndim - 1))
        count = len(values) * prod(windows.shape[: len(positions)])
        return windows.sum(positions).reshape(self.groups, -1).double(), count

    def sample_patches(self, values: torch.Tensor, count: int, random: np.random.Generator) -> torch.Tensor:
        """Up to `count` patches, as groups × rows × columns."""
        total = prod(self._windows(values[:, :1]).shape[: values.ndim - 1] if self.is_conv else values.shape[:-1])
        return self.patches_at(values, _some(total, count, random).to(values.device))

    def patches_at(self, values: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        """The patches that give these rows of the output, as groups × rows × columns."""
        if not self.is_conv:
            return values.reshape(-1, values.shape[-1])[rows][None]
        # Whole pixels are copied far faster than rows of three taps, so each tap looks up its pixel by number.
        pixels = values.movedim(1, -1).reshape(-1, values.shape[1])
        numbers = torch.arange(1, len(pixels) + 1, device=values.device).view(len(values), 1, *values.shape[2:])
        windows = self._windows(numbers)
        chosen = np.unravel_index(rows.cpu().numpy(), windows.shape[: values.ndim - 1])
        taps = windows[tuple(torch.from_numpy(index).to(values.device) for index in chosen)].flatten(1)
        patches = pixels.index_select(0, (taps.flatten() - 1).clamp(min=0)).view(*taps.shape, -1)
        patches[taps == 0] = 0  # the padding
        return patches.mT.reshape(len(taps), self.groups, -1).transpose(0, 1)

    def rows(self, values: torch.Tensor) -> torch.Tensor:
        """The layer's input or output, as a row of channels for each sample and position."""
        values = values if self.is_dense else values.movedim(1, -1)
        return values.reshape(-1, values.shape[-1])


def window_pads(node: ir.Node, kernel: Sequence[int], sizes: Sequence[int]) -> list[int]:
    """The padding of a convolution or a pool on an input of these spatial sizes, in ONNX's order."""
    mode, rank = attribute(node, "auto_pad", "NOTSET"), len(sizes)
    if not mode.startswith("SAME"):
        return list(attribute(node, "pads", [0] * 2 * rank))
    axes = zip(sizes, _window_axes(node, kernel), strict=True)
    totals = [max(0, (-(-n // step) - 1) * step + reach - n) for n, (reach, step, _) in axes]
    halves = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return halves[0] + halves[1] if mode == "SAME_UPPER" else halves[1] + halves[0]


def _window_axes(node: ir.Node, kernel: Sequence[int]) -> list[tuple[int, int, int]]:
    """For each spatial axis: the kernel's reach, the stride and the dilation."""
    strides, dilations = (attribute(node, name, [1] * len(kernel)) for name in ("strides", "dilations"))
    return [((size - 1) * gap + 1, step, gap) for size, step, gap in zip(kernel, strides, dilations, strict=True)]


def _some(total: int, count: int, random: np.random.Generator) -> torch.Tensor:
    return torch.from_numpy(np.sort(random.choice(total, min(count, total), replace=False)))


def pool_before(layer: Layer) -> ir.Node | None:
    """The global pool whose means a dense layer reads."""
    producer = layer.input.producer() if layer.is_dense else None
    while producer is not None and is_op(producer, "Reshape", "Flatten", "Squeeze") and producer.inputs[0]:
        producer = producer.inputs[0].producer()
    return producer if is_op(producer, "GlobalAveragePool") else None
