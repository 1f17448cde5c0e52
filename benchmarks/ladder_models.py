"""Trained models with labelled pools of samples, for ladders of damage. No metric here is modeltool's."""

import csv
import functools
import gzip
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import drawings
import numpy as np
import subjects
import tasks
import torch
from common import feeds
from PIL import Image, ImageDraw
from torch import nn
from torch.nn import functional

import modeltool


@dataclass(frozen=True)
class Pool:
    """A float ONNX file's samples. The true loss is measured on all of them, and each verdict sees a draw."""

    calib: Any
    inputs: Any  # an array, a list of token arrays, or a data.yaml
    labels: np.ndarray | None = None


@dataclass(frozen=True)
class Ladder:
    kind: str
    build: Callable[[Path, Path], Pool]  # from the data folder; it writes the model to the second path
    points: Callable[[np.ndarray, np.ndarray], float] | None  # from the outputs and labels; None for a detector
    output: str = "logits"


def outputs(model: Path, inputs: Any) -> np.ndarray:
    session = subjects.session(model)
    names = [given.name for given in session.get_inputs()]
    if isinstance(inputs, list):  # texts of one length share a batch, so that none is padded
        found = {}
        for length in {len(row) for row in inputs}:
            places = [at for at, row in enumerate(inputs) if len(row) == length]
            rows = session.run(None, feeds(names, np.array([inputs[at] for at in places])))[0]
            found |= dict(zip(places, rows, strict=True))
        return np.stack([found[at] for at in range(len(inputs))])
    batches = (np.array(inputs[at : at + 50]) for at in range(0, len(inputs), 50))
    return np.concatenate([session.run(None, {names[0]: batch})[0] for batch in batches])


def top1(found: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float((found.argmax(1) == labels).mean())


def mean_iou(found: np.ndarray, labels: np.ndarray) -> float:
    said = found.argmax(1)
    masks = [(said == label, labels == label) for label in range(found.shape[1])]
    return 100 * float(np.mean([(ours & truth).sum() / (ours | truth).sum() for ours, truth in masks]))


def removed_error(found: np.ndarray, labels: np.ndarray) -> float:
    return 100 * float(1 - np.abs(found - labels).mean() / np.abs(labels - labels.mean(0)).mean())


def mean_average_precision(model: Path, data: Path) -> float:
    os.environ["YOLO_OFFLINE"] = "1"
    import ultralytics.data.utils
    from ultralytics import YOLO

    ultralytics.data.utils.check_font = lambda *_: None  # which would download one
    settings = {"plots": False, "workers": 0, "verbose": False, "exist_ok": True, "project": data.parent}
    return 100 * YOLO(model, task="detect").val(data=data, **settings).box.map


def _subject(name: str, data: Path, file: Path) -> Pool:
    subject = subjects.prepare(name, data, file.parent.parent)
    file.write_bytes(subject.model.read_bytes())
    return Pool(np.load(subject.calib)[::2][:128], np.load(subject.test, mmap_mode="r"), subject.labels)


def _flowers(data: Path, file: Path) -> Pool:
    options = {"arch": "timm:resnet18", "input_shape": "1x3x128x128", **subjects.IMAGENET}
    modeltool.export(data / "checkpoints/flowers-resnet18.pth", output=file, **options)
    train, test = (sorted((data / "flowers" / split).glob("*/*")) for split in ("train", "test"))
    calib, inputs = (subjects.stacked(map(Image.open, paths), [], subjects.IMAGENET) for paths in (train[::20], test))
    return Pool(calib, inputs, np.unique([path.parent.name for path in test], return_inverse=True)[1])


def _sentiment(data: Path, file: Path) -> Pool:
    from transformers import AutoTokenizer

    modeltool.export(f"hf:{subjects.DISTILBERT}", output=file)
    with (data / "text/sst2-test.csv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))[::2]
    tokens = AutoTokenizer.from_pretrained(subjects.DISTILBERT)([row["text"] for row in rows])["input_ids"]
    texts = (data / "text/sst2-train.txt").read_text(encoding="utf-8").splitlines()[::50]
    (calib := file.with_name("calib.txt")).write_text("\n".join(texts), encoding="utf-8")
    return Pool(calib, tokens, np.array([int(row["label"]) for row in rows]))


def _shapes_detector(data: Path, file: Path) -> Pool:
    modeltool.export(data / "checkpoints/shapes-yolov8.pt", output=file)
    document = drawings.write(file.with_suffix(""), "detect", train=128, val=1000)
    return Pool(document.parent / "images/train", document)


def _fit(model: nn.Module, x: np.ndarray, y: np.ndarray, loss: Callable[..., Any], file: Path, name: str) -> None:
    steps, inputs, labels = 400, torch.from_numpy(x), torch.from_numpy(y)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for chosen in torch.randint(len(x), (steps, 32)):
        loss(model(inputs[chosen]), labels[chosen]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    names = {"input_names": ["x"], "output_names": [name], "dynamic_axes": {"x": {0: "n"}, name: {0: "n"}}}
    torch.onnx.export(model.eval(), inputs[:2], file, dynamo=False, **names)


def _table(name: str, trained_on: int, _: Path, file: Path) -> Pool:
    """One of scikit-learn's tables, and a small network that is trained on a part of it."""
    import sklearn.datasets

    x, y = getattr(sklearn.datasets, f"load_{name}")(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(x))
    x, y = ((x - x.mean(0)) / (x.std(0) + 1e-3))[order].astype(np.float32), y[order]
    torch.manual_seed(0)
    layers = nn.Linear(x.shape[1], 32), nn.ReLU(), nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, y.max() + 1)
    _fit(nn.Sequential(*layers), x[:trained_on], y[:trained_on], functional.cross_entropy, file, "logits")
    return Pool(x[:trained_on], x[trained_on:], y[trained_on:])


def _coloured_shapes(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Noisy grey pictures of 40 × 40 pixels with a bright ellipse and a dark rectangle, and their masks."""
    random, masks = np.random.default_rng(seed), []
    for _ in range(count):
        mask = Image.new("L", (40, 40))
        for label, draw in enumerate((ImageDraw.Draw(mask).ellipse, ImageDraw.Draw(mask).rectangle), 1):
            corner = random.integers(0, 26, 2)
            draw([*corner, *corner + random.integers(6, 16, 2)], label)
        masks.append(np.asarray(mask, np.int64))
    pictures = np.array([0, 1, -1])[np.stack(masks)] + random.normal(0, 0.6, (count, 40, 40))
    return pictures[:, None].astype(np.float32), np.stack(masks)


def _shapes_segmenter(_: Path, file: Path) -> Pool:
    torch.manual_seed(0)
    x, masks = _coloured_shapes(3000, 0)
    _fit(tasks.Segmenter(), x, masks, functional.cross_entropy, file, "logits")
    return Pool(x[:128], *_coloured_shapes(1000, 1))


def _on_scenes(make: Callable[[], nn.Module], target: str, loss: Any, name: str, _: Path, file: Path) -> Pool:
    torch.manual_seed(0)
    train, test = tasks.scenes("train", 8000), tasks.scenes("t10k", 1000 if target == "mask" else 5000)
    _fit(make(), train["x"].numpy(), train[target].numpy(), loss, file, name)
    return Pool(train["x"][:128].numpy(), test["x"].numpy(), test[target].numpy())


def _sample(data: Path, file: Path) -> Pool:
    pool, parts = _subject("sample", data, file), (("images-idx3", 16), ("labels-idx1", 8))
    images, labels = (
        np.frombuffer(gzip.decompress((tasks.FASHION / f"t10k-{part}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for part, start in parts
    )
    pictures = map(Image.fromarray, images.reshape(-1, 28, 28)[:5000])
    return Pool(pool.calib, subjects.stacked(pictures, [], subjects.sample_statistics()), labels[:5000].astype(int))


def _scenes(make: Callable[[], nn.Module], target: str, loss: Any, name: str = "logits") -> Callable[..., Pool]:
    return functools.partial(_on_scenes, make, target, loss, name)


# The verdict's constants were chosen on these, so they are not scored.
CHOOSING = {
    "sample": Ladder("classifier", _sample, top1),
    "garments": Ladder("classifier", _scenes(lambda: tasks.encoder(10), "label", functional.cross_entropy), top1),
    "digits": Ladder("table", functools.partial(_table, "digits", 600), top1),
    "garment-masks": Ladder("segmenter", _scenes(tasks.Segmenter, "mask", functional.cross_entropy), mean_iou),
    "places": Ladder(
        "regressor", _scenes(lambda: tasks.encoder(3), "numbers", functional.mse_loss, "y"), removed_error, "y"
    ),
}
SCORED = {
    "resnet20": Ladder("classifier", functools.partial(_subject, "resnet20"), top1),
    "flowers": Ladder("classifier", _flowers, top1),
    "resnet18": Ladder("classifier", functools.partial(_subject, "resnet18"), top1),
    "distilbert": Ladder("text", _sentiment, top1),
    "breast-cancer": Ladder("table", functools.partial(_table, "breast_cancer", 150), top1),
    "shape-masks": Ladder("segmenter", _shapes_segmenter, mean_iou),
    "shapes-yolov8": Ladder("detector", _shapes_detector, None),
}
