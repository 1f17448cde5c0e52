"""An ONNX file that takes a picture of any size and returns the answer. The ONNX row opens it, as any other."""

from dataclasses import replace
from pathlib import Path

from modeltool.core.errors import InputError
from modeltool.core.model import Model, narrowed
from modeltool.core.spec import Preprocess
from modeltool.exporter.opsets import chosen_opset
from modeltool.formats.base import Made, Request
from modeltool.formats.onnx import ONNX
from modeltool.load.onnxfile.graph import copy_of
from modeltool.load.onnxfile.inner import inner_model
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.processing.graph import OPSET
from modeltool.processing.prepared_arrays import require_fitting_arrays
from modeltool.processing.shipping import require_pictures, with_its_steps
from modeltool.quantization.simplification.simplify import at_opset


def _check(request: Request) -> None:
    options = request.settings.quantize
    if not options.deployment.is_onnxruntime or options.format not in (None, ONNX.name):
        raise InputError(
            "--end-to-end needs pictures of any size and lists of any length in one ONNX file for ONNX Runtime, which "
            "this target or format cannot hold. Leave it out: STEM.model.json lists the steps for your application."
        )
    if options.uint8_input:
        raise InputError("--end-to-end takes uint8 pictures already. Leave out --uint8-input.")
    if chosen_opset(request.settings.export) < OPSET:
        raise InputError(
            f"--end-to-end needs opset {OPSET}, to resize with antialiasing. Raise --opset or --min-runtime."
        )


def _settle(model: Model) -> Model:
    if model.inputs.tensors and not model.whole:  # or else the export or the driver names what is wrong
        require_pictures(model)
    return model


def _finish(made: Made) -> OnnxModel:
    model = narrowed(made.model, OnnxModel)
    for data in made.sets:
        require_fitting_arrays(data, model.inputs.preprocess or Preprocess())
    raised = replace(model, ir_model=at_opset(copy_of(model.ir_model), OPSET, model.label), path=None)
    return with_its_steps(raised, made.sets, made.settings.score)


def _read(path: Path, label: str) -> OnnxModel:
    """The model between the steps, whose tensors can be measured. The file is its `whole`."""
    return inner_model(narrowed(ONNX.read(path, label), OnnxModel))


END_TO_END = replace(
    ONNX,
    name="end-to-end",
    is_wanted=lambda request: request.settings.export.end_to_end,
    check=_check,
    settle=_settle,
    finish=_finish,
    holds=lambda path: False,
    read=_read,
)
