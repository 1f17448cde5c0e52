"""Ultralytics is the reference: from its checkpoint and a picture to its objects, and to its validator's scores."""

import json
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pytest
from PIL import Image
from support import cli, cli_json, refused, run_onnx
from yolo import label_nearly, lively_yolo, pictures, save, ultralytics

import modeltool
from modeltool.core.spec import Preprocess
from modeltool.load.data import images
from modeltool.options.settings import Settings
from modeltool.stages.source.job import open_job, runner_for
from modeltool.verify import oriented
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.objects import find_objects

pytest.importorskip("pycocotools")
QUIET = {"verbose": False, "plots": False, "workers": 0}
POSE = {"kpt_shape": [3, 2], "kpt_oks_sigmas": [0.05, 0.1, 0.2]}


def end_to_end(*head, **settings):
    model = lively_yolo(*head, end2end=True, **settings)
    model.end2end = True
    return model.fuse(verbose=False).half().float()


MODELS = {
    "detect": lambda: lively_yolo("Detect"),
    "segment": lambda: lively_yolo("Segment", 4, 8),
    "pose": lambda: lively_yolo("Pose", "kpt_shape"),
    "obb": lambda: lively_yolo("OBB", 1),
    "end-to-end segment": lambda: end_to_end("Segment", 4, 8),
    "end-to-end pose": lambda: end_to_end("Pose", "kpt_shape"),
    "end-to-end obb": lambda: end_to_end("OBB", 1),
    "rtdetr": lambda: lively_yolo("RTDETRDecoder", 16, 20, 2, 2, 1, 16),
}


def our_objects(path, folder="set/images/val"):
    job = open_job(path, settings := Settings(), folder)
    facts, batches = facts_of(job.model), list(job.data.in_batches_of(1).batches())
    seen = observe(runner_for(job.model, "cpu"), (batch.inputs for batch in batches), facts)
    reading = meaning_of(seen, facts, settings.score).readings[0]
    return {
        job.data.name(batch.ids[0]): find_objects(outputs, reading, batch.framings[0]).clipped()
        for outputs, batch in zip(seen, batches, strict=True)
    }


def assert_same_objects(ours, result):
    found = result.obb or result.boxes
    assert len(found) and ours.labels.tolist() == found.cls.tolist()
    np.testing.assert_allclose(ours.scores, found.conf, atol=5e-4)
    if result.obb:  # Ultralytics scales a box's sides as if it were upright
        np.testing.assert_allclose(np.sort(ours.corners, 1), np.sort(found.xyxyxyxy, 1), atol=0.6)
    else:
        np.testing.assert_allclose(ours.boxes, found.xyxy.numpy().clip(0, result.orig_shape[::-1] * 2), atol=0.05)
    if result.keypoints:
        np.testing.assert_allclose(ours.keypoints, result.keypoints.data, atol=0.01)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * name.endswith(("d obb", "d segment"))) for name in MODELS]
)
def test_objects_and_scores_are_those_of_ultralytics(name, shared_exports):
    library, files = ultralytics().YOLO, pictures()
    cli("export", save(MODELS[name]()), "-o", "m.onnx")
    wanted = library("best.pt").predict(files, rect=False, retina_masks=True, verbose=False)
    ours = our_objects("m.onnx")
    for file, result, again in zip(files, wanted, library("m.onnx").predict(files, retina_masks=True), strict=True):
        objects = ours[str(file)]
        assert again.names == result.names
        if result.masks:  # Ultralytics drops an object whose mask is empty
            masks = np.array(list(objects.masks()))
            kept = np.isclose(objects.scores[:, None], result.boxes.conf, rtol=0, atol=1e-5).any(1)
            assert (masks[kept] != result.masks.data.numpy()).sum() < 0.002 * masks.sum()
            objects = replace(objects, **{key: getattr(objects, key)[kept] for key in ("boxes", "scores", "labels")})
        assert_same_objects(objects, result)
        assert_same_objects(objects, again)

    data = label_nearly(wanted, **POSE if "pose" in name else {})
    theirs = library("m.onnx").val(data=data, **QUIET).results_dict
    report = modeltool.evaluate("m.onnx", data, baseline="best.pt")
    names = {"map": "B", "mask_map": "M", "keypoint_map": "P"}
    expected = {key: 100 * theirs[at] for key, kind in names.items() if (at := f"metrics/mAP50-95({kind})") in theirs}
    assert all(3 < value < 97 for value in expected.values()), expected
    assert {key: report.metrics[key] for key in names if key in report.metrics} == pytest.approx(expected, abs=0.1)
    assert report.baseline.metric == list(expected)[-1] and abs(report.baseline.difference) < 0.05


@pytest.mark.parametrize("head", [("Segment", 4, 8), ("Classify",)])
def test_ultralytics_runs_a_quantized_file_whose_batch_is_free(head, shared_exports):
    library, files = ultralytics().YOLO, pictures("set/val/cat")
    cli("quantize", save(lively_yolo(*head)), "--calib", "set/val", "--effort", "fast", "--no-floors", "-o", "q.onnx")
    assert len(run_onnx("q.onnx", np.zeros((3, 3, 64, 64), "f"))[0]) == 3
    results = (library(path).predict(files, rect=False, verbose=False) for path in ("best.pt", "q.onnx"))
    for wanted, found in zip(*results, strict=True):
        best = [result.probs.data if result.probs else result.boxes.conf[:3] for result in (wanted, found)]
        assert found.names == wanted.names and bool(found.masks) == bool(wanted.masks)
        np.testing.assert_allclose(*best, atol=0.1)


@pytest.mark.parametrize("flags", [{}, {"nms": True, "conf": 0.001}, {"dynamic": True}], ids=str)
def test_a_file_that_ultralytics_exported_is_scored_without_ultralytics(flags, monkeypatch):
    library = ultralytics().YOLO
    model = library(save(lively_yolo("Pose", "kpt_shape")))
    data = label_nearly(model.predict(pictures(), rect=False, verbose=False), **POSE)
    path = model.export(format="onnx", simplify=False, **flags)
    theirs = library(path).val(data=data, imgsz=64, rect=False, **QUIET)
    for name in [name for name in sys.modules if name.startswith("ultralytics")]:
        monkeypatch.setitem(sys.modules, name, None)
    report = cli_json("eval", path, "--data", data, "--per-class")
    assert report["metrics"]["map"] == pytest.approx(100 * theirs.box.map, abs=0.1)
    assert report["metrics"]["keypoint_map"] == pytest.approx(100 * theirs.pose.map, abs=0.1)
    assert [row["name"] for row in report["per_class"] if "keypoint_map" in row] == ["cat", "dog"]
    assert "pip install ultralytics" in refused("eval", "best.pt", "--data", data, status=3)


def constant_yolo(rows, names=("cat", "dog"), **metadata):
    """m.onnx gives these rows of a box's centre, its size and its class scores for any picture of 64×64."""
    text = (
        "g (float[1,3,64,64] x) => (float[1,?,?] y) { m = ReduceMax<keepdims=0>(x)  z = Sub(m, m)  y = Add(rows, z) }"
    )
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array(rows, "f").T[None], "rows"))
    stated = {"task": "detect", "imgsz": "[64, 64]", "names": str(dict(enumerate(names)))}
    onnx.helper.set_model_props(model, stated | metadata)
    onnx.save(model, "m.onnx")
    return "m.onnx"


def yolo_set(rows, names):
    Path("images").mkdir(), Path("labels").mkdir()
    Image.new("RGB", (64, 64)).save("images/a.png")
    np.savetxt("labels/a.txt", rows, "%g")
    Path("data.yaml").write_text(f"val: images\nnames: {list(names)}")
    return "data.yaml"


def test_a_single_class_model_finds_objects_of_every_class():
    data = yolo_set([(0, 0.25, 0.25, 0.25, 0.25), (2, 0.75, 0.75, 0.25, 0.25)], "abc")
    model = constant_yolo([(16, 16, 16, 16, 0.9), (48, 48, 16, 16, 0.8)], ["item"])
    assert modeltool.evaluate(model, data).metrics["map"] == pytest.approx(99.5)


@pytest.mark.parametrize("side", [12, 20])
def test_a_crowded_picture_is_scored_whole(side):
    boxes = [(3 * x + 2, 3 * y + 2, 2, 2) for x in range(side) for y in range(side)]
    data = yolo_set([(0, *np.divide(box, 64)) for box in boxes], ["cat", "dog"])
    model = constant_yolo([(*box, 0.9, 0) for box in boxes])
    assert modeltool.evaluate(model, data).metrics["map"] == pytest.approx(99.5)


@pytest.mark.parametrize("parent", ["pets", "cat"])
def test_roboflows_parent_category_is_no_class(parent):
    Image.new("RGB", (64, 64)).save("a.png")
    rows = [(parent, "none"), ("cat", parent), ("dog", parent)]
    document = {
        "images": [{"id": 0, "file_name": "a.png"}],
        "categories": [{"id": at, "name": name, "supercategory": above} for at, (name, above) in enumerate(rows)],
        "annotations": [{"image_id": 0, "category_id": at, "bbox": [16 * at, 8, 16, 16]} for at in (1, 2)],
    }
    Path("coco.json").write_text(json.dumps(document))
    boxes = [(24, 16, 16, 16, 0.9, 0), (40, 16, 16, 16, 0, 0.9)]
    for names in (["cat", "dog"], ["Katze", "Hund"]):
        assert modeltool.evaluate(constant_yolo(boxes, names), "coco.json").metrics["map"] == pytest.approx(100)
    assert "has no dog" in refused("eval", constant_yolo(boxes, ["fox", "cat"]), "--data", "coco.json")


@pytest.mark.parametrize("damage", [{"imgsz": "64"}, {"imgsz": "[64, "}, {"kpt_shape": "open('x', 'w')"}])
def test_damaged_metadata_is_refused(damage):
    assert "metadata in 'm.onnx' is damaged" in refused("inspect", constant_yolo([(1, 1, 1, 1, 0, 0)], **damage))


@pytest.mark.parametrize(("head", "kind"), [(("Segment", 4, 8), "segm"), (("Pose", "kpt_shape"), "keypoints")])
def test_coco_labels_are_scored_as_pycocotools_scores_ultralytics_predictions(head, kind):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval
    from pycocotools.mask import encode

    files = pictures("images", sides=1)  # Ultralytics drops the empty masks of boxes in the padding
    random = np.random.default_rng(0)
    model = ultralytics().YOLO(save(lively_yolo(*head, nc=1, kpt_shape=[17, 3]), "best.pt"))
    found, truths = [], []
    for image, result in enumerate(model.predict(files, rect=False, conf=0.001, retina_masks=True, verbose=False)):
        for at, (left, top, right, bottom) in enumerate(result.boxes.xyxy.tolist()):
            entry = {"image_id": image, "category_id": 5, "bbox": [left, top, right - left, bottom - top]}
            if kind == "segm":
                mask = encode(np.asfortranarray(result.masks.data[at]))
                shape = {"segmentation": mask | {"counts": mask["counts"].decode()}}
                truth = shape if at % 2 else {"segmentation": [[left, top, right, top, right, bottom, left, bottom]]}
            else:
                shape = {"keypoints": result.keypoints.data[at].ravel().tolist()}
                moved = result.keypoints.xy[at].numpy() + random.normal(0, 1.5, (17, 2))
                truth = {"keypoints": np.c_[moved, np.full(17, 2)].ravel().tolist(), "num_keypoints": 17}
            found.append(entry | shape | {"score": float(result.boxes.conf[at])})
            facts = {"id": len(found), "iscrowd": 0, "area": (right - left) * (bottom - top)}
            truths += [entry | truth | facts] * (at < 4)
    sizes = [dict(zip(("width", "height"), Image.open(file).size, strict=True)) for file in files]
    listed = [{"id": at, "file_name": file.name} | sizes[at] for at, file in enumerate(files)]
    document = {"info": {}, "images": listed, "annotations": truths, "categories": [{"id": 5, "name": "cat"}]}
    Path("coco.json").write_text(json.dumps(document))
    evaluation = COCOeval(truth := COCO("coco.json"), truth.loadRes(found), kind)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    name, wanted = "mask_map" if kind == "segm" else "keypoint_map", 100 * evaluation.stats[0]
    assert 3 < wanted < 97
    assert modeltool.evaluate("best.pt", "coco.json").metrics[name] == pytest.approx(wanted, abs=0.1)


def test_the_letterbox_has_the_pixels_of_ultralytics():
    letterbox, random = ultralytics(".data.augment").LetterBox, np.random.default_rng(0)
    for _ in range(40):
        pixels = random.integers(0, 256, (*random.integers(5, 200, 2), 3), np.uint8)
        size = tuple(32 * int(side) for side in random.integers(1, 4, 2))
        found, _ = images.fit(Image.fromarray(pixels), Preprocess(size, letterbox=True, interpolation="linear"), 3)
        assert np.abs(found.astype(int) - letterbox(size)(image=pixels)).max() <= 1  # OpenCV's builds round differently


def test_oriented_boxes_overlap_as_in_ultralytics():
    boxes = np.random.default_rng(0).uniform([0, 0, 2, 2, -1], [30, 30, 40, 40, 2], (50, 5))
    corners = oriented.corners(boxes[:, :2], boxes[:, 2:4], boxes[:, 4])
    refitted = np.array(list(map(oriented.enclosing, corners)))
    wanted = ultralytics(".utils.metrics").batch_probiou(boxes, boxes)
    np.testing.assert_allclose(oriented.overlaps(refitted, corners), wanted, atol=1e-3)


@pytest.mark.parametrize(("box_x", "point_x", "status"), [(16, 16, 0), (20, 16, 1), (16, 40, 1)])
def test_max_drop_limits_the_loss_in_boxes_and_in_key_points(box_x, point_x, status):
    data = yolo_set([(0, *[0.25] * 6)], ["cat"])
    Path(data).write_text(Path(data).read_text() + "\nkpt_shape: [1, 2]\nkpt_oks_sigmas: [0.1]")
    Path(constant_yolo([(16, 16, 16, 16, 0.9, 16, 16)], ["cat"], task="pose")).rename("before.onnx")
    after = constant_yolo([(box_x, 16, 16, 16, 0.9, point_x, 16)], ["cat"], task="pose")
    cli("eval", after, "--data", data, "--baseline", "before.onnx", "--max-drop", 2, status=status)
