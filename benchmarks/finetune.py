"""What `finetune` adds to one-pass rounding, with no labels, on data that neither has seen.

python benchmarks/finetune.py DATA [--cases NAME ...] [--minutes N]
"""

import logging
import time
from pathlib import Path

import deployed
import subjects
from common import parser, print_machine, print_table
from subjects import Subject

import modeltool

CASES = {
    "resnet20-2": (subjects.prepare, "resnet20", 2),
    "resnet20-3": (subjects.prepare, "resnet20", 3),
    "resnet18-3": (subjects.prepare, "resnet18", 3),
    "yolov5n-8": (lambda name, data, work: deployed.prepare(name, data, work / "deployed"), "yolov5n", 8),
}


def quality(subject: Subject, file: Path) -> str:
    reference, found = subjects.float_outputs(subject)[0], subjects.outputs(file, subject.test)[0]
    text = f"{subjects.fidelity(reference, found):.1f} dB"
    if subject.labels is None:
        return f"{text}, objectness {subjects.fidelity(reference[..., 4], found[..., 4]):.1f} dB"
    return f"{100 * (found.argmax(1) == subject.labels).mean():.2f} %, {text}"


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    arguments.add_argument("--minutes", type=float, help="default: that of finetune")
    options, rows = arguments.parse_args(), []
    logging.disable(logging.WARNING)
    print_machine()
    for prepare, name, bits in map(CASES.get, options.cases):
        subject = prepare(name, options.data, options.work)
        once, trained = (subject.model.with_suffix(f".{kind}-{bits}.onnx") for kind in ("one-pass", "trained"))
        if not once.exists():
            modeltool.quantize(subject.model, subject.calib, bits=bits, output=once)
        start = time.perf_counter()
        report = modeltool.finetune(subject.model, subject.calib, bits=bits, output=trained, minutes=options.minutes)
        cost = report.training.steps, f"{(time.perf_counter() - start) / 60:.1f}"
        in_float = sum(count for kernel, count in report.kernels.items() if kernel in ("Conv", "FusedConv"))
        qualities = (quality(subject, file) for file in (once, trained))
        rows.append((name, bits, *qualities, *cost, in_float, f"{report.size_bytes / 1e6:.2f}"))
        print(rows[-1], flush=True)
    print_table(("model", "bits", "one pass", "trained", "steps", "minutes", "float convs", "MB"), rows)


if __name__ == "__main__":
    main()
