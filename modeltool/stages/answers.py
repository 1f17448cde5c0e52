"""Holding an end-to-end file to a model and its own library, from the pictures to the answers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from PIL import Image

from modeltool.backends.deployed import runner_as_deployed
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import Arrays
from modeltool.core.messages import progress
from modeltool.core.model import Model, narrowed
from modeltool.core.output_spec import OutputSpec
from modeltool.core.spec import FREE, InputSpec, Preprocess, TensorSpec
from modeltool.load.data.dataset import Data
from modeltool.load.data.prepare import prepare
from modeltool.load.onnxfile.inner import INNER_PREFIX
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.processing.heads import Head, answers, heads_of, raw_key
from modeltool.processing.plan import for_answers
from modeltool.stages.source.job import runner_for
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.recognise import DECODERS
from modeltool.verify.difference import decibels, describe_worst, named_like
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.meaning import Meaning
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import Comparison, comparison_of, measure
from modeltool.verify.verdict import Verdict, at_least

_PICTURES, _MASK_SIDE = 64, 128
_INVENTED_SIZES = ((480, 640), (333, 200), (37, 91))
PIXELS_DB = 30.0  # rounding to bytes alone leaves 59 dB, and another filter or a shifted crop under 30
_NEAR_THE_THRESHOLD = 0.05  # such a box may be in one answer alone
_ABOUT_STEPS = "Its steps differ from its library's. State them with --resize, --crop and --interpolation."
_RAW = InputSpec((TensorSpec("image", (1, FREE, FREE, 3), "uint8"),))


def pictures_of(data: Data | None) -> Iterator[np.ndarray]:
    """RGB pictures at their own size: some of the data's, or else smooth seeded ones."""
    if data is not None:
        raw = replace(data.at_most(_PICTURES), spec=_RAW).in_batches_of(1)
        yield from (batch.inputs["image"][0] for batch in progress(raw.batches(), "Pictures", raw.size))
    for height, width in () if data else _INVENTED_SIZES:
        coarse = np.random.default_rng(height).integers(0, 256, (6, 6, 3), np.uint8)
        yield np.asarray(Image.fromarray(coarse).resize((width, height)))


def span_of_pixels(settings: Preprocess | None) -> float:
    """How far white lies from black in the model's input."""
    return settings.pixel_max / float(np.mean(settings.std or 1)) if settings else 1.0


def compare_answers(original: Model, inner: OnnxModel, data: Data | None, limits: Limits) -> Comparison:
    """The answers of the file around `inner` against those of the original, whose pictures its library prepares."""
    whole, specs, data = inner.whole, inner.manifest.outputs, data if data and data.is_preprocessed() else None
    assert whole is not None
    inputs = for_answers(original.inputs if original.inputs.preprocess else inner.inputs, specs[0])
    reference, runner = runner_for(original, "cpu"), runner_as_deployed(whole)
    preparing = OnnxRunner(whole, inner=[INNER_PREFIX + inner.inputs.tensors[0].name])
    outputs_of, wanted, found, errors = {value.name or "": value for value in inner.graph.outputs}, [], [], []
    for picture in pictures_of(data):
        arrays, framing = prepare({"image": picture}, replace(inputs, tensors=inner.inputs.tensors), None)
        batch = {name: array[None] for name, array in arrays.items()}
        seen = Seen(batch, dict(named_like(outputs_of, reference(batch))))  # type: ignore[arg-type]
        heads = heads_of(specs, seen, inputs.preprocess)
        wanted.append(_comparable(answers(heads, seen.outputs, framing), heads))
        found.append(_comparable(runner({"image": picture}), heads))
        (ours,), (theirs,) = preparing({"image": picture}).values(), batch.values()
        errors.append(np.square(ours - theirs).mean() if ours.shape == theirs.shape else np.inf)
    meaning = _meaning(wanted[0], heads, data is not None)
    batches = [Seen({"image": np.zeros((1, 1))}, outputs) for outputs in wanted]
    title, limits = (
        f"{original.label}, from {len(wanted)} pictures",
        Limits(min_agreement=limits.min_agreement, min_part_fidelity=0),
    )
    measured = measure(Reference(batches, meaning), found)
    result = comparison_of(title, f"{whole.label}, end to end", runner.backend, measured, limits)
    span = span_of_pixels(inputs.preprocess)
    (pixels,) = at_least("pixels", decibels(span**2, float(np.mean(errors))), PIXELS_DB)
    verdicts = (
        replace(pixels, note="the floor on the PSNR of the file's own preprocessing"),
        *(replace(verdict, note=f"from the pictures; {verdict.note or 'the answers'}") for verdict in result.verdicts),
    )
    return replace(result, passed=result.passed and pixels.passed, verdicts=verdicts)


def check_answers(
    original: Model, inner: Model, data: Data | None, limits: Limits
) -> tuple[list[Verdict], list[Verdict]]:
    """The verdicts on an end-to-end file's steps, and the floors on its answers, which hold its rounding too."""
    found = compare_answers(original, narrowed(inner, OnnxModel), data, limits)
    if any(output.fault for output in found.outputs):
        return [Verdict("outputs", False, None, None, describe_worst(found.outputs), _ABOUT_STEPS)], []
    pixels, *floors = (replace(verdict, advice=_ABOUT_STEPS) for verdict in found.verdicts)
    return [pixels], floors


def _comparable(found: Arrays, heads: Sequence[Head]) -> Arrays:
    """The answers as outputs of kinds that the verdict knows."""
    outputs: Arrays = {}
    for head in heads:
        mask, boxes, scores, labels = (head.key(part) for part in ("mask", "boxes", "scores", "labels"))
        if not head.steps:
            outputs |= {raw_key(name): found[raw_key(name)] for name in head.spec.outputs}
        elif mask in found:
            rows, columns = (np.linspace(0, side - 1, _MASK_SIDE).astype(int) for side in found[mask].shape)
            outputs[mask] = found[mask][None, rows][..., columns].astype(np.int64)
        elif boxes in found:
            outputs |= {name: found[name].astype(np.float32) for name in (boxes, scores)}
            outputs[labels] = found[labels].astype(np.int64)
        else:
            outputs[scores] = np.zeros((1, max(2, head.spec.classes or 0)), np.float32)
            outputs[scores][0, found[labels]] = found[scores]
    return outputs


def _meaning(outputs: Arrays, heads: Sequence[Head], has_real_inputs: bool) -> Meaning:
    readings = []
    varying: set[str] = set()
    for head in heads:
        spec, (mask, boxes, scores, labels) = head.spec, map(head.key, ("mask", "boxes", "scores", "labels"))
        if not head.steps:
            spec = replace(spec, outputs=tuple(map(raw_key, spec.outputs)))
        elif mask in outputs:
            spec = OutputSpec("masks", "masks", (mask,), "the answer")
        elif boxes in outputs:
            spec = OutputSpec("detections", "boxes", (boxes, scores, labels), "the answer", scores="probabilities")
            spec = replace(spec, boxes="corners", threshold=(head.spec.threshold or 0) + _NEAR_THE_THRESHOLD)
            varying.update(spec.outputs)
        else:
            spec = OutputSpec("class scores", "classes", (scores,), "the answer", scores="probabilities")
        if spec.decoder == "list":
            varying.update(spec.outputs)
        readings.append((spec, DECODERS.get(spec.decoder, DECODERS["numbers"])))
    return Meaning(tuple(readings), frozenset(varying), has_real_inputs, True)
