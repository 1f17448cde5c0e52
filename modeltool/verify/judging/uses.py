"""Running two models as an application may, beyond the verdict's own batches: at other batch sizes, and as a stream."""

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.base import Runner
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays
from modeltool.verify.decisions.base import Seen
from modeltool.verify.difference import describe_worst, differences, named_like, worst_error
from modeltool.verify.judging.floors import floors_of
from modeltool.verify.judging.meaning import singly
from modeltool.verify.judging.reference import Figures, Reference
from modeltool.verify.verdict import Verdict

_SAMPLES, _STEPS = 48, 256
_SIZES, _SMALL_BATCH_BYTES = (1, 2, 3), 2**20  # small batches are also tried at twice their size
_SAME, _MOST_NOISE = 1e-3, 0.3  # of the largest output
_WORSE_DB, _WORSE_POINTS = 6, 20  # than in the verdict's own batches; a few samples may fall under a floor by luck
_NUDGE = 1e-3
_ON_BATCHES = "Export with --static-batch, or try --static."
_ON_STREAMS = "Calibrate on states from a running stream, or try --weights-only."
_STATE_NAMES = re.compile(r"state|cache|hidden|mem|past|prev|^[hc][\d_]*(in)?$", re.IGNORECASE)
_DIRECTIONS = re.compile(r"^(in|out|new|next|past|present|prev)(put)?_?|_?(in|out|new|next|n|0)$", re.IGNORECASE)


@dataclass(frozen=True)
class Trial:
    """Two models, and what they gave on the verdict's batches."""

    runners: tuple[Runner, Runner]  # of the reference, and of the other model
    inputs: Sequence[tuple[Arrays, Arrays]]  # each batch as either takes it
    reference: Reference
    outputs: Sequence[Arrays]  # of the other model
    figures: Figures

    def samples(self, side: int, most: int) -> list[Arrays]:
        return list(itertools.islice((sample for pair in self.inputs for sample in singly(pair[side])), most))


def failed_uses(trial: Trial, tolerance: float | None) -> Iterator[Verdict]:
    """A failed verdict for each use under which the other model is wrong."""
    for size in _suspicious_sizes(trial):
        if fault := _at_batch_size(trial, size, tolerance):
            yield Verdict("batch_size", False, None, None, f"the floor; in batches of {size}, {fault}", _ON_BATCHES)
            break
    if fault := _as_stream(trial):
        note = f"the floor; with its state fed back for {_STEPS} steps, {fault}"
        yield Verdict("streaming", False, None, None, note, _ON_STREAMS)


def _joined(samples: Sequence[Arrays]) -> Arrays:
    """One batch. An input that a batch shares, and so has no row for each sample, is taken from the first."""
    return {n: np.concatenate([s[n] for s in samples]) if a.shape[:1] == (1,) else a for n, a in samples[0].items()}


def _alike(samples: Sequence[Arrays]) -> list[int]:
    """The positions of the samples that have the first one's shapes."""
    shapes = [[array.shape for array in sample.values()] for sample in samples]
    return [at for at, shape in enumerate(shapes) if shape == shapes[0]]


def _suspicious_sizes(trial: Trial) -> Iterator[int]:
    """The batch sizes at which the other model gives something else than it gave. Usually there are none."""
    first, found = trial.reference.batches[0], trial.outputs[0]
    if trial.reference.varying or any(np.shape(array)[:1] != (first.count,) for array in found.values()):
        return
    # Run-time ranges move the outputs by about the model's own error. Coordinates could hide a wreck within that.
    is_one_scale = all(spec.kind not in ("detections", "plain numbers") for spec in trial.reference.meaning.specs)
    allowed = _SAME
    if is_one_scale:
        allowed = max(_SAME, min(_MOST_NOISE, 1.5 * worst_error(differences([(first.outputs, found)]))))
    samples, sizes = singly(trial.inputs[0][1]), [size for size in _SIZES if size != first.count]
    if sum(array.nbytes for array in first.inputs.values()) < _SMALL_BATCH_BYTES:
        sizes.append(2 * first.count + 1)
    for size in sizes:
        rows = np.arange(size) % first.count
        try:
            again = trial.runners[1](_joined([samples[row] for row in rows]))
        except InputError:
            again = {}
        if worst_error(differences([({name: array[rows] for name, array in found.items()}, again)])) > allowed:
            yield size


def _at_batch_size(trial: Trial, size: int, tolerance: float | None) -> str | None:
    """Run-time ranges and random draws differ with the batch too, so the reference at that size decides."""
    sides = [trial.samples(side, max(_SAMPLES, size)) for side in (0, 1)]
    rows = np.resize(alike := _alike(sides[0]), (max(1, len(alike) // size), size))
    ours, theirs = ([_joined([samples[at] for at in row]) for row in rows] for samples in sides)
    try:
        expected = Reference([Seen(batch, trial.runners[0](batch)) for batch in ours], trial.reference.meaning)
    except InputError:  # the reference does not take this size either
        return None
    return _fault(expected, lambda: [trial.runners[1](batch) for batch in theirs], trial.figures, tolerance)


def _fault(
    expected: Reference, run: Callable[[], list[Arrays]], usual: Figures, tolerance: float | None = None
) -> str | None:
    try:
        found, figures = expected.measure(run())
    except InputError as error:
        return str(error).rstrip(".")
    if worst_error(found) == np.inf or (tolerance is not None and worst_error(found) > tolerance):
        return describe_worst(found)
    is_worse = (figures.part_fidelity_db or 0) < (usual.part_fidelity_db or 0) - _WORSE_DB
    is_worse |= figures.agreement is not None and figures.agreement < (usual.agreement or 0) - _WORSE_POINTS
    failed = (verdict for verdict in floors_of(figures) if is_worse and not verdict.passed)
    return next((f"{v.name} is {v.value:.1f}, under {v.limit:g} ({v.note})" for v in failed), None)


def _states(seen: Seen) -> dict[str, str]:
    """Each input that is a state, with the output that is its next value: one of its shape, by name or in order."""
    found: dict[str, str] = {}
    for at, (name, array) in enumerate(seen.inputs.items() if len(seen.inputs) > 1 else ()):
        alike = [key for key, out in seen.outputs.items() if (out.shape, out.dtype) == (array.shape, array.dtype)]
        stem, rivals = _DIRECTIONS.sub("", name), [key for key, a in seen.inputs.items() if a.shape == array.shape]
        named = [key for key in alike if _DIRECTIONS.sub("", key) == stem != ""]
        # The signal comes before the states, so the two lists are lined up at their ends.
        in_order = alike[::-1][len(rivals) - 1 - rivals.index(name) :]
        is_state = _STATE_NAMES.search(name) or (at and len(seen.outputs) > 1 and (named or array.ndim < 4))
        if is_state and array.dtype.kind == "f" and (named or in_order):
            found[name] = (named or in_order)[0]
    return found if len(found) < len(seen.inputs) else {}


def _as_stream(trial: Trial) -> str | None:
    """Take the samples for consecutive frames, and let each model carry its own state. The later steps are judged."""
    first = trial.reference.batches[0]
    if not (states := _states(first)) or not trial.reference.meaning.has_real_inputs:
        return None

    def streamed(side: int, nudge: float = 0) -> list[Seen]:
        samples, steps = trial.samples(side, _STEPS), list[Seen]()
        names = dict(zip(first.inputs, samples[0], strict=True)) if samples[0].keys() != first.inputs.keys() else {}
        carried = {name: samples[0][names.get(name, name)] for name in states}
        for at in np.resize(_alike(samples), _STEPS):
            fed = {names.get(name, name): state + nudge * (not steps) * (1 + state) for name, state in carried.items()}
            outputs = dict(named_like(first.outputs, trial.runners[side](samples[at] | fed)))
            carried = {name: outputs[output] for name, output in states.items()}
            steps.append(Seen({name: array for name, array in samples[at].items() if name not in fed}, outputs))
        return steps[_STEPS // 2 :]

    # Only what comes out beside the state counts, if anything does.
    meaning = trial.reference.meaning
    readings = tuple(reading for reading in meaning.readings if set(reading[0].outputs) - set(states.values()))
    expected = Reference(streamed(0), replace(meaning, readings=readings or meaning.readings))
    fault = _fault(expected, lambda: [seen.outputs for seen in streamed(1)], trial.figures)
    # A reference that does not even follow itself from a slightly different start is no measure.
    is_chaotic = fault and _fault(expected, lambda: [seen.outputs for seen in streamed(0, _NUDGE)], trial.figures)
    return None if is_chaotic else fault
