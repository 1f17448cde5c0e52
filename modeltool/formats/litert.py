"""A LiteRT flatbuffer, float or quantized."""

from dataclasses import replace
from pathlib import Path

from modeltool.backends.litert.convert import to_litert
from modeltool.backends.table import require
from modeltool.core.errors import InputError
from modeltool.core.formats import sniff
from modeltool.core.model import Model, narrowed
from modeltool.formats.base import Basis, Format, Request
from modeltool.formats.fixed_shapes import with_fixed_length, with_fixed_shapes
from modeltool.load.onnx import tflite_with_options
from modeltool.load.onnxfile.graph import copy_of
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel, read_tflite
from modeltool.options.declare import flag_of
from modeltool.quantization.efforts import PER_CHANNEL_OPSET
from modeltool.quantization.simplification.simplify import at_opset, simplified


def _check(request: Request) -> None:
    options = request.settings.quantize
    if options.format is not None:
        raise InputError(f"--target {options.target} writes a LiteRT file. Leave out --format, and end -o in .tflite.")
    for name in ("tune", "attention"):
        if getattr(options, name):
            raise InputError(f"{flag_of(name)} does not go with --target {options.target}. Leave it out.")
    require("litert:cpu")


def _convert(model: Model) -> LiteRtModel:
    """Q/DQ nodes must stay as they are, so only a float graph is simplified."""
    graph = narrowed(model, OnnxModel)
    if graph.is_quantized:
        return to_litert(graph, at_opset(copy_of(graph.ir_model), PER_CHANNEL_OPSET, graph.label))
    return to_litert(graph, simplified(graph))


def _read(path: Path, label: str) -> LiteRtModel:
    return replace(read_tflite(path), label=label)


LITERT = Format(
    name=LiteRtModel.model_format,
    title="a LiteRT file",
    short_title="LiteRT",
    basis=Basis.GRAPH,
    suffixes=(".tflite",),
    target="litert",
    is_final=True,
    has_free_batch=False,
    is_described=True,
    is_wanted=lambda request: request.settings.quantize.deployment.model_format == LiteRtModel.model_format,
    check=_check,
    prepare=lambda model, settings: with_fixed_length(model, settings.data),
    settle=with_fixed_shapes,
    convert=_convert,
    finish=lambda made: _convert(made.model),
    holds=lambda path: sniff(path) == "tflite",
    read=_read,
    with_options=lambda model, settings: tflite_with_options(narrowed(model, LiteRtModel), settings),
)
