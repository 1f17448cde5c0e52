"""Opening a command's model together with its data."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from modeltool.backends.base import Runner
from modeltool.backends.table import RUNTIMES, open_runner
from modeltool.backends.torch.runner import TorchRunner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.core.manifest import Manifest
from modeltool.core.messages import warn
from modeltool.core.model import Model, narrowed
from modeltool.core.provenance import Source
from modeltool.core.spec import Embedder, InputSpec, Preprocess, unknown_normalisation
from modeltool.exporter.export import export_model
from modeltool.formats.base import Basis, Format
from modeltool.formats.fixed_shapes import with_sizes_of
from modeltool.formats.table import (
    format_at,
    is_program,
    own_manifest,
    read_model,
    require_changeable,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.load.checkpoint.example import first_layer_spec, with_example
from modeltool.load.checkpoint.health import require_healthy
from modeltool.load.checkpoint.open import open_checkpoint, possible_models
from modeltool.load.checkpoint.programs import open_program
from modeltool.load.checkpoint.read import Checkpoint
from modeltool.load.data.dataset import Data
from modeltool.load.data.labels import Outputs, require_labelled_output
from modeltool.load.data.open import check_preprocessing, open_calibration, open_data, without_overlap
from modeltool.load.data.settings import resolve_inputs
from modeltool.load.onnx import with_outputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.own_inputs import own_inputs
from modeltool.load.tflite import WRITING_STEP
from modeltool.options.settings import Settings
from modeltool.options.sources import ModelSource
from modeltool.processing.plan import is_normalisation_guessed
from modeltool.stages.source import lookalikes
from modeltool.stages.source.class_names import names_from_data
from modeltool.stages.source.normalisation import checked_normalisation, name_doubt, open_normalisations
from modeltool.stages.source.pooling import check_pooling
from modeltool.stages.source.samples import few_samples, shaped_like, usable, with_working_size
from modeltool.stages.source.size import with_shown_size
from modeltool.stages.source.structure import Structure
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.difference import named_like


@dataclass(frozen=True)
class Job:
    model: Model
    data: Data | None
    calib: Data | None
    structure: Structure | None = None  # of a checkpoint whose weights alone are rounded


def runner_for(model: Model, device: str, dtype: str = "float32") -> Runner:
    """A runner in the model's own runtime."""
    if not model.is_exported:
        return TorchRunner(narrowed(model, TorchModel), device, dtype)
    if dtype != "float32":
        raise InputError(f"'{model.label}' fixes its own precision, so --dtype {dtype} is for checkpoints only.")
    if device != "cpu" and RUNTIMES[model.runtime].devices == ("cpu",):
        raise InputError(f"'{model.label}' runs only on the CPU here. Leave out --device {device}.")
    return open_runner(model, f"{model.runtime}:{device}")


def torch_candidates(checkpoint: Checkpoint, settings: Settings) -> Iterator[TorchModel]:
    require_healthy(checkpoint)
    for model in possible_models(checkpoint, settings.model):
        yield _with_options(model.with_inputs(own_inputs(model.checkpoint, model.module, settings)), settings)


def _with_options(model: TorchModel, settings: Settings) -> TorchModel:
    shapes = settings.model.input_shape
    if settings.model.example_inputs is not None:
        model = with_example(model, settings.model.example_inputs)
        shapes = tuple(map(str, model.inputs.tensors)) if model.inputs.preprocess else ()
    return model.with_inputs(resolve_inputs(model.inputs, shapes, settings.data))


def open_job(
    source: ModelSource,
    settings: Settings,
    data: Any = None,
    calib: Any = None,
    *,
    into: Format | None = None,
    partner: ModelSource | None = None,
    first: Model | None = None,
    converts: bool = True,
    fits: bool = False,
    recalibrates: bool = False,
    only_runs: bool = False,
    scores: bool = True,
) -> Job:
    """Open a model with its data. A TorchScript or torch.export archive becomes ONNX, unless `converts` is off.

    `into` is the format of the result, which may fix the model's inputs or refuse it.
    A model that this one is held against lends what it knows of the inputs: `first` if it is open, or else the file
    `partner`. A command that `fits` its result to `calib` needs every normalisation that the model may have. Where
    it `recalibrates`, the data is expected to disagree with the BN statistics. One that `only_runs` the model also
    takes one in a final format. One that `scores` refuses data whose labels are unclear.
    """
    if not only_runs:
        require_changeable(source)
    lender = first.manifest if first else own_manifest(partner)

    def opened(model: Model) -> Job:
        outputs = Outputs(_lazy_runner(model, first), settings.score.output_key, scores)
        calibration = open_calibration(calib, data, _spec_for_data(model), settings.data, outputs)
        if calibration and calibration.spec.columns:  # every later table is held to their order
            model = model.with_inputs(replace(model.inputs, columns=calibration.spec.columns))
        scored = None if data is None else open_data(data, _spec_for_data(model), settings.data, outputs)
        return Job(model, scored, calibration)

    def any_data(model: Model) -> Data:
        job = opened(_borrowing(model, lender, settings))
        return job.data or job.calib  # type: ignore[return-value]

    # A generator can be read once, and both the choice of architecture and the command need it.
    data, calib = (list(given) if isinstance(given, Iterator) else given for given in (data, calib))
    if is_program(source):
        model: Model = _with_options(open_program(source, settings.model), settings)
    elif (kind := format_at(source)).basis is not Basis.MODULE:
        model = kind.with_options(read_model(source), settings)
    else:
        candidates = torch_candidates(open_checkpoint(source, settings.model), settings)
        model = lookalikes.choose(candidates, None if data is None and calib is None else any_data)
    model = _borrowing(model, lender, settings)
    job = _with_samples(opened(into.prepare(model, settings) if into else model), opened)
    if job.data and job.calib and not settings.data.holdout:
        calibration, scored = without_overlap(job.calib, job.data)
        job = Job(job.model, scored, calibration)
    runner = functools.cache(lambda: runner_for(job.model, "cpu"))
    sets = [given for given in (job.calib, job.data) if given is not None]
    check_pooling(job.model, sets)
    if first is None or first.inputs.preprocess != job.model.inputs.preprocess:
        job = _with_preprocessing(job, checked_normalisation(job.model, runner, sets, recalibrates))
        is_on_pictures = (fits or recalibrates) and job.calib is not None and job.calib.is_preprocessed()
        if is_on_pictures and is_normalisation_guessed(job.model.inputs):
            job = _with_open_normalisations(job, runner, recalibrates)
        else:
            name_doubt(job.model, sets)
    if job.data and scores and first is None:
        require_labelled_output(job.data, Outputs(lambda inputs: runner()(inputs), settings.score.output_key))
    if not only_runs and (names := names_from_data(runner, job.data, job.calib, settings.score, facts_of(job.model))):
        named = replace(job.model.inputs, classes=names.value, classes_source=names.source)
        job = replace(job, model=job.model.with_inputs(named))
    if into is not None:
        job = replace(job, model=into.settle(job.model))
    if isinstance(job.model, TorchModel) and converts and is_program(source):
        return replace(job, model=with_outputs(export_model(job.model, settings.export).model, settings.model.outputs))
    return job


def _with_preprocessing(job: Job, preprocess: Preprocess | None) -> Job:
    if preprocess == job.model.inputs.preprocess:
        return job
    data, calib = (given and given.under(preprocess) for given in (job.data, job.calib))
    return Job(job.model.with_inputs(replace(job.model.inputs, preprocess=preprocess)), data, calib)


def _with_open_normalisations(job: Job, runner: Callable[[], Runner], recalibrates: bool) -> Job:
    """The job with its calibration pictures under every normalisation that the model may have."""
    assert job.calib is not None
    pictures = [given for given in (job.calib, job.data) if given is not None and given.is_preprocessed()]
    normalisations = open_normalisations(job.model, runner, pictures)
    if len(normalisations) == 1:
        name_doubt(job.model, pictures)
        return job
    if recalibrates:  # one set of statistics cannot fit several
        raise unknown_normalisation(job.model.label, "recalibrating")
    warn(
        f"The model's normalisation is not known, so the result is made for {len(normalisations)} usual ones, and "
        "judged under each. With the --mean and --std of training, it may be more faithful and faster."
    )
    return replace(job, calib=replace(job.calib, normalisations=normalisations))


def _lazy_runner(model: Model, first: Model | None) -> Callable[[Arrays], Arrays]:
    """Run the model, which starts only if it is called. Its outputs get the names that `first` has for them."""
    runner = functools.cache(lambda: runner_for(model, "cpu"))

    def run(inputs: Arrays) -> Arrays:
        outputs = runner()(inputs)
        if first is None or not first.samples or len(outputs) < 2:
            return outputs
        return dict(named_like(runner_for(first, "cpu")(first.samples[0]), outputs))

    return run


def _borrowing(model: Model, lender: Manifest | None, settings: Settings) -> Model:
    """Fill in what the model does not know about its own inputs."""
    if lender is None:
        return model
    own, other = model.inputs, lender.inputs
    names = [{architecture.name for architecture in side.architectures} for side in (model.manifest, lender)]
    is_unrelated = (
        all(names) and names[0].isdisjoint(names[1]) and own.preprocess and own.preprocess.source is Source.ASSUMED
    )
    if other.preprocess and (own.preprocess is None or own.preprocess.assumed) and not is_unrelated:
        own = replace(own, preprocess=resolve_inputs(other, (), settings.data).preprocess)
    if not own.tensors and not any(tensor.dtype == "uint8" for tensor in other.tensors[:1]):
        own = replace(own, tensors=other.tensors)
    elif any(step.name == WRITING_STEP for step in lender.steps):  # both must get what that file takes
        own = with_sizes_of(own, {tensor.name: tensor.sample_shape for tensor in other.tensors})
    if not own.classes:
        own = replace(own, classes_source=other.classes_source)
    lent = [
        "classes",
        "sample_rate",
        "columns",
        "max_tokens",
        "embedder",
        *["tokenizer", "tokenizer_folder"] * (not own.has_processor),
    ]
    return model.with_inputs(replace(own, **{name: getattr(own, name) or getattr(other, name) for name in lent}))


def _with_samples(job: Job, opened: Callable[[Model], Job]) -> Job:
    """Check how the data is prepared, and give the model a few samples. A checkpoint takes its shapes from them."""
    model, sets = job.model, [source for source in (job.calib, job.data) if source is not None]
    if not sets:
        return job
    for given in sets:
        check_preprocessing(given)
        if not isinstance(model, TorchModel) and len(given.spec.tensors) > len(model.inputs.tensors):
            raise InputError(
                f"'{model.label}' has no token_type_ids, so it cannot tell the two texts of a pair apart. "
                "Export it again, with pairs as --data."
            )
    samples = few_samples(sets[0])
    if isinstance(model, TorchModel):
        sized = with_shown_size(with_working_size(model, samples), sets[0]) if sets[0].is_preprocessed() else model
        if sized is not model:
            return _with_samples(opened(sized), opened)
        model = shaped_like(model, samples)
    return replace(job, model=model.with_samples(usable(samples)))


def _spec_for_data(model: Model) -> InputSpec:
    if isinstance(model, TorchModel) and not model.inputs.tensors:
        return replace(model.inputs, guessed=first_layer_spec(model.module))
    if isinstance(model, OnnxModel) and any(value.name == "sentence_embedding" for value in model.graph.outputs):
        return replace(model.inputs, embedder=model.inputs.embedder or Embedder())
    return model.inputs


def open_second(source: ModelSource, settings: Settings, first: Model, data: Any = None) -> Job:
    """Open a model to hold against `first`."""
    if own_manifest(source):  # its keys were mended when it was made
        settings = replace(settings, model=replace(settings.model, key=None, rename={}, drop=()))
    return open_job(source, settings, data, first=first, only_runs=True)


def as_taken_by(data: Data, model: Model) -> Data:
    """The data as raw pixels, if the model normalises them itself."""
    is_raw = bool(model.inputs.tensors) and model.inputs.tensors[0].dtype == "uint8"
    return replace(data, spec=replace(data.spec, tensors=model.inputs.tensors)) if is_raw else data
