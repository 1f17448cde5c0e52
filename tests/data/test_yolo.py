"""YOLO data sets give the boxes that their author drew."""

import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import Wired, cli, plain_export
from torch import nn

import modeltool
from modeltool.core.spec import InputSpec
from modeltool.load.data.open import open_calibration, open_data
from modeltool.options.groups import DataOptions

YAML = "train: images/train\nval: images/val\ntest:\nnames:\n  0: cat\n  1: dog\ndownload: exit 1\n"
BOX = [10, 5, 20, 10]  # in the pixels of an image 40 wide and 20 high


def write_set(label="1 0.5 0.5 0.5 0.5\n", yaml=YAML, layout="{kind}/{split}", root="set"):
    for split, count in (("train", 3), ("val", 2)):
        images, labels = (Path(root, layout.format(kind=kind, split=split)) for kind in ("images", "labels"))
        images.mkdir(parents=True), labels.mkdir(parents=True)
        for at in range(count):
            Image.new("RGB", (40, 20), (at, count, 0)).save(images / f"{at}.a.png")
        (labels / "0.a.txt").write_text(label)
    Path(root, "data.yaml").write_text(yaml)


def boxes(path="set/data.yaml"):
    coco = open_data(path, InputSpec(), DataOptions()).source.coco
    return [(one["image_id"], one["category_id"], np.round(one["bbox"], 6).tolist()) for one in coco["annotations"]]


@pytest.mark.parametrize(
    ("label", "more"),
    [
        ("1 0.5 0.5 0.5 0.5", ""),
        ("\ufeff1.0\t0,5 0,5 0,5 0,5 \r\n\r\n1 .5 .5 .5 .5", ""),
        ("1 0.25 0.25 0.75 0.3 0.5 0.75", ""),
        ("1 0.5 0.5 0.5 0.5 0.1 0.1 2 0.9 0.9 1", "kpt_shape: [2, 3]"),
    ],
    ids=["box", "typed twice", "outline", "pose"],
)
def test_every_kind_of_label_gives_its_box(label, more):
    write_set(label, YAML + more)
    assert boxes() == boxes("set") == [(0, 1, BOX)]


@pytest.mark.parametrize(
    ("yaml", "layout"),
    [
        ("train: ../train/images\nval: ../val/images\nnc: 2\nnames: ['cat', 'dog']", "{split}/{kind}"),
        ("path: ../datasets/moved\ntrain: images/train\nval: [images\\val]\nnc: 2", "{kind}/{split}"),
        ("path: set\ntrain: images/train\nval: val.txt\nnames: [cat, dog]", "{kind}/{split}"),
    ],
    ids=["Roboflow", "moved", "list"],
)
def test_the_usual_layouts(yaml, layout):
    write_set(yaml=yaml, layout=layout)
    Path("set/val.txt").write_text("./images/val/0.a.png\n./images/val/1.a.png\n")
    assert boxes() == [(0, 1, BOX)]
    assert open_calibration("set/data.yaml", None, InputSpec(), DataOptions()).size == 3


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "TIFF", "WEBP"])
def test_boxes_follow_an_images_orientation(kind):
    write_set()
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.new("RGB", (20, 40)).save("set/images/val/0.a.png", kind, exif=turned)
    assert boxes() == [(0, 1, BOX)]


@pytest.mark.parametrize(
    ("label", "cause"),
    [("2 .5 .5 .5 .5", "class 2"), ("1 20 10 20 10", "outside"), ("1 .5 .5", "Line 1"), ("", "labels/a.txt")],
)
def test_faulty_labels_are_refused(label, cause):
    write_set(label)
    with pytest.raises(modeltool.InputError, match=cause):
        boxes()


def test_a_detector_that_finds_the_box_scores_100():
    pytest.importorskip("pycocotools")
    write_set()

    def detect(_, x):
        is_first = (x[0, 0, 20, 20] == 0).float()[None]
        return {
            "boxes": torch.tensor([[10.0, 15, 30, 25]]),
            "scores": 0.1 + 0.8 * is_first,
            "labels": torch.tensor([1]),
        }

    report = modeltool.evaluate(Wired(detect), "set/data.yaml", input_shape="1x3x40x40", letterbox=True)
    assert (report.samples, report.metrics["map"]) == (2, pytest.approx(100))


@pytest.mark.parametrize(("data", "layout"), [("set/data.yaml", "{kind}/{split}"), ("set", "{split}/{kind}")])
def test_init_calibrates_on_the_training_split(data, layout):
    write_set(layout=layout)
    if data == "set":  # class folders
        Path("set/data.yaml").unlink()
        Path("set/test").mkdir()
    plain_export(nn.Conv2d(3, 2, 1), torch.tensor(np.zeros((1, 3, 8, 8), "f")))
    cli("init", "plain.onnx", "--data", data)
    written = tomllib.loads(Path("modeltool.toml").read_text())["data"]
    assert written == {"data": data, "calib_split": "train", "calib_limit": 250}
