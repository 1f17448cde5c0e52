"""`quantize` with no flag, on every trained model of the benchmarks, in ONNX and in LiteRT.

    python benchmarks/defaults.py DATA --shapes data.yaml [--models NAME ...] [--targets NAME ...] [--seconds 2]

Each file is scored on data that `quantize` never saw. Results are kept in the work folder under `--name`, so a second
run goes on where the first stopped. Run another checkout under another name to compare the two.
"""

import functools
import hashlib
import json
import logging
import pickle
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import subjects
from common import feeds, parser, print_machine, print_table
from tasks import TASKS

import modeltool
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.load.tflite import read_tflite
from modeltool.verify.timing import interleaved

_SUFFIXES = {"portable": "onnx", "litert": "tflite"}
_CLASSIFIERS = ("resnet18", "resnet50", "lite0", "mobilenetv3-small", "mobilenetv3-large", "efficientnet-b0",
                "resnet20", "sample")  # fmt: skip
_WAV2VEC2 = "hf:facebook/wav2vec2-base-960h"
Feeds = dict[str, np.ndarray]


@dataclass(frozen=True)
class Case:
    model: Path
    calib: Any
    measure: str
    score: Callable[[Path], tuple[float, list[np.ndarray]]]  # a file's points, and its outputs where they are at hand
    sample: Feeds  # to time


def _feeds(model: Path, rows: np.ndarray) -> Feeds:
    graph = onnx.load(model).graph
    weights = {weight.name for weight in graph.initializer}
    return feeds([value.name for value in graph.input if value.name not in weights], rows)


def _runner(file: Path) -> Callable[[Feeds], list[np.ndarray]]:
    if file.suffix == ".onnx":
        return functools.partial(subjects.session(file).run, None)
    interpreter = LiteRtRunner(read_tflite(file))
    return lambda inputs: list(interpreter(inputs).values())


def _outputs(file: Path, inputs: Feeds) -> list[np.ndarray]:
    run, count = _runner(file), len(next(iter(inputs.values())))
    parts = [run({name: array[at : at + 1] for name, array in inputs.items()}) for at in range(count)]
    return [np.concatenate(column) for column in zip(*parts, strict=True)]


def _of_arrays(model: Path, calib: np.ndarray, test: np.ndarray, measure: str, skill: Callable[..., float]) -> Case:
    inputs = _feeds(model, test)

    def score(file: Path) -> tuple[float, list[np.ndarray]]:
        found = _outputs(file, inputs)
        return 100 * float(skill(found)), found

    return Case(model, _feeds(model, calib), measure, score, _feeds(model, test[:1]))


def classifier(name: str, data: Path, work: Path) -> Case:
    subject = subjects.prepare(name, data, work / "subjects")
    calib, test = np.load(subject.calib), np.load(subject.test, mmap_mode="r")
    return _of_arrays(subject.model, calib, test, "top-1", lambda found: np.mean(found[0].argmax(1) == subject.labels))


def task(name: str, data: Path, work: Path) -> Case:
    model, arrays = work / f"{name}.onnx", work / f"{name}.pickle"
    if not arrays.exists():
        arrays.write_bytes(pickle.dumps(TASKS[name].build(data, model)))
    calib, test, truth = pickle.loads(arrays.read_bytes())
    reference = functools.cache(lambda: _outputs(model, _feeds(model, test)))
    return _of_arrays(model, calib, test, TASKS[name].measure, lambda out: TASKS[name].skill(out, truth, reference()))


def table(seed: int, work: Path) -> Case:
    """An MLP on scikit-learn's breast-cancer table, with the scaling of the features folded into its first layer."""
    import torch
    from sklearn.datasets import load_breast_cancer
    from sklearn.neural_network import MLPClassifier

    x, y = load_breast_cancer(return_X_y=True)
    train, test = np.array_split(np.random.default_rng(seed).permutation(len(x)), 2)
    x, model = x.astype(np.float32), work / f"table-{seed}.onnx"
    if not model.exists():
        mean, spread = x[train].mean(0), x[train].std(0)
        fitted = MLPClassifier((32, 16), max_iter=1000, random_state=seed).fit((x[train] - mean) / spread, y[train])
        weights, biases = list(fitted.coefs_), list(fitted.intercepts_)
        weights[0], biases[0] = weights[0] / spread[:, None], biases[0] - (mean / spread) @ weights[0]
        steps: list[torch.nn.Module] = []
        for weight, bias in zip(weights, biases, strict=True):
            layer = torch.nn.Linear(*weight.shape)
            layer.load_state_dict({"weight": torch.tensor(weight.T), "bias": torch.tensor(bias)})
            steps += [layer, torch.nn.ReLU()]
        modeltool.export(torch.nn.Sequential(*steps[:-1], torch.nn.Sigmoid()), output=model, input_shape=(1, 30))
    return _of_arrays(model, x[train], x[test], "accuracy", lambda out: np.mean((out[0][:, 0] > 0.5) == y[test]))


def detector(data: Path, shapes: Path, work: Path) -> Case:
    model = work / "shapes-yolov8.onnx"
    if not model.exists():
        modeltool.export(data / "checkpoints/shapes-yolov8.pt", output=model, trust_pickle=True)

    def score(file: Path) -> tuple[float, list[np.ndarray]]:
        return modeltool.evaluate(file, shapes).metrics["map"], []

    sample = _feeds(model, np.zeros((1, 3, 96, 96), np.float32))
    return Case(model, shapes.parent / "train/images", "mAP50-95", score, sample)


def wav2vec2(data: Path, work: Path) -> Case:
    model = work / "wav2vec2.onnx"
    if not model.exists():
        modeltool.export(_WAV2VEC2, output=model, data=data / "speech/calib")

    def score(file: Path) -> tuple[float, list[np.ndarray]]:
        return 100 - modeltool.evaluate(file, data / "speech/test.csv").metrics["wer"], []

    sample = _feeds(model, np.random.default_rng(0).standard_normal((1, 48_000), np.float32))
    return Case(model, data / "speech/calib", "100 − WER", score, sample)


def quantized(case: Case, target: str, output: Path, seed: int) -> dict[str, Any]:
    started = time.process_time()
    try:
        report = modeltool.quantize(case.model, case.calib, output=output, target=target, seed=seed)
    except modeltool.InputError as error:
        return {"refused": str(error)}
    seconds, floats = time.process_time() - started, case.model.with_suffix(".score.pickle")
    if not floats.exists():
        floats.write_bytes(pickle.dumps(case.score(case.model)))
    (before, wanted), (after, found) = pickle.loads(floats.read_bytes()), case.score(report.output)
    return {
        "file": str(report.output),
        "digest": hashlib.sha256(found[0].tobytes()).hexdigest()[:8] if found else "",
        "passed": report.passed,
        "measure": case.measure,
        "float": before,
        "lost": before - after,
        "db": min(map(subjects.fidelity, wanted, found), default=report.fidelity_db),
        "part_db": report.part_fidelity_db,
        "integer_share": report.integer_share or 0,
        "seconds": seconds,
        "repairs": [f"{repair.action}: {repair.cost}" for repair in report.repairs],
    }


def speed(case: Case, file: Path, seconds: float) -> float:
    """Over the float model in ONNX Runtime, at batch 1."""
    calls = [functools.partial(_runner(path), case.sample) for path in (case.model, file)]
    return float(np.median(np.divide(*interleaved(calls, seconds).T)))


def cells(row: dict[str, Any]) -> list[str]:
    if "refused" in row:
        return ["refused"]
    return [
        row["measure"],
        *(f"{row[key]:.2f}" for key in ("float", "lost")),
        "pass" if row["passed"] else "**fail**",
        f"{row['db']:.1f}",
        f"{row['integer_share']:.0f}",
        f"{row['speed']:.2f}" if "speed" in row else "",
        f"{row['seconds']:.0f}",
        row["digest"],
    ]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--shapes", type=Path, help="the data.yaml that shapes-yolov8.pt was trained on")
    arguments.add_argument("--models", nargs="+", help="default: all")
    arguments.add_argument("--targets", nargs="+", choices=_SUFFIXES, default=list(_SUFFIXES))
    arguments.add_argument("--seed", type=int, default=0, help="of quantize")
    arguments.add_argument("--seconds", type=float, default=0, help="of timing for each file")
    arguments.add_argument("--name", default="current", help="of the folder for this run's results")
    options, rows = arguments.parse_args(), []
    logging.disable(logging.WARNING)
    data, work = options.data, options.work / "defaults"
    (results := work / options.name).mkdir(parents=True, exist_ok=True)
    makers = {name: functools.partial(classifier, name, data, options.work) for name in _CLASSIFIERS}
    makers |= {name: functools.partial(task, name, data, work) for name in TASKS if name not in makers}
    makers |= {f"table-{seed}": functools.partial(table, seed, work) for seed in range(6)}
    makers["wav2vec2"] = functools.partial(wav2vec2, data, work)
    if options.shapes:
        makers["shapes-yolov8"] = functools.partial(detector, data, options.shapes, work)
    for name in options.models or makers:
        case = functools.cache(makers[name])
        for target in options.targets:
            kept = results / f"{name}.{target}.json"
            if kept.exists():
                row = json.loads(kept.read_text())
            else:
                row = quantized(case(), target, results / f"{name}.{_SUFFIXES[target]}", options.seed)
                print(name, target, *cells(row), *row.get("repairs", ()), flush=True)
            if options.seconds and "file" in row:
                row["speed"] = speed(case(), Path(row["file"]), options.seconds)
            kept.write_text(json.dumps(row))
            rows.append([name, target, *cells(row)])
    print_machine("ai-edge-litert")
    titles = ["measure", "float", "lost", "verdict", "dB", "% on integers", "speed", "CPU seconds", "outputs"]
    print_table(["model", "target", *titles], rows)


if __name__ == "__main__":
    main()
