"""Where a quantized model cuts off the values of new data, because its calibration never reached so far."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import Builder, constant, copy_of, is_op, layer_name, operand, tidy
from modeltool.load.onnxfile.model import OnnxModel

_NOTABLE = 0.01  # of a tensor's energy, which leaves it 20 dB
_BEYOND_CALIBRATION = 10  # some grids cut on purpose, as for a rectifier, and then they cut the calibration data too


@dataclass(frozen=True)
class Clipped:
    layer: str  # the one that makes the tensor, or an input's name
    percent: float  # of the tensor's energy that is cut off
    range: tuple[float, float]


def clipped_tensors(model: OnnxModel, data: Iterable[Arrays], calibration: Iterable[Arrays]) -> tuple[Clipped, ...]:
    """The tensors that lose much more of `data` than of `calibration`, in the order in which they are computed."""
    probed, grids = _with_probes(model)
    if not grids:
        return ()
    runner = OnnxRunner(probed, optimise=False)

    def shares(batches: Iterable[Arrays]) -> np.ndarray:
        lost, whole = np.sum([runner(batch)["energies"].reshape(-1, 2, len(grids)).sum(0) for batch in batches], 0)
        return lost / whole.clip(min=1e-30)

    if not (new := shares(data)).max() > _NOTABLE:
        return ()
    is_notable = (new > _NOTABLE) & (new > _BEYOND_CALIBRATION * shares(calibration))
    return tuple(replace(grids[at], percent=100 * float(new[at])) for at in np.flatnonzero(is_notable))


def _with_probes(model: OnnxModel) -> tuple[OnnxModel, list[Clipped]]:
    """A copy whose only output holds, for each grid, the energy that it cuts off, and then the whole energy."""
    ir_model = copy_of(model.ir_model)
    builder, grids, lost, whole = Builder(ir_model.graph), [], [], []
    flat = builder.constant("flat", np.array([-1]))

    def energy(value: ir.Value) -> ir.Value:
        return builder.node("ReduceSumSquare", [builder.node("Reshape", [value, flat], "values")], "energy")

    for node in [node for node in ir_model.graph if is_op(node, "QuantizeLinear")]:
        value, scale, zero = node.inputs[0], constant(node.inputs[1]), constant(operand(node, 2))
        if value is None or scale is None or zero is None or scale.size > 1 or zero.dtype.kind not in "iu":
            continue
        low, high = (
            (end - int(zero.item())) * scale.item() for end in (np.iinfo(zero.dtype).min, np.iinfo(zero.dtype).max)
        )
        maker = value.producer()
        if low == 0 and maker is not None:  # the grid stands in for a rectifier
            value = builder.node("Relu", [value], "rectified")
        kept = builder.node(
            "Clip", [value, *(builder.constant("end", np.float32(bound)) for bound in (low, high))], "kept"
        )
        lost.append(energy(builder.node("Sub", [value, kept], "cut")))
        whole.append(energy(value))
        grids.append(Clipped(layer_name(maker) if maker else value.name or "", 0, (low, high)))
    if grids:
        ir_model.graph.outputs.clear()
        ir_model.graph.outputs.append(builder.node("Concat", [*lost, *whole], "energies", axis=0))
        ir_model.graph.outputs[0].name = "energies"
        tidy(ir_model)
    return replace(model, ir_model=ir_model, path=None), grids
