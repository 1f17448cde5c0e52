"""The speed of int8 files of networks that are deployed on CPUs: modeltool's, ONNX Runtime's and NNCF's.

    python benchmarks/speed.py DATA [--models NAME ...] [--operators]

Quantized files are kept in the work folder, so a second run only times them again. Delete those that are out of date.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path

import deployed
import numpy as np
import onnxruntime
import subjects
import tasks
from common import feeds, parser, print_machine, print_table
from subjects import Subject
from tools import TOOLS

from modeltool.backends.onnxruntime.operator_times import operator_times
from modeltool.load.onnxfile.read import read_onnx
from modeltool.verify.timing import interleaved

COLUMNS = {
    "modeltool": "modeltool-default",
    "tuned": "modeltool-tuned",
    "ORT": "ort-prepared",
    "modeltool in OpenVINO": "modeltool-openvino",
    "NNCF in OpenVINO": "nncf-openvino",
}
TEXT_MODELS = ("minilm", "distilbert")
RATIOS = {"÷ ORT": ("modeltool", "ORT"), "÷ NNCF": ("modeltool in OpenVINO", "NNCF in OpenVINO")}


def made(name: str, subject: Subject, column: str) -> Path | None:
    tool = "ort-dynamic-reduced" if name in TEXT_MODELS and column == "ORT" else COLUMNS[column]
    file = subject.model.with_suffix(f".{tool}.{'xml' if 'NNCF' in column else 'onnx'}")
    try:
        if not file.exists():
            TOOLS[tool]()(subject.model, subject.calib, file)
    except Exception as error:
        print(f"{tool} fails on {name}: {str(error)[:200]}", flush=True)
        return None
    return file


def call_of(file: Path, column: str, sample: np.ndarray) -> Callable[[], object]:
    if "OpenVINO" not in column:
        session = subjects.session(file)
        return functools.partial(session.run, None, feeds([one.name for one in session.get_inputs()], sample))
    import openvino

    model = openvino.Core().read_model(file)
    inputs = feeds([one.any_name for one in model.inputs], sample)
    model.reshape({name: array.shape for name, array in inputs.items()})
    return functools.partial(openvino.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"}), inputs)


def speed_ups(subject: Subject, files: dict[str, Path], seconds: float) -> dict[str, float]:
    """Over the float model in ONNX Runtime, with that one's milliseconds under 'float'."""
    sample = np.array(np.load(subject.test, mmap_mode="r")[:1])
    calls = [call_of(file, column, sample) for column, file in {"float": subject.model, **files}.items()]
    times = interleaved(calls, seconds)
    found = dict(zip(files, np.median(times[:, :1] / times[:, 1:], axis=0), strict=True))
    ratios = {title: found[ours] / found[peer] for title, (ours, peer) in RATIOS.items() if {ours, peer} <= {*found}}
    return {"float": np.median(times[:, 0])} | found | ratios


def quality(name: str, subject: Subject, file: Path) -> str:
    reference, found = subjects.float_outputs(subject), subjects.outputs(file, subject.test)
    text = f"{min(subjects.fidelity(*pair) for pair in zip(reference, found, strict=True)):.1f} dB"
    if name == "yolov5n":
        text += f", objectness {subjects.fidelity(reference[0][..., 4], found[0][..., 4]):.1f} dB"
    if name in tasks.TASKS and tasks.TASKS[name].kind == "detections":
        text += f", F1 {100 * tasks.TASKS[name].skill(found, None, reference):.1f}"
    return text


def print_operators(subject: Subject, file: Path) -> None:
    model, sample = read_onnx(file), np.load(subject.test, mmap_mode="r")[:1]
    rows = operator_times(model, feeds([one.name for one in model.graph.inputs], sample))
    print(f"{file.name}:", ", ".join(f"{one.operator} ×{one.calls} {one.ms:.2f} ms" for one in rows[:12]), flush=True)


def main() -> None:
    arguments, names = parser(__doc__), [*deployed.UNTRAINED, *deployed.TRAINED, "distilbert"]
    arguments.add_argument("--models", nargs="+", choices=names, default=names)
    arguments.add_argument("--columns", nargs="+", choices=COLUMNS, default=list(COLUMNS))
    arguments.add_argument("--seconds", type=float, default=6, help="of timing for each model; 0 only quantizes")
    arguments.add_argument("--operators", action="store_true", help="show the time by operator in ONNX Runtime")
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    speeds, qualities = {}, []
    for name in options.models:
        prepare = subjects.prepare if name == "distilbert" else deployed.prepare
        subject = prepare(name, options.data, options.work / "deployed")
        files = {column: file for column in options.columns if (file := made(name, subject, column))}
        if not options.seconds:
            continue
        speeds[name] = speed_ups(subject, files, options.seconds)
        print(name, {column: round(float(value), 2) for column, value in speeds[name].items()}, flush=True)
        in_onnxruntime = [files[column] for column in ("modeltool", "ORT") if column in files]
        if name not in deployed.UNTRAINED:
            qualities.append([name, *(quality(name, subject, file) for file in in_onnxruntime)])
        for file in [subject.model, *in_onnxruntime] * options.operators:
            print_operators(subject, file)
    uses_openvino = any("OpenVINO" in column for column in options.columns)
    print_machine(*(("openvino", "nncf") if uses_openvino else ()))
    columns = [*options.columns, *RATIOS]
    logs = {
        one: [np.log(row[one]) for n, row in speeds.items() if n in deployed.UNTRAINED and one in row]
        for one in columns
    }
    speeds["geometric mean of the untrained"] = {one: np.exp(np.mean(found)) for one, found in logs.items() if found}
    rows = ([n, *(f"{row[one]:.2f}" if one in row else "" for one in ["float", *columns])] for n, row in speeds.items())
    print_table(["network", "float ms", *columns], rows)
    print_table(["network", "modeltool", "ORT"], qualities)


if __name__ == "__main__":
    main()
