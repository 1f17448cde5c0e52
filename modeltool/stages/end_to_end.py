"""The stage that puts a model's steps into its graph, and the description that every shipped model gets."""

from dataclasses import replace

from modeltool.core.errors import InputError
from modeltool.core.model import Model, narrowed
from modeltool.core.spec import Preprocess
from modeltool.exporter.opsets import chosen_opset
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import copy_of
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import ScoreOptions
from modeltool.options.settings import Settings
from modeltool.processing.graph import OPSET
from modeltool.processing.shipping import with_description, with_its_steps
from modeltool.quantization.simplification.simplify import at_opset
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.source.job import as_taken_by
from modeltool.stages.source.prepared_arrays import require_fitting_arrays


def end_to_end(settings: Settings) -> list[Stage]:
    """The stage, if it is asked for. Options that cannot go with it are refused here, before any work."""
    if not settings.export.end_to_end:
        return []
    if not settings.quantize.deployment.is_onnxruntime or settings.quantize.format not in (None, "onnx"):
        raise InputError(
            "--end-to-end needs pictures of any size and lists of any length in one ONNX file for ONNX Runtime, which "
            "this target or format cannot hold. Leave it out: STEM.model.json lists the steps for your application."
        )
    if settings.quantize.uint8_input:
        raise InputError("--end-to-end takes uint8 pictures already. Leave out --uint8-input.")
    if chosen_opset(settings.export) < OPSET:
        raise InputError(
            f"--end-to-end needs opset {OPSET}, to resize with antialiasing. Raise --opset or --min-runtime."
        )

    def run(artifact: Artifact) -> tuple[Artifact, None]:
        model, sets = narrowed(artifact.model, OnnxModel), _data_sets(artifact)
        for data in sets:
            require_fitting_arrays(data, model.inputs.preprocess or Preprocess())
        raised = replace(model, ir_model=at_opset(copy_of(model.ir_model), OPSET, model.label), path=None)
        return replace(artifact, model=with_its_steps(raised, sets, settings.score)), None

    return [Stage("end-to-end", run, settings=settings.score, reads_samples=True)]


def _data_sets(artifact: Artifact) -> list[Data]:
    calibration = artifact.samples.calibrate if artifact.samples else None
    return [data for data in (calibration, artifact.data) if data is not None]


def described(model: Model, artifact: Artifact, options: ScoreOptions) -> Model:
    """The model with its description in its manifest. A checkpoint or a folder has none."""
    if not isinstance(model, OnnxModel | LiteRtModel):
        return model
    sets = _data_sets(artifact)
    if model.manifest.inner is None:
        sets = [as_taken_by(data, model) for data in sets]
    return with_description(model, sets, options)
