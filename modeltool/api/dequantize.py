"""`modeltool dequantize`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Unpack

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.examples import seeded_inputs
from modeltool.core.files import PathLike
from modeltool.core.messages import warn
from modeltool.core.report import Report, with_warnings
from modeltool.load.checkpoint.assemble import save
from modeltool.load.checkpoint.health import require_healthy
from modeltool.load.checkpoint.open import open_checkpoint
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.onnx import open_onnx
from modeltool.load.onnxfile.describe import summarise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.paths import is_file, is_onnx, output_path, require_output
from modeltool.options.keywords import ModelKeywords
from modeltool.options.settings import parse_settings
from modeltool.quantization.checkpoint import dequantize_tensors
from modeltool.quantization.qdq.dequantize import dequantize_graph
from modeltool.stages.source.saving import after_step, size_of
from modeltool.verify.difference import describe_worst, differences


@dataclass(frozen=True, kw_only=True)
class DequantizeReport(Report):
    """What `dequantize` wrote."""

    output: Path
    tensors: int
    size_bytes: int


@with_warnings
def dequantize(
    model: PathLike, *, output: PathLike | None = None, **options: Unpack[ModelKeywords]
) -> DequantizeReport:
    """Turn an integer checkpoint into a plain state dict, or a QDQ ONNX file into a float one."""
    settings = parse_settings(options, ModelKeywords)
    if not is_file(model):
        raise InputError("dequantize takes the file that quantize wrote. A loaded module is in float already.")
    suffix = ".onnx" if is_onnx(model) else Path(model).suffix or ".pth"
    path = require_output(output_path(model, output, f".dequantized{suffix}"))
    if is_onnx(model):
        source = open_onnx(model, settings)
        count = summarise(source.ir_model).quantized_layers
        _require_some(count or source.is_quantized, model)
        _checked(source, dequantize_graph(source)).save(path)
    else:
        checkpoint = open_checkpoint(model, settings.model)
        count = sum(isinstance(stored, Packed) for stored in checkpoint.distinct().values())
        _require_some(count, model)
        require_healthy(checkpoint)
        if checkpoint.manifest.edits:
            warn("This model's BN layers were folded away, so it loads with modeltool.load, not into its own class.")
        save(after_step(dequantize_tensors(checkpoint), checkpoint, "dequantize"), path)
    return DequantizeReport(output=path, tensors=count, size_bytes=size_of(path))


def _require_some(count: int, source: object) -> None:
    if not count:
        raise InputError(f"'{source}' is not quantized, so there is nothing to undo.")


def _checked(source: OnnxModel, result: OnnxModel) -> OnnxModel:
    inputs = seeded_inputs(source.inputs.tensors, None, 0)
    found = differences([(OnnxRunner(source, optimise=False)(inputs), OnnxRunner(result)(inputs))])
    if any(one.fault and not one.shapes_differ for one in found):
        raise VerificationError(f"The float model is broken: {describe_worst(found)}.")
    return replace(result, manifest=result.manifest.after("dequantize", source.origin))
