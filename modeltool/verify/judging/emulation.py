"""Holding a file for an NPU to the vendor's own tools, as far as they are installed."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from modeltool.backends.base import Footprint, Runner
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.table import emulator_of, open_runner, why_absent
from modeltool.core.errors import DeviceError, InputError
from modeltool.core.examples import Arrays
from modeltool.core.model import Model
from modeltool.verify.decisions.base import Seen
from modeltool.verify.difference import worst_fidelity
from modeltool.verify.judging.decide import decide
from modeltool.verify.judging.device import Emulation, OnDevice
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Measurements
from modeltool.verify.judging.reference import Reference
from modeltool.verify.parity import measure
from modeltool.verify.verdict import Verdict, at_least

# Two runtimes round the same integers differently. On one sample that moves the fidelity by several dB either way.
_MOST_LOSS_DB, _LUCK_DB = 3, 6
_AMPLE_DB = 35  # kernels of 16 bits differ by more than that loss, at a fidelity where it changes nothing
_ADVICE = "The device's kernels compute something else. Try --activation-bits 16, and report the model's operators."

_Piece = tuple[Arrays, Seen, Arrays]  # the file's inputs, what the original gave, and what the file gave in the verdict


@dataclass(frozen=True)
class Run:
    """The batches of the verdict: as the file took them, what it gave, and what the original gave."""

    inputs: Sequence[Arrays]
    outputs: Sequence[Arrays]
    reference: Reference


def on_device(found: Measurements, model: Model, run: Run, limits: Limits, npu: str) -> Measurements:
    """The measurements with the tools' figures and checks."""
    backend = model.target.emulator if model.target else None
    if backend is None or found.is_broken:
        return found
    emulator, emulation, footprint = emulator_of(backend), None, Footprint()
    checks: list[Verdict] = []
    not_run = [reason] if (reason := why_absent(backend)) else []
    try:
        if not not_run:
            runner = open_runner(model, backend)
            emulation, checks = _emulated(runner, model, run, limits, emulator.seconds)
        footprint = emulator.footprint(model, npu)
    except DeviceError as error:
        not_run.append(str(error))
    except InputError as error:
        checks.append(Verdict(backend, False, None, None, str(error), "Report the model's operators."))
    device = OnDevice(
        emulation=emulation,
        footprint=footprint,
        activations=emulator.activations(model),
        not_run=tuple(dict.fromkeys(not_run)),
    )
    return replace(found, device=device, checks=(*found.checks, *checks))


def _emulated(
    runner: Runner, model: Model, run: Run, limits: Limits, seconds: float
) -> tuple[Emulation, list[Verdict]]:
    """On all the samples, the emulator's outputs are held to the limits. On fewer, to the verdict's own outputs."""
    pieces, deadline, emulated = list(_pieces(model, run)), time.monotonic() + seconds, []
    for inputs, _, _ in pieces:
        emulated.append(runner(inputs))
        if time.monotonic() > deadline:
            break
    done = pieces[: len(emulated)]
    reference = Reference([seen for _, seen, _ in done], run.reference.meaning)
    theirs, ours = measure(reference, emulated), measure(reference, [usual for _, _, usual in done])
    emulation = Emulation(
        backend=runner.backend, samples=reference.samples, fidelity_db=_worst(theirs), usual_fidelity_db=_worst(ours)
    )
    least = min(_AMPLE_DB, emulation.usual_fidelity_db - _MOST_LOSS_DB - _LUCK_DB / reference.samples)
    (gap,) = at_least(f"fidelity in {runner.backend}", emulation.fidelity_db, least)
    checks = [replace(gap, advice=_ADVICE)]
    if len(done) == len(pieces):
        unlabelled = limits.without_labels()
        # What fails in both runtimes is the verdict's own business, where labels may speak for it.
        known = {verdict.name for verdict in decide(ours, unlabelled).verdicts if not verdict.passed}
        for verdict in decide(theirs, unlabelled).verdicts:
            if not verdict.passed and verdict.name not in known:
                checks.append(replace(verdict, name=f"{verdict.name} in {runner.backend}", advice=_ADVICE))
    return emulation, checks


def _worst(found: Measurements) -> float:
    whole, part = worst_fidelity(found.differences), found.figures.part_fidelity_db
    return whole if part is None else min(whole, part)


def _pieces(model: Model, run: Run) -> Iterator[_Piece]:
    """The verdict's batches, cut to the file's own size where every array has its samples first."""
    size = fixed_batch(model.input_specs) or 1
    for inputs, seen, usual in zip(run.inputs, run.reference.batches, run.outputs, strict=True):
        parts = inputs, seen.inputs, seen.outputs, usual
        counts = {array.shape[:1] for arrays in parts for array in arrays.values()}
        if len(counts) > 1:
            yield inputs, seen, usual
            continue
        for start in range(0, counts.pop()[0], size):
            own, given, wanted, found = ({n: a[start : start + size] for n, a in arrays.items()} for arrays in parts)
            yield own, replace(seen, inputs=given, outputs=wanted), found
