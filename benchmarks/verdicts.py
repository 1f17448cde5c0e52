"""Damage trained models in several ways, and see whether the floors alone fail the right files.

    python benchmarks/verdicts.py DATA [--models NAME ...] [--damages NAME ...]

Damaged files and their scores are kept in the work folder, so a second run only judges them again.
"""

import functools
import json
import logging
import pickle
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import subjects
from common import parser, print_machine, print_table
from tasks import TASKS

import modeltool

_WRECKED, _INTACT = 100 / 3, 5


def _feeds(model: Path, rows: np.ndarray) -> dict[str, np.ndarray]:
    graph = onnx.load(model).graph
    names = [value.name for value in graph.input if value.name not in {weight.name for weight in graph.initializer}]
    return dict(zip(names, (rows, np.ones_like(rows), np.zeros_like(rows)), strict=False))


def _outputs(model: Path, rows: np.ndarray) -> list[np.ndarray]:
    session, feeds = subjects.session(model), _feeds(model, rows)
    parts = [session.run(None, {n: a[at : at + 1] for n, a in feeds.items()}) for at in range(len(rows))]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _quantized(model: Path, calib: np.ndarray, output: Path, **options: object) -> None:
    modeltool.quantize(model, _feeds(model, calib), output=output, floors=False, **options)


def _narrow(model: Path, calib: np.ndarray, output: Path) -> None:
    """Calibrate on a tenth of the contrast, or for text on one word, with fixed ranges."""
    is_text = calib.dtype.kind == "i"
    faint = np.full_like(calib[:16], calib[0, 1]) if is_text else calib.mean() + (calib[:16] - calib.mean()) / 10
    _quantized(model, faint, output, effort="fast", dynamic=False)


def _dead_head(model: Path, _calib: np.ndarray, output: Path) -> None:
    """Zero the weights of the last layers before the first output, and keep their biases."""
    proto = onnx.load(model)
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    weights |= {node.output[0]: node.attribute[0].t for node in proto.graph.node if node.op_type == "Constant"}
    wanted = {proto.graph.output[0].name}
    layers = [
        n
        for n in proto.graph.node
        if n.op_type in ("Conv", "ConvTranspose", "Gemm", "MatMul") and n.input[1] in weights
    ]
    for node in reversed(proto.graph.node):
        if wanted.isdisjoint(node.output) or node.op_type == "Shape":
            continue
        if node in layers:
            weight = weights[node.input[1]]
            weight.CopyFrom(onnx.numpy_helper.from_array(0 * onnx.numpy_helper.to_array(weight), weight.name))
        else:
            wanted.update(node.input)
    onnx.save(proto, output)


def _peer(model: Path, calib: np.ndarray, output: Path) -> None:
    """ONNX Runtime's quantize_static at its defaults, which quantizes every operator."""
    from onnxruntime import quantization
    from onnxruntime.quantization.shape_inference import quant_pre_process

    proto = onnx.load(model)
    if proto.opset_import[0].version < 11:
        proto = onnx.version_converter.convert_version(proto, 13)
    onnx.save(proto, output)
    quant_pre_process(output, output, skip_symbolic_shape=True)
    feeds = _feeds(output, calib)
    samples = ({n: a[at : at + 1] for n, a in feeds.items()} for at in range(len(calib)))
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(samples, None)})
    quantization.quantize_static(output, output, reader())


DAMAGES: dict[str, Callable[[Path, np.ndarray, Path], None]] = {
    "default int8": _quantized,
    "4 bits": functools.partial(_quantized, bits=4),
    "3 bits": functools.partial(_quantized, bits=3),
    "2 bits": functools.partial(_quantized, bits=2, effort="fast"),
    "narrow calibration": _narrow,
    "dead head": _dead_head,
    "peer's file": _peer,
}


def judged(name: str, damages: list[str], data: Path, work: Path) -> list[dict]:
    task, model, arrays = TASKS[name], work / f"{name}.onnx", work / f"{name}.pickle"
    if not arrays.exists():
        arrays.write_bytes(pickle.dumps(task.build(data, model)))
    calib, test, truth = pickle.loads(arrays.read_bytes())
    reference, rows = functools.cache(lambda: _outputs(model, test)), []
    for damage in damages:
        make = DAMAGES[damage]
        file = work / f"{name}.{damage}.onnx"
        if not (scores := file.with_suffix(".json")).exists():
            make(model, calib, file)
            found = [float(task.skill(side, truth, reference())) for side in (reference(), _outputs(file, test))]
            scores.write_text(json.dumps(found))
        before, after = json.loads(scores.read_text())
        report = modeltool.compare(model, file, data=_feeds(model, test), max_drop=1e30)
        figures = {key: getattr(report, key) for key in ("passed", "agreement", "part_fidelity_db")}
        rows.append({"damage": damage, "lost": 100 * (1 - after / before), "spec": report.output_spec[0], **figures})
        print(name, damage, f"{before:.3f} → {after:.3f}", figures, flush=True)
    return rows


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=TASKS, default=list(TASKS))
    arguments.add_argument("--damages", nargs="+", choices=DAMAGES, default=list(DAMAGES))
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    (work := options.work / "verdicts").mkdir(parents=True, exist_ok=True)
    print_machine()
    results = {name: judged(name, options.damages, options.data, work) for name in options.models}

    def cell(row: dict) -> str:
        return f"{min(100, max(0, row['lost'])):.0f} {'pass' if row['passed'] else '**fail**'}"

    def read_as(row: dict) -> str:
        return row["spec"].kind + ", in doubt" * (not row["spec"].is_certain)

    table = ([name, read_as(rows[0]), TASKS[name].measure, *map(cell, rows)] for name, rows in results.items())
    print_table(["model", "read as", "task metric", *options.damages], table)
    every = [row for rows in results.values() for row in rows]
    groups = {
        "files that lost a third of their task": [row for row in every if row["lost"] >= _WRECKED],
        "default int8 files that lost under 5 %": [
            row for row in every if row["lost"] < _INTACT and row["damage"] == "default int8"
        ],
        "other files that lost under 5 %": [
            row for row in every if row["lost"] < _INTACT and row["damage"] != "default int8"
        ],
    }
    print_table(
        ["group", "files", "failed"],
        ([title, len(rows), sum(not row["passed"] for row in rows)] for title, rows in groups.items()),
    )


if __name__ == "__main__":
    main()
