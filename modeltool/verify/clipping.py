"""Where a quantized model cuts off the values of new data, because its calibration never reached so far."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import constant, is_op, layer_name, operand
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
    grids = dict(_grids(model))
    if not grids:
        return ()
    runner = OnnxRunner(model, inner=[value.name or "" for value in grids], optimise=False)

    def shares(batches: Iterable[Arrays]) -> np.ndarray:
        energies = np.zeros((len(grids), 2))
        for tensors in (batch | runner(batch) for batch in batches):
            for row, (value, (low, high)) in zip(energies, grids.items(), strict=True):
                values = tensors[value.name or ""].ravel().astype(np.float32, copy=False)
                values = values.clip(min=0) if low == 0 and value.producer() else values  # it stands in for a ReLU
                row += np.square(values - values.clip(low, high)).sum(), values @ values
        return energies[:, 0] / energies[:, 1].clip(min=1e-30)

    if not (new := shares(data)).max() > _NOTABLE:
        return ()
    is_notable = (new > _NOTABLE) & (new > _BEYOND_CALIBRATION * shares(calibration))
    return tuple(
        Clipped(layer_name(maker) if (maker := value.producer()) else value.name or "", 100 * float(new[at]), ends)
        for at, (value, ends) in enumerate(grids.items())
        if is_notable[at]
    )


def _grids(model: OnnxModel) -> Iterator[tuple[ir.Value, tuple[float, float]]]:
    """Each tensor that is rounded to a fixed grid, with the grid's ends."""
    for node in (node for node in model.graph if is_op(node, "QuantizeLinear")):
        value, scale, zero = node.inputs[0], constant(node.inputs[1]), constant(operand(node, 2))
        if value is not None and scale is not None and zero is not None and scale.size == 1 and zero.dtype.kind in "iu":
            codes = np.iinfo(zero.dtype)
            yield value, ((codes.min - zero.item()) * scale.item(), (codes.max - zero.item()) * scale.item())
