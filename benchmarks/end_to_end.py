"""End-to-end files against each model's own library, from pictures to answers: their agreement, and their speed."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import drawings
import numpy as np
import onnxruntime
import torch
from common import parser, print_machine, print_table
from PIL import Image, ImageDraw
from torch.nn import functional
from torchvision.ops import box_iou
from torchvision.transforms import v2

import modeltool
from modeltool.verify.timing import interleaved

os.environ["YOLO_OFFLINE"] = "1"
_SIDE, _PICTURES, _FOR_CALIBRATION = 64, 200, 100
_SHAPES = {"wide": (640, 280), "tall": (280, 640), "tiny": (40, 33)}
Run = Callable[[Image.Image], Any]


@dataclass(frozen=True)
class Case:
    source: Any
    options: dict[str, Any]
    calibration: Path
    sets: dict[str, list[Image.Image]]
    library: Run  # from a picture to the library's answer
    around: Callable[[Path], Run]  # the library's steps around a plain file
    agreement: Callable[[list[Any], list[dict[str, np.ndarray]]], float]


def _session(path: Path) -> Callable[[np.ndarray], dict[str, np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # or the contenders slow each other
    session = onnxruntime.InferenceSession(path, options)
    name, names = session.get_inputs()[0].name, [port.name for port in session.get_outputs()]
    return lambda array: dict(zip(names, session.run(None, {name: array}), strict=True))


def _as_module(path: Path) -> Callable[[torch.Tensor], torch.Tensor]:
    run = _session(path)
    return lambda batch: torch.from_numpy(next(iter(run(batch.numpy()).values())))


def _whole(path: Path) -> Run:
    run = _session(path)
    return lambda picture: run(np.asarray(picture))


def _saved(pictures: list[Image.Image], folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    for at, picture in enumerate(pictures):
        picture.save(folder / f"{at}.png", compress_level=1)
    return folder


def _drawn(task: str, seed: int, count: int) -> Iterator[tuple[Image.Image, list[str]]]:
    return (drawings.draw(task, np.random.default_rng([seed, at])) for at in range(count))


def _resnet18(data: Path, work: Path) -> Case:
    import timm

    model = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    large, small = (
        [Image.open(file).convert("RGB") for file in sorted((data / name).rglob("*")) if "jp" in file.suffix.lower()]
        for name in ("imagenet-calib", "imagenet-val")
    )

    def steps(forward: Any) -> Run:
        return lambda picture: int(forward(transform(picture)[None])[0].softmax(0).topk(5).indices[0])

    return Case(
        "hf:timm/resnet18.a1_in1k",
        {},
        _saved(large[:_FOR_CALIBRATION], work / "photos"),
        {"full size": large[_FOR_CALIBRATION:], "227 × 227": small},
        steps(model),
        lambda path: steps(_as_module(path)),
        lambda wanted, found: float(np.mean(np.equal(wanted, [answer["labels"][0] for answer in found]))),
    )


def _f1(wanted: list[Any], found: list[dict[str, np.ndarray]]) -> float:
    """Of boxes of the same class at IoU 0.9. Two empty lists agree."""
    matched = total = 0
    for theirs, ours in zip(wanted, found, strict=True):
        same = (box_iou(theirs.xyxy, torch.tensor(ours["boxes"])) >= 0.9).numpy()
        same &= theirs.cls.numpy()[:, None] == ours["labels"]
        matched, total = matched + 2 * min(same.any(0).sum(), same.any(1).sum()), total + sum(same.shape)
    return matched / total if total else 1.0


def _yolov8(data: Path, work: Path, rect: bool = False) -> Case:
    from ultralytics import YOLO

    def steps(model: Any) -> Run:
        return lambda picture: model.predict(picture, rect=rect, verbose=False)[0].boxes

    source, pictures = data / "checkpoints/shapes-yolov8.pt", [image for image, _ in _drawn("detect", 1, _PICTURES)]
    sets = {name: [picture.resize(size) for picture in pictures] for name, size in _SHAPES.items()}
    sets["empty"] = [Image.new("RGB", size, (60, 70, 50)) for size in _SHAPES.values()]
    calibration = _saved([image for image, _ in _drawn("detect", 0, _FOR_CALIBRATION)], work / "drawings")
    return Case(source, {}, calibration, sets, steps(YOLO(source)), lambda path: steps(YOLO(path)), _f1)


def _trained_segmenter(transform: Any, file: Path) -> torch.nn.Module:
    import segmentation_models_pytorch as smp

    torch.manual_seed(0)
    model = smp.Unet("mobilenet_v2", 3, None, decoder_channels=(32, 16, 16), classes=1 + len(drawings.NAMES))
    if not file.exists():
        inputs, masks = [], []
        for image, lines in _drawn("segment", 0, 800):
            pen = ImageDraw.Draw(mask := Image.new("L", (_SIDE, _SIDE)))
            for kind, *outline in map(str.split, lines):
                pen.polygon([_SIDE * float(number) for number in outline], int(kind) + 1)
            inputs.append(transform(image)), masks.append(torch.tensor(np.array(mask)).long())
        optimiser, x, y = torch.optim.Adam(model.parameters(), 5e-3), torch.stack(inputs), torch.stack(masks)
        with torch.enable_grad():
            for rows in torch.randint(len(x), (200, 8)):
                optimiser.zero_grad()
                functional.cross_entropy(model(x[rows]), y[rows]).backward()
                optimiser.step()
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return model.eval()


def _unet(data: Path, work: Path) -> Case:
    transform = v2.Compose([v2.Resize((_SIDE, _SIDE)), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    model, pictures = _trained_segmenter(transform, work / "unet.pth"), [one for one, _ in _drawn("segment", 1, 60)]

    def steps(forward: Any) -> Run:
        def mask(picture: Image.Image) -> np.ndarray:
            maps = functional.interpolate(forward(transform(picture)[None]), picture.size[::-1], mode="bilinear")
            return maps[0].max(0).indices.numpy()

        return mask

    return Case(
        model,
        {"input_shape": f"1x3x{_SIDE}x{_SIDE}", "resize": (_SIDE, _SIDE), "task": "segmentation"},
        _saved([image for image, _ in _drawn("segment", 0, _FOR_CALIBRATION)], work / "drawings"),
        {name: [picture.resize(size) for picture in pictures] for name, size in _SHAPES.items()},
        steps(model),
        lambda path: steps(_as_module(path)),
        lambda wanted, found: float(np.mean(np.equal(wanted, [answer["mask"] for answer in found]))),
    )


CASES: dict[str, Callable[[Path, Path], Case]] = {
    "resnet18": _resnet18,
    "yolov8": _yolov8,
    "yolov8-rect": lambda data, work: _yolov8(data, work, rect=True),
    "unet": _unet,
}


def _files(name: str, case: Case, work: Path) -> dict[tuple[str, bool], Path]:
    """By precision and by whether it is end to end. Files of an earlier run are reused."""
    files = {}
    for kind, is_whole in (("float", False), ("float", True), ("int8", False), ("int8", True)):
        files[kind, is_whole] = path = work / f"{name.partition('-')[0]}-{kind}{'-whole' * is_whole}.onnx"
        if not path.exists() and kind == "float":
            modeltool.export(case.source, output=path, end_to_end=is_whole, **case.options)
        elif not path.exists():
            report = modeltool.quantize(
                case.source, output=path, calib=case.calibration, end_to_end=is_whole, **case.options
            )
            assert report.passed, report.budgets
    return files


@torch.no_grad()
def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--speed", action="store_true", help="time the files, in place of checking their answers")
    given, rows = arguments.parse_args(), []
    (work := given.work / "end-to-end").mkdir(parents=True, exist_ok=True)
    print_machine("timm", "ultralytics")
    for name in given.only:
        case = CASES[name](given.data, work)
        files = _files(name, case, work)
        for title, pictures in list(case.sets.items())[: 1 if given.speed else None]:
            wanted, row = [] if given.speed else list(map(case.library, pictures)), []
            for kind in ("float", "int8"):
                ours = _whole(files[kind, True])
                if given.speed:
                    calls = [
                        lambda run=run, some=pictures[:5]: list(map(run, some))
                        for run in (ours, case.around(files[kind, False]))
                    ]
                    whole, plain = interleaved(calls, 4).T / 5
                    row.append(f"{np.median(whole):.1f} / {np.median(plain):.1f} ms = {np.median(whole / plain):.2f}")
                else:
                    row.append(f"{100 * case.agreement(wanted, list(map(ours, pictures))):.2f}")
            rows.append([name, f"{len(pictures)} {title}", *row])
    print_table(["model", "pictures", "float", "int8"], rows)


if __name__ == "__main__":
    main()
