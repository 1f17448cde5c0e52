"""Writing a graph, float or quantized, as a LiteRT flatbuffer."""

from dataclasses import replace

from modeltool.backends.litert.convert import to_litert
from modeltool.backends.table import takes
from modeltool.core.model import Model, narrowed
from modeltool.load.onnxfile.graph import copy_of
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.quantization.efforts import PER_CHANNEL_OPSET
from modeltool.quantization.simplification.simplify import at_opset, simplified
from modeltool.stages.artifact import Artifact, Stage


def write_litert() -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, None]:
        return replace(artifact, model=_converted(narrowed(artifact.model, OnnxModel))), None

    return Stage("litert", run)


def _converted(model: OnnxModel) -> LiteRtModel:
    """Q/DQ nodes must stay as they are, so only a float graph is simplified."""
    if model.is_quantized:
        return to_litert(model, at_opset(copy_of(model.ir_model), PER_CHANNEL_OPSET, model.label))
    return to_litert(model, simplified(model))


def for_backend(model: Model, backend: str) -> Model:
    """The model, or for a backend that takes only LiteRT files, the one that an ONNX model converts to."""
    return _converted(model) if isinstance(model, OnnxModel) and takes(backend, LiteRtModel.model_format) else model
