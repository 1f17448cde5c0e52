"""`modeltool compare`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from modeltool.checkpoint.assemble import TorchModel
from modeltool.checkpoint.example import example_arrays, usable_batch
from modeltool.commands.opening import Job, label_of, open_job, open_second, runner_for
from modeltool.commands.settings import parse_settings
from modeltool.core.errors import InputError
from modeltool.core.examples import Arrays, seeded_inputs
from modeltool.core.messages import progress
from modeltool.core.report import Report, with_warnings
from modeltool.exporter.export import export_model
from modeltool.measure.difference import Difference, differences, worst_error, worst_fidelity
from modeltool.runners.base import Runner
from modeltool.runners.onnx_runner import OnnxRunner

TOLERANCES = {"float32": 1e-4, "float16": 2e-2}
QUANTIZED_FIDELITY_DB = 12.0
DEFAULT_SAMPLES = 256
_SEEDED_BATCHES = (1, 3, 4)


@dataclass(frozen=True)
class Comparison:
    reference: str
    candidate: str
    passed: bool
    tolerance: float | None
    min_fidelity: float | None
    would_pass_with: str | None  # the flags, where this failed and some would do
    outputs: tuple[Difference, ...]


@dataclass(frozen=True, kw_only=True)
class CompareReport(Report):
    passed: bool
    inputs: str
    comparisons: tuple[Comparison, ...]


@with_warnings
def compare(
    model: Any,
    other: Any = None,
    *,
    data: Any = None,
    device: str = "cpu",
    tolerance: float | None = None,
    min_fidelity: float | None = None,
    **options: Any,
) -> CompareReport:
    """Compare outputs, on `data` or on seeded inputs. `model` runs on the CPU and `other` on `device`.

    With no `other`, a checkpoint is compared with its own ONNX export in ONNX Runtime, and an ONNX file with
    itself, without and with the runtime's optimisations.
    """
    settings = parse_settings(options, "data", "export")
    first = open_job(model, settings, data)
    second = first if other is None else open_second(other, settings, first.model, data)
    is_same_function = other is None and isinstance(first.model, TorchModel)
    if other is None and isinstance(first.model, TorchModel):
        second = Job(export_model(first.model, settings.export).model, first.data, None)
    candidate = runner_for(second.model, device)
    if other is None and not isinstance(first.model, TorchModel):
        reference: Runner = OnnxRunner(first.model, optimise=False)
        reference.backend += ", unoptimised"
    else:
        reference = runner_for(first.model, "cpu")
    if is_same_function:
        reference.precision = candidate.precision  # integer weights are the same floats on both sides
    pairs, described = _input_pairs(first, second, settings.data.seed)
    names = (f"{label_of(first.model)} ({reference.backend})", f"{label_of(second.model)} ({candidate.backend})")
    found = judge(names, (reference, candidate), pairs, tolerance, min_fidelity)
    return CompareReport(passed=found.passed, inputs=described, comparisons=(found,))


def judge(
    names: tuple[str, str],
    runners: tuple[Runner, Runner],
    pairs: Iterable[tuple[Arrays, Arrays]],
    tolerance: float | None = None,
    min_fidelity: float | None = None,
) -> Comparison:
    """Float models must agree in their largest error. Quantized ones cannot, and are judged by fidelity."""
    if tolerance is None and min_fidelity is None:
        precisions = {runner.precision for runner in runners}
        min_fidelity = QUANTIZED_FIDELITY_DB if "quantized" in precisions else None
        tolerance = None if min_fidelity else max(TOLERANCES[precision] for precision in precisions)
    found = differences((runners[0](ours), runners[1](theirs)) for ours, theirs in pairs)
    error, fidelity, needs = worst_error(found), worst_fidelity(found), []
    if tolerance is not None and not error <= tolerance:
        needs.append(f"--tolerance {error * 1.06:.1e}")  # rounded up
    if min_fidelity is not None and not fidelity >= min_fidelity:
        needs.append(f"--min-fidelity {fidelity - 0.051:.1f}")
    is_broken = any(one.fault for one in found)
    advice = " ".join(needs) if needs and not is_broken else None
    return Comparison(*names, not needs and not is_broken, tolerance, min_fidelity, advice, found)


def _input_pairs(first: Job, second: Job, seed: int) -> tuple[Iterator[tuple[Arrays, Arrays]], str]:
    kinds = {job.model.inputs.tensors[0].dtype == "uint8" for job in (first, second) if job.model.inputs.tensors}
    if first.data is not None and second.data is not None:
        count = first.data.options.limit or DEFAULT_SAMPLES
        data = first.data.at_most(count)
        batches = progress(data.batches(), "Comparing", data.batch_count)
        described = f"{data.size or f'up to {count}'} samples of {data.label}; {data.preprocessing()}"
        if len(kinds) == 1:
            return ((batch.inputs, batch.inputs) for batch in batches), described
        both = zip(batches, second.data.at_most(count).batches(), strict=True)
        return ((ours.inputs, theirs.inputs) for ours, theirs in both), described
    if len(kinds) > 1:
        raise InputError("One model takes uint8 pixels and the other floats. Pass --data, so each gets its own.")
    model = first.model if first.model.inputs.tensors else first.model.with_inputs(second.model.inputs)
    if isinstance(model, TorchModel):
        is_free = usable_batch(model, 2) is not None
        inputs = [example_arrays(model, size if is_free else None, seed + size) for size in _SEEDED_BATCHES]
    else:
        inputs = [seeded_inputs(model.inputs.tensors, size, seed + size) for size in _SEEDED_BATCHES]
    return ((one, one) for one in inputs), "seeded random values"
