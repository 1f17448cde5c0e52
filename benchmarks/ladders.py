"""Damage trained models by degrees, and see whether `compare`, with no flag, rejects those that lose too much.

    python benchmarks/ladders.py DATA [--models NAME ...] [--choosing]

A file's true loss is measured on a whole labelled pool. Each verdict sees 256 samples of it, once with their labels
and once without. Files, outputs and verdicts are kept in the work folder, so a second run goes on where the first
stopped; `--again` judges anew.
"""

import json
import logging
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
import yaml
from common import parser, print_machine, print_table
from ladder_models import CHOOSING, SCORED, Ladder, Pool, mean_average_precision, outputs
from onnx import helper, numpy_helper

import modeltool

LEVELS = (127, 60, 40, 28, 20, 15, 11, 8, 6, 4, 3, 2, 1)  # on either side of zero, for the weights
BITS = (8, 4, 3, 2)
SAMPLES, DRAWS = 256, 5
HARMLESS, HARMFUL, WRECKED = 0.5, 3.0, 25.0  # points
LADDERS = CHOOSING | SCORED


def rounded(model: Path, levels: int, file: Path) -> None:
    """Round every layer's weights to so many levels for each channel, with no correction."""
    proto = onnx.load(model)
    weights = {tensor.name: tensor for tensor in proto.graph.initializer}
    for node in list(proto.graph.node):
        if node.op_type not in ("Conv", "Gemm", "MatMul") or (tensor := weights.pop(node.input[1], None)) is None:
            continue
        array = numpy_helper.to_array(tensor)
        others = 0 if node.op_type == "MatMul" else tuple(range(1, array.ndim))
        step = np.abs(array).max(others, keepdims=True).clip(min=1e-12) / levels
        tensor.CopyFrom(numpy_helper.from_array(np.round(array / step) * step, tensor.name))
    _save_as_quantized(proto, file)


def _save_as_quantized(proto: onnx.ModelProto, file: Path) -> None:
    """Add an integer zero to the output, so that the file is judged as quantized and still runs on fast kernels."""
    graph, name = proto.graph, proto.graph.output[0].name
    next(node for node in graph.node if name in node.output).output[0] = "unrounded"
    graph.initializer.append(numpy_helper.from_array(np.zeros(1, np.int8), "code"))
    graph.initializer.append(numpy_helper.from_array(np.ones((), np.float32), "step"))
    graph.node.append(helper.make_node("DequantizeLinear", ["code", "step"], ["zero"]))
    graph.node.append(helper.make_node("Add", ["unrounded", "zero"], [name]))
    onnx.save(proto, file)


def replay(found: np.ndarray, name: str) -> onnx.ModelProto:
    """A graph that looks a model's outputs up by the sample's number, so that no verdict runs the model again."""
    graph = helper.make_graph(
        [helper.make_node("Gather", ["outputs", "sample"], [name])],
        "replay",
        [helper.make_tensor_value_info("sample", onnx.TensorProto.INT64, ["n"])],
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *found.shape[1:]])],
        [numpy_helper.from_array(found, "outputs")],
    )
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])


def scored(ladder: Ladder, pool: Pool, file: Path, is_damaged: bool) -> float:
    """The file's metric on the whole pool. A model of scores is then replaced by the replay of its outputs."""
    if ladder.points is None:
        return mean_average_precision(file, pool.inputs)
    found = outputs(file, pool.inputs)
    if is_damaged:
        _save_as_quantized(replay(found, ladder.output), file)
    else:
        onnx.save(replay(found, ladder.output), file.with_name("reference.onnx"))
    return ladder.points(found, pool.labels)


def draws(pool: Pool, folder: Path) -> Iterator[tuple[Any, Any]]:
    """Each draw of samples, with its labels and without."""
    for draw in range(DRAWS):
        random = np.random.default_rng(draw)
        if pool.labels is not None:
            chosen = random.choice(len(pool.labels), SAMPLES, replace=False)
            yield (chosen, pool.labels[chosen]), chosen
            continue
        pictures = random.choice(sorted((pool.inputs.parent / "images/val").iterdir()), SAMPLES, replace=False)
        (bare := folder / f"pictures-{draw}").mkdir(exist_ok=True)
        for picture in pictures:
            (bare / picture.name).write_bytes(picture.read_bytes())
        (listed := folder / f"draw-{draw}.txt").write_text("\n".join(map(str, pictures)))
        document = yaml.safe_load(pool.inputs.read_text()) | {"val": str(listed)}
        (labelled := listed.with_suffix(".yaml")).write_text(yaml.safe_dump(document))
        yield labelled, bare


def climb(name: str, data: Path, folder: Path, again: bool) -> list[dict]:
    """For each damage: the points lost, and whether each draw passed, with labels and without."""
    ladder, model, saved = LADDERS[name], folder / "model.onnx", folder / "pool.pickle"
    if not saved.exists():
        folder.mkdir(parents=True, exist_ok=True)
        pool = ladder.build(data, model)
        saved.write_bytes(pickle.dumps((pool, scored(ladder, pool, model, is_damaged=False))))
    pool, before = pickle.loads(saved.read_bytes())
    reference, rows = model if ladder.points is None else folder / "reference.onnx", []
    for damages in ({f"{levels} levels": levels for levels in LEVELS}, {f"{bits} bits": bits for bits in BITS}):
        for damage, degree in damages.items():
            file, record = folder / f"{damage}.onnx", folder / f"{damage}.json"
            row = json.loads(record.read_text()) if record.exists() else {"model": name, "damage": damage}
            if "lost" not in row:
                if damage.endswith("levels"):
                    rounded(model, degree, file)
                else:
                    modeltool.quantize(model, pool.calib, output=file, bits=degree, effort="fast", floors=False)
                row["lost"] = before - scored(ladder, pool, file, is_damaged=True)
                record.write_text(json.dumps(row))
            if again or "passed" not in row:
                pairs = draws(pool, folder)
                row["passed"] = [[modeltool.compare(reference, file, data=one).passed for one in two] for two in pairs]
                record.write_text(json.dumps(row))
            print(name, damage, f"{before:.1f} − {row['lost']:.2f}", np.sum(row["passed"], 0), flush=True)
            rows.append(row)
            if row["lost"] > WRECKED:  # further rungs would only flatter the verdict
                break
    return rows


def summary(title: str, rows: list[dict]) -> list[str]:
    cells = [title]
    for is_in_group in (lambda lost: lost <= HARMLESS, lambda lost: HARMFUL <= lost <= WRECKED):
        passed = np.array([draw for row in rows if is_in_group(row["lost"]) for draw in row["passed"]]).reshape(-1, 2)
        cells += [f"{count} of {len(passed)}" for count in (passed == 0).sum(0)]
    return cells


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--models", nargs="+", choices=LADDERS, default=list(SCORED))
    arguments.add_argument("--choosing", action="store_true", help="the models on which the constants were chosen")
    arguments.add_argument("--again", action="store_true")
    options = arguments.parse_args()
    logging.disable(logging.WARNING)
    onnxruntime.set_default_logger_severity(3)
    names = list(CHOOSING) if options.choosing else options.models
    results = {name: climb(name, options.data, options.work / "ladders" / name, options.again) for name in names}
    print_machine()
    groups = (f"lost at most {HARMLESS:g}", f"lost {HARMFUL:g} to {WRECKED:g}")
    headers = [f"{group}: rejected {labels}" for group in groups for labels in ("with labels", "without")]
    every = [row for rows in results.values() for row in rows]
    print_table(["model", *headers], [*(summary(*pair) for pair in results.items()), summary("all", every)])


if __name__ == "__main__":
    main()
