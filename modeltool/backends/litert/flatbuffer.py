"""Packing LiteRT's tensors and operators into a flatbuffer."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from modeltool.backends.litert.operators import Grid, Operator, Tensor, operators_for
from modeltool.backends.litert.versions import oldest_runtime, version_of
from modeltool.core.version import VERSION
from modeltool.load.tflite import schema, serialized

_SCHEMA_VERSION, _SIGNATURE = 3, "serving_default"
MIN_RUNTIME_KEY, _RELEASE_BYTES = "min_runtime_version", 16  # as TensorFlow's converter writes it
_OPTIONS = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), "Pool2D"),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD"), "Reducer"),
    "CONV_2D": "Conv2D",
    "DEPTHWISE_CONV_2D": "DepthwiseConv2D",
    "BATCH_MATMUL": "BatchMatMul",
}  # the other tables of options are named after their operator


def pack(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> bytes:
    """The file's bytes. Its one signature has the inputs and outputs under the given names."""
    tfl, operators = schema(), operators_for(outputs.values())
    used = [*inputs.values(), *(tensor for op in operators for tensor in (*op.inputs, *op.outputs) if tensor)]
    indices = {tensor: index for index, tensor in enumerate(dict.fromkeys([*used, *outputs.values()]))}
    names = {tensor: name for name, tensor in (*outputs.items(), *inputs.items())}
    buffers = {b"": 0}  # equal constants share one, and the first stands for no data

    def buffer_of(data: bytes) -> int:
        return buffers.setdefault(data, len(buffers))

    tensors = [
        tfl.TensorT(
            shape=list(tensor.shape),
            type=getattr(tfl.TensorType, tensor.dtype.name.upper()),
            buffer=0 if tensor.data is None else buffer_of(tensor.data.tobytes()),
            name=names.get(tensor) or f"{tensor.name or 'constant'};{index}",
            quantization=_quantization(tensor.grid),
            hasRank=True,
        )
        for tensor, index in indices.items()
    ]
    kinds = {op: (op.code, version_of(op)) for op in operators}
    codes = list(dict.fromkeys(kinds.values()))
    steps = [
        tfl.OperatorT(
            codes.index(kinds[op]),
            [-1 if tensor is None else indices[tensor] for tensor in op.inputs],
            [indices[tensor] for tensor in op.outputs],
            *_options(op),
        )
        for op in operators
    ]
    ends = [[indices[tensor] for tensor in side.values()] for side in (inputs, outputs)]
    maps = [[tfl.TensorMapT(name, indices[tensor]) for name, tensor in side.items()] for side in (inputs, outputs)]
    model = tfl.ModelT(
        version=_SCHEMA_VERSION,
        operatorCodes=[_operator_code(*code) for code in codes],
        subgraphs=[tfl.SubGraphT(tensors, *ends, steps, "main")],
        description=f"modeltool {VERSION}",
        signatureDefs=[tfl.SignatureDefT(*maps, _SIGNATURE)],
        metadata=[tfl.MetadataT(MIN_RUNTIME_KEY, len(buffers))],
    )
    return serialized(model, [*buffers, oldest_runtime(codes).encode().ljust(_RELEASE_BYTES, b"\0")])


def _quantization(grid: Grid | None) -> Any:
    if grid is None:
        return None
    scales, zero_points = np.array(grid.scales, np.float32), np.full(len(grid.scales), grid.zero_point, np.int64)
    return schema().QuantizationParametersT(scale=scales, zeroPoint=zero_points, quantizedDimension=grid.axis)


def _options(op: Operator) -> tuple[Any, ...]:
    if not op.options:
        return ()
    table = _OPTIONS.get(op.code, op.code.title().replace("_", "")) + "Options"
    return getattr(schema().BuiltinOptions, table), getattr(schema(), f"{table}T")(**op.options)


def _operator_code(code: str, version: int) -> Any:
    number = getattr(schema().BuiltinOperator, code)
    return schema().OperatorCodeT(deprecatedBuiltinCode=min(number, 127), builtinCode=number, version=version)
