"""Integer weights for a layer that computes in float."""

import numpy as np
import onnx_ir as ir

from modeltool.core.targets import Target
from modeltool.load.onnxfile.graph import Builder


def float_weight(
    integers: ir.Value, scale: np.ndarray, axis: int, rank: int, name: str, target: Target, builder: Builder
) -> ir.Value:
    """The integers times a scale for each index of `axis`.

    ONNX Runtime folds Cast and Mul once, where a DequantizeLinear would run on every call.
    """
    if target.strict_integers:
        grid = {"scale": scale, "zero_point": np.zeros(len(scale), np.int8)}
        operands = [builder.constant(f"{name}.{role}", array) for role, array in grid.items()]
        return builder.node("DequantizeLinear", [integers, *operands], f"{name}_dq", axis=axis)
    floats = builder.node("Cast", [integers], f"{name}_cast", to=int(ir.DataType.FLOAT))
    factors = builder.constant(f"{name}.scale", scale.reshape([-1 if at == axis else 1 for at in range(rank)]))
    return builder.node("Mul", [floats, factors], f"{name}_dq")
