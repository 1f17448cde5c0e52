"""The models that are quantized, each as a float ONNX file with ready calibration and test arrays."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from common import ROOT, feeds
from PIL import Image

from modeltool.core.cpu import this_cpu

IMAGENET = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
IMAGENET_224 = {"resize": 235, "crop": 224, "interpolation": "bicubic", **IMAGENET}
RESNET20 = {"arch": f"{ROOT / 'benchmarks/networks.py'}:ResNet20", "input_shape": "1x3x32x32", **IMAGENET}
TIMM = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "mobilenetv3-small": "timm/mobilenetv3_small_100.lamb_in1k",
    "mobilenetv3-large": "timm/mobilenetv3_large_100.ra_in1k",
    "efficientnet-b0": "timm/efficientnet_b0.ra_in1k",
}
CONVOLUTIONAL = ("resnet18", "resnet50", "lite0", "resnet20", "sample", "detr")
TRANSFORMERS = ("vit", "dinov2", "distilbert")
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
_FORTUNES, _TOKENS = Path("/usr/share/games/fortunes"), 32


@dataclass(frozen=True)
class Recipe:
    model: Any
    arrays: str  # models that take the same inputs share them
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Subject:
    model: Path
    calib: Path
    test: Path
    labels: np.ndarray | None


def _recipe(name: str, data: Path) -> Recipe:
    import networks

    if name == "lite0":
        return Recipe(networks.efficientnet_lite0(), "imagenet", {"input_shape": "1x3x224x224"} | IMAGENET_224)
    if name in TIMM:
        return Recipe(f"hf:{TIMM[name]}", "imagenet", IMAGENET_224)
    return {
        "resnet20": Recipe(data / "checkpoints/resnet20-12fca82f.th", "cifar10", RESNET20),
        "sample": Recipe(ROOT / "sample_models/fashion.pth", "fashion"),
        "detr": Recipe("hf:facebook/detr-resnet-50", "detr", {"resize": "320x320"}),
        "vit": Recipe("hf:google/vit-base-patch16-224", "vit"),
        "dinov2": Recipe("hf:facebook/dinov2-small", "dinov2"),
        "distilbert": Recipe(f"hf:{DISTILBERT}", "text"),
    }[name]


def prepare(name: str, data: Path, work: Path) -> Subject:
    import modeltool

    work.mkdir(parents=True, exist_ok=True)
    recipe, model = _recipe(name, data), work / f"{name}.onnx"
    if not model.exists():
        modeltool.export(recipe.model, output=model, **recipe.options)
    calib, test, labels = (work / f"{recipe.arrays}-{part}.npy" for part in ("calib", "test", "labels"))
    if not labels.exists():
        for path, array in zip((calib, test, labels), _arrays(recipe.arrays, data), strict=True):
            np.save(path, array)
    return Subject(model, calib, test, np.load(labels) if np.load(labels).size else None)


def _arrays(kind: str, data: Path) -> Iterator[np.ndarray]:
    """Calibration inputs, test inputs and test labels. torchvision preprocesses them, for every tool."""
    from torchvision.transforms import v2

    if kind == "text":
        rows = quotations(DISTILBERT, _TOKENS)
        yield from (rows[:250], rows[250:], np.array([]))
        return
    if kind in ("cifar10", "fashion"):
        folder, first = (data / kind, "train") if kind == "cifar10" else (ROOT / "sample_models", "calib")
        calib, test = (np.load(folder / f"{part}.npz") for part in (first, "test"))
        statistics = IMAGENET if kind == "cifar10" else sample_statistics()
        yield from (stacked(map(Image.fromarray, part["x"]), [], statistics) for part in (calib, test))
        yield test["y"]
        return
    geometry, statistics, every = {
        "imagenet": ([v2.Resize(235, Image.Resampling.BICUBIC), v2.CenterCrop(224)], IMAGENET, 1),
        "detr": ([v2.Resize((320, 320))], IMAGENET, 10),
        "vit": ([v2.Resize((224, 224))], {"mean": (0.5,) * 3, "std": (0.5,) * 3}, 10),
        "dinov2": ([v2.Resize(256, Image.Resampling.BICUBIC), v2.CenterCrop(224)], IMAGENET, 5),
    }[kind]
    rows = [line.split(",") for line in (data / "imagenet-val/dataset.txt").read_text().splitlines()][::every]
    calib_paths = sorted((data / "imagenet-calib").glob("*.JPEG"))[:: 1 if kind == "imagenet" else 2]
    for paths in (calib_paths, [data / "imagenet-val" / path for path, _ in rows]):
        yield stacked(map(Image.open, paths), geometry, statistics)
    yield np.array([] if kind in ("detr", "dinov2") else [int(label) for _, label in rows])


def quotations(tokenizer: str, tokens: int) -> np.ndarray:
    """The tokens of quotations from Debian's fortunes package, each cut to the same length, in a seeded order."""
    from transformers import AutoTokenizer

    texts = [text for name in ("art", "literature", "people") for text in (_FORTUNES / name).read_text().split("\n%\n")]
    found = AutoTokenizer.from_pretrained(tokenizer)(texts, truncation=True, max_length=tokens)["input_ids"]
    return np.random.default_rng(0).permutation([row for row in found if len(row) == tokens])


def sample_statistics() -> dict[str, Any]:
    import modeltool

    recorded: Any = modeltool.inspect(ROOT / "sample_models/fashion.pth").manifest
    return {"mean": recorded.inputs.preprocess.mean, "std": recorded.inputs.preprocess.std}


def stacked(images: Iterator[Image.Image], geometry: list[Any], statistics: dict[str, Any]) -> np.ndarray:
    import torch
    from torchvision.transforms import v2

    steps = v2.Compose([*geometry, v2.ToImage(), v2.ToDtype(torch.float32, True), v2.Normalize(**statistics)])
    return np.stack([steps(image.convert("RGB")).numpy() for image in images])


def session(model: Path, as_vnni: bool = False) -> onnxruntime.InferenceSession:
    """Default optimizations. Threads stop spinning after a run, so sessions do not slow each other."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = this_cpu().cores  # by itself, it takes those that the process may not use too
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if as_vnni:  # has no effect on a CPU with VNNI, and gives its results on one without
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def outputs(model: Path, inputs: Path, as_vnni: bool = False) -> list[np.ndarray]:
    """DETR's first two outputs are its logits and boxes; the rest are inner states."""
    opened, arrays = session(model, as_vnni), np.load(inputs, mmap_mode="r")
    names = [one.name for one in opened.get_inputs()]
    size = 1 if opened.get_inputs()[0].shape[0] == 1 else 4
    parts = [opened.run(None, feeds(names, arrays[at : at + size]))[:2] for at in range(0, len(arrays), size)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def float_outputs(subject: Subject) -> list[np.ndarray]:
    saved = subject.model.with_suffix(".outputs.npz")
    if not saved.exists():
        np.savez(saved, *outputs(subject.model, subject.test))
    return list(np.load(saved).values())


def fidelity(reference: np.ndarray, other: np.ndarray) -> float:
    reference = reference.astype(np.float64)
    return float(10 * np.log10(np.square(reference).sum() / np.square(reference - other).sum()))
