"""Opening a command's model together with its data."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.example import first_layer_spec, with_example
from modeltool.checkpoint.health import require_healthy
from modeltool.checkpoint.open import open_checkpoint, possible_models
from modeltool.checkpoint.read import Checkpoint
from modeltool.core.errors import InputError
from modeltool.core.settings import Settings
from modeltool.core.spec import FREE, InputSpec, TensorSpec
from modeltool.data.dataset import Data
from modeltool.data.open import open_calibration, open_data, warn_about_overlap, warn_about_preprocessing
from modeltool.data.settings import resolve_inputs
from modeltool.measure.bn_fit import warn_about_normalisation
from modeltool.models import lookalikes
from modeltool.models.onnx import open_onnx, own_manifest
from modeltool.models.paths import is_named, is_onnx
from modeltool.onnxfile.model import OnnxModel
from modeltool.runners.base import Runner
from modeltool.runners.onnx_runner import OnnxRunner
from modeltool.runners.torch_runner import TorchRunner

Model = TorchModel | OnnxModel


@dataclass(frozen=True)
class Job:
    model: Model
    data: Data | None
    calib: Data | None


def runner_for(model: Model, device: str, dtype: str = "float32") -> Runner:
    if isinstance(model, TorchModel):
        return TorchRunner(model, device, dtype)
    if dtype != "float32":
        raise InputError(f"An ONNX file fixes its own precision, so --dtype {dtype} is for checkpoints only.")
    return OnnxRunner(model, device)


def torch_candidates(checkpoint: Checkpoint, settings: Settings) -> Iterator[TorchModel]:
    require_healthy(checkpoint)
    for model in possible_models(checkpoint, settings.model):
        shapes = settings.model.input_shape
        if settings.model.example_inputs is not None:
            model = with_example(model, settings.model.example_inputs)
            shapes = tuple(map(str, model.inputs.tensors)) if model.inputs.preprocess else ()
        yield model.with_inputs(resolve_inputs(model.inputs, shapes, settings.data))


def open_job(source: Any, settings: Settings, data: Any = None, calib: Any = None) -> Job:
    def opened(model: Model) -> Job:
        spec = _spec_for_data(model)
        scored = None if data is None else open_data(data, spec, settings.data)
        return Job(model, scored, open_calibration(calib, data, spec, settings.data))

    def any_data(model: Model) -> Data:
        job = opened(model)
        return job.data or job.calib  # type: ignore[return-value]

    # A generator can be read once, and both the choice of architecture and the command need it.
    data, calib = (list(given) if isinstance(given, Iterator) else given for given in (data, calib))
    if is_onnx(source):
        job = opened(open_onnx(source, settings))
    else:
        candidates = torch_candidates(open_checkpoint(source, settings.model), settings)
        job = opened(lookalikes.choose(candidates, None if data is None and calib is None else any_data))
    for given in filter(None, (job.data, job.calib)):
        warn_about_preprocessing(given)
        if isinstance(job.model, TorchModel):
            job = replace(job, model=_shaped_like(job.model, given))
            warn_about_normalisation(job.model, given)  # type: ignore[arg-type]
    if job.data and job.calib and not settings.data.holdout:
        warn_about_overlap(job.calib, job.data)
    return job


def _spec_for_data(model: Model) -> InputSpec:
    if isinstance(model, TorchModel) and not model.inputs.tensors:
        return replace(model.inputs, guessed=first_layer_spec(model.module))
    return model.inputs


def _shaped_like(model: TorchModel, data: Data) -> TorchModel:
    """Take the model's input shapes from the data's first sample. Sizes that the model leaves free stay free."""
    known = {spec.name: spec.shape for spec in model.inputs.tensors}
    tensors = []
    for name, array in data.first().inputs.items():
        stated = known.get(name, ()) if len(known.get(name, ())) == array.ndim else array.shape
        shape = (
            stated[0],
            *(FREE if old == FREE else new for old, new in zip(stated[1:], array.shape[1:], strict=True)),
        )
        tensors.append(TensorSpec(name, shape, array.dtype.name))
    return model.with_inputs(replace(model.inputs, tensors=tuple(tensors)))


def open_second(source: Any, settings: Settings, first: Model, data: Any = None) -> Job:
    """Open a model to hold against `first`. It borrows what it does not know about its own inputs."""
    if is_named(source) and own_manifest(source):  # its keys were mended when it was made
        settings = replace(settings, model=replace(settings.model, key=None, rename={}, drop=()))
    model = open_job(source, settings).model if data is None or is_onnx(source) else None
    if model is None:
        candidates = torch_candidates(open_checkpoint(source, settings.model), settings)
        model = lookalikes.choose(candidates, lambda one: open_data(data, _spec_for_data(one), settings.data))
    own, other = model.inputs, first.inputs
    if other.preprocess and (own.preprocess is None or own.preprocess.assumed or own.preprocess.origin == "no setting"):
        own = replace(own, preprocess=other.preprocess)
    is_raw = bool(other.tensors) and other.tensors[0].dtype == "uint8"
    own = replace(own, tensors=own.tensors or (() if is_raw else other.tensors), classes=own.classes or other.classes)
    if not (own.tokenizer or own.tokenizer_folder):
        own = replace(own, tokenizer=other.tokenizer, tokenizer_folder=other.tokenizer_folder)
    model = model.with_inputs(own)
    return Job(model, None if data is None else open_data(data, _spec_for_data(model), settings.data), None)


def as_taken_by(data: Data, model: Model) -> Data:
    """The data as raw pixels, if the model normalises them itself."""
    is_raw = bool(model.inputs.tensors) and model.inputs.tensors[0].dtype == "uint8"
    return replace(data, spec=replace(data.spec, tensors=model.inputs.tensors)) if is_raw else data
