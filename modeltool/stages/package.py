"""The last stage of a quantized ONNX model: giving it the inputs and the opset that it ships with."""

from dataclasses import replace

from modeltool.core.model import narrowed
from modeltool.exporter.opsets import fit_to_runtime
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.settings import Settings
from modeltool.quantization.uint8_input import with_uint8_input
from modeltool.stages.artifact import Artifact, Stage


def package(settings: Settings) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, None]:
        options, model = settings.quantize, narrowed(artifact.model, OnnxModel)
        model = with_uint8_input(model, options.deployment) if options.uint8_input else model
        fit_to_runtime(model.ir_model, settings.export)
        return replace(artifact, model=model, quantized=None), None

    return Stage("package", run, settings=settings.export, cached_with="quantize")
