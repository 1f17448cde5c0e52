"""The table of decoders, and choosing one for each of a model's outputs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.output_spec import OutputSpec
from modeltool.core.provenance import Fact, Source, settled
from modeltool.core.spec import shape_text
from modeltool.core.usercode import import_callable, label
from modeltool.options.groups import ScoreOptions
from modeltool.verify.decisions import (
    box_lists,
    classes,
    custom,
    embeddings,
    lists,
    masks,
    multilabel,
    numbers,
    ssd,
    tokens,
    yolo,
)
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess
from modeltool.verify.decisions.facts import Facts
from modeltool.verify.decisions.scores import sums_to_one
from modeltool.verify.decisions.signs import names_logits, signs_of_task

LAYOUTS = {
    layout.name: layout
    for layout in (yolo.END_TO_END, box_lists.LAYOUT, ssd.DETR, ssd.SIGMOID_DETR, ssd.SSD, yolo.V8, yolo.V5)
}
# Among guesses that fit equally well, the first wins.
_ROWS = (
    *(layout.decoder for layout in LAYOUTS.values()),
    lists.DECODER,
    classes.DECODER,
    multilabel.DECODER,
    numbers.IMAGES,
    masks.DECODER,
    masks.OVERLAPPING,
    tokens.CTC,
    tokens.DECODER,
    embeddings.DECODER,
    lists.RANKING,
    lists.IDS,
    numbers.DECODER,
)
DECODERS = {row.name: row for row in _ROWS}
Reading = tuple[OutputSpec, Decoder]
_LAYERS = ("Gemm", "MatMul", "Conv", "ConvTranspose")
_FEWEST_VALUES = 16  # so many logits do not all lie between 0 and 1 by chance


def main_first(names: Sequence[str], key: str | None) -> list[str]:
    if key is not None and key not in names:
        raise InputError(f"The model has no output '{key}'.{nearest(key, names)} It has: {some(names)}.")
    return sorted(names, key=lambda name: (name != key, name not in ("logits", "out")))


def recognise(clues: Clues, options: ScoreOptions, facts: Facts, labelled: Mapping[str, str]) -> list[Reading]:
    """A reading of every output, the main one first, each with its source.

    The options count most. Then come the model's config and the task that the labels show for an output, what the
    model records, the signs in its architecture, graph and names, and last the values.
    """
    names = main_first(clues.names, options.main_output)
    recorded = [
        spec
        for spec in facts.recorded
        if (spec.is_certain or spec.source.is_usable) and spec.decoder in DECODERS and set(spec.outputs) <= set(names)
    ]
    readings = _as_asked(replace(clues, names=names), options, recorded)
    if not readings and "detection" in labelled.values():
        readings = _for_task(
            replace(clues, names=names), names, Fact("detection", Source.SHOWN, "the labels"), recorded
        )
    while names := [name for name in names if not any(name in spec.outputs for spec, _ in readings)]:
        left = replace(clues, names=names)
        own = [spec for spec in recorded if names[0] in spec.outputs and set(spec.outputs) <= set(names)]
        task = _known_task(None if readings else facts.task, labelled.get(names[0]), own)
        found = _for_task(left, names[:1], task, own) if task else []
        readings += found or [_as_trained(_unasked(left, facts, own, readings), left, facts)]
    settled_before = {spec.outputs for spec in recorded if spec.source.is_usable}
    if options.output_kind:
        settled_before.add(readings[0][0].outputs)
    readings = [
        (spec if spec.outputs in settled_before else _with_known_details(spec, clues, facts), decoder)
        for spec, decoder in readings
    ]
    main, decoder = readings[0]
    if main.scores:
        threshold = main.threshold if options.threshold is None else options.threshold
        main = replace(main, scores=options.output_kind or main.scores, threshold=threshold)
    return [(main, decoder), *readings[1:]]


def _known_task(stated: Fact[str] | None, labelled: str | None, recorded: Sequence[OutputSpec]) -> Fact[str] | None:
    """What the config and the labels say. A --task that the file records has overruled both already."""
    if any(spec.source is Source.STATED for spec in recorded):
        return None
    shown = Fact(labelled, Source.SHOWN, "the labels") if labelled else None
    if stated and labelled == "binary":  # a regressor may be trained on 0 and 1
        shown = None
    return settled("The model's task", "Check the labels, or say which it is with --task.", stated, shown)


def _for_task(clues: Clues, names: Sequence[str], task: Fact[str], recorded: Sequence[OutputSpec]) -> list[Reading]:
    """The reading of the first of these outputs that can serve the task, if any can."""
    serving = [spec for spec in recorded if task.value in DECODERS[spec.decoder].tasks and spec.outputs[0] in names]
    if serving and serving[0].source.strength >= task.source.strength:
        return [(replace(serving[0], is_certain=True), DECODERS[serving[0].decoder])]
    found = [(spec, DECODERS[spec.decoder]) for spec in serving[:1]]
    found = found or _best([row for row in _ROWS if task.value in row.tasks], clues, names)
    backed = [(_backed_by(spec, task), decoder) for spec, decoder in found]
    return [(replace(spec, is_certain=spec.source.is_usable), decoder) for spec, decoder in backed]


def _backed_by(spec: OutputSpec, task: Fact[str]) -> OutputSpec:
    """To know that a model is a detector is not yet to know the layout of its boxes."""
    source = Source.GUESSED if spec.kind == "detections" and not spec.is_certain else task.source
    return replace(spec, evidence=task.evidence, source=source)


def _unasked(clues: Clues, facts: Facts, recorded: Sequence[OutputSpec], earlier: Sequence[Reading]) -> Reading:
    """The reading of the first output, where neither an option nor a label speaks of it."""
    name = clues.names[0]
    if any(yolo.has_prototypes(spec, clues, name) or _goes_with(spec, clues, name) for spec, _ in earlier):
        return _best([numbers.DECODER], clues, [name])[0]
    # Beside an output that decides, hidden states are only intermediate results.
    decides = any(decoder.rule and decoder is not embeddings.DECODER for _, decoder in earlier)
    rows = [row for row in _ROWS if not (decides and row is embeddings.DECODER)]
    spec, decoder = (recorded[0], DECODERS[recorded[0].decoder]) if recorded else _best(rows, clues, [name])[0]
    if spec.source.is_usable:
        return spec, decoder
    for sign in signs_of_task(clues, facts, name):
        if sign.value in decoder.tasks:
            return _backed_by(spec, sign), decoder
        # Values that clearly show another kind speak against a sign, unless the graph or the names give it.
        is_given = sign.source.is_known or names_logits(name)
        outweighs = not spec.is_certain or (is_given and decoder is numbers.DECODER)
        others = _best([row for row in rows if sign.value in row.tasks], clues, [name]) if outweighs else []
        if others and sign.value != "detection":
            return _backed_by(others[0][0], sign), others[0][1]
    return spec, decoder


def _as_trained(reading: Reading, clues: Clues, facts: Facts) -> Reading:
    """Let the loss of training confirm or correct the assumed task of a model's only output.

    It decodes nothing alone, since a model that gives embeddings was trained through a head that it has lost.
    """
    (spec, decoder), task = reading, facts.suggested_task
    is_squashed = task == "regression" and decoder is multilabel.DECODER and spec.source is Source.SHOWN
    if task is None or len(clues.batches[0].outputs) > 1 or not (spec.source is Source.ASSUMED or is_squashed):
        return reading
    if task == "multilabel" and spec.classes == 1:  # a yes or a no already
        return reading
    if task == "classification":
        return replace(spec, source=Source.SHOWN) if decoder is classes.DECODER else spec, decoder
    return next(iter(_for_task(clues, spec.outputs, Fact(task, Source.SHOWN, "the settings of training"), ())), reading)


def _with_known_details(spec: OutputSpec, clues: Clues, facts: Facts) -> OutputSpec:
    """Once the task is known, so are some things that had to be told from the values."""
    if spec.decoder == tokens.CTC.name and facts.blank is not None:
        return replace(spec, background=facts.blank)
    if spec.scores != "probabilities" or spec.kind == "detections" or not spec.source.is_usable:
        return spec
    name, maker = spec.outputs[0], clues.makers.get(spec.outputs[0])
    if maker in _LAYERS:
        return replace(spec, scores="logits")
    if spec.decoder not in (classes.DECODER.name, multilabel.DECODER.name) or maker in ("Sigmoid", "Softmax"):
        return spec
    rows = clues.columns(name) if clues.first(name).ndim == 2 else clues.first(name).reshape(clues.batches[0].count, -1)
    if sums_to_one(rows) or (rows.size >= _FEWEST_VALUES and clues.has_real_inputs):
        return spec
    # A few values between 0 and 1 may be either, and only the name or a bias that was added last tells.
    is_logits = maker == "Add" or "logit" in name.lower()
    return replace(spec, scores="logits") if is_logits else replace(spec, source=Source.GUESSED)


def _goes_with(spec: OutputSpec, clues: Clues, name: str) -> bool:
    """Whether the output has further numbers for each anchor or query of a detector, as a face's landmarks are."""
    if spec.kind != "detections" or spec.decoder not in LAYOUTS or {name, spec.outputs[0]} & clues.varying:
        return False
    array = clues.first(name)
    return array.dtype.kind == "f" and array.ndim == 3 and array.shape[1] == clues.first(spec.outputs[0]).shape[1]


def _as_asked(clues: Clues, options: ScoreOptions, recorded: Sequence[OutputSpec]) -> list[Reading]:
    """The reading that --decode or --task asks for, if either is given."""
    names = clues.names[:1] if options.output_key else clues.names
    if callable(options.decode) or ":" in str(options.decode):
        decoder = custom.decoder_for(import_callable(options.decode, "--decode"), label(options.decode), clues.batches)
        fixed = tuple(name for name in clues.names if name not in clues.varying)
        sections = decoder.sections
        decoder = replace(decoder, sections=lambda spec: sections(replace(spec, outputs=fixed)))
        return [(OutputSpec(decoder.kind, decoder.name, tuple(clues.names), "--decode", source=Source.STATED), decoder)]
    if options.decode is not None:
        if options.decode not in DECODERS:
            raise InputError(
                f"Unknown decoder '{options.decode}'.{nearest(options.decode, DECODERS)} "
                f"Use FILE.py:FUNCTION or one of: {', '.join(DECODERS)}."
            )
        flag = f"--decode {options.decode}"
        found = [
            (replace(spec, evidence=flag, is_certain=True, source=Source.STATED), decoder)
            for spec, decoder in _best([DECODERS[options.decode]], clues, names)
        ]
    elif options.task:
        flag = f"--task {options.task}"
        found = _for_task(clues, names, Fact(options.task, Source.STATED, flag), recorded)
    else:
        return []
    if not found:
        shapes = some(f"{name} {shape_text(clues.batches[0].outputs[name].shape)}" for name in names)
        raise InputError(f"{flag} fits none of the outputs ({shapes}). Decode them with --decode FILE.py:FUNCTION.")
    return found


def _best(rows: Sequence[Decoder], clues: Clues, names: Sequence[str]) -> list[Reading]:
    """The best fit for the first of the outputs that any of these decoders can read."""
    for name in names:
        guesses: list[tuple[Guess, Decoder]] = []
        for decoder in rows:
            can_read = name not in clues.varying or decoder in (lists.DECODER, DECODERS[box_lists.LAYOUT.name])
            if can_read and (guess := decoder.recognise(clues, name)):
                guesses.append((guess, decoder))
                if guess.fit == Fit.CERTAIN:
                    break
        if guesses:
            guess, decoder = max(guesses, key=lambda pair: pair[0].fit)
            named = decoder.kind, decoder.name, guess.outputs, guess.evidence
            return [(OutputSpec(*named, guess.fit == Fit.CERTAIN, **guess.details), decoder)]
    return []
