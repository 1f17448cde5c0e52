"""Hundreds of architectures through load, fold, export, quantize and compare. A second run resumes the first.

Each result is also checked without modeltool: ONNX Runtime's outputs against the module that was saved, on new inputs.
With --litert N, a seeded draw of N vision models is written for LiteRT instead, and checked in its interpreter.
"""

import argparse
import gc
import importlib
import json
import multiprocessing.connection
import resource
import shutil
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Generator
from pathlib import Path
from typing import Any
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
    names = [port.name for port in session.get_inputs()]

    def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
        given = dict(zip((name for name in names if name != "token_type_ids"), inputs, strict=False))
        # A module that is given no segments takes them as zeros.
        return session.run(None, {name: given.get(name, np.zeros_like(inputs[0])) for name in names})

    return run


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
        elif want.shape == have.shape and want.shape[1:] == (300, 6):  # rows of nearly equal scores change places
            want = want[0, :100]
            have = have[0, np.abs(want[:, None] - have).max(2).argmin(1)]
        pairs.append((want.ravel(), have.ravel()) if want.shape == have.shape else (np.ones(1), np.zeros(1)))
    want, have = (np.concatenate(side).astype(np.float64) for side in zip(*pairs, strict=True))
    signal, noise = np.square(want).sum() + 1e-60, np.square(want - have).sum() + 1e-70
    return np.abs(want - have).max() / (np.abs(want).max() + 1e-30), 10 * np.log10(signal / noise)


Calib = dict[str, np.ndarray]
Route = Callable[[catalogue.Saved, Calib, Path, str], Generator[str, None, dict]]


def to_onnx(saved: catalogue.Saved, calib: Calib, folder: Path, exporter: str) -> Generator[str, None, dict]:
    """Yield the name of each stage as it starts, and return the outcome."""
    yield "fold"
    folded = modeltool.absorb_bn(saved.path, output=folder / "folded.pth", **saved.options)
    yield "export"
    own = {"arch": saved.options["arch"]} if callable(saved.options.get("arch")) else {}
    source = saved.path if saved.path.suffix == ".pt" else folded.output  # a YOLO fold is rounded to float16 again
    exported = modeltool.export(source, output=folder / "float.onnx", data=calib, exporter=exporter, **own)
    yield "compare"
    compared = modeltool.compare(saved.path, exported.output, data=calib, limit=2, device="cpu", **saved.options)
    yield "quantize"
    quantized = modeltool.quantize(exported.output, calib, output=folder / "int8.onnx", effort="fast")
    yield "check"
    found = _checked(saved, exported.output, quantized, exported.exporter)
    if compared.passed:
        return found
    return {"outcome": "refused", "stage": "compare", "detail": f"needs {compared.would_pass_with}; {found['detail']}"}


def to_litert(saved: catalogue.Saved, calib: Calib, folder: Path, exporter: str) -> Generator[str, None, dict]:
    yield "export"
    options = {"exporter": exporter, "static_batch": True, **saved.options}
    source = modeltool.export(saved.path, output=folder / "float.onnx", data=calib, **options).output
    yield "convert"
    floating = modeltool.export(source, target="litert")
    yield "quantize"
    quantized = modeltool.quantize(source, calib, target="litert", effort="fast")
    yield "check"
    found = _checked(saved, floating.output, quantized, quantized.delegation)
    if floating.passed and quantized.passed:
        return found
    return found | {"outcome": "refused", "stage": "int8 verdict" if floating.passed else "verdict"}


def _checked(saved: catalogue.Saved, floating: Path, quantized: Any, remark: object) -> dict:
    error, decibels = departure(saved, floating)[0], departure(saved, quantized.output)[1]
    is_wrong = error > FLOAT_TOLERANCE or (error > 0 and decibels < min(15, quantized.fidelity_db - SURPRISE_DB))
    detail = f"float error {error:.0e}; int8 {decibels:.1f} dB, reported {quantized.fidelity_db:.1f}; {remark}"
    detail += "".join(f"; {repair.action}" for repair in quantized.repairs)
    detail += "".join(f"; fails {found.name} at {found.value}" for found in quantized.budgets if not found.passed)
    return {"outcome": "WRONG" if is_wrong else "through", "stage": "", "detail": detail}


def attempt(name: str, folder: Path, route: Route, exporter: str) -> dict:
    stage = "build"
    try:
        saved = catalogue.save(name, folder, CALIBRATED + CHECKED)
        stages = route(saved, {key: array[:CALIBRATED] for key, array in saved.inputs.items()}, folder, exporter)
        while True:
            stage = next(stages)
    except StopIteration as finished:
        return finished.value
    except modeltool.ModeltoolError as error:
        return {"outcome": "refused", "stage": stage, "detail": " ".join(str(error).split())[:600]}
    except Exception:
        outcome = "not built" if stage == "build" else "CRASHED"
        return {"outcome": outcome, "stage": stage, "detail": traceback.format_exc()[-900:]}


def in_children(names: list[str], results: Path, route: Route, options: argparse.Namespace) -> None:
    """Attempt each model in a process of its own. Forking keeps the imports, and gives each model's memory back."""

    def work(name: str, folder: Path) -> None:
        gc.set_threshold(200_000)  # tracing makes many objects, and collecting them takes a fifth of the time
        resource.setrlimit(resource.RLIMIT_CPU, (options.seconds, options.seconds))
        found = attempt(name, folder, route, options.exporter) | {"seconds": round(time.process_time())}
        (folder / "result.json").write_text(json.dumps(found))

    waiting, running = list(names), {}
    while waiting or running:
        while waiting and len(running) < options.jobs:
            name, scratch = waiting.pop(0), Path(tempfile.mkdtemp())
            (child := multiprocessing.get_context("fork").Process(target=work, args=(name, scratch))).start()
            running[child.sentinel] = child, name, scratch
        child, name, scratch = running.pop(multiprocessing.connection.wait(running)[0])
        child.join()
        file = scratch / "result.json"
        ended = {"outcome": "timed out" if child.exitcode in (-9, -24) else "CRASHED", "detail": str(child.exitcode)}
        found = json.loads(file.read_text()) if file.exists() else ended | {"stage": ""}
        shutil.rmtree(scratch)
        with results.open("a") as lines:
            print(json.dumps({"name": name, **found}), file=lines)


def warm_up(route: Route, exporter: str) -> None:
    """Import everything once, for each model's process to inherit."""
    for library in ("segmentation_models_pytorch", "ultralytics.nn.tasks", "transformers.models.auto.modeling_auto"):
        importlib.import_module(library)
    with tempfile.TemporaryDirectory() as scratch:
        for name in ("timm:test_resnet", "transformers:bert"):
            attempt(name, Path(scratch), route, exporter)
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
    arguments.add_argument("--jobs", type=int, default=1, help="models at a time")
    options = arguments.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)
    # Timing plays no part here, and would take a tenth of the run.
    patch("modeltool.api.results.measure_speed", return_value=None).start()
    route = to_litert if options.litert else to_onnx
    warm_up(route, options.exporter)
    results, names = options.work / f"architectures-{options.exporter}.jsonl", catalogue.names(options.work)
    if options.litert:
        drawn = np.random.default_rng(0).permutation([name for name in names if catalogue.is_vision(name)])
        results, names = results.with_name(f"litert-{results.name}"), drawn[: options.litert].tolist()
    missing = [name for name in names if name not in read(results)]
    in_children(missing if options.models is None else options.models, results, route, options)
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
