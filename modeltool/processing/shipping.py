"""What a model takes along when it ships: the meaning of its outputs, its description, and its steps if asked."""

from collections.abc import Sequence
from dataclasses import replace

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.errors import InputError
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import warn
from modeltool.core.model import Model
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Source
from modeltool.core.spec import Preprocess, unknown_normalisation
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import graph_inputs
from modeltool.load.onnxfile.inner import inner_model
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.options.groups import ScoreOptions
from modeltool.processing.description import describe
from modeltool.processing.graph import with_steps
from modeltool.processing.heads import answering, heads_of
from modeltool.processing.plan import for_answers, has_more_than_boxes, is_normalisation_guessed, steps_before
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.meaning import meaning_of, observe
from modeltool.verify.labelled_tasks import labelled_tasks

_SAMPLES = 16


def read_outputs(
    model: OnnxModel | LiteRtModel, sets: Sequence[Data], options: ScoreOptions
) -> tuple[tuple[OutputSpec, ...], Seen]:
    """What the outputs mean, and what the model made of one batch. The labels of any of the data `sets` count."""
    runner, facts = runner_as_deployed(model), facts_of(model)
    inputs = [batch.inputs for batch in sets[0].at_most(_SAMPLES).batches()] if sets else []
    batches = observe(runner, inputs or [seeded_inputs(model.inputs.tensors, None, 0)], facts)
    labelled = labelled_tasks(runner, sets, options)
    return meaning_of(batches, facts, options, has_real_inputs=bool(sets), labelled=labelled).specs, batches[0]


def with_description(
    model: OnnxModel | LiteRtModel, sets: Sequence[Data], options: ScoreOptions
) -> OnnxModel | LiteRtModel:
    """The model with the meaning of its outputs and its description in its manifest."""
    inner = inner_model(model) if isinstance(model, OnnxModel) else model
    specs, seen = read_outputs(inner, sets, options)
    if inner is not model:  # the steps in the graph were made for these
        specs = model.manifest.outputs
    name_assumptions(specs)
    description = describe(model, replace(inner.manifest, outputs=specs), seen)
    # What noise suggests would only mislead a later command that has real samples.
    recorded = specs if sets else model.manifest.outputs or tuple(spec for spec in specs if spec.source.is_usable)
    return replace(model, manifest=replace(model.manifest, outputs=recorded, description=description))


def require_pictures(model: Model) -> None:
    """Stop unless the steps from a picture to the model's input are known, and can be put into a graph."""
    inputs = model.inputs
    if steps_before(replace(inputs, preprocess=inputs.preprocess or Preprocess())) is None:
        raise InputError(
            f"--end-to-end is for a model that takes one picture, and that is resized, cropped and normalised as its "
            f"flags or its library say. '{model.label}' is not: see --input-shape, --resize, --mean and --std."
        )
    if is_normalisation_guessed(inputs):
        raise unknown_normalisation(model.label, "--end-to-end")


def with_its_steps(model: OnnxModel, sets: Sequence[Data], options: ScoreOptions) -> OnnxModel:
    """The model as a graph from a picture to each head's answer. It must have an opset that holds the steps."""
    require_pictures(model)
    if fixed_batch(graph_inputs(model.ir_model)) not in (None, 1):
        raise InputError(f"'{model.label}' takes a fixed batch of several pictures, and --end-to-end takes one.")
    specs, seen = read_outputs(model, sets, options)
    inputs = for_answers(model.inputs, specs[0])
    heads = heads_of(specs, seen, inputs.preprocess)
    if not any(head.spec.source.is_usable for head in heads):
        raise InputError(
            f"--end-to-end must know what the model gives, and nothing shows that ({specs[0]}). Say it with --task, "
            "or for a detector with --decode, or pass --data with labels."
        )
    for head in heads:
        is_unfinished = head.spec.kind == "detections" and head.spec.source.is_usable and not head.steps
        if is_unfinished or has_more_than_boxes(head.steps):
            raise InputError(
                f"--end-to-end decodes only upright boxes, and would not return all that this model gives "
                f"({head.spec}). Leave it out."
            )
    if inputs.preprocess and inputs.preprocess.assumed and not any(data.is_preprocessed() for data in sets):
        warn(f"The model does not record its preprocessing, so the file assumes: {inputs.preprocess}.")
    manifest = replace(model.manifest, inputs=inputs, outputs=specs)
    return with_steps(replace(model, manifest=manifest), steps_before(inputs) or (), heads)


def name_assumptions(specs: Sequence[OutputSpec]) -> None:
    for spec in answering(specs):
        if spec.source is Source.ASSUMED:
            doubt = "For several labels a sample, or plain numbers" if spec.decoder == "classes" else "If not"
            warn(f"'{spec.outputs[0]}' is assumed to hold {spec.kind}, by {spec.evidence}. {doubt}, pass --task.")
