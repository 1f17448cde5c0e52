"""Prune trained models, quantize them, and time them beside ONNX Runtime's quantizer on the whole model.

    python benchmarks/pruning.py DATA --shapes DATA.yaml [--models NAME ...] [--steps STEP ...] [--minutes M]

Each step keeps its result in the work folder, so a second run goes on where the first stopped. No choice is made on the
scored samples: pruning and quantizing see only the training split, without its labels.
"""

import csv
import functools
import json
import logging
import shlex
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ladder_models
import numpy as np
import pruning_peer
import subjects
import timm
import tools
import torch
from common import MODELTOOL, feeds, measured, parser, print_machine, print_table
from PIL import Image

import modeltool
from modeltool.verify.timing import interleaved

STEPS = ("export", "prune", "torch-pruning", "quantize", "score", "time")


@dataclass(frozen=True)
class Subject:
    speedup: float
    architecture: str | None = None  # of timm, for the flowers
    weights: str | None = None  # that are fine-tuned here


SUBJECTS = {
    "resnet18": Subject(3.5, "resnet18"),
    "distilbert": Subject(3),
    "shapes-yolov8": Subject(2.1),
    "mobilenetv3": Subject(2, "mobilenetv3_large_100", "ra_in1k"),
    "vit-tiny": Subject(1.65, "vit_tiny_patch16_224", "augreg_in21k_ft_in1k"),
}


def flowers_model(subject: Subject, data: Path, folder: Path) -> torch.nn.Module:
    size = {"img_size": pruning_peer.SIDE} if "vit" in (subject.architecture or "") else {}
    weights = folder / "weights.pth" if subject.weights else data / "checkpoints/flowers-resnet18.pth"
    if not weights.exists():
        torch.manual_seed(0)
        model = timm.create_model(f"{subject.architecture}.{subject.weights}", pretrained=True, num_classes=5, **size)
        torch.nn.init.zeros_(model.get_classifier().weight)  # timm's are huge for few classes, and wreck the backbone
        device = "cuda" if torch.cuda.is_available() else "cpu"
        pruning_peer.train(model, data, 1e-4 if size else 5e-4, lambda steps: steps / 300, device)
        torch.save(model.state_dict(), weights)
    model = timm.create_model(subject.architecture, num_classes=5, **size)
    model.load_state_dict(torch.load(weights))
    return model.eval()


def calibration(name: str, options: Namespace) -> Path:
    if name == "shapes-yolov8":
        return options.shapes.parent / "train/images"
    return options.data / ("text/sst2-train.txt" if name == "distilbert" else "flowers/train")


def export(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    subject, file = SUBJECTS[name], folder / "float.onnx"
    if subject.architecture:
        model = flowers_model(subject, options.data, folder)
        modeltool.export(model, output=file, input_shape=(1, 3, 128, 128), **subjects.IMAGENET)
    else:
        modeltool.export(
            options.text_model if name == "distilbert" else options.data / "checkpoints/shapes-yolov8.pt", output=file
        )
    return {}


def prune(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    flags = ["--calib", calibration(name, options), "--speedup", SUBJECTS[name].speedup, "--minutes", options.minutes]
    flags += ["--tokenizer", options.text_model] if name == "distilbert" else []
    flags += shlex.split(options.flags)
    done = measured(*MODELTOOL, "prune", folder / "float.onnx", *flags, "-o", folder / "pruned.onnx", "--json")
    if done.status > 1:
        raise SystemExit(done.stderr)
    report = json.loads(done.stdout)
    Path(report["output"]).replace(folder / "pruned.onnx")  # one that was rejected is scored too
    found = {"passed": report["passed"], "estimate": report["losses"][0], "points": report["pruning"]["points"]}
    training = report["pruning"]["training"]
    found |= {"steps": training["steps"], "training_seconds": training["seconds"]}
    return found | {"seconds": done.seconds, "bytes": done.peak_bytes}


def torch_pruning(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    if name not in ("resnet18", "mobilenetv3"):
        return {}
    model, speedup = flowers_model(SUBJECTS[name], options.data, folder), SUBJECTS[name].speedup
    file, seconds = folder / "torch-pruning.onnx", json.loads((folder / "prune.json").read_text())["training_seconds"]
    return {"steps": pruning_peer.torch_pruning(model, options.data, speedup, seconds, file)}


@functools.cache
def arrays(name: str, split: str, data: Path, shapes: Path, text_model: str) -> tuple[Any, np.ndarray | None]:
    if name == "shapes-yolov8":
        pictures = map(Image.open, sorted((shapes.parent / "train/images").iterdir())[:128])
        return subjects.stacked(pictures, [], {"mean": (0,) * 3, "std": (1,) * 3}), None
    if name != "distilbert":
        return pruning_peer.flowers(data / "flowers" / split)
    from transformers import AutoTokenizer

    with (data / "text/sst2-test.csv").open(encoding="utf-8") as table:
        rows = list(csv.DictReader(table))
    tokens = AutoTokenizer.from_pretrained(text_model.removeprefix("hf:"))([row["text"] for row in rows])["input_ids"]
    return tokens, np.array([int(row["label"]) for row in rows])


def samples(name: str, split: str, options: Namespace) -> tuple[Any, np.ndarray | None]:
    return arrays(name, split, options.data, options.shapes, options.text_model)


def quantize(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    tokenizer = options.text_model if name == "distilbert" else None
    report = modeltool.quantize(
        folder / "pruned.onnx", calibration(name, options), calib_limit=300, tokenizer=tokenizer
    )
    report.output.replace(folder / "pruned-int8.onnx")
    if name != "distilbert":
        inputs = samples(name, "train", options)[0]
        np.save(folder / "calib.npy", inputs[:: len(inputs) // 64])
        tools.TOOLS["ort-u8s8-vnni"]()(folder / "float.onnx", folder / "calib.npy", folder / "peer-static.onnx")
    if name in ("distilbert", "vit-tiny"):
        tools.TOOLS["ort-dynamic"]()(folder / "float.onnx", folder / "calib.npy", folder / "peer-dynamic.onnx")
    return {"passed": report.passed}


def files(folder: Path) -> dict[str, Path]:
    names = ("float", "pruned", "pruned-int8", "peer-static", "peer-dynamic", "torch-pruning")
    return {name: folder / f"{name}.onnx" for name in names if (folder / f"{name}.onnx").exists()}


def score(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    if name == "shapes-yolov8":
        ours = {title: file for title, file in files(folder).items() if not title.startswith("peer")}
        return {title: ladder_models.mean_average_precision(file, options.shapes) for title, file in ours.items()}
    inputs, labels = samples(name, "test", options)
    return {
        title: ladder_models.top1(ladder_models.outputs(file, inputs), labels) for title, file in files(folder).items()
    }


def timed(name: str, options: Namespace, folder: Path) -> dict[str, Any]:
    """Milliseconds for one sample; of texts, one of the median length."""
    inputs = samples(name, "test", options)[0]
    sample = np.array([sorted(inputs, key=len)[len(inputs) // 2]])
    sessions = [subjects.session(file) for file in files(folder).values()]
    calls = [
        functools.partial(one.run, None, feeds([given.name for given in one.get_inputs()], sample)) for one in sessions
    ]
    return dict(zip(files(folder), np.median(interleaved(calls, 3), 0).tolist(), strict=True))


def row(name: str, found: dict[str, dict[str, Any]]) -> list[str]:
    scores, times, pruned = found["score"], found["time"], found["prune"]
    peer = min(time for title, time in times.items() if title.startswith("peer"))
    rival = (
        f"{scores['torch-pruning']:.1f} at {times['float'] / times['torch-pruning']:.2f}×"
        if found.get("torch-pruning")
        else ""
    )
    return [
        name,
        f"{SUBJECTS[name].speedup:g} / {times['float'] / times['pruned']:.2f}",
        f"{peer / times['pruned-int8']:.2f}×",
        " → ".join(f"{scores[title]:.2f}" for title in ("float", "pruned", "pruned-int8")),
        f"{pruned['estimate']['points']:.1f}, {'passed' if pruned['passed'] else 'rejected'}",
        f"{pruned['seconds'] / 60:.1f} min, {pruned['bytes'] / 1e9:.1f} GB, {pruned['steps']:,} steps",
        rival,
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", type=Path, required=True, help="the data.yaml that shapes-yolov8.pt learnt from")
    arguments.add_argument("--models", nargs="+", choices=SUBJECTS, default=list(SUBJECTS))
    arguments.add_argument("--steps", nargs="+", choices=STEPS, default=STEPS)
    arguments.add_argument("--minutes", type=float, default=20)
    arguments.add_argument("--flags", default="", help="for prune, such as '--device cuda --steps 1500'")
    arguments.add_argument("--text-model", default=f"hf:{subjects.DISTILBERT}")
    options, rows = arguments.parse_args(), []
    logging.disable(logging.WARNING)
    work = dict(zip(STEPS, (export, prune, torch_pruning, quantize, score, timed), strict=True))
    for name in options.models:
        (folder := options.work / "pruning" / name).mkdir(parents=True, exist_ok=True)
        for step in options.steps:
            if not (record := folder / f"{step}.json").exists():
                record.write_text(json.dumps(work[step](name, options, folder)))
            print(name, step, record.read_text(), flush=True)
        if "time" in options.steps:
            records = {step: folder / f"{step}.json" for step in STEPS}
            rows.append(
                row(name, {step: json.loads(file.read_text()) for step, file in records.items() if file.exists()})
            )
    if not rows:
        return
    print_machine()
    headers = ["asked / measured", "int8 over the peer's", "float → pruned → int8", "estimated loss", "took"]
    print_table(["model", *headers, "Torch-Pruning"], rows)


if __name__ == "__main__":
    main()
