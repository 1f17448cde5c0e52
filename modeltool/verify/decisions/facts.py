"""What a model's file says about its outputs before anything runs: its manifest, and the end of its graph."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol

import onnx_ir as ir

from modeltool.core.manifest import Manifest
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Fact, Source
from modeltool.load.data.classes import real_names
from modeltool.load.onnxfile.graph import is_op
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.stated_values import task_named
from modeltool.load.tflite import LiteRtModel

_KEEP_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Resize",
                "QuantizeLinear", "DequantizeLinear")  # fmt: skip
_CHOOSE_A_LENGTH = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "Loop")
_LITERT_MAKERS = {"SOFTMAX": "Softmax", "LOG_SOFTMAX": "LogSoftmax", "LOGISTIC": "Sigmoid", "ARG_MAX": "ArgMax",
                  "FULLY_CONNECTED": "Gemm", "CONV_2D": "Conv"}  # fmt: skip
_LITERT_KEEP_VALUES = ("RESHAPE", "TRANSPOSE", "SQUEEZE", "QUANTIZE", "DEQUANTIZE", "RESIZE_BILINEAR")


class Described(Protocol):
    @property
    def manifest(self) -> Manifest: ...


@dataclass(frozen=True)
class Facts:
    architecture: str = ""  # in lower case
    class_count: int | None = None
    named_classes: int | None = None  # as `class_count`, but placeholders such as LABEL_0 name nothing
    has_classifier: bool = True  # False where the architecture was built with no classes, to give features
    task: Fact[str] | None = None  # of the main output, as the config states it
    suggested_task: str | None = None
    blank: int | None = None  # CTC's, as the config states it
    is_single_class: bool = False  # it was trained to take the objects of all classes for one
    names: tuple[str, ...] = ()  # of the graph's outputs
    makers: dict[str, str] = field(default_factory=dict)  # for each output, the last operator that changes values
    may_vary: frozenset[str] = frozenset()  # the outputs behind an operator whose length depends on the data
    recorded: tuple[OutputSpec, ...] = ()

    def named(self, names: Sequence[str]) -> "Facts":
        """The same facts for a model with these outputs. They pair by name, or else by position."""
        if set(names) & set(self.names) or len(names) != len(self.names):
            return self
        new = dict(zip(self.names, names, strict=True))
        return replace(
            self,
            names=tuple(names),
            makers={new[name]: maker for name, maker in self.makers.items()},
            may_vary=frozenset(new[name] for name in self.may_vary),
            recorded=tuple(replace(spec, outputs=tuple(new.get(n, n) for n in spec.outputs)) for spec in self.recorded),
        )


def facts_of(*models: Described) -> Facts:
    """Gather the facts of models that compute one function. Where they differ, the earlier model counts."""
    manifests = [model.manifest for model in models]
    architecture = next((manifest.architectures[0] for manifest in manifests if manifest.architectures), None)
    # The names of classes say nothing of the architecture: a "bowl" is no OWL detector.
    args = {key: value for key, value in architecture.args.items() if "label" not in key} if architecture else {}
    classes = next((manifest.inputs.classes for manifest in manifests if manifest.inputs.classes), None)
    stated = (manifest.inputs.task for manifest in manifests)
    task = task_named(args.get("problem_type")) or next(filter(None, stated), None)
    facts = Facts(
        architecture=f"{architecture.name} {args}".lower() if architecture else "",
        class_count=len(classes) if classes else None,
        named_classes=len(classes) if classes and real_names(classes) else None,
        has_classifier=args.get("num_classes") != 0,
        task=Fact(task, Source.STATED, "the config") if task else None,
        suggested_task=next(filter(None, (manifest.inputs.suggested_task for manifest in manifests)), None),
        blank=args.get("pad_token_id") if architecture and architecture.name.endswith("ForCTC") else None,
        is_single_class=bool(architecture and architecture.args.get("single_cls")),
    )
    files = [model for model in models if isinstance(model, OnnxModel | LiteRtModel)]
    if not files:
        return facts
    names = files[0].output_names
    records = (
        Facts(names=file.output_names, recorded=file.manifest.outputs) for file in files if file.manifest.outputs
    )
    facts = replace(facts, names=names, recorded=next((record.named(names).recorded for record in records), ()))
    if not isinstance(files[0], OnnxModel):
        return replace(facts, makers=_litert_makers(files[0]))
    outputs, behind = dict(zip(names, files[0].graph.outputs, strict=True)), _behind_chosen_lengths(files[0].graph)
    return replace(
        facts,
        makers={name: maker for name, value in outputs.items() if (maker := _maker(value))},
        may_vary=frozenset(name for name, value in outputs.items() if value in behind),
    )


def _maker(value: ir.Value | None) -> str | None:
    while value is not None and (node := value.producer()) is not None:
        if not is_op(node, *_KEEP_VALUES):
            return None if is_op(node, "If", "Concat") else node.op_type
        value = node.inputs[0]
    return None


def _litert_makers(model: LiteRtModel) -> dict[str, str]:
    makers: dict[int, str | None] = {}
    for name, operator in model.operators:
        keeps_values = name in _LITERT_KEEP_VALUES
        makers[operator.outputs[0]] = makers.get(operator.inputs[0]) if keeps_values else _LITERT_MAKERS.get(name)
    return {port.stored.name: maker for port in model.ports[1] if (maker := makers.get(port.index))}


def _behind_chosen_lengths(graph: ir.Graph) -> set[ir.Value]:
    found: set[ir.Value] = set()
    for node in graph:
        inner = list(ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])))
        if any(is_op(part, *_CHOOSE_A_LENGTH) or not found.isdisjoint(part.inputs) for part in inner):
            found.update(node.outputs)
    return found
