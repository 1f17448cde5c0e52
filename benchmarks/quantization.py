"""modeltool, ONNX Runtime's quantizer and NNCF on the same models and data."""

import functools
import sys
from pathlib import Path

import numpy as np
import subjects
from common import ROOT, feeds, measured, parser, print_machine, print_table
from subjects import Subject
from tools import TOOLS

from modeltool.backends.onnxruntime.kernels import kernels_of
from modeltool.core.cpu import this_cpu
from modeltool.load.onnxfile.read import read_onnx
from modeltool.verify.timing import interleaved, speed_up

HEADERS = ("tool", "dB", "top-1", "ms", "speed-up (middle half)", "integer convs", "MB", "seconds", "peak GB")


PEERS = ["ort-defaults", "ort-u8s8-reduced", "ort-u8u8", "nncf-defaults", "nncf-mixed"]
EFFORTS = ["modeltool-fast", "modeltool-default", "modeltool-default-vnni", "modeltool-best"]
FULL_RANGE_PEERS = ["ort-u8s8-vnni", "nncf-mixed-vnni"]
TRANSFORMER_PEERS = ["ort-dynamic", "ort-dynamic-reduced", "nncf-transformer", "nncf-transformer-fixed"]
MORE = {
    "resnet18": [*EFFORTS, "modeltool-4-bit"],
    "resnet50": [*EFFORTS, "modeltool-fp16"],
    "lite0": [*EFFORTS, "modeltool-70%-size", "modeltool-27-dB"],
}


def usual_tools(name: str) -> list[str]:
    peers = PEERS + FULL_RANGE_PEERS * (not this_cpu().may_saturate)
    return (TRANSFORMER_PEERS if name in subjects.TRANSFORMERS else peers) + MORE.get(name, ["modeltool-default"])


def compare_tools(subject: Subject, tools: list[str], seconds: float) -> list[list[str]]:
    files, costs, failures = {"float": subject.model}, {"float": ["", ""]}, []
    for tool in tools:
        output = subject.model.with_suffix(f".{tool}.onnx")
        done = measured(sys.executable, ROOT / "benchmarks/tools.py", tool, subject.model, subject.calib, output)
        if done.status:
            failures.append([tool, f"failed: {done.stderr.splitlines()[-1][:80]}"])
            continue
        files[tool] = output
        costs[tool] = [f"{float(done.stdout.split()[-1]):.0f}", f"{done.peak_bytes / 1e9:.1f}"]
    times = _latencies(subject, list(files.values()), seconds)
    rows = []
    for column, (tool, file) in enumerate(files.items()):
        speed = speed_up(times[:, 0], times[:, column])
        ratio = f"{speed.ratio:.2f} ({speed.spread[0]:.2f} to {speed.spread[1]:.2f})"
        size = f"{file.stat().st_size / 1e6:.2f}"
        timing = f"{speed.latency_ms:.2f}", ratio
        rows.append([tool, *_quality(subject, file), *timing, _convs(subject, file), size, *costs[tool]])
    return rows + failures


def _latencies(subject: Subject, files: list[Path], seconds: float) -> np.ndarray:
    sample = np.array(np.load(subject.test, mmap_mode="r")[:1])
    sessions = [subjects.session(file) for file in files]
    calls = [
        functools.partial(one.run, None, feeds([port.name for port in one.get_inputs()], sample)) for one in sessions
    ]
    return interleaved(calls, seconds)


def _quality(subject: Subject, file: Path) -> list[str]:
    reference = subjects.float_outputs(subject)
    found = reference if file == subject.model else subjects.outputs(file, subject.test, as_vnni="vnni" in file.name)
    decibels = (f"{subjects.fidelity(*pair):.1f}" for pair in zip(reference, found, strict=True))
    top1 = "" if subject.labels is None else f"{100 * (found[0].argmax(1) == subject.labels).mean():.1f}"
    return ["" if found is reference else " / ".join(decibels), top1]


def _convs(subject: Subject, file: Path) -> str:
    model, sample = read_onnx(file), np.load(subject.test, mmap_mode="r")[:1]
    running = kernels_of(model, feeds([one.name for one in model.graph.inputs], sample)).counts
    total = sum(count for name, count in running.items() if name.endswith("Conv"))
    return f"{running.get('QLinearConv', 0)} of {total}"


def main() -> None:
    arguments, names = parser(__doc__), subjects.CONVOLUTIONAL + subjects.TRANSFORMERS
    arguments.add_argument("--models", nargs="+", choices=names, default=names)
    arguments.add_argument("--tools", nargs="+", choices=TOOLS, help="default: those that suit each model")
    arguments.add_argument("--seconds", type=float, default=10, help="of interleaved timing for each model")
    options = arguments.parse_args()
    print_machine("nncf")
    for name in options.models:
        print(name, end="\n\n")
        subject = subjects.prepare(name, options.data, options.work)
        print_table(HEADERS, compare_tools(subject, options.tools or usual_tools(name), options.seconds))


if __name__ == "__main__":
    main()
