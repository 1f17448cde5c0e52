"""What a run measures beside the verdict: the models on every backend, their latency, and BN drift."""

import functools
from dataclasses import dataclass, replace

import numpy as np

from modeltool.backends.table import USUAL, open_runner, runs, runs_checkpoints, why_absent
from modeltool.batchnorm.observe import tracking_layers
from modeltool.batchnorm.recalibrate import Drift
from modeltool.core.errors import InputError
from modeltool.core.model import Model
from modeltool.driver.cache import StageCache
from modeltool.driver.judge import Judgement
from modeltool.driver.recipe import Recipe
from modeltool.formats.table import (
    for_backend,
)
from modeltool.load.checkpoint.assemble import TorchModel
from modeltool.options.settings import Settings
from modeltool.stages.compare import with_layers
from modeltool.stages.recalibrate import recalibrated
from modeltool.stages.reference_outputs import ReferenceOutputs
from modeltool.stages.source.job import Job, runner_for
from modeltool.verify.judging.limits import Limits
from modeltool.verify.parity import Absent, CompareReport, Comparison, compare_report
from modeltool.verify.timing import interleaved

_LATENCY_SECONDS, _DRIFT_SAMPLES = 0.1, 64


@dataclass(frozen=True)
class Backends:
    present: list[str]
    absent: list[Absent]

    def report(self, found: list[Comparison], expected: ReferenceOutputs) -> CompareReport:
        return compare_report(found, expected.described, self.absent)


def backends_of(recipe: Recipe) -> Backends:
    named = dict.fromkeys([*(["onnxruntime:cpu"] if recipe.gates.backends else USUAL), *recipe.required_backends])
    absent = {backend: reason for backend in named if (reason := why_absent(backend))}
    present = [backend for backend in named if backend not in absent and backend != "torch:cpu"]
    return Backends(present, [Absent(*pair) for pair in absent.items()])


def float_parity(
    recipe: Recipe, backends: Backends, expected: ReferenceOutputs, source: Model, floating: Model
) -> CompareReport:
    """The float file, and the checkpoint on other devices, against the model that was exported."""
    tolerance, found = recipe.gates.max_parity_error or expected.tolerance, []
    for backend in backends.present:
        if runs(backend, model := source if runs_checkpoints(backend) else for_backend(floating, backend)):
            found.append(expected.compare(open_runner(model, backend), model.label, Limits(), tolerance, side=0))
    return backends.report(found, expected)


def quantized_parity(
    recipe: Recipe,
    backends: Backends,
    judgement: Judgement,
    intended: ReferenceOutputs,
    floating: Model,
    final: Model,
) -> CompareReport:
    """The verdict's comparison with the error by layer, and the same file on every backend that a gate names."""
    expected, shipped = judgement.expected, judgement.comparison
    assert expected and shipped
    found = [with_layers(shipped, floating, final, expected.inputs[0])]
    limits = judgement.limits.without_labels()
    for backend in recipe.required_backends:
        if backend in backends.present and runs(backend, final) and backend != f"{final.runtime}:cpu":
            found.append(intended.compare(open_runner(final, backend), final.label, limits))
    return backends.report(found, expected)


def latency(model: Model, expected: ReferenceOutputs, floating: Model) -> float:
    """Milliseconds for one sample, or for the smallest batch that the float graph takes."""
    call = functools.partial(runner_for(model, "cpu"), expected.smallest_batch(floating)[0])
    return float(np.median(interleaved([call], _LATENCY_SECONDS, least_rounds=2)))


def observed_drift(job: Job, cache: StageCache, device: str) -> tuple[Drift, ...]:
    """How far the stored BN statistics lie from those of the data. The model stays as it is."""
    model, data = job.model, job.calib or job.data
    if data is None or not isinstance(model, TorchModel) or not tracking_layers(model.module):
        return ()

    def compute(_: object) -> list[tuple[Drift, ...]]:
        try:
            return [recalibrated(model, data.at_most(_DRIFT_SAMPLES), Settings(), device)[1].layers]
        except InputError:  # such as a folded model; this is only an illustration
            return [()]

    depends = model.digest(), cache.calib_digest or cache.data_digest, replace(data.options, workers=None)
    return cache.entry("drift", depends, [tuple[Drift, ...]], compute)[0][0]
