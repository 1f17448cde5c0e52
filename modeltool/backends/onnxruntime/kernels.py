"""Which kernels ONNX Runtime really runs, after its own fusions, and how much of the work each one does."""

import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import prod
from pathlib import Path

import onnx

from modeltool.backends.graph_runner import graph_feeds
from modeltool.backends.onnxruntime.session import open_session
from modeltool.core.cpu import this_cpu
from modeltool.core.examples import Arrays
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.model import OnnxModel

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Work:
    """One kernel that multiplies by weights or matrices."""

    operator: str
    names: tuple[str, ...]  # of its node, and of its weight
    macs: float
    on_integers: bool


@dataclass(frozen=True)
class Kernels:
    counts: dict[str, int]
    work: tuple[Work, ...]

    @property
    def integer_share(self) -> float | None:
        """The percentage of the multiply-accumulates that is on integer kernels."""
        total = sum(kernel.macs for kernel in self.work)
        return 100 * sum(kernel.macs for kernel in self.work if kernel.on_integers) / total if total else None


# Each takes the shapes of the data, of the inputs from the weight on, and of the output.
def _convolution(_: Shape, weights: list[Shape], output: Shape) -> float:
    return prod(output) * prod(weights[0][1:])


def _transposed(data: Shape, weights: list[Shape], _: Shape) -> float:
    return prod(data) * prod(weights[0][1:])


def _product(data: Shape, _: list[Shape], output: Shape) -> float:
    return prod(data) * (output[-1] if output else 1)


def _projection(data: Shape, weights: list[Shape], _: Shape) -> float:
    return prod(data[:-1]) * prod(weights[0])


def _recurrence(data: Shape, weights: list[Shape], _: Shape) -> float:
    return prod(data[:-1]) * (prod(weights[0]) + prod(weights[1]))


def _contraction(data: Shape, weights: list[Shape], output: Shape) -> float:
    """Every index of a plain Einsum stands in two of its three tensors."""
    return (prod(data) * prod(weights[0] if weights else ()) * prod(output)) ** 0.5


_Count = Callable[[Shape, list[Shape], Shape], float]
# The count, the position of the weight, and whether the kernel multiplies integers.
_ROWS: dict[str, tuple[_Count, int, bool]] = {
    **dict.fromkeys(("Conv", "FusedConv", "NhwcFusedConv", "DeformConv"), (_convolution, 1, False)),
    **dict.fromkeys(("Gemm", "FusedGemm", "MatMul", "FusedMatMul", "MatMulNBits"), (_product, 1, False)),
    **dict.fromkeys(("MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"), (_product, 1, True)),
    **dict.fromkeys(("QGemm", "QLinearMatMul"), (_product, 3, True)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (_recurrence, 1, False)),
    "QLinearConv": (_convolution, 3, True),
    "ConvInteger": (_convolution, 1, True),
    "ConvTranspose": (_transposed, 1, False),
    "DynamicQuantizeLSTM": (_recurrence, 1, True),
    "Attention": (_projection, 1, False),
    "QAttention": (_projection, 1, True),
    "Einsum": (_contraction, 1, False),
}


def kernels_of(model: OnnxModel, inputs: Arrays) -> Kernels:
    """Run the runtime's own graph once, with its profiler, which tells the shapes inside loops and branches too."""
    settings = {}
    if model.target is not None and model.target.processor == "arm" and this_cpu().is_x86:
        settings["session.qdqisint8allowed"] = "1"  # as it is on ARM
    with tempfile.TemporaryDirectory(prefix="modeltool-") as scratch:
        file = Path(scratch, "optimised.onnx")
        open_session(model.path or model.ir_model, model.label, save_optimised=file, settings=settings)
        proto = onnx.load(file, load_external_data=False)
        graphs = list(_graphs(proto.graph))
        nodes = [node for graph in graphs for node in graph.node]
        names = [node.name for node in nodes]
        for number, node in enumerate(nodes):
            node.name = str(number)
        file.write_bytes(proto.SerializeToString())
        session = open_session(file, model.label, optimise=False, arena=False, profile=Path(scratch, "profile"))
        session.run(None, feeds := graph_feeds(graph_inputs(model.ir_model), inputs, model.label))
        events = json.loads(Path(session.end_profiling()).read_bytes())
        del session  # it maps the weights in the folder, and Windows removes no mapped file
    shapes = {tensor.name: tuple(tensor.dims) for graph in graphs for tensor in graph.initializer}
    shapes |= {name: array.shape for name, array in feeds.items()}
    work = []
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        number = int(event["name"].partition("_")[0])
        node, found = nodes[number], [_shape(entry) for entry in event["args"]["output_type_shape"]]
        shapes |= zip(filter(None, node.output), found, strict=False)
        if node.op_type in _ROWS and found:
            count, at, on_integers = _ROWS[node.op_type]
            data = _shape(event["args"]["input_type_shape"][0])
            macs = count(data, [shapes.get(name, ()) for name in node.input[at:]], found[0])
            work.append(Work(node.op_type, (names[number], *node.input[at : at + 1]), macs, on_integers))
    return Kernels(dict(Counter(node.op_type for node in nodes).most_common()), tuple(work))


def _shape(by_type: dict[str, list[int]]) -> Shape:
    return tuple(next(iter(by_type.values())))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)
