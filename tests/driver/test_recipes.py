"""The recipes of docs/models.md go from a library's own file to a passed run."""

import json
import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from support import ROOT, cli_json, decibels, run_onnx
from yolo import tiny_yolo

pytestmark = pytest.mark.usefixtures("shared_exports")


def follow(heading, gates=""):
    """Run a recipe, with further lines for the end of the config that it writes."""
    section = (ROOT / "docs/models.md").read_text().partition(f"## {heading}\n")[2]
    lines = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].splitlines()
    for line in lines:
        report = cli_json(*shlex.split(line)[1:])
        if line.startswith("modeltool init"):
            Path("modeltool.toml").write_text(Path("modeltool.toml").read_text() + gates)
    assert report["passed"] and report["quantize"]["integer_layers"]
    return report


def draw(folder, count, seed):
    """Write 70×50 images of one bright 20×20 square each, and return the squares' corners."""
    random, corners = np.random.default_rng(seed), []
    for name in ("images", "masks"):
        Path(folder, name).mkdir(parents=True)
    for number in range(count):
        corners.append(corner := random.integers(0, 30, 2).tolist())
        mask = Image.new("L", (70, 50))
        mask.paste(1, (*corner, corner[0] + 20, corner[1] + 20))
        mask.save(f"{folder}/masks/{number}.png")
        pixels = random.integers(0, 80, (50, 70, 3)) + 170 * np.array(mask)[..., None]
        Image.fromarray(pixels.astype(np.uint8)).save(f"{folder}/images/{number}.png")
    return corners


def test_ultralytics():
    for split, seed in (("train", 0), ("val", 1)):
        Path(split, "labels").mkdir(parents=True)
        for number, (left, top) in enumerate(draw(split, 16, seed)):
            Path(f"{split}/labels/{number}.txt").write_text(f"1 {(left + 10) / 70} {(top + 10) / 50} {2 / 7} 0.4")
    Path("data.yaml").write_text("train: train/images\nval: val/images\nnames: [cat, dog]")
    model = tiny_yolo("Detect")
    torch.save({"ema": model.half(), "model": None, "train_args": {"imgsz": 64}}, "best.pt")
    report, x = follow("Ultralytics"), torch.rand(3, 3, 64, 64)
    assert report["eval"]["task"] == "detection" and "letterbox 64x64" in report["eval"]["preprocessing"]
    (found,) = run_onnx("modeltool-out/best.onnx", x)
    assert decibels(model.float()(x)[0].detach(), found) > 90


TRAIN = """
import lightning, torch
from torch import nn

class Segmenter(lightning.LightningModule):
    def __init__(self, width, lr):
        super().__init__()
        self.save_hyperparameters()
        block = lambda a, b: nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b, momentum=0.3), nn.ReLU())
        self.first, self.middle, self.last = block(3, width), block(width, width), block(2 * width, width)
        self.head, self.loss = nn.Conv2d(width, 2, 1), nn.CrossEntropyLoss(torch.tensor([1.0, 2]))

    def forward(self, x):
        skip = self.first(x)
        deep = nn.functional.interpolate(self.middle(nn.functional.max_pool2d(skip, 4)), scale_factor=4.0)
        return self.head(self.last(torch.cat([skip, deep], 1)))

    def training_step(self, batch):
        return self.loss(self(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), self.hparams.lr)
"""


@pytest.mark.filterwarnings("ignore")
def test_lightning():
    lightning = pytest.importorskip("lightning")
    Path("train.py").write_text(TRAIN)
    draw("train", 16, 0)
    draw("val", 8, 1)
    x, y = (
        np.stack([Image.open(f"train/{kind}/{n}.png") for n in range(4)])[:, :48, :48] for kind in ("images", "masks")
    )
    batch = torch.tensor(x).permute(0, 3, 1, 2) / 255, torch.tensor(y).long()
    trainer = lightning.Trainer(accelerator="cpu", max_steps=20, barebones=True)
    trainer.fit(runpy.run_path("train.py")["Segmenter"](8, 0.03), iter([batch] * 20))
    trainer.save_checkpoint("last.ckpt")
    report = follow("Lightning")
    assert report["eval"]["task"] == "segmentation" and report["accuracy"] > 80


def test_ssdlite():
    draw("train", 6, 0)
    boxes = [[*corner, 20, 20] for corner in draw("val", 3, 1)]
    document = {
        "images": [{"id": n, "file_name": f"{n}.png"} for n in range(len(boxes))],
        "annotations": [{"image_id": n, "category_id": 1, "bbox": box} for n, box in enumerate(boxes)],
        "categories": [{"id": 1, "name": "square"}],
    }
    Path("val/annotations.json").write_text(json.dumps(document))
    model = torchvision.models.detection.ssdlite320_mobilenet_v3_large(weights_backbone=None, num_classes=2)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):  # set so that the signal neither dies nor turns chaotic
            layer.momentum, layer.bias.data = 1, torch.full_like(layer.bias, 2)
    images = [torchvision.io.decode_image(f"train/images/{n}.png") / 255 for n in range(4)]
    with torch.no_grad():
        model.head(list(model.backbone(model.transform(images)[0].tensors).values()))
    torch.save(model.state_dict(), "ssdlite.pth")
    # An untrained detector's boxes are all close calls, so only float would keep the promise. The floors must hold.
    report = follow("torchvision detectors", "floors = false\n")
    assert all("max_drop" in warning for warning in report["warnings"] if "floors are off" in warning)
    assert report["export"]["inputs"][0]["shape"] == [1, 3, 320, 320] and report["eval"]["task"] == "detection"
