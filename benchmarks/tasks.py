"""Trained models of every kind of output, each with a metric of its task that owes nothing to modeltool.

A metric is 0 for a model that ignores its input, so a share of it is a share of the task.
"""

import difflib
import functools
import gzip
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deployed
import numpy as np
import onnx
import subjects
import torch
import torchvision
from PIL import Image, ImageDraw, ImageFont
from torch import nn
from torch.nn import functional

FASHION = Path("/usr/share/datasets/fashion-mnist")
_CALIB, _TEST = 64, 256
Outputs = list[np.ndarray]


@dataclass(frozen=True)
class Task:
    kind: str
    measure: str
    build: Callable[[Path, Path], tuple[np.ndarray, np.ndarray, Any]]  # writes the model; gives calib, test and truth
    skill: Callable[[Outputs, Any, Outputs], float]  # from the outputs, the truth and the float model's outputs


def _accuracy(outputs: Outputs, truth: np.ndarray, _: Outputs) -> float:
    return (outputs[0].argmax(1) == truth).mean() - np.bincount(truth).max() / len(truth)


def _overlap(said: np.ndarray, truth: np.ndarray) -> float:
    return (said & truth).sum() / (said | truth).sum()


def _f1(said: np.ndarray, truth: np.ndarray) -> float:
    return 2 * (said & truth).sum() / (said.sum() + truth.sum())


def _nearest_has_the_label(outputs: Outputs, truth: np.ndarray, _: Outputs) -> float:
    vectors = outputs[0].mean(1) if outputs[0].ndim == 3 else outputs[0]
    vectors = functional.normalize(torch.from_numpy(vectors))
    nearest = (vectors @ vectors.T).fill_diagonal_(-2).argmax(1).numpy()
    return (truth[nearest] == truth).mean() - 1 / len(set(truth))


# Detectors. The photos have no boxes, so the float model's own stand in: they are model-labelled.


def _thinned(boxes: np.ndarray, scores: np.ndarray, labels: np.ndarray, least: float) -> tuple[torch.Tensor, ...]:
    found = [torch.from_numpy(one[scores > least]) for one in (boxes, scores, labels)]
    kept = torchvision.ops.batched_nms(*found, 0.45)
    return found[0][kept], found[2][kept]


def _corners(centres: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    return np.hstack([centres - sizes / 2, centres + sizes / 2]).astype(np.float32)


def _yolov5(rows: np.ndarray) -> tuple[torch.Tensor, ...]:
    return _thinned(_corners(rows[:, :2], rows[:, 2:4]), rows[:, 4] * rows[:, 5:].max(1), rows[:, 5:].argmax(1), 0.25)


def _ultraface(scores: np.ndarray, boxes: np.ndarray) -> tuple[torch.Tensor, ...]:
    return _thinned(boxes, scores[:, 1], np.zeros(len(boxes), np.int64), 0.7)


def _fastestdet(maps: np.ndarray) -> tuple[torch.Tensor, ...]:
    rows, side = maps.reshape(len(maps), -1).T, maps.shape[-1]
    cells = np.stack(np.meshgrid(range(side), range(side)), -1).reshape(-1, 2)
    boxes = _corners((np.tanh(rows[:, 1:3]) + cells) / side, 1 / (1 + np.exp(-rows[:, 3:5])))
    return _thinned(boxes, rows[:, 0].clip(0) ** 0.6 * rows[:, 5:].max(1).clip(0) ** 0.4, rows[:, 5:].argmax(1), 0.65)


def _boxes_f1(decode: Callable[..., Any], outputs: Outputs, _: Any, reference: Outputs) -> float:
    hits = count = 0
    for ours, theirs in zip(zip(*reference, strict=True), zip(*outputs, strict=True), strict=True):
        (wanted, labels), (said, their_labels) = decode(*ours), decode(*theirs)
        overlaps = torchvision.ops.box_iou(wanted, said) * (labels[:, None] == their_labels)
        for row in overlaps if len(said) else ():
            if row.max() >= 0.5:
                hits += 1
                overlaps[:, row.argmax()] = 0
        count += len(wanted) + len(said)
    return 2 * hits / count


def _detector(name: str, decode: Callable[..., Any]) -> Task:
    def build(data: Path, model: Path) -> tuple[np.ndarray, np.ndarray, Any]:
        subject = deployed.prepare(name, data, model.parent / "deployed")
        shutil.copyfile(subject.model, model)
        return np.load(subject.calib)[::2], np.load(subject.test)[:_TEST], None

    return Task("detections", "F1 of the float model's boxes", build, functools.partial(_boxes_f1, decode))


# PP-OCR, on rendered lines of text.


def _rendered(size: tuple[int, int], count: int) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Pages, the text of each one's last line, and where the lines' cores are."""
    from pydoc_data.topics import topics

    words = [word for word in topics["types"].split() if word.isalpha() and len(word) < 8]
    random, pages, texts, masks = np.random.default_rng(0), [], [], np.zeros((count, size[1], size[0]), bool)
    for mask in masks:
        paper = random.integers(150, 250, 3) + random.normal(0, 8, (size[1], size[0], 3))
        page, top = Image.fromarray(paper.clip(0, 255).astype(np.uint8)), 4
        while top + 36 < size[1]:
            font, text = ImageFont.load_default(int(random.integers(20, 32))), " ".join(random.choice(words, 2))
            place = int(random.integers(2, size[0] // 10)), top
            ImageDraw.Draw(page).text(place, text, tuple(random.integers(0, 110, 3).tolist()), font)
            left, upper, right, lower = map(int, ImageDraw.Draw(page).textbbox(place, text, font))
            margin = (lower - upper) // 4
            mask[upper + margin : lower - margin, left + margin : right - margin] = True
            top += int(random.integers(40, 70))
        pages.append(np.asarray(page, np.float32).transpose(2, 0, 1) / 127.5 - 1)
        texts.append(text)
    return np.stack(pages), texts, masks


def _reader(
    name: str, size: tuple[int, int], count: int, data: Path, model: Path
) -> tuple[np.ndarray, np.ndarray, Any]:
    shutil.copyfile(deployed.prepare(name, data, model.parent / "deployed").model, model)
    pages, texts, masks = _rendered(size, 32 + count)
    truth: Any = masks[32:]
    if name == "ppocr-cls":
        pages[1::2], truth = pages[1::2, :, ::-1, ::-1].copy(), np.arange(count) % 2
    if name == "ppocr-rec":
        listed = next(one.value for one in onnx.load(model).metadata_props if one.key == "character")
        truth = texts[32:], ["", *listed.splitlines(), " "]
    return pages[:32], pages[32:], truth


def _characters(outputs: Outputs, truth: Any, _: Outputs) -> float:
    said = ("".join(truth[1][at] for at in row[np.diff(row, prepend=-1) != 0]) for row in outputs[0].argmax(-1))
    pairs = zip(said, truth[0], strict=True)
    return np.mean([difflib.SequenceMatcher(None, *(one.replace(" ", "") for one in pair)).ratio() for pair in pairs])


# Other published models.


def _resnet20(data: Path, model: Path) -> tuple[np.ndarray, np.ndarray, Any]:
    subject = subjects.prepare("resnet20", data, model.parent / "subjects")
    shutil.copyfile(subject.model, model)
    return np.load(subject.calib)[::8], np.load(subject.test)[::8], subject.labels[::8]


def _minilm(data: Path, model: Path) -> tuple[np.ndarray, np.ndarray, Any]:
    """Each test text is cut into two windows that overlap by a third, and one must find the other."""
    subject = deployed.prepare("minilm", data, model.parent / "deployed")
    shutil.copyfile(subject.model, model)
    calib, test = np.load(subject.calib)[:_CALIB], np.load(subject.test)[:64]
    first, second = [*range(19), 31], [0, *range(13, 32)]
    return calib[:, first], np.concatenate([test[:, first], test[:, second]]), np.tile(np.arange(64), 2)


# Small networks, trained here on scenes made of Fashion-MNIST (Zalando Research).


def scenes(split: str, count: int) -> dict[str, torch.Tensor]:
    """One garment at a random place on 40 × 40 pixels of noise, and what can be asked of such a scene."""
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{split}-{part}-ubyte.gz").read_bytes()), np.uint8, offset=start)
        for part, start in (("images-idx3", 16), ("labels-idx1", 8))
    )
    random, clean = np.random.default_rng(0), np.zeros((count, 1, 40, 40), np.float32)
    places, label = random.integers(0, 13, (count, 2)), torch.tensor(labels[:count]).long()
    for scene, image, (top, left) in zip(clean, images.reshape(-1, 28, 28), places, strict=False):
        scene[0, top : top + 28, left : left + 28] = image / 255
    is_shoe = torch.isin(label, torch.tensor([5, 7, 9]))
    tags = [is_shoe, torch.isin(label, torch.tensor([2, 4, 6])), label == 1, label == 8, torch.tensor(places[:, 0] > 8)]
    return {
        "x": torch.from_numpy(clean + random.normal(0, 0.1, clean.shape).astype(np.float32)),
        "clean": torch.from_numpy(clean),
        "label": label,
        "mask": torch.from_numpy(clean[:, 0] > 0.15) * (1 + is_shoe.long()[:, None, None]),
        "tags": torch.stack(tags, 1).float(),
        "numbers": torch.tensor(np.c_[places / 4 - 1.5, 12 * clean.mean((1, 2, 3)) - 1.7], dtype=torch.float32),
    }


def _block(before: int, after: int, step: int = 1) -> nn.Module:
    return nn.Sequential(nn.Conv2d(before, after, 3, step, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU())


def encoder(width: int) -> nn.Module:
    return nn.Sequential(_block(1, 12, 2), _block(12, 24, 2), _block(24, 32, 2), nn.Flatten(), nn.Linear(800, width))


class Segmenter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.near, self.far = _block(1, 8), nn.Sequential(_block(8, 16, 2), _block(16, 16, 2), _block(16, 8, 2))
        self.head = nn.Sequential(nn.Conv2d(16, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        near = self.near(x)
        return self.head(torch.cat([near, functional.interpolate(self.far(near), scale_factor=8)], 1))


class _Denoiser(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.noise = nn.Sequential(_block(1, 8), _block(8, 8), nn.Conv2d(8, 1, 3, padding=1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x - self.noise(x)


class _InUnits(nn.Module):
    """Three measurements of very different scale and offset."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x * torch.tensor([100, 3, 0.05]) + torch.tensor([0, 1013, 0.5])


def _trained(
    make: Callable[[], nn.Module], target: str, loss: Callable[..., Any], last: Callable[[], nn.Module] = nn.Identity
) -> Callable[[Path, Path], tuple[np.ndarray, np.ndarray, Any]]:
    def build(_: Path, file: Path) -> tuple[np.ndarray, np.ndarray, Any]:
        torch.manual_seed(0)
        model, train, test, steps = make(), scenes("train", 8000), scenes("t10k", _TEST), 250
        optimizer = torch.optim.Adam(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
        for chosen in torch.randperm(8000).view(steps, -1):
            loss(model(train["x"][chosen]), train[target][chosen]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        names = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": {"x": {0: "n"}, "y": {0: "n"}}}
        torch.onnx.export(nn.Sequential(model, last()).eval(), test["x"][:2], file, dynamo=False, **names)
        truth = last()(test[target]) if last is _InUnits else test[target]
        return train["x"][:_CALIB].numpy(), test["x"].numpy(), truth.numpy()

    return build


def _contrastive(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    unit, is_self = functional.normalize(vectors), torch.eye(len(labels), dtype=torch.bool)
    chances = (10 * unit @ unit.T).masked_fill(is_self, -1e4).log_softmax(1)
    return -chances[(labels[:, None] == labels) & ~is_self].mean()


def _explained(outputs: Outputs, truth: np.ndarray, _: Outputs) -> float:
    return np.mean(1 - np.square(outputs[0] - truth).mean(0) / truth.var(0))


def _objects_iou(outputs: Outputs, truth: np.ndarray, _: Outputs) -> float:
    return np.mean([_overlap(outputs[0].argmax(1) == label, truth == label) for label in (1, 2)])


TASKS = {
    "resnet20": Task("class scores", "accuracy above chance", _resnet20, _accuracy),
    "ppocr-cls": Task(
        "class scores", "accuracy above chance", functools.partial(_reader, "ppocr-cls", (192, 48), 96), _accuracy
    ),
    "classifier": Task(
        "class scores",
        "accuracy above chance",
        _trained(lambda: encoder(10), "label", functional.cross_entropy),
        _accuracy,
    ),
    "tagger": Task(
        "multi-label scores",
        "F1 of the tags",
        _trained(lambda: encoder(5), "tags", functional.binary_cross_entropy_with_logits, nn.Sigmoid),
        lambda outputs, truth, _: _f1(outputs[0] > 0.5, truth > 0.5),
    ),
    "segmenter": Task(
        "masks", "IoU of the objects", _trained(Segmenter, "mask", functional.cross_entropy), _objects_iou
    ),
    "ppocr-det": Task(
        "masks",
        "IoU with the lines of text",
        functools.partial(_reader, "ppocr-det", (256, 192), 32),
        lambda outputs, truth, _: _overlap(outputs[0][:, 0] > 0.3, truth),
    ),
    "yolov5n": _detector("yolov5n", _yolov5),
    "ultraface": _detector("ultraface", _ultraface),
    "fastestdet": _detector("fastestdet", _fastestdet),
    "ppocr-rec": Task(
        "CTC sequences", "characters read", functools.partial(_reader, "ppocr-rec", (256, 48), 32), _characters
    ),
    "embedder": Task(
        "embeddings",
        "nearest neighbour's class",
        _trained(lambda: encoder(64), "label", _contrastive),
        _nearest_has_the_label,
    ),
    "minilm": Task("embeddings", "finding a text's other half", _minilm, _nearest_has_the_label),
    "denoiser": Task(
        "images",
        "share of the noise removed",
        _trained(_Denoiser, "clean", functional.mse_loss),
        lambda outputs, truth, _: 1 - np.square(outputs[0] - truth).mean() / 0.01,
    ),
    "regressor": Task(
        "plain numbers", "mean R²", _trained(lambda: encoder(3), "numbers", functional.mse_loss, _InUnits), _explained
    ),
}
