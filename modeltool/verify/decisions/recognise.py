"""The table of decoders, and choosing one for each of a model's outputs."""

from collections.abc import Sequence
from dataclasses import replace

from modeltool.core.errors import InputError, nearest, some
from modeltool.core.output_spec import OutputSpec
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


def main_first(names: Sequence[str], key: str | None) -> list[str]:
    if key is not None and key not in names:
        raise InputError(f"The model has no output '{key}'.{nearest(key, names)} It has: {some(names)}.")
    return sorted(names, key=lambda name: (name != key, name not in ("logits", "out")))


def recognise(
    clues: Clues, options: ScoreOptions, recorded: Sequence[OutputSpec] = (), labelled_task: str | None = None
) -> list[Reading]:
    """A reading of every output, the main one first.

    The options count most, then the task that the labels fit, then what the model records for certain, and last
    the clues.
    """
    names = main_first(clues.names, options.output_key)
    known = [
        spec for spec in recorded if spec.is_certain and spec.decoder in DECODERS and set(spec.outputs) <= set(names)
    ]
    readings = _as_asked(replace(clues, names=names), options, known, labelled_task)
    while names := [name for name in names if not any(name in spec.outputs for spec, _ in readings)]:
        if fitting := [spec for spec in known if names[0] in spec.outputs and set(spec.outputs) <= set(names)]:
            readings.append((fitting[0], DECODERS[fitting[0].decoder]))
            continue
        # Beside an output that decides, hidden states are only intermediate results.
        decides = any(decoder.rule and decoder is not embeddings.DECODER for _, decoder in readings)
        rows = [row for row in _ROWS if not (decides and row is embeddings.DECODER)]
        if any(yolo.has_prototypes(spec, clues, names[0]) or _goes_with(spec, clues, names[0]) for spec, _ in readings):
            rows = [numbers.DECODER]
        readings += _best(rows, replace(clues, names=names), names[:1])
    stated = {"scores": options.output_kind, "threshold": options.threshold}
    main, decoder = readings[0]
    changes = {field: value for field, value in stated.items() if value is not None and main.scores}
    return [(replace(main, **changes), decoder), *readings[1:]]  # type: ignore[arg-type]


def _goes_with(spec: OutputSpec, clues: Clues, name: str) -> bool:
    """Whether the output has further numbers for each anchor or query of a detector, as a face's landmarks are."""
    if spec.kind != "detections" or spec.decoder not in LAYOUTS or {name, spec.outputs[0]} & clues.varying:
        return False
    array = clues.first(name)
    return array.dtype.kind == "f" and array.ndim == 3 and array.shape[1] == clues.first(spec.outputs[0]).shape[1]


def _as_asked(clues: Clues, options: ScoreOptions, known: list[OutputSpec], labelled_task: str | None) -> list[Reading]:
    names = clues.names[:1] if options.output_key else clues.names
    if callable(options.decode) or ":" in str(options.decode):
        decoder = custom.decoder_for(import_callable(options.decode, "--decode"), label(options.decode), clues.batches)
        fixed = tuple(name for name in clues.names if name not in clues.varying)
        sections = decoder.sections
        decoder = replace(decoder, sections=lambda spec: sections(replace(spec, outputs=fixed)))
        return [(OutputSpec(decoder.kind, decoder.name, tuple(clues.names), "--decode"), decoder)]
    if options.decode is not None:
        if options.decode not in DECODERS:
            raise InputError(
                f"Unknown decoder '{options.decode}'.{nearest(options.decode, DECODERS)} "
                f"Use FILE.py:FUNCTION or one of: {', '.join(DECODERS)}."
            )
        rows, evidence = [DECODERS[options.decode]], f"--decode {options.decode}"
    elif task := options.task or labelled_task:
        rows = [row for row in _ROWS if task in row.tasks]
        evidence = f"--task {task}" if options.task else "the labels"
        if any(task in DECODERS[spec.decoder].tasks for spec in known):
            return []
        names = names if options.task or task == "detection" else names[:1]
    else:
        return []
    found = _best(rows, clues, names)
    if not found and (options.decode or options.task):
        shapes = some(f"{name} {shape_text(clues.batches[0].outputs[name].shape)}" for name in names)
        raise InputError(f"{evidence} fits none of the outputs ({shapes}). Decode them with --decode FILE.py:FUNCTION.")
    return [(replace(spec, evidence=evidence, is_certain=True), decoder) for spec, decoder in found]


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
