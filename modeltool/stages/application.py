"""The last check of a published file: does an application that follows its description get what was judged?

The verdict has held the file to the original, on inputs that the original's library prepared. Two links remain. From
the user's raw samples, the description must lead to those inputs. And from the bare file, it must lead to the outputs
and answers that were judged. Neither link holds any rounding noise, so both are tested closely, on a few samples.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

from modeltool.backends.graph_runner import fixed_batch, graph_feeds
from modeltool.core.errors import InputError, brief
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.model import Model
from modeltool.core.spec import FREE, InputSpec, shape_text
from modeltool.load.data import audio, processors
from modeltool.load.data.dataset import UNREADABLE, Data
from modeltool.load.data.images import Framing
from modeltool.load.data.prepare import prepare
from modeltool.load.data.settings import is_channels_last
from modeltool.load.data.source import Source
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.load.tflite import LiteRtModel
from modeltool.processing.description import Document, describe_before
from modeltool.processing.following import description_in, prepared_picture, run_litert, steps_in
from modeltool.processing.heads import heads_of
from modeltool.processing.plan import answer, for_answers
from modeltool.stages.answers import PIXELS_DB, pictures_of, span_of_pixels
from modeltool.stages.source.job import as_taken_by, runner_for
from modeltool.verify.decisions.base import Seen
from modeltool.verify.difference import decibels
from modeltool.verify.verdict import Verdict

_SAMPLES = 3
_SAME = 1e-3  # of the largest value
_ADVICE = "State the steps with --resize, --crop and --interpolation, or the processor with --tokenizer."


def check_application(original: Model, published: Model, data: Data | None) -> list[Verdict]:
    """A failed verdict for the first fault that an application would meet, or else none."""
    if not isinstance(published, OnnxModel | LiteRtModel):
        return []
    data = data and data.at_most(_SAMPLES).in_batches_of(1)
    faults: list[Iterator[str]] = []
    if description := description_in(published):
        faults += [
            _faults_of_pictures(original, published, description, data),
            _faults_of_samples(original.inputs, published, description["before"], data),
            _faults_of_outputs(published, description, data),
        ]
    elif _own_folder(published):  # its readers find the steps in the files beside the graph
        faults.append(_faults_of_samples(published.inputs, published, describe_before(published.inputs), data))
    elif published.inputs.preprocess and published.inputs.preprocess.processor and published.path:
        faults.append(_faults_of_processor(original, published.path.parents[1], data))
    fault = next(itertools.chain(*faults), None)
    return [] if fault is None else [Verdict("application", False, None, None, fault, _ADVICE)]


def _own_folder(published: Model) -> Path | None:
    """The folder that holds both the graph and its tokenizer or feature extractor, if it was published as one."""
    folder = published.inputs.tokenizer_folder
    return Path(folder) if folder and published.path and published.path.is_relative_to(folder) else None


def _faults_of_pictures(original: Model, published: Model, description: Document, data: Data | None) -> Iterator[str]:
    if (steps := steps_in(description["before"])) is None:
        return
    (port,), (tensor,) = description["inputs"], published.inputs.tensors
    inputs = replace(published.inputs, preprocess=original.inputs.preprocess or published.inputs.preprocess)
    inputs = for_answers(inputs, next(iter(published.manifest.outputs), None))
    for picture in pictures_of(data if data and data.is_preprocessed() else None):
        (wanted,) = prepare({"image": picture}, inputs, None)[0].values()
        found, _ = prepared_picture(steps, picture)
        if isinstance(published, LiteRtModel):
            found = published.ports[0][0].in_model_units(found[None])[0]
        is_bytes = port["dtype"] == "uint8"  # no step lays those out
        wanted = wanted.transpose(2, 0, 1) if is_channels_last(tensor) else wanted
        found = found.transpose(2, 0, 1) if port["layout"] == "NHWC" or is_bytes else found
        if found.shape != wanted.shape:
            yield f"the described steps give {shape_text(found.shape)}, and the model takes {shape_text(wanted.shape)}"
            continue
        span = 255 if is_bytes else span_of_pixels(inputs.preprocess)
        fidelity = decibels(span**2, float(np.square(found.astype(np.float32) - wanted).mean()))
        if fidelity < PIXELS_DB:
            yield f"the described steps give other pixels than the model's library, at a PSNR of {fidelity:.0f} dB"


def _faults_of_processor(original: Model, folder: Path, data: Data | None) -> Iterator[str]:
    """Of a Hub folder for pictures, whose readers build the image processor from the folder's own files."""
    for picture in pictures_of(data if data and data.is_preprocessed() else None):
        (wanted,) = prepare({"image": picture}, original.inputs, None)[0].values()
        try:
            found = processors.saved_image_processor(folder)(images=Image.fromarray(picture))["pixel_values"][0]
        except InputError as error:
            yield str(error)
            return
        if not _is_same(wanted, np.asarray(found)):
            yield "the folder's image processor gives other pixels than the model's own"


def _faults_of_samples(
    local: InputSpec, published: Model, before: Sequence[Document] | None, data: Data | None
) -> Iterator[str]:
    """Of texts and sounds. Where the description names no processor, it means the one in the `local` folder."""
    entries = {entry["step"]: entry for entry in before or ()}
    if data is None or data.function or not isinstance(source := data.source, Source) or source.raw is None:
        return
    for number in data.indices.tolist():
        try:
            raw, wanted = source.raw(number), source.inputs(number)
        except UNREADABLE:  # reading the data has reported or skipped it
            continue
        if "tokenize" in entries:
            found = _tokens(raw, entries["tokenize"], local, published, data.options.max_tokens)
        elif entries.keys() & {"read_sound", "extract_features"}:
            found = _features(raw, entries, local, published)
        else:
            return
        for name in wanted:
            if name in found and not _is_same(wanted[name], found[name]):
                yield f"{source.name(number)} of '{data.label}' becomes another '{name}' than in the model's library"


def _tokens(texts: Sequence[str], step: Document, local: InputSpec, published: Model, most: int | None) -> Arrays:
    texts = [step["prefix"] + text for text in texts]
    texts = [text.lower() for text in texts] if step["lower_case"] else texts
    fixed = next(tensor.shape[-1] for tensor in published.inputs.tensors if tensor.name == "input_ids")
    folder = _own_folder(published)
    spec = local.with_tokenizer(step["tokenizer"]) if step["tokenizer"] and not folder else local
    tokenizer = processors.tokenizer(spec)
    longest = fixed if fixed != FREE else most or min(tokenizer.model_max_length, step["max_tokens"] or 2**31)
    if folder is None:
        found = tokenizer(*texts, truncation=True, max_length=longest, padding=fixed != FREE and "max_length")
        return {name: np.array(values) for name, values in found.items()}
    from tokenizers import Tokenizer

    # Transformers.js reads this file alone, so a special token that only the Python class adds would be lost.
    plain = Tokenizer.from_file(str(folder / "tokenizer.json"))
    plain.no_padding()
    plain.enable_truncation(longest)
    return {"input_ids": np.array(plain.encode(*texts).ids)}


def _features(file: bytes, entries: dict[str, Document], local: InputSpec, published: Model) -> Arrays:
    extractor = None
    if step := entries.get("extract_features"):
        is_named = step["extractor"] and not _own_folder(published)
        extractor = processors.feature_extractor(local.with_tokenizer(step["extractor"]) if is_named else local)
    rate = extractor.sampling_rate if extractor else entries["read_sound"]["sample_rate"]
    return audio.features(audio.waveform(file, rate), published.inputs, extractor)


def _faults_of_outputs(published: OnnxModel | LiteRtModel, description: Document, data: Data | None) -> Iterator[str]:
    """Give the bare file one sample in the described layout, and read its outputs as described."""
    specs = published.input_specs
    if fixed_batch(specs) not in (None, 1) or any(spec.batch_axis != 0 for spec in specs):
        return
    if data is None and not (published.manifest.outputs or isinstance(published, LiteRtModel)):
        return
    batch = as_taken_by(data, published).first().inputs if data else seeded_inputs(published.inputs.tensors, 1, 0)
    seen = Seen(batch, runner_for(published, "cpu")(batch))
    outputs = seen.outputs
    if isinstance(published, LiteRtModel):
        # modeltool's own runner turns these axes. An application does so only where the description says NHWC.
        said = {port["name"] for port in (*description["inputs"], *description["outputs"]) if port["layout"] == "NHWC"}
        turned = said & {port.stored.name for side in published.ports for port in side if port.is_turned}
        feeds = graph_feeds(specs, batch, published.label)
        feeds = {name: np.moveaxis(array, 1, -1).copy() if name in turned else array for name, array in feeds.items()}
        try:
            in_units = {port.stored.name: port.in_file_units(feeds[port.stored.name]) for port in published.ports[0]}
            outputs = run_litert(published, in_units, description)
        except (ValueError, RuntimeError) as error:
            yield f"the file does not run on inputs in the described layout: {brief(error)}"
            return
        for name, judged in seen.outputs.items():
            if not _is_same(judged, np.moveaxis(outputs[name], -1, 1) if name in turned else outputs[name]):
                yield f"in the described layouts, the file gives another '{name}' than was judged"
    size = seen.image_size
    framing = Framing(size, size) if size else None
    settings = for_answers(published.inputs, next(iter(published.manifest.outputs), None)).preprocess
    heads = {head.name: head for head in heads_of(published.manifest.outputs, seen, settings)}
    for entry in description["heads"]:
        if (steps := steps_in(entry["after"])) and (head := heads.get(entry["outputs"][0])):
            wanted, found = answer(head.steps, seen.outputs, framing), answer(steps, outputs, framing)
            if not all(part in found and _is_same(wanted[part], found[part]) for part in wanted):
                yield f"the described steps read another answer from '{head.name}' than was judged"


def _is_same(wanted: np.ndarray, found: np.ndarray) -> bool:
    if np.shape(wanted) != np.shape(found):
        return False
    if wanted.dtype.kind != "f":
        return bool(np.array_equal(wanted, found))
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return bool(np.allclose(found, wanted, rtol=0, atol=_SAME * largest, equal_nan=True))
