"""ONNX operators in torch, one row each. Each takes its node, and then its inputs."""

import functools
import operator
from collections.abc import Callable
from math import prod
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor
from torch.nn import functional

from modeltool.load.onnxfile.graph import attribute
from modeltool.load.onnxfile.patterns import hard_terms
from modeltool.quantization.trainable import windows


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _node, *inputs: function(*inputs)


def _folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda _node, *inputs: functools.reduce(function, inputs)


def _axes(node: ir.Node, given: Tensor | None) -> list[int]:
    return list(attribute(node, "axes", ())) if given is None else given.flatten().tolist()


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
        if not (chosen := _axes(node, axes)) and attribute(node, "noop_with_empty_axes", 0):
            return x
        return function(x, dim=chosen or list(range(x.ndim)), keepdim=bool(attribute(node, "keepdims", 1)))

    return reduce


def _gemm(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = (x.T if attribute(node, "transA", 0) else x) @ (weight.T if attribute(node, "transB", 0) else weight)
    return attribute(node, "alpha", 1) * product + (0 if bias is None else attribute(node, "beta", 1) * bias)


def _divide(x: Tensor, y: Tensor) -> Tensor:
    return torch.div(x, y, rounding_mode=None if x.is_floating_point() else "trunc")


def _clip(x: Tensor, low: Tensor | None = None, high: Tensor | None = None) -> Tensor:
    bounds = [None if bound is None else bound.item() for bound in (low, high)]
    return x if bounds == [None, None] else x.clamp(*bounds)


def _hard_sigmoid(node: ir.Node, x: Tensor) -> Tensor:
    slope, offset = hard_terms(node)
    return (slope * x + offset).clamp(0, 1)


def _batch_norm(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor) -> Tensor:
    scale, shape = weight / (variance + attribute(node, "epsilon", 1e-5)).sqrt(), (-1, *[1] * (x.ndim - 2))
    return torch.addcmul((bias - mean * scale).view(shape), x, scale.view(shape))


def _layer_norm(node: ir.Node, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    normal = functional.layer_norm(x, x.shape[attribute(node, "axis", -1) :], eps=attribute(node, "epsilon", 1e-5))
    return normal * weight + (0 if bias is None else bias)


def _reshape(node: ir.Node, x: Tensor, shape: Tensor) -> Tensor:
    keeps = not attribute(node, "allowzero", 0)
    return x.reshape([x.shape[at] if keeps and size == 0 else size for at, size in enumerate(shape.tolist())])


def _unsqueeze(node: ir.Node, x: Tensor, axes: Tensor | None = None) -> Tensor:
    chosen = _axes(node, axes)
    return functools.reduce(torch.unsqueeze, sorted(axis % (x.ndim + len(chosen)) for axis in chosen), x)


def _split(node: ir.Node, x: Tensor, sizes: Tensor | None = None) -> tuple[Tensor, ...]:
    axis = attribute(node, "axis", 0)
    return x.split(-(-x.shape[axis] // len(node.outputs)) if sizes is None else sizes.tolist(), axis)


def _slice(x: Tensor, starts: Tensor, ends: Tensor, axes: Tensor | None = None, steps: Tensor | None = None) -> Tensor:
    for at, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        axis, step = at if axes is None else int(axes[at]) % x.ndim, 1 if steps is None else int(steps[at])
        kept = range(x.shape[axis])[start:end:step]
        x = x[(slice(None),) * axis + (slice(kept.start, kept.stop, step) if step > 0 else list(kept),)]
    return x


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(slice(None),) * (attribute(node, "axis", 0) % x.ndim) + (indices.long(),)]


def _gather_elements(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = attribute(node, "axis", 0)
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_by_coordinates(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    """The last axis of `indices` holds coordinates. The batch's axes come before them, each with its own number."""
    count, rank = attribute(node, "batch_dims", 0), indices.ndim - 1
    own = [torch.arange(x.shape[at], device=x.device).view(-1, *[1] * (rank - at - 1)) for at in range(count)]
    return x[(*own, *indices.unbind(-1))]


def _depth_to_space(node: ir.Node, x: Tensor) -> Tensor:
    size = attribute(node, "blocksize")
    if attribute(node, "mode", "DCR") == "DCR":
        x = x.unflatten(1, (size * size, -1)).transpose(1, 2).flatten(1, 2)
    return functional.pixel_shuffle(x, size)


def _shape(node: ir.Node, x: Tensor) -> Tensor:
    sizes = x.shape[attribute(node, "start", 0) : attribute(node, "end")]
    return torch.tensor(sizes, dtype=torch.int64, device=x.device)


def _cast(node: ir.Node, x: Tensor) -> Tensor:
    return x.to(getattr(torch, ir.DataType(attribute(node, "to")).numpy().name))


_UNARY = "Abs Ceil Cos Erf Exp Floor Log Neg Reciprocal Relu Sigmoid Sin Sqrt Tanh"
OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _UNARY.split()},
    **{name: _plain(getattr(functional, name.lower())) for name in ("HardSwish", "Mish", "Softplus")},
    **{name: _plain(getattr(operator, name.lower())) for name in ("Add", "Sub", "Mul", "MatMul", "Pow")},
    "Conv": windows.convolution,
    "ConvTranspose": windows.transposed_convolution,
    "MaxPool": windows.max_pool,
    "AveragePool": windows.average_pool,
    "Pad": windows.pad,
    "Resize": windows.resize,
    "GlobalAveragePool": _plain(lambda x: x.mean(list(range(2, x.ndim)), keepdim=True)),
    "GlobalMaxPool": _plain(lambda x: x.amax(list(range(2, x.ndim)), keepdim=True)),
    "Gemm": _gemm,
    "Einsum": lambda node, *inputs: torch.einsum(attribute(node, "equation"), *inputs),
    "Div": _plain(_divide),
    "Sum": _folded(operator.add),
    "Max": _folded(torch.maximum),
    "Min": _folded(torch.minimum),
    "Where": _plain(torch.where),
    "IsNaN": _plain(torch.isnan),
    "Clip": _plain(_clip),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, attribute(node, "alpha", 0.01)),
    "PRelu": _plain(lambda x, slopes: torch.where(x < 0, x * slopes, x)),
    "Elu": lambda node, x: functional.elu(x, attribute(node, "alpha", 1.0)),
    "Gelu": lambda node, x: functional.gelu(x, approximate=attribute(node, "approximate", "none")),
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "LogSoftmax": lambda node, x: x.log_softmax(attribute(node, "axis", -1)),
    "BatchNormalization": _batch_norm,
    "LayerNormalization": _layer_norm,
    "InstanceNormalization": lambda node, x, weight, bias: functional.group_norm(
        x, x.shape[1], weight, bias, attribute(node, "epsilon", 1e-5)
    ),
    "ReduceMean": _reduction(torch.mean),
    "ReduceSum": _reduction(torch.sum),
    "ReduceMax": _reduction(torch.amax),
    "ReduceMin": _reduction(torch.amin),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "Identity": _plain(lambda x: x),
    "Cast": _cast,
    "Shape": _shape,
    "Reshape": _reshape,
    "Flatten": lambda node, x: x.reshape(prod(x.shape[: attribute(node, "axis", 1)]), -1),
    "Transpose": lambda node, x: x.permute(*attribute(node, "perm", range(x.ndim)[::-1])),
    "Squeeze": lambda node, x, axes=None: x.squeeze(_axes(node, axes) or list(range(x.ndim))),
    "Unsqueeze": _unsqueeze,
    "Concat": lambda node, *inputs: torch.cat(inputs, attribute(node, "axis")),
    "Split": _split,
    "Slice": _plain(_slice),
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_by_coordinates,
    "Tile": _plain(lambda x, repeats: x.repeat(repeats.tolist())),
    "Expand": _plain(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist())))),
    "DepthToSpace": _depth_to_space,
}
