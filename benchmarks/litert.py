"""LiteRT files beside those of litert-torch with ai-edge-quantizer: speed at 2 threads, and fidelity.

    python benchmarks/litert.py DATA --peer FOLDER [--models NAME ...] [--seconds 0]

FOLDER holds the peer, from `pip install --target`. Files are kept in the work folder, so a second run only measures.
"""

import functools
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import deployed
import numpy as np
import onnxruntime
import subjects
from ai_edge_litert.interpreter import Interpreter
from common import parser, print_machine, print_table

from modeltool.verify.timing import interleaved

TIMED = ("mobilenetv2_100", "efficientnet_b0", "ghostnet_100", "yolo11n", "deeplabv3plus", "mobilenetv3_large_100",
         "mobilenetv3_small_100", "lraspp")  # fmt: skip
TRAINED = ("resnet18", "lite0", "mobilenetv3-small", "mobilenetv3-large", "efficientnet-b0")
ENDINGS = {"ONNX": "int8.onnx", "LiteRT": "int8.tflite", "peer": "peer.tflite"}
THREADS = 2


def made(name: str, subject: subjects.Subject, column: str, work: Path, peer: Path | None) -> Path | None:
    file = work / f"{name}.{ENDINGS[column]}"
    if not file.exists() and column != "peer":
        import modeltool

        modeltool.quantize(subject.model, subject.calib, output=file, floors=name in TRAINED)
    elif not file.exists() and peer:
        command = [sys.executable, Path(__file__).with_name("litert_peer.py"), name, subject.calib, file]
        subprocess.run(command, env=os.environ | {"PYTHONPATH": str(peer)}, check=True)
    return file if file.exists() else None


def opened(file: Path) -> tuple[Callable[[np.ndarray], np.ndarray], Callable[[np.ndarray], np.ndarray]]:
    """A function that lays a batch out for the file, and one that runs it, with copies in and out."""
    if file.suffix == ".onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = THREADS
        options.add_session_config_entry("session.force_spinning_stop", "1")
        session = onnxruntime.InferenceSession(file, options)
        name = session.get_inputs()[0].name
        return np.array, lambda x: session.run(None, {name: x})[0]
    interpreter = Interpreter(str(file), num_threads=THREADS)
    interpreter.allocate_tensors()
    first, last = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]

    def run(x: np.ndarray) -> np.ndarray:
        interpreter.set_tensor(first, x)
        interpreter.invoke()
        return interpreter.get_tensor(last)

    return lambda x: np.moveaxis(x, 1, -1).copy(), run


def speed_ups(subject: subjects.Subject, files: dict[str, Path], seconds: float) -> dict[str, float]:
    """Over the float model in ONNX Runtime, with that one's milliseconds under 'float ms'."""
    sample = np.load(subject.test, mmap_mode="r")[:1]
    calls = [functools.partial(run, lay(sample)) for lay, run in map(opened, (subject.model, *files.values()))]
    times = interleaved(calls, seconds)
    found = dict(zip(files, np.median(times[:, :1] / times[:, 1:], axis=0), strict=True))
    ratios = {f"LiteRT ÷ {other}": found["LiteRT"] / found[other] for other in ("ONNX", "peer") if other in found}
    return {"float ms": np.median(times[:, 0])} | found | ratios


def scores(subject: subjects.Subject, files: dict[str, Path], every: int, seconds: float) -> list[str]:
    """The float model's top-1, and each file's fidelity, top-1 and speed."""
    images, labels = np.load(subject.test, mmap_mode="r")[::every], subject.labels[::every]
    runners = map(opened, (subject.model, *files.values()))
    outputs = [np.concatenate([run(lay(x[None])) for x in images]) for lay, run in runners]
    cells = [f"{100 * np.mean(found.argmax(1) == labels):.1f} %" for found in outputs]
    speeds = speed_ups(subject, files, seconds) if seconds else {}
    for at, column in enumerate(files, 1):
        speed = f", {speeds[column]:.2f}" if speeds else ""
        cells[at] = f"{subjects.fidelity(outputs[0], outputs[at]):.1f} dB, {cells[at]}{speed}"
    return cells


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--peer", type=Path)
    arguments.add_argument("--models", nargs="+", choices=TIMED + TRAINED, default=TIMED + TRAINED)
    arguments.add_argument("--seconds", type=float, default=5, help="of timing for each model; 0 only makes the files")
    arguments.add_argument("--every", type=int, default=1, help="score on every n-th validation image")
    options = arguments.parse_args()
    (work := options.work / "litert").mkdir(parents=True, exist_ok=True)
    speeds, fidelities = {}, []
    for name in options.models:
        if name in TRAINED:
            subject, columns = subjects.prepare(name, options.data, options.work), ("LiteRT", "peer")
        else:
            subject, columns = deployed.prepare(name, options.data, options.work / "deployed"), tuple(ENDINGS)
        files = {column: file for column in columns if (file := made(name, subject, column, work, options.peer))}
        if name in TRAINED:
            fidelities.append([name, *scores(subject, files, options.every, options.seconds)])
        elif options.seconds:
            speeds[name] = speed_ups(subject, files, options.seconds)
    print_machine("ai-edge-litert")
    columns = list(dict.fromkeys(column for row in speeds.values() for column in row))
    logs = {column: [np.log(row[column]) for row in speeds.values() if column in row] for column in columns[1:]}
    speeds["geometric mean"] = {column: np.exp(np.mean(found)) for column, found in logs.items()}
    rows = (
        [name, *(f"{row[column]:.2f}" if column in row else "" for column in columns)] for name, row in speeds.items()
    )
    print_table(["network", *columns], rows)
    print_table(["network", "float", "LiteRT", "peer"], fidelities)


if __name__ == "__main__":
    main()
