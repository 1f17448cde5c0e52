"""Dataflow, as the fold planner sees it. A torch trace and an ONNX graph both become this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch

Kind = Literal["norm", "layer", "move", "average", "maximum", "concat", "add", "other"]


@dataclass(frozen=True)
class Norm:
    """A BN layer: y = weight · (x − mean) / √(var + eps) + bias along axis 1. The strings name its tensors."""

    name: str
    mean: str
    var: str
    weight: str
    bias: str
    eps: float
    has_affine: bool = True  # if not, `weight` and `bias` name tensors that a fold may add
    removal: Literal["drop_norm", "keep_children", "bypass_norm"] = "drop_norm"


@dataclass(frozen=True)
class FlowLayer:
    """A convolution or a linear layer."""

    name: str
    weight: str
    bias: str
    has_bias: bool
    layout: Literal["out_in", "in_out"]  # of the weight's first two axes; 'in_out' as in ConvTranspose
    channel_axis: int  # of its input and output
    groups: int = 1
    # Whether every output sums over all of the kernel's taps. If not, a shifted input is no constant bias.
    sees_whole_kernel: bool = True


@dataclass(eq=False)
class Value:
    shape: tuple[int, ...]
    producer: "Op | None" = None
    uses: list["Op"] = field(default_factory=list)


@dataclass(eq=False)
class Op:
    """One operator. Folds may pass through its `inputs`; every tensor that it reads has it in `uses`."""

    kind: Kind
    title: str
    inputs: list[Value] = field(default_factory=list)
    output: Value | None = None
    norm: Norm | None = None
    layer: FlowLayer | None = None
    obstacle: str | None = None  # why this norm or layer must not change
    move: Callable[[torch.Tensor], torch.Tensor] | None = None  # repeats a move on other values
    axes: tuple[int, ...] = ()  # those pooled over, or the one joined along
    input_changes_later: bool = False  # a norm whose input is overwritten while its output is still read


@dataclass(frozen=True)
class Flow:
    ops: list[Op]
    idle: dict[str, str]  # BN layers that never became an op, with the reason


def connect(op: Op, inputs: list[Value], output: Value | None) -> Op:
    op.inputs, op.output = inputs, output
    for value in inputs:
        value.uses.append(op)
    if output is not None:
        output.producer = op
    return op
