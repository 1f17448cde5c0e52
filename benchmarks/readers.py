"""The table of targets against readers in docs/benchmarks.md: a file's fidelity in each program that may load it.

    python benchmarks/readers.py DATA --shapes DATA.yaml [--opencv4 FOLDER] [--onnx2tf FOLDER] [--web FOLDER]

The folders are made by `pip install --target`, by `python -m venv`, and by `npm install onnxruntime-web`. A reader
whose folder is not given is not run. Results are kept in the work folder, so a second run fills in the rest.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import subjects
from common import parser, print_machine, print_table
from PIL import Image

import modeltool

MODELS = {  # a file is under DATA
    "resnet18": "hf:timm/resnet18.a1_in1k",
    "efficientnet_b0": "hf:timm/efficientnet_b0.ra_in1k",
    "yolov8n": "checkpoints/shapes-yolov8.pt",
}
TARGETS = ("portable", "generic", "litert")
READERS = {  # the reader's name in read_with.py, and the option that names its folder
    "ONNX Runtime": ("onnxruntime", None),
    "onnxruntime-web": ("web", "web"),
    "OpenVINO": ("openvino", None),
    "OpenCV 5": ("opencv", None),
    "OpenCV 4": ("opencv", "opencv4"),
    "onnx2tf": ("onnx2tf", "onnx2tf"),
    "LiteRT": ("litert", None),
}
_CALIBRATED, _SCORED = 64, 24


def images(name: str, data: Path, shapes: Path) -> list[np.ndarray]:
    """To calibrate on, and to score on."""
    if name == "yolov8n":
        folders, size, statistics = [shapes.parent / part / "images" for part in ("train", "val")], 96, None
    else:
        folders, size, statistics = [data / "imagenet-calib", data / "imagenet-val"], 224, subjects.IMAGENET
    mean, std = (np.reshape((statistics or {}).get(key, usual), (-1, 1, 1)) for key, usual in (("mean", 0), ("std", 1)))
    found = []
    for folder, count in zip(folders, (_CALIBRATED, _SCORED), strict=True):
        paths = sorted(path for path in folder.rglob("*") if path.suffix.lower() in (".jpeg", ".jpg", ".png"))
        pictures = [Image.open(path).convert("RGB").resize((size, size)) for path in paths[:: len(paths) // count]]
        found.append(((np.moveaxis(np.stack(pictures[:count]), 3, 1) / 255 - mean) / std).astype(np.float32))
    return found


def takes(reader: str, target: str) -> bool:
    return reader == "opencv" or (reader == "litert") == (target == "litert")


def read(reader: str, folder: Path | None, file: Path, inputs: Path) -> np.ndarray | None:
    paths = {
        "PYTHONPATH": f"{folder}",
        "NODE_PATH": f"{folder}/node_modules",
        "PATH": f"{folder}/bin:{os.environ['PATH']}",
    }
    with tempfile.TemporaryDirectory() as scratch:
        python = folder / "bin/python" if folder and (folder / "bin/python").exists() else sys.executable
        command = [python, Path(__file__).resolve().with_name("read_with.py"), reader, file, inputs, "out.npy"]
        done = subprocess.run(command, cwd=scratch, env=os.environ | (paths if folder else {}), capture_output=True)
        if done.returncode:
            print(f"{reader} fails on {file.name}: {done.stderr.decode().strip()[-300:]}", flush=True)
        return None if done.returncode else np.load(Path(scratch, "out.npy")).ravel()


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", type=Path, required=True, help="the data of shapes-yolov8.pt")
    for name in ("opencv4", "onnx2tf", "web"):
        arguments.add_argument(f"--{name}", type=lambda text: Path(text).resolve())
    arguments.add_argument("--models", nargs="*", choices=MODELS, default=list(MODELS))
    arguments.add_argument("--targets", nargs="*", choices=TARGETS, default=TARGETS)
    options = arguments.parse_args()
    (work := options.work.resolve() / "readers").mkdir(parents=True, exist_ok=True)
    cells = json.loads(saved.read_text()) if (saved := work / "cells.json").exists() else {}
    for name in options.models:
        calib, test = images(name, options.data, options.shapes)
        np.save(inputs := work / f"{name}-test.npy", test)
        if not (source := work / f"{name}.onnx").exists():
            model = MODELS[name] if MODELS[name].startswith("hf:") else options.data / MODELS[name]
            modeltool.export(
                model, output=source, input_shape=(1, *test.shape[1:]), static_batch=True, exporter="torchscript"
            )
        expected = subjects.outputs(source, inputs)[0].ravel()
        for target in options.targets:
            file = work / f"{name}.{target}.{'tflite' if target == 'litert' else 'onnx'}"
            if not file.exists():
                modeltool.quantize(source, calib, output=file, target=target)
            for title, (reader, option) in READERS.items():
                folder, key = option and getattr(options, option), f"{title}/{target}/{name}"
                if key not in cells and (folder or not option) and takes(reader, target):
                    found = read(reader, folder, file, inputs)
                    cells[key] = "fails" if found is None else f"{subjects.fidelity(expected, found):.1f}"
                    saved.write_text(json.dumps(cells))

    def cell(title: str, target: str) -> str:
        found = [cells.get(f"{title}/{target}/{name}", "not run") for name in MODELS]
        if not takes(READERS[title][0], target):
            return ""
        return "not run" if set(found) == {"not run"} else ", ".join(found)

    print_machine("openvino", "opencv-python", "ai-edge-litert")
    print_table(["reader", *TARGETS], ([title, *(cell(title, target) for target in TARGETS)] for title in READERS))


if __name__ == "__main__":
    main()
