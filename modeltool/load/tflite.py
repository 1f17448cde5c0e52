"""A LiteRT flatbuffer with its manifest.

Images lie in such a file as NHWC. The rest of modeltool sees them as the source model had them, with channels first.
"""

import functools
import hashlib
import struct
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from modeltool.core.errors import InputError, missing_extra
from modeltool.core.examples import Arrays
from modeltool.core.files import sha256, staged
from modeltool.core.formats import cut_off
from modeltool.core.manifest import DESCRIPTION_KEY, MANIFEST_KEY, Manifest, parse_manifest
from modeltool.core.model import digest
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.core.targets import TARGETS, Target
from modeltool.core.yolo import yolo_task
from modeltool.load.data.settings import is_channels_last
from modeltool.load.onnxfile.ultralytics import metadata_for, read_metadata
from modeltool.load.tflite_yolo import BOXED_TASKS, STOPS_ULTRALYTICS, append_metadata, appended_metadata, to_pixels

WRITING_STEP = "litert"  # in the manifest; its setting `channels_last` names the inputs and outputs that were turned
TO_CHANNELS_FIRST = (0, 3, 1, 2)
_ALIGNMENT = 16
LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED")


def schema() -> Any:
    try:
        from ai_edge_litert import schema_py_generated
    except ImportError as error:
        raise missing_extra("LiteRT", "litert") from error
    return schema_py_generated


@functools.cache
def _names(enumeration: str) -> dict[int, str]:
    return {number: name for name, number in vars(getattr(schema(), enumeration)).items() if name.isupper()}


def type_name(tensor: Any) -> str:
    return _names("TensorType").get(tensor.type, "unknown").lower()


def to_codes(values: np.ndarray, scale: float, zero_point: int, dtype: str) -> np.ndarray:
    limits = np.iinfo(dtype)
    return (np.rint(values / scale) + zero_point).clip(limits.min, limits.max).astype(dtype)


@dataclass(frozen=True)
class Port:
    """An input or an output of the file."""

    stored: TensorSpec
    index: int
    scale: float  # of integers that stand for real numbers, and else 0
    zero_point: int
    is_turned: bool  # the file has its channels last, and the caller has them first
    # The model's value is the file's times the factor, plus the offset. These broadcast against the stored tensor.
    factor: np.ndarray | None = field(default=None, compare=False)
    offset: np.ndarray | None = field(default=None, compare=False)

    def in_file_units(self, array: np.ndarray) -> np.ndarray:
        return array if self.factor is None else (array - self.offset) / self.factor

    def in_model_units(self, array: np.ndarray) -> np.ndarray:
        return array if self.factor is None else array * self.factor + self.offset

    @property
    def spec(self) -> TensorSpec:
        shape = tuple(self.stored.shape[axis] for axis in TO_CHANNELS_FIRST) if self.is_turned else self.stored.shape
        return replace(self.stored, shape=shape, dtype="float32" if self.scale else self.stored.dtype)


@dataclass(frozen=True, eq=False)
class LiteRtModel:
    content: bytes
    manifest: Manifest
    label: str
    path: Path | None = None
    samples: tuple[Arrays, ...] = ()
    kept_outputs: tuple[str, ...] = ()  # of --outputs; none stands for all
    factors: dict[int, np.ndarray | None] = field(default_factory=dict)  # by tensor: to the source model's units

    runtime: ClassVar[str] = "litert"
    model_format: ClassVar[str] = "tflite"
    is_exported: ClassVar[bool] = True
    generates: ClassVar[bool] = False
    whole: ClassVar[None] = None

    @functools.cached_property
    def root(self) -> Any:
        """The schema's `ModelT`. Its buffers are views of `content`."""
        return schema().ModelT.InitFromPackedBuf(self.content)

    @property
    def inputs(self) -> InputSpec:
        return self.manifest.inputs

    def with_inputs(self, inputs: InputSpec) -> "LiteRtModel":
        return replace(self, manifest=replace(self.manifest, inputs=inputs))

    def with_samples(self, samples: tuple[Arrays, ...]) -> "LiteRtModel":
        return replace(self, samples=samples)

    @functools.cached_property
    def origin(self) -> str | None:
        return sha256(self.path) if self.path else None

    @property
    def target(self) -> Target | None:
        return TARGETS.get(str(self.manifest.target))

    @functools.cached_property
    def ports(self) -> tuple[list[Port], list[Port]]:
        """The inputs and the outputs. In another tool's file, 4-D outputs have their channels where the image has."""
        graph = self.root.subgraphs[0]
        signature = next((found for found in self.root.signatureDefs or () if found.subgraphIndex == 0), None)
        names = {end.tensorIndex: end.name for end in (*signature.inputs, *signature.outputs)} if signature else {}
        inputs, outputs = (
            [_port(graph.tensors[index], int(index), names.get(index)) for index in side]
            for side in (graph.inputs, graph.outputs)
        )
        if step := next((step for step in self.manifest.steps if step.name == WRITING_STEP), None):
            turned, units = step.settings["channels_last"], step.settings.get("units", {})
        else:
            units = {}
            turned = [port.stored.name for port in inputs if is_channels_last(port.stored)]
            turned += [port.stored.name for port in outputs if turned and len(port.stored.shape) == 4]

        def completed(port: Port) -> Port:
            if port.stored.name in units:
                factor, offset = np.array(units[port.stored.name], np.float32)
                port = replace(port, factor=factor, offset=offset)
            return replace(port, is_turned=port.stored.name in turned)

        inputs, outputs = list(map(completed, inputs)), list(map(completed, outputs))
        by_name = {port.stored.name: port for port in outputs}
        return inputs, [by_name[name] for name in self.kept_outputs or by_name]

    @property
    def input_specs(self) -> tuple[TensorSpec, ...]:
        specs = [port.spec for port in self.ports[0]]
        return tuple(replace(spec, batch_axis=_batch_axis(spec.shape, specs[0].shape)) for spec in specs)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(port.stored.name for port in self.ports[1])

    @property
    def operators(self) -> list[tuple[str, Any]]:
        """Those of the main graph, each with its name."""
        names = [
            (code.customCode or b"").decode()
            or _names("BuiltinOperator").get(max(code.builtinCode, code.deprecatedBuiltinCode), "unknown")
            for code in self.root.operatorCodes or ()
        ]
        return [(names[op.opcodeIndex], op) for op in self.root.subgraphs[0].operators or ()]

    @property
    def layer_types(self) -> list[str]:
        """The type in which each layer's weights are stored."""
        tensors = self.root.subgraphs[0].tensors
        stored = {op.outputs[0]: op.inputs[0] for name, op in self.operators if name == "DEQUANTIZE"}
        weights = [op.inputs[1] for name, op in self.operators if name in LAYERS]
        return [type_name(tensors[stored.get(index, index)]) for index in weights]

    @property
    def is_quantized(self) -> bool:
        return any("int" in name for name in self.layer_types) or any(name == "QUANTIZE" for name, _ in self.operators)

    @property
    def precision(self) -> str:
        return "quantized" if self.is_quantized else "float16" if "float16" in self.layer_types else "float32"

    @property
    def weight_bytes(self) -> int:
        return sum(buffer.size if buffer.data is None else buffer.data.size for buffer in self.root.buffers)

    @property
    def size_bytes(self) -> int:
        return len(self.content)

    def digest(self) -> str:
        return digest(hashlib.sha256(self.content).hexdigest(), self.manifest)

    def save(self, output: Path) -> None:
        root = schema().ModelT.InitFromPackedBuf(self.content)
        buffers = [b"" if buffer.data is None else buffer.data.tobytes() for buffer in root.buffers]
        ours, texts = (MANIFEST_KEY.encode(), DESCRIPTION_KEY.encode()), self.manifest.metadata()
        others = [entry for entry in root.metadata or () if entry.name not in ours]
        kept = buffers[: len(buffers) + len(others) - len(root.metadata or ())]  # ours are the last
        root.metadata = [*others, *(schema().MetadataT(key, at) for at, key in enumerate(texts, len(kept)))]
        with staged(output) as scratch:
            scratch.write_bytes(serialized(root, [*kept, *(text.encode() for text in texts.values())]))
            if theirs := self._for_ultralytics():
                append_metadata(scratch, theirs)

    def _for_ultralytics(self) -> dict[str, Any] | None:
        """`YOLO` takes boxes for shares of the picture, so it may open only a file that gives them so."""
        theirs = metadata_for(self.manifest, next((spec.shape for spec in self.input_specs), ()))
        has_boxes = any(yolo_task(found.name) in BOXED_TASKS for found in self.manifest.architectures)
        if has_boxes and (theirs is None or all(port.factor is None for port in self.ports[1])):
            return STOPS_ULTRALYTICS
        return theirs if theirs and self.ports[0][0].scale else None


def _port(tensor: Any, index: int, name: bytes | None) -> Port:
    sizes = next((sizes for sizes in (tensor.shapeSignature, tensor.shape) if sizes is not None), ())
    spec = TensorSpec((name or tensor.name or b"%d" % index).decode(), tuple(map(int, sizes)), type_name(tensor))
    grid = tensor.quantization
    if grid is None or grid.scale is None or len(grid.scale) != 1 or "int" not in spec.dtype:
        return Port(spec, index, 0, 0, False)
    return Port(spec, index, float(grid.scale[0]), 0 if grid.zeroPoint is None else int(grid.zeroPoint[0]), False)


def _batch_axis(shape: tuple[int, ...], first: tuple[int, ...]) -> int | None:
    """The first axis with the size of the first input's batch. A recurrent state has it second."""
    return next((axis for axis, size in enumerate(shape) if first and size in (first[0], FREE)), None)


def read_tflite(path: Path) -> LiteRtModel:
    model = LiteRtModel(path.read_bytes(), Manifest(), str(path), path)
    try:
        notes = {entry.name: model.root.buffers[entry.buffer].data for entry in model.root.metadata or ()}
        if (text := notes.get(MANIFEST_KEY.encode())) is not None:
            model = replace(model, manifest=parse_manifest(text.tobytes().decode(), path))
        elif theirs := appended_metadata(path):
            names = {int(index): name for index, name in theirs.get("names", {}).items()}
            stated = {key: str(value) for key, value in (theirs | {"names": names}).items()}
            is_turned, outputs = model.ports[0][0].is_turned, model.ports[1]
            factors = {port.index: to_pixels(theirs, port.stored.shape, is_turned) for port in outputs}
            model = replace(model, manifest=read_metadata(stated, str(path)), factors=factors)
        specs, _ = model.input_specs, model.layer_types
    except (
        struct.error,
        zipfile.BadZipFile,
        AttributeError,
        TypeError,
        ValueError,
        LookupError,
    ) as error:  # an offset that leads nowhere
        raise cut_off(path) from error
    for spec in (spec for spec in specs if spec.dtype not in np.sctypeDict):
        raise InputError(f"'{path}' takes {spec}, and only numbers can be given to it.")
    return model.with_inputs(replace(model.inputs, tensors=specs))


def serialized(root: Any, buffers: Sequence[bytes]) -> bytes:
    """The file for the schema's `ModelT`, with these as its buffers."""
    import flatbuffers

    size = sum(map(len, buffers)) + 2**20
    if size > flatbuffers.Builder.MAX_BUFFER_SIZE:
        raise InputError(
            f"A LiteRT file holds at most 2 GB, and this model has {size / 1e9:.1f}. Use another --target."
        )
    root.buffers, builder = [_AlignedBuffer(data) for data in buffers], flatbuffers.Builder(size)
    builder.Finish(root.Pack(builder), b"TFL3")
    return bytes(builder.Output())


@dataclass(frozen=True)
class _AlignedBuffer:
    """Kernels read constants in place, so the schema aligns them. Its generated Python code does not."""

    data: bytes

    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return schema().BufferT(np.frombuffer(self.data, np.uint8) if self.data else None).Pack(builder)
