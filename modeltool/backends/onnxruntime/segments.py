"""Running many variants of one graph, each of which changes only a few nodes.

The graph is cut into segments, and the tensors between them are kept. A variant needs a new session only for the
segments that it changes, and does not run those before them.
"""

from collections.abc import Callable, Iterable
from itertools import pairwise
from typing import Any

import numpy as np
import onnx_ir as ir

from modeltool.backends.onnxruntime.runner import as_arrays
from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import tidy
from modeltool.load.onnxfile.model import OnnxModel

_SEGMENTS = 16


class Segments:
    def __init__(self, model: OnnxModel, batches: Iterable[Arrays]) -> None:
        self._model, graph = model, model.graph
        views = (ir.GraphView([], [], nodes=[node]) for node in graph)
        self._position = {
            node: at for at, view in enumerate(views) for node in ir.traversal.RecursiveGraphIterator(view)
        }
        made = [(-1, value) for value in graph.inputs]
        made += [(at, value) for at, node in enumerate(graph) for value in node.outputs]
        self._spans = {
            value: (at, [self._position[use.node] for use in value.uses()] + [len(graph)] * value.is_graph_output())
            for at, value in made
        }
        self._cuts = self._choose_cuts(len(graph))
        self._sessions = [self._open(self._extract(*bounds)) for bounds in pairwise(self._cuts)]
        self._tensors = [_run(self._sessions, batch) for batch in batches]
        self.outputs = self._outputs(self._tensors)

    def _choose_cuts(self, count: int) -> list[int]:
        """In each stretch of nodes, the place that the fewest tensors cross. Their types must be known."""
        crossing = np.zeros(count + 1)
        for value, (start, reads) in self._spans.items():
            is_typed = isinstance(value.type, ir.TensorType)
            crossing[start + 1 : max(reads, default=start) + 1] += 1 if is_typed else np.inf
        stretches = [part for part in np.array_split(np.arange(1, count), _SEGMENTS) if len(part)]
        cuts = [int(stretch[crossing[stretch].argmin()]) for stretch in stretches]
        return [0, *(at for at in cuts if np.isfinite(crossing[at])), count]

    def _extract(self, start: int, end: int) -> ir.Model:
        inputs, outputs = [], []
        for value, (made, reads) in self._spans.items():
            if made < start and any(start <= at < end for at in reads):
                inputs.append(value.name or "")
            elif start <= made < end and any(at >= end for at in reads):
                outputs.append(value.name or "")
        graph = ir.convenience.extract(self._model.graph, inputs, outputs)
        return ir.Model(graph, ir_version=self._model.ir_model.ir_version)

    def _open(self, segment: ir.Model) -> Any:
        return open_session(segment, self._model.label, arena=False)

    def _outputs(self, tensors: list[Arrays]) -> list[Arrays]:
        names = [value.name or "" for value in self._model.graph.outputs]
        return [as_arrays((name, found[name]) for name in names if name in found) for found in tensors]

    def variant(self, changed: Iterable[ir.Node], edit: Callable[[ir.Graph], None]) -> list[Arrays]:
        """The outputs after `edit` has given the `changed` nodes other inputs, in a copy of their segments."""
        segments = [int(np.searchsorted(self._cuts, self._position[node], "right")) for node in changed]
        edited = self._extract(self._cuts[min(segments) - 1], self._cuts[max(segments)])
        edit(edited.graph)
        tidy(edited)
        session = self._open(edited)
        return self._outputs([_run([session, *self._sessions[max(segments) :]], known) for known in self._tensors])


def _run(sessions: list[Any], known: Arrays) -> Arrays:
    tensors = dict(known)
    for session in sessions:
        results = session.run(None, {value.name: tensors[value.name] for value in session.get_inputs()})
        tensors |= zip((value.name for value in session.get_outputs()), results, strict=True)
    return tensors
