"""Turning a quantized model back into float."""

from dataclasses import dataclass, replace

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.errors import InputError, VerificationError
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import warn
from modeltool.core.model import narrowed
from modeltool.load.checkpoint.assemble import Weights
from modeltool.load.checkpoint.health import require_healthy
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.onnxfile.describe import summarise
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.quantization.checkpoint import dequantize_tensors
from modeltool.quantization.qdq.dequantize import dequantize_graph
from modeltool.stages.artifact import Artifact, Judged, Stage
from modeltool.stages.source.saving import after_step
from modeltool.verify.difference import describe_worst, differences


@dataclass(frozen=True, kw_only=True)
class DequantizeReport(Judged):
    """What `dequantize` wrote."""

    tensors: int
    size_bytes: int = 0


def _of_graph(artifact: Artifact) -> tuple[Artifact, DequantizeReport]:
    source = narrowed(artifact.model, OnnxModel)
    count = summarise(source.ir_model).quantized_layers
    _require_some(count or source.is_quantized, source.label)
    result = dequantize_graph(source, artifact.data)
    result = replace(result, manifest=result.manifest.after("dequantize", source.origin))
    # Noise goes beyond the calibrated ranges, so the two differ on it by right. Only a fault counts.
    inputs = seeded_inputs(source.inputs.tensors, None, 0)
    found = differences([(OnnxRunner(source, optimise=False)(inputs), OnnxRunner(result)(inputs))])
    if any(output.fault and not output.shapes_differ for output in found):
        raise VerificationError(f"The float model is broken: {describe_worst(found)}.", model=result)
    return replace(artifact, model=result), DequantizeReport(tensors=count, judged_on="seeded noise, for faults only")


def _of_weights(artifact: Artifact) -> tuple[Artifact, DequantizeReport]:
    checkpoint = narrowed(artifact.model, Weights).checkpoint
    count = sum(isinstance(stored, Packed) for stored in checkpoint.distinct().values())
    _require_some(count, checkpoint.label)
    require_healthy(checkpoint)
    if checkpoint.manifest.edits:
        warn("This model's BN layers were folded away, so it loads with modeltool.load, not into its own class.")
    result = Weights(after_step(dequantize_tensors(checkpoint), checkpoint, "dequantize"))
    return replace(artifact, model=result), DequantizeReport(tensors=count)


def _require_some(count: int, label: str) -> None:
    if not count:
        raise InputError(f"'{label}' is not quantized, so there is nothing to undo.")


def dequantize(artifact: Artifact) -> Stage:
    """Without data, a graph is only checked for faults. With data, the floors apply."""
    if isinstance(artifact.model, OnnxModel):
        return Stage("dequantize", _of_graph, approximates=artifact.data is not None)
    return Stage("dequantize", _of_weights, approximates=True)
