"""Reading the float model on a few calibration samples: what its outputs mean, and whether the samples will do."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.core.examples import seeded_inputs
from modeltool.core.messages import warn
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import ScoreOptions
from modeltool.processing.names import class_names
from modeltool.quantization.samples import finite_inputs
from modeltool.verify.decisions.base import Seen
from modeltool.verify.decisions.facts import facts_of
from modeltool.verify.judging.agreement import WANTED
from modeltool.verify.judging.meaning import Meaning, meaning_of, observe
from modeltool.verify.judging.reference import Reference
from modeltool.verify.labelled_tasks import labelled_tasks

_SAMPLES, _FEWEST, _FEWEST_TO_TELL = 24, 4, 10
_MOST_BYTES = 2**26  # of inputs


def inspect_calibration(model: OnnxModel, calib: Data | None, options: ScoreOptions, scored: Data | None) -> Meaning:
    """Recognise the outputs, and warn about degenerate samples. The labels of either set may show their task."""
    runner, facts = OnnxRunner(model), facts_of(model)
    if calib is None:
        batches = observe(runner, [seeded_inputs(model.inputs.tensors, None, 0)], facts)
        return meaning_of(batches, facts, options, has_real_inputs=False)
    count = int(np.clip(_MOST_BYTES // calib.sample_bytes(), _FEWEST, _SAMPLES))
    batches = observe(runner, finite_inputs(calib.at_most(count).in_batches_of(8)), facts)
    meaning = meaning_of(batches, facts, options, labelled=labelled_tasks(runner, (calib, scored), options))
    class_names(model.manifest, meaning.specs)  # a list that does not fit is better refused before the work
    if fault := _fault_of_inputs(batches, calib) or _fault_of_decisions(Reference(batches, meaning)):
        warn(f"The calibration data '{calib.label}' {fault}")
    return meaning


def with_output_spec(model: OnnxModel, meaning: Meaning) -> OnnxModel:
    return replace(model, manifest=replace(model.manifest, outputs=meaning.specs))


def _fault_of_inputs(batches: Sequence[Seen], calib: Data) -> str | None:
    samples = [row for seen in batches for row in np.atleast_1d(next(iter(seen.inputs.values())))]
    advice = "The ranges will not fit real inputs. Calibrate on samples like those that the model will see."
    if samples[0].size > 64 and samples[0].ndim > 1 and all(_is_blank(sample) for sample in samples):
        return f"holds only blank samples, such as black images. {advice}"
    if len(samples) > 1 and all(np.array_equal(sample, samples[0]) for sample in samples):
        return f"holds the same sample again and again. {advice}"
    is_image = samples[0].ndim == 3 and min(samples[0].shape) <= 4 and samples[0].dtype.kind == "f"
    settings = calib.spec.preprocess
    is_stated = settings and (settings.function or settings.pixel_max > 1)
    if is_image and not is_stated and all(sample.min() >= 0 and 32 < sample.max() <= 255 for sample in samples):
        return "looks like unscaled pixels, from 0 to 255. Scale them, unless the model takes them so."
    return None


def _is_blank(sample: np.ndarray) -> bool:
    """Whether each channel holds one value."""
    return any(not np.ptp(np.moveaxis(sample, axis, 0).reshape(sample.shape[axis], -1), 1).any() for axis in (0, -1))


def _fault_of_decisions(reference: Reference) -> str | None:
    if not reference.readings or not (spec := reference.readings[0][0]).is_certain:
        return None
    tallies = reference.tallies(0, reference.decided[0])
    classes = {int(label) for tally in tallies for label in tally.classes[tally.counts[:, WANTED] > 0]}
    rule = reference.readings[0][1].rule
    if rule is None or len(classes) > rule.chooses or reference.samples < _FEWEST_TO_TELL:
        return None
    found = "gives the same class everywhere" if classes else "finds nothing"
    return (
        f"is of little use: in {reference.samples} of its samples the model {found} ({spec.kind}). The ranges may cut "
        "off what it is meant to find. Check the preprocessing, and calibrate on samples that hold such things."
    )
