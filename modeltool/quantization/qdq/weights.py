"""The nodes that turn stored integers back into floats."""

import numpy as np
import onnx_ir as ir

from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import Builder


def dequantized(
    codes: ir.Value | np.ndarray, scale: np.ndarray, zero: np.ndarray | None, name: str, builder: Builder, axis: int = 0
) -> ir.Value:
    """A DequantizeLinear with one scale, or one for each index of `axis`."""
    inputs = [codes if isinstance(codes, ir.Value) else builder.constant(name, codes)]
    inputs.append(builder.constant(f"{name}.scale", scale.astype(np.float32)))
    inputs += [] if zero is None else [builder.constant(f"{name}.zero_point", zero)]
    return builder.node("DequantizeLinear", inputs, f"{name}_dq", axis=axis if scale.ndim else None)


def float_weight(
    integers: ir.Value, scale: np.ndarray, axis: int, rank: int, name: str, target: Target, builder: Builder
) -> ir.Value:
    """For a layer that computes in float: the integers times a scale for each index of `axis`.

    ONNX Runtime folds Cast and Mul once, where a DequantizeLinear would run on every call.
    """
    if target.strict_integers:
        return dequantized(integers, scale, np.zeros(len(scale), np.int8), name, builder, axis)
    floats = builder.node("Cast", [integers], f"{name}_cast", to=int(ir.DataType.FLOAT))
    factors = builder.constant(f"{name}.scale", scale.reshape([-1 if at == axis else 1 for at in range(rank)]))
    return builder.node("Mul", [floats, factors], f"{name}_dq")
