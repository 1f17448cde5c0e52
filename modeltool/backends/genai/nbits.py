"""Writing integer weights into the builder's float graphs as MatMulNBits, and reading such weights back."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import RemoveUnusedNodesPass

from modeltool.load.onnxfile.external import load_graph

BLOCK_SIZE = 32  # 16 is a third slower, and 64 has a third more error
_MICROSOFT = "com.microsoft"
_INT8_KERNEL = 4  # the `accuracy_level` at which each block of the input is rounded to 8 bits

# The inputs that scale and shift the result.
_NORM_WEIGHTS = {
    "LayerNormalization": (1, 2),
    "SimplifiedLayerNormalization": (1,),
    "SkipLayerNormalization": (2, 3),
    "SkipSimplifiedLayerNormalization": (2,),
}


@dataclass(frozen=True)
class NBits:
    """A matrix of outputs × inputs: (code − 2^(bits − 1)) · scale · gain.

    Zero points would cost a tenth of the speed.
    """

    name: str  # equal for the same matrix, such as a tied embedding and its head
    bits: int
    codes: torch.Tensor  # packed, as outputs × blocks × bytes
    scales: torch.Tensor  # outputs × blocks, in float16
    gains: torch.Tensor  # one for each input

    def matrix(self) -> torch.Tensor:
        codes = torch.from_numpy(_unpacked(self.codes.numpy(), self.bits)).view(*self.scales.shape, BLOCK_SIZE)
        return ((codes - 2 ** (self.bits - 1)) * self.scales[..., None]).flatten(1)[:, : len(self.gains)] * self.gains


def packed(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Bytes along the last axis. Of two 4-bit codes, the first takes the low half."""
    return codes if bits == 8 else codes[..., ::2] | codes[..., 1::2] << 4


def _unpacked(data: np.ndarray, bits: int) -> np.ndarray:
    codes = data[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)
    return codes.reshape(len(data), -1).astype(np.float32)


def _read(value: ir.Value) -> np.ndarray:
    assert value.const_value is not None
    return value.const_value.numpy()


def _constant(graph: ir.Graph, name: str, array: Any) -> ir.Value:
    value = ir.val(name, const_value=ir.tensor(np.ascontiguousarray(array), name=name))
    graph.register_initializer(value)
    return value


def _before(node: ir.Node, op: str, inputs: list[Any], domain: str = "", **attributes: Any) -> ir.Value:
    new = ir.node(op, inputs, attributes, domain=domain)
    node.prepend(new)
    return new.outputs[0]


def _replace(node: ir.Node, result: ir.Value) -> None:
    assert node.graph is not None
    old = node.outputs[0]
    result.name, result.type, result.shape = old.name, old.type, old.shape
    ir.convenience.replace_all_uses_with(old, result, replace_graph_outputs=True)
    node.graph.remove(node, safe=True)


def _unfuse_attention(graph: ir.Graph) -> None:
    """Attention holds its projections' weights, and only in float. MultiHeadAttention leaves them to MatMul."""
    for node in [node for node in graph if (node.domain, node.op_type) == (_MICROSOFT, "Attention")]:
        hidden, weight, bias, *others = node.inputs
        if weight and not any(others) and not node.attributes.get_int("do_rotary"):
            parts = np.split(_read(weight), np.cumsum(node.attributes.get_ints("qkv_hidden_sizes") or ())[:2], axis=1)
            weights = (_constant(graph, f"{weight.name}.{at}", part) for at, part in enumerate(parts))
            projections = [_before(node, "MatMul", [hidden, part]) for part in weights]
            kept: dict[str, Any] = {
                name: node.attributes[name].value for name in ("num_heads", "scale", "unidirectional")
            }
            _replace(node, _before(node, "MultiHeadAttention", [*projections, bias], _MICROSOFT, **kept))


def _fold_into_norm(scaled: ir.Value) -> None:
    """Let a normalisation's own weights apply the gains that follow it. The runtime multiplies them as it loads."""
    product = scaled.producer()
    assert product
    data, gain = product.inputs
    norm = data and data.producer()
    if data and norm and data is norm.outputs[0] and len(data.uses()) == 1 and not data.is_graph_output():
        for at in (at for at in _NORM_WEIGHTS.get(norm.op_type, ()) if at < len(norm.inputs) and norm.inputs[at]):
            norm.replace_input_with(at, _before(norm, "Mul", [norm.inputs[at], gain]))
            scaled.replace_all_uses_with(data)


def _gains_before(data: ir.Value) -> np.ndarray | int:
    """What `write_integers` multiplies a matrix's input by."""
    node = data.producer()
    if node and node.op_type in _NORM_WEIGHTS:
        node = weight.producer() if (weight := node.inputs[_NORM_WEIGHTS[node.op_type][0]]) else None
    gain = node.inputs[1] if node and node.op_type == "Mul" else None
    return _read(gain) if gain and gain.is_initializer() else 1


def write_integers(model: ir.Model, target: Path, integers: Callable[[np.ndarray], NBits | None]) -> None:
    """Save a graph, with each matrix and embedding table for which `integers` has an answer in that form."""
    graph = model.graph
    _unfuse_attention(graph)
    stored: dict[str, list[ir.Value]] = {}
    scaled: dict[tuple[ir.Value, bytes], ir.Value] = {}
    for node in [node for node in graph if node.op_type in ("MatMul", "Gather")]:
        is_table = node.op_type == "Gather"
        data, weight = node.inputs[:: -1 if is_table else 1]
        if not (data and weight and weight.is_initializer() and len(weight.shape or ()) == 2):
            continue
        matrix = _read(weight) if is_table else _read(weight).T
        if (found := integers(matrix)) is None:
            continue
        (outputs, inputs), gains = matrix.shape, found.gains.numpy()
        if (key := found.name) not in stored:
            arrays = {"codes": found.codes, "scales": found.scales, "gains": gains}
            stored[key] = [_constant(graph, f"{weight.name}.{part}", array) for part, array in arrays.items()]
            # The runtime folds this cast as it loads the file.
            stored[key][1] = _before(node, "Cast", [stored[key][1]], to=ir.DataType.FLOAT)
        codes, scales, gain = stored[key]
        layout: dict[str, Any] = {"bits": found.bits, "block_size": BLOCK_SIZE}
        if is_table:
            flat = _before(node, "Reshape", [codes, _before(node, "Constant", [], value_ints=[outputs, -1])])
            rows = _before(node, "GatherBlockQuantized", [flat, data, scales], _MICROSOFT, **layout)
            if inputs % BLOCK_SIZE:
                ends = [_before(node, "Constant", [], value_ints=[number]) for number in (0, inputs, -1)]
                rows = _before(node, "Slice", [rows, *ends])
            _replace(node, _before(node, "Mul", [rows, gain]))
            continue
        if (data, gains.tobytes()) not in scaled:
            scaled[data, gains.tobytes()] = _before(node, "Mul", [data, gain])
        layout |= {"K": inputs, "N": outputs, "accuracy_level": _INT8_KERNEL}
        operands = [scaled[data, gains.tobytes()], codes, scales]
        _replace(node, _before(node, "MatMulNBits", operands, _MICROSOFT, **layout))
    for value in scaled.values():
        _fold_into_norm(value)
    RemoveUnusedNodesPass()(model)
    ir.save(model, target, external_data=f"{target.name}.data")


def integer_matrices(file: Path, most_rows: int) -> Iterator[tuple[int, np.ndarray]]:
    """The bits of each MatMulNBits in anybody's graph, and the first rows of the matrix that it multiplies by."""
    for node in load_graph(file).graph:
        if node.op_type != "MatMulNBits":
            continue
        data, codes, scales, zero_points, *_ = (*node.inputs, None)
        assert data and codes and scales
        if (cast := scales.producer()) and cast.op_type == "Cast":
            scales = cast.inputs[0] or scales
        bits, size, outputs, inputs = (node.attributes.get_int(name, 4) for name in ("bits", "block_size", "N", "K"))
        if any(value and value.const_value is None for value in (codes, scales, zero_points)):
            continue
        steps = _read(scales).reshape(outputs, -1)[:most_rows].astype(np.float32)
        zeros = _read(zero_points).reshape(outputs, -1)[:most_rows] if zero_points else np.full_like(steps, 2**bits / 2)
        zeros = (_unpacked(zeros, bits) if zeros.dtype == np.uint8 else zeros)[:, : steps.shape[1]]
        values = _unpacked(_read(codes).reshape(outputs, -1)[:most_rows], bits).reshape(*steps.shape, size)
        matrix = ((values - zeros[..., None]) * steps[..., None]).reshape(len(steps), -1)[:, :inputs]
        yield bits, matrix * _gains_before(data)
