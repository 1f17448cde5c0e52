"""Choosing between forms of a model by timing them on this machine.

The forms are quick drafts, rounded to the nearest on a few samples: their kernels are those of the final model.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace

import torch

from modeltool.backends.deployed import runner_to_time
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.cpu import this_cpu
from modeltool.core.messages import progress
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import copy_of, graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.calibrated import Calibrated, calibrate
from modeltool.quantization.plan import Precision, Tuning
from modeltool.quantization.policy import Choices, tuned
from modeltool.quantization.rewrites.prepare import REWRITES
from modeltool.verify.timing import interleaved, speed_up

_SAMPLES = 6
_SECONDS, _ROUNDS = 1.0, 9
_LEAST_GAIN = 1.02  # less is within the noise of a timing


def tune(
    source: OnnxModel,
    simple: OnnxModel,
    choices: Choices,
    data: Data,
    options: QuantizeOptions,
    stored_integers: Mapping[str, torch.Tensor],
) -> Tuning:
    """Try without each rewrite, then with either end of the model in float, and last with all of it in float."""
    quick = QuantizeOptions(effort="fast", target=options.target, dynamic=options.dynamic, attention=options.attention)
    at_8_bits = {name: replace(precision, bits=8) for name, precision in choices.plan.layers.items() if precision.bits}
    choices, few = replace(choices, plan=choices.plan.changed(at_8_bits)), data.at_most(_SAMPLES)
    sample = few.in_batches_of(fixed_batch(graph_inputs(source.ir_model)) or 1).first().inputs

    def call_of(model: OnnxModel) -> Callable[[], object]:
        return functools.partial(runner_to_time(model, options.deployment), sample)

    def drafted(tuning: Tuning) -> Calibrated:
        copy = replace(simple, ir_model=copy_of(simple.ir_model))
        return calibrate(copy, tuned(choices, tuning), few, quick, stored_integers, torch.device("cpu"))

    best = Tuning(str(this_cpu()))
    draft = drafted(best)
    call, tunable = call_of(draft.build(draft.plan)), {rewrite.name for rewrite in REWRITES if rewrite.is_tunable}
    applied = [rewrite.name for rewrite in draft.rewrites if rewrite.applied and rewrite.name in tunable]
    for name in progress(applied, "Tuning"):
        other = drafted(trial := replace(best, without=(*best.without, name)))
        if is_faster(rival := call_of(other.build(other.plan)), call):
            best, draft, call = trial, other, rival
    free = [
        name for name, precision in draft.plan.layers.items() if precision.on_integers and name not in choices.pinned
    ]
    for part in progress(list(_ends(free)), "Tuning"):
        names = tuple(dict.fromkeys([*best.in_float, *part]))
        if is_faster(rival := call_of(draft.build(draft.plan.changed(dict.fromkeys(names, Precision(8))))), call):
            best, call = replace(best, in_float=names), rival
    if is_faster(call, call_of(source)):
        return best
    everything = tuple(name for name in choices.plan.layers if name not in choices.pinned)
    return replace(best, without=tuple(rewrite.name for rewrite in REWRITES), in_float=everything)


def _ends(layers: list[str]) -> Iterator[list[str]]:
    """The first and the last layers, where leaving integers adds no conversion."""
    for count in sorted({1, len(layers) // 8, len(layers) // 3} - {0, len(layers)}):
        yield from (layers[:count], layers[-count:])


def is_faster(call: Callable[[], object], rival: Callable[[], object]) -> bool:
    """Whether the call beats its rival clearly, and in three rounds out of four."""
    speed = speed_up(*interleaved([rival, call], _SECONDS, _ROUNDS).T)
    return speed.ratio > _LEAST_GAIN and speed.spread[0] > 1
