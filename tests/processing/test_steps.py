"""Each step gives the same in NumPy and in a graph, and what the library that it stands for gives."""

import cv2
import numpy as np
import onnx_ir as ir
import onnxruntime
import pytest
import torch
import torchvision
from PIL import Image
from torchvision.transforms import v2

from modeltool.load.data.image_steps import Frame, Grey, Resize
from modeltool.processing import after
from modeltool.processing.after import Columns
from modeltool.processing.graph import OPSET, emitter


def in_graph(steps, values, *wanted):
    """Emit the steps, with `values` as the graph's inputs, and run them in ONNX Runtime."""
    graph, feeds = ir.Graph([], [], nodes=[], opset_imports={"": OPSET}, name="steps"), {}

    def fed(name, value):
        if isinstance(value, dict):
            return {key: fed(key, item) for key, item in value.items()}
        feeds[name] = array = np.asarray(value)
        graph.inputs.append(
            ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape if array.ndim == 1 else [None] * array.ndim)
        )
        return graph.inputs[-1]

    op, values = emitter(graph), fed("", values)
    for step in steps:
        values |= step.emit(op, values)
    graph.outputs.extend(values[name] for name in wanted)
    return onnxruntime.InferenceSession(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString()).run(None, feeds)


def smooth(random):
    return Image.fromarray(random.integers(0, 256, (5, 5, 3), np.uint8)).resize(random.integers(9, 200, 2).tolist())


def pixels_of(picture):
    size = picture.size[::-1]
    return {"image": np.asarray(picture)[None], "original": size, "resized": size}


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_resize_and_crop_are_torchvisions(seed, interpolation):
    random = np.random.default_rng(seed)
    picture, side, crop = smooth(random), int(random.integers(20, 70)), tuple(random.integers(16, 60, 2).tolist())
    wanted = np.asarray(v2.CenterCrop(crop)(v2.Resize(side, v2.InterpolationMode(interpolation))(picture)), int)
    steps = Resize("shorter_side", (side,), interpolation, True), Frame(crop, 0)
    np.testing.assert_array_equal(steps[1].run(steps[0].run(picture)), wanted)
    np.testing.assert_allclose(in_graph(steps, pixels_of(picture), "image")[0][0], wanted, atol=2)


@pytest.mark.parametrize("seed", range(12))
def test_a_letterbox_is_opencvs(seed):
    picture = smooth(np.random.default_rng(seed))
    ratio = min(48 / picture.height, 64 / picture.width)
    width, height = (round(side * ratio) for side in picture.size)
    wanted, top, left = np.full((48, 64, 3), 114), (48 - height) // 2, (64 - width) // 2
    wanted[top : top + height, left : left + width] = cv2.resize(np.asarray(picture), (width, height))
    steps = Resize("fit", (48, 64), "bilinear", False), Frame((48, 64), 114)
    np.testing.assert_allclose(steps[1].run(steps[0].run(picture)), wanted, atol=1)
    image, offset = in_graph(steps, pixels_of(picture), "image", "offset")
    np.testing.assert_allclose(image[0], wanted, atol=1)
    assert offset.tolist() == [top, left]


def test_grey_is_pillows():
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (50, 50, 3), np.uint8))
    np.testing.assert_array_equal(in_graph([Grey()], pixels_of(picture), "image")[0][0, ..., 0], picture.convert("L"))


@pytest.mark.parametrize(("seed", "count"), list(enumerate([0, 1, 2, 40, 400, 400])))
def test_boxes_are_suppressed_as_by_torchvision(seed, count):
    random = np.random.default_rng(seed)
    rows = np.hstack(
        [random.uniform(-20, 80, (count, 2)), random.uniform(20, 60, (count, 2)), random.random((count, 3))]
    )
    table = torch.tensor(rows).float()
    boxes, (scores, labels) = torchvision.ops.box_convert(table[:, :4], "cxcywh", "xyxy"), table[:, 4:].max(1)
    kept = torchvision.ops.batched_nms(boxes, scores, labels, 0.4)
    kept = kept[scores[kept] > 0.3][:30]
    steps = [
        after.ReadBoxes(Columns("y", 7, 0, 4, transposed=True), "centres"),
        after.ScoreBoxes(Columns("y", 7, 4, 7, transposed=True)),
        after.SelectBoxes(0.3, 0.4, 30),
    ]
    values = {"outputs": {"y": table.T[None].numpy()}}
    emitted = in_graph(steps, values, "boxes", "scores", "labels")
    for step in steps:
        values |= step.run(values)
    for found in (emitted, [values[name] for name in ("boxes", "scores", "labels")]):
        for have, want in zip(found, (boxes, scores, labels), strict=True):
            np.testing.assert_allclose(have, want[kept], atol=1e-4)


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize(("frame", "threshold"), [(None, None), ((32, 32), None), (None, 0.3)])
def test_a_mask_is_the_same_in_numpy_and_in_a_graph(layout, frame, threshold):
    maps = np.random.default_rng(0).normal(size=(1, 1 if threshold else 3, 8, 8)).astype(np.float32)
    values = {"outputs": {"y": maps if layout == "NCHW" else maps.transpose(0, 2, 3, 1)}}
    values |= {"original": (50, 91), "resized": (18, 32), "offset": (7, 0)}
    steps = after.MapsToPicture("y", layout, frame), after.ChooseMask(threshold)
    (emitted,) = in_graph(steps, values, "mask")
    for step in steps:
        values |= step.run(values)
    assert emitted.shape == (50, 91) and len(np.unique(emitted)) > 1 and np.mean(emitted == values["mask"]) > 0.999
