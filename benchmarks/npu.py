"""The targets for NPUs beside the usual recipes, in LiteRT, TensorFlow Lite Micro, Vela and Qualcomm's emulator.

    python benchmarks/npu.py DATA --peer FOLDER [--shapes data.yaml] [--only resnet18/qnn ...]

It needs the extras micro, vela and qnn. FOLDER is made by `pip install --target FOLDER ai-edge-quantizer`. Files and
rows are kept in the work folder, so a second run fills in the rest.
"""

import json
import os
import subprocess
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import subjects
from common import ROOT, parser, print_machine, print_table

import modeltool
from modeltool.backends.micro.vela import compiled_by_vela
from modeltool.backends.table import open_runner
from modeltool.core.errors import InputError
from modeltool.formats.table import read_model

# "8 bits" switches the search off. The two peers are ai-edge-quantizer and ONNX Runtime's recipe for QNN.
AT_8_BITS = ("litert-int8, 8 bits", "litert peer", "qnn, 8 bits", "qnn peer")
BY_DEFAULT = ("litert-int8", "qnn")
ROWS = {
    "resnet18": AT_8_BITS,
    "lite0": AT_8_BITS,
    "mobilenetv3-small": AT_8_BITS + BY_DEFAULT,
    "efficientnet-b0": AT_8_BITS + BY_DEFAULT,
    "spotter": ("litert-int8, 8 bits", "qnn, 8 bits"),
    "shapes-yolov8": BY_DEFAULT,
}
NPU = "ethos-u65-256"


def spotter(work: Path) -> subjects.Subject:
    """A keyword spotter's depthwise network, with random weights and inputs. It shows only what the tools accept."""
    sys.path.append(str(ROOT / "tests/backends"))
    from npu_nets import Spotter, seeded

    model, calib, test = (work / f"spotter{end}" for end in (".onnx", "-calib.npy", "-test.npy"))
    if not model.exists():
        random = np.random.default_rng(0)
        for path in (calib, test):
            np.save(path, random.normal(random.uniform(-2, 2, (200, 1, 1, 1)), size=(200, 1, 49, 10)).astype("f"))
        modeltool.export(seeded(Spotter, 64, 4), output=model, input_shape="1x1x49x10")
    return subjects.Subject(model, calib, test, None)


def by_qnn_recipe(source: Path, calib: Path, output: Path) -> None:
    from onnxruntime import quantization
    from onnxruntime.quantization.execution_providers import qnn
    from onnxruntime.tools.onnx_model_utils import fix_output_shapes, make_input_shape_fixed

    model, images = onnx.load(source), np.load(calib)
    name, fixed = model.graph.input[0].name, output.with_suffix(".float.onnx")
    make_input_shape_fixed(model.graph, name, [1, *images.shape[1:]])
    fix_output_shapes(model)
    del model.metadata_props[:]  # its preprocessing fails on a file that has any
    onnx.save(model, fixed)
    qnn.qnn_preprocess_model(fixed, fixed)
    quantization.quant_pre_process(fixed, fixed, skip_symbolic_shape=True)

    class Reader(quantization.CalibrationDataReader):
        rows = iter(images)

        def get_next(self) -> dict[str, np.ndarray] | None:
            row = next(self.rows, None)
            return None if row is None else {name: row[None]}

    config = qnn.get_qnn_qdq_config(fixed, Reader(), per_channel=True, weight_type=quantization.QuantType.QInt8)
    quantization.quantize(fixed, output, config)


def make(way: str, source: Path, calib: Path, file: Path, peer: Path) -> None:
    if way == "litert peer":
        floating = modeltool.export(source, output=file.with_suffix(".float.tflite")).output
        command = [sys.executable, Path(__file__).with_name("npu_peer.py"), floating, calib, file]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(peer)}, check=True, capture_output=True)
    elif way == "qnn peer":
        by_qnn_recipe(source, calib, file)
    else:
        target, _, without_search = way.partition(",")
        report = modeltool.quantize(source, calib, output=file, target=target, npu="none", floors=not without_search)
        print(file.name, report.precisions, flush=True)


def outputs(file: Path, backend: str, images: np.ndarray) -> np.ndarray:
    runner = open_runner(read_model(file), backend)
    return np.concatenate([next(iter(runner({"image": np.array(image[None])}).values())) for image in images])


def measure(way: str, subject: subjects.Subject, file: Path, options: Namespace) -> dict[str, Any]:
    is_litert, is_default = way.startswith("litert"), way in BY_DEFAULT
    images = np.load(subject.test, mmap_mode="r")
    picked = slice(None, None, max(1, len(images) // (options.labelled if is_default else options.scored)))
    images, expected = images[picked], subjects.float_outputs(subject)[0][picked]
    found = outputs(file, "litert:cpu" if is_litert else "onnxruntime:cpu", images)
    row: dict[str, Any] = {"dB": f"{subjects.fidelity(expected, found):.1f}"}
    if is_default and subject.labels is not None:
        scores = (100 * (logits.argmax(1) == subject.labels[picked]).mean() for logits in (expected, found))
        row["top-1"] = "{:.1f} → {:.1f}".format(*scores) + f" of {len(images)}"
    few = np.linspace(0, len(images) - 1, min(len(images), options.in_micro if is_litert else options.in_qnn)).astype(
        int
    )
    try:
        emulated = outputs(file, "micro:cpu" if is_litert else "qnn:npu", images[few])
        pair = (subjects.fidelity(expected[few], logits) for logits in (emulated, found[few]))
        row["emulator (CPU)"] = "{:.1f} ({:.1f})".format(*pair) + f" on {len(few)}"
        each = list(map(subjects.fidelity, expected[few], emulated))
        row["its median, worst"] = f"{np.median(each):.1f}, {min(each):.1f}"
    except InputError as error:
        print(error, flush=True)
        row["emulator (CPU)"] = "fails"
    if is_litert:
        footprint = compiled_by_vela(read_model(file), NPU)
        row["left on the CPU"] = sum(footprint.cpu_operators.values())
        row["Vela's ms, arena kB"] = f"{footprint.npu_ms:.3g}, {footprint.arena_kb:.0f}"
    elif row["emulator (CPU)"] != "fails":
        row["left on the CPU"] = 0
    return row


def detector(target: str, file: Path, options: Namespace) -> dict[str, Any]:
    """Ultralytics' validator scores the file on the CPU. The emulator's figures are those of the verdict."""
    from ultralytics import YOLO

    source, calib = options.data / "checkpoints/shapes-yolov8.pt", options.shapes.parent / "train/images"
    report = modeltool.quantize(source, calib, output=file, target=target, npu=NPU, trust_pickle=True)
    settings = {"data": options.shapes, "imgsz": 96, "batch": 1, "rect": False, "workers": 0, "plots": False}
    scores = (100 * YOLO(model).val(**settings, project=file.parent).box.map for model in (source, report.output))
    emulation, footprint = report.device.emulation, report.device.footprint
    return {
        "dB": f"{report.fidelity_db:.1f}",
        "mAP": "{:.1f} → {:.1f}".format(*scores),
        "emulator (CPU)": f"{emulation.fidelity_db:.1f} ({emulation.usual_fidelity_db:.1f}) on {emulation.samples}",
        "left on the CPU": sum(footprint.cpu_operators.values()),
    }


def classifier(name: str, way: str, file: Path, options: Namespace) -> dict[str, Any]:
    subject = spotter(file.parent) if name == "spotter" else subjects.prepare(name, options.data, options.work)
    if not file.exists():
        images = np.load(subject.calib, mmap_mode="r")
        np.save(calib := file.with_name("calib.npy"), images[:: max(1, len(images) // options.calibrated)])
        make(way, subject.model, calib, file, options.peer.resolve())
    return measure(way, subject, file, options) if file.exists() else {"dB": "rejected"}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peer", type=Path, required=True)
    arguments.add_argument("--only", nargs="*", default=[""], help="the beginnings of rows, as NETWORK/WAY")
    arguments.add_argument("--calibrated", type=int, default=125)
    arguments.add_argument("--scored", type=int, default=100)
    arguments.add_argument("--labelled", type=int, default=1300, help="for the top-1 of the default's files")
    arguments.add_argument("--in-micro", type=int, default=12)
    arguments.add_argument("--in-qnn", type=int, default=100)
    arguments.add_argument("--shapes", type=Path, help="the data.yaml that shapes-yolov8.pt was trained on")
    options = arguments.parse_args()
    (work := options.work / "npu").mkdir(parents=True, exist_ok=True)
    rows = json.loads(saved.read_text()) if (saved := work / "rows.json").exists() else {}
    for name, way in ((name, way) for name, ways in ROWS.items() for way in ways):
        if (key := f"{name}/{way}") in rows or not key.startswith(tuple(options.only)):
            continue
        file = work / f"{name}-{way.replace(',', '').replace(' ', '-')}.{'tflite' if 'litert' in way else 'onnx'}"
        if name != "shapes-yolov8":
            rows[key] = classifier(name, way, file, options)
        elif options.shapes:
            rows[key] = detector(way, file, options)
        saved.write_text(json.dumps(rows, indent=1))
    print_machine("ai-edge-litert", "ethos-u-vela", "tflite-micro", "onnxruntime-qnn")
    columns = ("dB", "top-1", "mAP", "emulator (CPU)", "its median, worst", "left on the CPU", "Vela's ms, arena kB")
    print_table(("file", *columns), ((key, *(row.get(column, "") for column in columns)) for key, row in rows.items()))


if __name__ == "__main__":
    main()
