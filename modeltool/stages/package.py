"""The last stages of a model: the inputs and the opset that it ships with, its format, and its description."""

from dataclasses import replace

from modeltool.core.model import Model
from modeltool.exporter.opsets import fit_to_runtime, newest_allowed
from modeltool.formats.base import Format, Made
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import ScoreOptions
from modeltool.options.settings import Settings
from modeltool.processing.shipping import with_description
from modeltool.quantization.fp16 import HALF_SCALES_OPSET, RANGE_SAMPLES, halved_around_integers
from modeltool.quantization.samples import finite_inputs
from modeltool.quantization.uint8_input import with_uint8_input
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.source.job import as_taken_by


def package(settings: Settings) -> Stage:
    def run(artifact: Artifact) -> tuple[Artifact, None]:
        options, model = settings.quantize, artifact.graph
        has_scales_in_half = newest_allowed(settings.export) >= HALF_SCALES_OPSET
        if options.deployment.halves_the_rest and has_scales_in_half and artifact.samples:  # these show what overflows
            batches = finite_inputs(artifact.samples.calibrate.at_most(RANGE_SAMPLES), "Measuring ranges")
            model = halved_around_integers(model, batches, settings.filter)
        model = with_uint8_input(model, options.deployment) if options.uint8_input else model
        fit_to_runtime(model.ir_model, settings.export)
        return replace(artifact, model=model, quantized=None), None

    return Stage("package", run, settings=settings.export, cached_with="quantize")


def finish(kind: Format, settings: Settings) -> Stage:
    """Put the model into its format."""

    def run(artifact: Artifact) -> tuple[Artifact, None]:
        assert kind.finish is not None
        made = Made(artifact.model, artifact.floating or artifact.model, artifact.original, artifact.sets, settings)
        return replace(artifact, model=kind.finish(made)), None

    return Stage(kind.name, run, is_cached=False)


def described(model: Model, artifact: Artifact, options: ScoreOptions) -> Model:
    """The model with its description in its manifest."""
    assert isinstance(model, OnnxModel | LiteRtModel)
    is_end_to_end = model.manifest.inner is not None
    sets = artifact.sets if is_end_to_end else [as_taken_by(data, model) for data in artifact.sets]
    return with_description(model, sets, options)
