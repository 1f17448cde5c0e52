"""Resize. Along each axis it is a product with a matrix, which ONNX Runtime shows when it resizes the identity."""

import numpy as np
import onnx_ir as ir

from modeltool.backends.litert.operators import INT32, constant, emit
from modeltool.backends.litert.rules.call import Call, NoLiteRtForm, Rule
from modeltool.backends.litert.rules.layers import dense
from modeltool.backends.litert.rules.moves import taken
from modeltool.backends.litert.views import NHWC, View, viewed
from modeltool.backends.onnxruntime.session import open_session


def _matrix(call: Call, axis: int) -> np.ndarray:
    """Outputs × inputs."""
    size, scales = call.x.shape[axis], call.constant(2, ())
    axes = [at % call.x.rank for at in call.attribute("axes", range(call.x.rank))]
    if len(scales):
        target = [ir.val("scales", const_value=ir.tensor(np.array([1, scales[axes.index(axis)]], np.float32)))]
    else:
        target = [ir.val("sizes", const_value=ir.tensor(np.array([size, call.shape[axis]], np.int64)))]
    identity = ir.val("identity", ir.DataType.FLOAT, [size, size])
    attributes = {name: value for name, value in call.node.attributes.items() if name != "axes"}
    node = ir.node("Resize", [identity, None, *[None] * (not len(scales)), *target], attributes)
    graph = ir.Graph([identity], node.outputs, nodes=[node], initializers=target, opset_imports={"": 19}, name="probe")
    session = open_session(ir.Model(graph, ir_version=9), "a Resize", "cpu")
    return session.run(None, {"identity": np.eye(size, dtype=np.float32)})[0].T


def bilinear_matrix(outputs: int, inputs: int, alignCorners: bool, halfPixelCenters: bool) -> np.ndarray:
    """The matrix of LiteRT's own operator."""
    step = (inputs - 1) / (outputs - 1) if alignCorners and outputs > 1 else inputs / outputs
    places = (np.arange(outputs) + halfPixelCenters / 2) * step - halfPixelCenters / 2
    return (1 - np.abs(places.clip(0, inputs - 1)[:, None] - np.arange(inputs))).clip(min=0)


def _resize(call: Call) -> View:
    x, mode, scales = call.x, call.attribute("coordinate_transformation_mode", "half_pixel"), call.constant(2, ())
    call.constant(3)
    if mode == "tf_crop_and_resize" or call.attribute("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise NoLiteRtForm("it crops, or keeps the aspect ratio")
    scaled = [axis % x.rank for axis, scale in zip(call.attribute("axes", range(x.rank)), scales) if scale != 1]  # noqa: B905
    changed = [axis for axis in range(x.rank) if axis in scaled or x.shape[axis] != call.shape[axis]]
    matrices = {axis: _matrix(call, axis) for axis in changed}
    options = {"alignCorners": mode == "align_corners", "halfPixelCenters": "half_pixel" in mode}
    is_planar = x.rank == 4 and min(changed, default=0) > 1 and call.attribute("mode") == "linear"
    if is_planar and all(np.allclose(m, bilinear_matrix(*m.shape, **options), atol=1e-3) for m in matrices.values()):
        inputs, shape = [x.laid(NHWC), constant(call.shape[2:], INT32)], [call.shape[axis] for axis in NHWC]
        return viewed(emit("RESIZE_BILINEAR", inputs, shape, None, **options), NHWC)
    for axis in (axis for axis in x.order[::-1] if axis in matrices):  # the shortest copies while the tensor is small
        matrix = matrices[axis]
        x = taken(x, axis, matrix.argmax(1)) if np.isin(matrix, (0, 1)).all() else dense(x, matrix, axis)
    return x


RULES: dict[str, Rule] = {"Resize": _resize}
