"""Hundreds of architectures through load, fold, export, quantize and compare. A second run resumes the first.

Each result is also checked without modeltool: ONNX Runtime's outputs against the module that was saved, on new inputs.
With --litert N, a seeded draw of N vision models is written for LiteRT instead, and checked in its interpreter.
"""

import gc
import importlib
import json
import multiprocessing
import resource
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import catalogue
import numpy as np
import onnxruntime
import torch
from common import parser, print_machine, print_table
from torch.utils._pytree import tree_leaves

import modeltool

CALIBRATED, CHECKED = 8, 2
FLOAT_TOLERANCE = 1e-2  # of the largest output
SURPRISE_DB = 10  # an int8 file this far below its own report, and below 15 dB, was reported wrongly
OUTCOMES = ("through", "refused", "WRONG", "CRASHED", "timed out", "not built")


def in_onnxruntime(path: Path) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(
        None, {port.name: x for port, x in zip(session.get_inputs(), inputs, strict=False)}
    )


def in_litert(path: Path) -> Callable[[list[np.ndarray]], list[np.ndarray]]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path))
    interpreter.allocate_tensors()

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        for port, image in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(port["index"], np.moveaxis(image, 1, -1) if image.ndim == 4 else image)
        interpreter.invoke()
        return [interpreter.get_tensor(port["index"]) for port in interpreter.get_output_details()]

    return run


def departure(saved: catalogue.Saved, path: Path) -> tuple[float, float]:
    """The largest relative error and the decibels of the file's first output, on samples that modeltool never saw."""
    run, pairs = in_litert(path) if path.suffix == ".tflite" else in_onnxruntime(path), []
    for row in range(CALIBRATED, CALIBRATED + CHECKED):
        inputs = [array[row : row + 1] for array in saved.inputs.values()]
        with torch.no_grad():
            named = dict(zip(saved.inputs, map(torch.tensor, inputs), strict=True))
            result = saved.module(**named) if "input_ids" in named else saved.module(*named.values())
        outputs = run(inputs)
        want, have = next(leaf for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor)).numpy(), outputs[0]
        if path.suffix == ".tflite" and have.ndim == 4 and have.shape != want.shape:
            have = np.moveaxis(have, 3, 1)
        if isinstance(result, list) and isinstance(result[0], dict):  # boxes come in any order and number
            scores = next(one for one in outputs if one.ndim == 1 and one.dtype.kind == "f")
            want, have = (np.sort(np.append(one, np.zeros(5)))[-5:] for one in (result[0]["scores"], scores))
        pairs.append((want.ravel(), have.ravel()) if want.shape == have.shape else (np.ones(1), np.zeros(1)))
    want, have = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
    signal, noise = np.square(want).sum() + 1e-60, np.square(want - have).sum() + 1e-70
    return np.abs(want - have).max() / (np.abs(want).max() + 1e-30), 10 * np.log10(signal / noise)


def attempt(name: str, folder: Path, exporter: str) -> dict:
    stage = "build"
    try:
        saved = catalogue.save(name, folder, CALIBRATED + CHECKED)
        calib = {key: array[:CALIBRATED] for key, array in saved.inputs.items()}
        stage = "fold"
        folded = modeltool.absorb_bn(saved.path, output=folder / "folded.pth", **saved.options)
        stage, own = "export", {"arch": saved.options["arch"]} if callable(saved.options.get("arch")) else {}
        source = saved.path if name.startswith("yolo:") else folded.output  # whose fold is rounded to float16 again
        exported = modeltool.export(source, output=folder / "float.onnx", data=calib, exporter=exporter, **own)
        stage = "compare"
        compared = modeltool.compare(saved.path, exported.output, data=calib, limit=2, device="cpu", **saved.options)
        stage = "quantize"
        quantized = modeltool.quantize(exported.output, calib, output=folder / "int8.onnx", effort="fast")
        stage = "check"
        error, decibels = departure(saved, exported.output)[0], departure(saved, quantized.output)[1]
    except Exception as failure:
        return _failure(failure, stage)
    detail = (
        f"{exported.exporter}; float error {error:.0e}; int8 {decibels:.1f} dB, reported {quantized.fidelity_db:.1f}"
    )
    if not compared.passed:
        return {"outcome": "refused", "stage": "compare", "detail": f"needs {compared.would_pass_with}; {detail}"}
    return {"outcome": _outcome(error, decibels, quantized.fidelity_db), "stage": "", "detail": detail}


def attempt_litert(name: str, folder: Path, exporter: str) -> dict:
    stage = "build"
    try:
        saved = catalogue.save(name, folder, CALIBRATED + CHECKED)
        stage, calib = "export", {key: array[:CALIBRATED] for key, array in saved.inputs.items()}
        options = {"exporter": exporter, "static_batch": True, **saved.options}
        source = modeltool.export(saved.path, output=folder / "float.onnx", data=calib, **options).output
        stage = "convert"
        floating = modeltool.export(source, target="litert")
        stage = "quantize"
        quantized = modeltool.quantize(source, calib, target="litert", effort="fast")
        stage = "check"
        error, decibels = departure(saved, floating.output)[0], departure(saved, quantized.output)[1]
    except Exception as failure:
        return _failure(failure, stage)
    detail = (
        f"float error {error:.0e}; int8 {decibels:.1f} dB, reported {quantized.fidelity_db:.1f}; {quantized.delegation}"
    )
    if not (floating.passed and quantized.passed):
        return {"outcome": "refused", "stage": "int8 verdict" if floating.passed else "verdict", "detail": detail}
    return {"outcome": _outcome(error, decibels, quantized.fidelity_db), "stage": "", "detail": detail}


def _failure(error: Exception, stage: str) -> dict:
    if isinstance(error, modeltool.ModeltoolError):
        return {"outcome": "refused", "stage": stage, "detail": " ".join(str(error).split())[:600]}
    outcome = "not built" if stage == "build" else "CRASHED"
    return {"outcome": outcome, "stage": stage, "detail": traceback.format_exc()[-900:]}


def _outcome(error: float, decibels: float, reported: float) -> str:
    is_wrong = error > FLOAT_TOLERANCE or (error > 0 and decibels < min(15, reported - SURPRISE_DB))
    return "WRONG" if is_wrong else "through"


def in_a_child(name: str, results: Path, attempt: Callable[..., dict], exporter: str, seconds: int) -> None:
    """Forking keeps the imports, and gives each model's memory back."""

    def work(folder: Path) -> None:
        gc.set_threshold(200_000)  # tracing makes many objects, and collecting them takes a fifth of the time
        resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
        found = attempt(name, folder, exporter) | {"seconds": round(time.process_time())}
        (folder / "result.json").write_text(json.dumps(found))

    with tempfile.TemporaryDirectory() as scratch:
        child = multiprocessing.get_context("fork").Process(target=work, args=(Path(scratch),))
        child.start()
        child.join()
        file = Path(scratch, "result.json")
        ended = {"outcome": "timed out" if child.exitcode in (-9, -24) else "CRASHED", "detail": str(child.exitcode)}
        found = json.loads(file.read_text()) if file.exists() else ended | {"stage": ""}
    with results.open("a") as lines:
        print(json.dumps({"name": name, **found}), file=lines)


def warm_up(attempt: Callable[..., dict], exporter: str) -> None:
    """Import everything once, for each model's process to inherit."""
    for library in ("segmentation_models_pytorch", "ultralytics.nn.tasks", "transformers.models.auto.modeling_auto"):
        importlib.import_module(library)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("timm:test_resnet", "transformers:bert"):
            attempt(name, Path(scratch), exporter)
    gc.freeze()


def read(results: Path) -> dict[str, dict]:
    rows = map(json.loads, results.read_text().splitlines() if results.exists() else ())
    return {row["name"]: row for row in rows}


def main() -> None:
    arguments = parser(__doc__, needs_data=False)
    arguments.add_argument("--models", nargs="*", help="run these again, instead of all that have no result yet")
    arguments.add_argument("--seconds", type=int, default=300, help="of CPU time for one model")
    arguments.add_argument("--exporter", default="torch.export", choices=("torch.export", "torchscript"))
    arguments.add_argument("--litert", type=int, metavar="N", help="write this many vision models for LiteRT")
    options = arguments.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Timing plays no part here, and would take a tenth of the run.
    patch("modeltool.api.quantize.measure_speed", return_value=None).start()
    work = attempt_litert if options.litert else attempt
    warm_up(work, options.exporter)
    results, names = options.work / f"architectures-{options.exporter}.jsonl", catalogue.names(options.work)
    if options.litert:
        drawn = np.random.default_rng(0).permutation([name for name in names if catalogue.is_vision(name)])
        results, names = results.with_name(f"litert-{results.name}"), drawn[: options.litert].tolist()
    for name in names if options.models is None else options.models:
        if options.models or name not in read(results):
            in_a_child(name, results, work, options.exporter, options.seconds)
    rows = read(results).values()
    print_machine("timm", "torchvision", "transformers", "ultralytics", "segmentation-models-pytorch")
    counts = Counter((row["name"].partition(":")[0], row["outcome"]) for row in rows)
    libraries = dict.fromkeys(library for library, _ in counts)
    print_table(("library", *OUTCOMES), [(one, *(counts[one, outcome] for outcome in OUTCOMES)) for one in libraries])
    others = [
        [row[key] for key in ("name", "outcome", "stage", "detail")] for row in rows if row["outcome"] != "through"
    ]
    print_table(("model", "outcome", "stage", "cause"), others)
    print(f"{len(rows)} of {len(names)} architectures have run")


if __name__ == "__main__":
    main()
