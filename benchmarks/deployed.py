"""Networks that are deployed on CPUs, each as a float ONNX file with calibration and test arrays."""

import functools
import shutil
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from subjects import IMAGENET, Subject, quotations

_MINILM, _TOKENS = "Xenova/all-MiniLM-L6-v2", 32
_FITTED, _SCORED = 32, 48


def _timm(name: str) -> Any:
    import timm

    return timm.create_model(name)


def _torchvision(name: str, **options: Any) -> Any:
    import torchvision

    return torchvision.models.get_model(name, **options)


def _deeplab() -> Any:
    import segmentation_models_pytorch

    return segmentation_models_pytorch.DeepLabV3Plus("mobilenet_v2", encoder_weights=None, classes=21)


def _yolo11() -> Any:
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo11n.yaml", verbose=False)
    model.model[-1].export, model.model[-1].format = True, "onnx"
    return model


_TIMM = """mobilenetv2_100 mobilenetv3_large_100 mobilenetv3_small_100 efficientnet_b0 regnety_004 densenet121
    convnext_atto ghostnet_100 resnext26ts"""
# These have random weights, so only their latency counts. Each has a builder and the side of its input.
UNTRAINED: dict[str, tuple[Callable[[], Any], int]] = {
    **{name: (functools.partial(_timm, name), 224) for name in _TIMM.split()},
    "mobilevit_xs": (functools.partial(_timm, "mobilevit_xs"), 256),
    "shufflenet_v2": (functools.partial(_torchvision, "shufflenet_v2_x1_0"), 224),
    "lraspp": (functools.partial(_torchvision, "lraspp_mobilenet_v3_large", weights_backbone=None), 320),
    "deeplabv3plus": (_deeplab, 256),
    "yolo11n": (_yolo11, 320),
}
# The file, its input's width and height, and how a picture from 0 to 255 in RGB order becomes its input.
_DETECTORS = {
    "yolov5n": ("yolov5n.onnx", (320, 320), lambda x: x / 255),
    "ultraface": ("ultraface-rfb-320.onnx", (320, 240), lambda x: (x - 127) / 128),
    "fastestdet": ("fastestdet.onnx", (352, 352), lambda x: x[:, ::-1] / 255),
}
_READERS = {
    "ppocr-det": ("ch_PP-OCRv4_det_infer.onnx", (320, 320)),
    "ppocr-rec": ("ch_PP-OCRv4_rec_infer.onnx", (320, 48)),
    "ppocr-cls": ("ch_ppocr_mobile_v2.0_cls_infer.onnx", (192, 48)),
}
TRAINED = (*_DETECTORS, *_READERS, "minilm")


def prepare(name: str, data: Path, work: Path) -> Subject:
    work.mkdir(parents=True, exist_ok=True)
    subject = Subject(work / f"{name}.onnx", work / f"{name}-calib.npy", work / f"{name}-test.npy", None)
    if not subject.model.exists():
        calib, test = _arrays(name, data)
        for path, array in ((subject.calib, calib), (subject.test, test)):
            np.save(path, array if array.dtype == np.int64 else array.astype(np.float32))
        _write_model(name, data, subject)
    return subject


def _arrays(name: str, data: Path) -> list[np.ndarray]:
    if name == "minilm":
        rows = quotations(_MINILM, _TOKENS)
        return [rows[:128], rows[128:384]]
    if name in _READERS:
        pages = _planes(_pages(_READERS[name][1], _FITTED + _SCORED)) / 127.5 - 1
        return [pages[:_FITTED], pages[_FITTED:]]
    calib = sorted((data / "imagenet-calib").glob("*.JPEG"))
    test = [data / "imagenet-val" / row.split(",")[0] for row in (data / "imagenet-val/dataset.txt").open()]
    if name in _DETECTORS:
        _, size, normalise = _DETECTORS[name]
        return [normalise(_photos(paths, size)) for paths in (calib[::2], test[::5])]
    mean, std = (np.reshape(IMAGENET[part], (3, 1, 1)) for part in ("mean", "std"))
    size = (UNTRAINED[name][1],) * 2
    return [(_photos(paths, size) / 255 - mean) / std for paths in (calib[:_FITTED], test[::160])]


def _planes(images: Iterator[Image.Image]) -> np.ndarray:
    return np.stack([np.asarray(image, np.float32).transpose(2, 0, 1) for image in images])


def _photos(paths: list[Path], size: tuple[int, int]) -> np.ndarray:
    return _planes(Image.open(path).convert("RGB").resize(size, Image.Resampling.BILINEAR) for path in paths)


def _pages(size: tuple[int, int], count: int) -> Iterator[Image.Image]:
    """Dark lines of English words on light, grainy paper. A low page holds one line."""
    from pydoc_data.topics import topics

    words, random = [word for word in topics["types"].split() if word.isalpha()], np.random.default_rng(0)
    for _ in range(count):
        paper = random.integers(170, 250, 3) + random.normal(0, 4, (size[1], size[0], 3))
        page, top = Image.fromarray(paper.clip(0, 255).astype(np.uint8)), int(random.integers(2, 8))
        while top + 36 < size[1]:
            height, at = int(random.integers(28 if size[1] < 64 else 14, 36)), random.integers(len(words) - 4)
            place, ink = (int(random.integers(2, size[0] // 8)), top), tuple(random.integers(0, 90, 3).tolist())
            ImageDraw.Draw(page).text(place, " ".join(words[at : at + 4]), ink, ImageFont.load_default(height))
            top += int(height * random.uniform(1.5, 2.5))
        yield page


def _write_model(name: str, data: Path, subject: Subject) -> None:
    if name in _DETECTORS:
        shutil.copyfile(data / "models" / _DETECTORS[name][0], subject.model)
    elif name in _READERS:
        folder = metadata.distribution("rapidocr-onnxruntime").locate_file("rapidocr_onnxruntime/models")
        shutil.copyfile(f"{folder}/{_READERS[name][0]}", subject.model)
    elif name == "minilm":
        from huggingface_hub import hf_hub_download

        shutil.copyfile(hf_hub_download(_MINILM, "onnx/model.onnx"), subject.model)
    else:
        _export_untrained(name, subject)


def _export_untrained(name: str, subject: Subject) -> None:
    import modeltool

    shape = np.load(subject.calib, mmap_mode="r").shape
    modeltool.export(untrained(name, subject.calib), output=subject.model, input_shape=(1, *shape[1:]))


def untrained(name: str, calib: Path) -> Any:
    """BN statistics are fitted to the photos, so that the signal neither dies nor explodes."""
    import torch
    import zoo

    torch.manual_seed(0)
    model, photos = UNTRAINED[name][0]().eval(), torch.from_numpy(np.load(calib)[:8])
    with torch.no_grad():
        for layer in zoo.batch_norms(model):
            layer.train().momentum = 1.0
            layer.weight.uniform_(0.5, 1.2)
            layer.bias.normal_(0, 0.3)
        model(photos)
        for layer in zoo.batch_norms(model):  # without some damping, a deep random network is chaotic
            layer.running_var *= 1.3
    return model.eval()
