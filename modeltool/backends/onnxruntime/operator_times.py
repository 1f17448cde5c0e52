"""Where a model's time goes in ONNX Runtime, by kind of operator."""

import json
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from modeltool.backends.graph_runner import graph_feeds
from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.model import OnnxModel

_RUNS = 15
_HOLD_GRAPHS = ("If", "Loop", "Scan")  # their time is that of the operators inside them, which are listed too


@dataclass(frozen=True)
class OperatorTime:
    operator: str  # as the runtime runs it, after its own fusions
    calls: int  # in one run
    ms: float
    share: float  # percent


def operator_times(
    model: OnnxModel, inputs: Arrays, device: str = "cpu", threads: int | None = None
) -> tuple[OperatorTime, ...]:
    """Profile some runs, and list the slowest kind first. The profiler adds a few microseconds to each call."""
    feeds = graph_feeds(graph_inputs(model.ir_model), inputs, model.label)
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        source, profile = model.path or model.ir_model, Path(scratch, "profile")
        session = open_session(source, model.label, device, threads=threads, profile=profile)
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict[str, list[int]](list)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _HOLD_GRAPHS:
            microseconds[event["args"]["op_name"]].append(event["dur"])
    times = {
        name: float(np.median([run.sum() for run in np.array_split(found, _RUNS)])) / 1000
        for name, found in microseconds.items()
    }
    total = sum(times.values()) or 1
    rows = (OperatorTime(name, len(microseconds[name]) // _RUNS, ms, 100 * ms / total) for name, ms in times.items())
    return tuple(sorted(rows, key=lambda row: -row.ms))
