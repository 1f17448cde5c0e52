"""How far the search for the fastest model has come, as plain data that the trainer saves with its own state."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from pydantic import TypeAdapter

from modeltool.core.report import plain
from modeltool.load.onnxfile.write import SINGLE_FILE_BYTES, weight_bytes
from modeltool.pruning.graphs import Graph, Kept
from modeltool.pruning.report import Point
from modeltool.pruning.rounds import Rung
from modeltool.training.loop import Training


@dataclass(frozen=True)
class Progress:
    trying: Rung
    trainings: int = 0  # that it has had
    passed: Rung | None = None  # the fastest that keeps the limits
    training: Training | None = None  # the latest on the way to `passed`
    points: tuple[Point, ...] = ()


_REPORTS = TypeAdapter(tuple[Training | None, tuple[Point, ...]])


def packed(progress: Progress, key: str) -> dict[str, Any] | None:
    """None if a graph is too large for one protobuf."""
    rungs = [rung for rung in (progress.trying, progress.passed) if rung is not None]
    if any(weight_bytes(rung.graph.model.ir_model) > SINGLE_FILE_BYTES for rung in rungs):
        return None
    reports = plain((progress.training, progress.points), keep_nan=True)
    return {"key": key, "rungs": [*map(_packed_rung, rungs)], "trainings": progress.trainings, "reports": reports}


def unpacked(saved: dict[str, Any] | None, key: str, original: Graph) -> Progress | None:
    """None unless the same run saved it."""
    if saved is None or saved["key"] != key:
        return None
    trying, *passed = (_unpacked_rung(rung, original) for rung in saved["rungs"])
    training, points = _REPORTS.validate_python(saved["reports"])
    return Progress(trying, saved["trainings"], passed[0] if passed else None, training, points)


def _packed_rung(rung: Rung) -> dict[str, Any]:
    content = bytearray(ir.to_proto(rung.graph.model.ir_model).SerializeToString())
    kept = {name: (int(one.axis), one.channels.tolist()) for name, one in rung.graph.kept.items()}
    return {"model": torch.frombuffer(content, dtype=torch.uint8), "kept": kept, "speedup": float(rung.speedup)}


def _unpacked_rung(saved: dict[str, Any], original: Graph) -> Rung:
    ir_model = ir.serde.deserialize_model(onnx.load_from_string(saved["model"].numpy().tobytes()))
    kept = {name: Kept(axis, np.array(channels, np.int64)) for name, (axis, channels) in saved["kept"].items()}
    return Rung(replace(original, model=replace(original.model, ir_model=ir_model), kept=kept), saved["speedup"])
