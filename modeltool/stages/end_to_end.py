"""The stage that puts a model's steps into its graph, and the description that every shipped model gets."""

from dataclasses import replace
from typing import Any

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.errors import InputError
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import warn
from modeltool.core.model import narrowed
from modeltool.exporter.opsets import chosen_opset
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import copy_of, graph_inputs, tensor_spec
from modeltool.load.onnxfile.inner import inner_model
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import ScoreOptions
from modeltool.options.settings import Settings
from modeltool.processing.description import describe
from modeltool.processing.graph import OPSET, with_steps
from modeltool.processing.plan import for_answers, has_more_than_boxes, steps_after, steps_before
from modeltool.quantization.simplification.simplify import at_opset
from modeltool.stages.artifact import Artifact, Stage
from modeltool.stages.source.job import as_taken_by
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.meaning import Meaning, meaning_of, observe

_SAMPLES = 16
_TASK_BY_RANK = {2: "classification", 4: "segmentation"}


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
        model = narrowed(artifact.model, OnnxModel)
        return replace(artifact, model=_with_its_steps(model, _some_data(artifact), settings.score)), None

    return [Stage("end-to-end", run, settings=settings.score, reads_samples=True)]


def require_pictures(model: Any) -> None:
    if steps_before(model.inputs) is None:
        raise InputError(
            f"--end-to-end is for a model that takes one picture, and that is resized, cropped and normalised as its "
            f"flags or its library say. '{model.label}' is not: see --input-shape, --resize, --mean and --std."
        )


def _some_data(artifact: Artifact) -> Data | None:
    return artifact.samples.calibrate if artifact.samples else artifact.data


def _observed(model: Any, data: Data | None, most: int) -> list[Seen]:
    inputs = [batch.inputs for batch in data.at_most(most).batches()] if data else []
    inputs = inputs or [seeded_inputs(model.inputs.tensors, None, 0)]
    return observe(runner_as_deployed(model), inputs, facts_of(model))


def meaning_for_answers(model: Any, batches: list[Seen], options: ScoreOptions, has_real_inputs: bool) -> Meaning:
    """What the outputs mean. Where that is in doubt, a row is taken for classes, and a stack of maps for a mask."""
    facts = facts_of(model)
    meaning = meaning_of(batches, facts, options, has_real_inputs=has_real_inputs)
    main = batches[0].outputs[meaning.specs[0].outputs[0]]
    is_open = not meaning.specs[0].is_certain or meaning.specs[0].decoder == "numbers"
    if is_open and not (options.task or options.decode) and main.dtype.kind == "f" and main.ndim in _TASK_BY_RANK:
        return meaning_of(
            batches, facts, options, has_real_inputs=has_real_inputs, labelled_task=_TASK_BY_RANK[main.ndim]
        )
    return meaning


def _with_its_steps(model: OnnxModel, data: Data | None, options: ScoreOptions) -> OnnxModel:
    require_pictures(model)
    if fixed_batch(graph_inputs(model.ir_model)) not in (None, 1):
        raise InputError(f"'{model.label}' takes a fixed batch of several pictures, and --end-to-end takes one.")
    batches = _observed(model, data, _SAMPLES)
    specs = meaning_for_answers(model, batches, options, data is not None).specs
    inputs = for_answers(model.inputs, specs[0])
    before, after = steps_before(inputs), steps_after(specs[0], batches[0], inputs.preprocess)
    if before is None or after is None or has_more_than_boxes(after):
        raise InputError(
            f"--end-to-end is for classifiers, detectors of upright boxes and segmenters, and would not return all "
            f"that this model gives ({specs[0]}). If it is one of those, say which with --task or --decode."
        )
    if data is None and inputs.preprocess and inputs.preprocess.assumed:
        warn(f"The model does not record its preprocessing, so the file assumes: {inputs.preprocess}.")
    specs = (replace(specs[0], is_certain=True), *specs[1:])
    manifest = replace(model.manifest, inputs=inputs, outputs=specs)
    raised = replace(model, ir_model=at_opset(copy_of(model.ir_model), OPSET, model.label), manifest=manifest)
    return with_steps(raised, before, after)


def described(model: Any, artifact: Artifact, options: ScoreOptions) -> Any:
    """The model with its description in its manifest. A checkpoint or a folder has none."""
    if model.model_format not in ("onnx", "tflite"):
        return model
    if isinstance(model, OnnxModel):
        inner, stored = inner_model(model), (graph_inputs(model.ir_model), list(map(tensor_spec, model.graph.outputs)))
    else:
        inner, stored = model, tuple([port.stored for port in side] for side in model.ports)  # type: ignore[assignment]
    data, manifest = _some_data(artifact), inner.manifest
    data = data and as_taken_by(data, inner)
    batches = _observed(inner, data, 1 if manifest.outputs else _SAMPLES)
    if not manifest.outputs:
        meaning = meaning_of(batches, facts_of(inner), options, has_real_inputs=data is not None)
        manifest = replace(manifest, outputs=meaning.specs)
    is_unknown = manifest.inputs.preprocess and manifest.inputs.preprocess.origin == "no setting"
    if is_unknown and inner is model and not (data and data.is_preprocessed()):  # no picture ever met these steps
        manifest = replace(manifest, inputs=replace(manifest.inputs, preprocess=None))
    description = describe(manifest, model.model_format, stored, batches[0], inner is not model)
    return replace(model, manifest=replace(model.manifest, description=description))
