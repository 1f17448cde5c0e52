"""Choosing between forms of a model by timing them on this machine, at batch 1."""

import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from modeltool.backends.deployed import runner_to_time
from modeltool.backends.graph_runner import fixed_batch
from modeltool.backends.onnxruntime.cost import layer_time
from modeltool.core.cpu import this_cpu
from modeltool.core.errors import some
from modeltool.core.messages import progress
from modeltool.core.targets import Target
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import copy_of, graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.calibrated import Calibrated, calibrate
from modeltool.quantization.plan import REPAIR, Plan, Tuning
from modeltool.quantization.policy import NO_FASTER, Choices, tuned
from modeltool.quantization.rewrites.prepare import REWRITES
from modeltool.quantization.search.repair import Repair
from modeltool.verify.timing import interleaved, speed_up

_SAMPLES = 6
_SECONDS, _ROUNDS = 1.0, 9
_LEAST_GAIN = 1.02  # less is within the noise of a timing
_SLOWER, _SLOWER_AT_BEST, _SURELY_FASTER = 0.99, 0.95, 1.2
# A repaired plan is less faithful than weights only, and its speed over float moves by a tenth with the machine's load.
_LEAST_REPAIRED_SPEED = 1.1
_SHORTEST_TIMED = 5e7  # by the cost model: about half a millisecond, below which calls and noise decide a timing

Call = Callable[[], object]


@dataclass(frozen=True)
class Stopwatch:
    """Times forms of the `source` on one of its samples."""

    source: OnnxModel
    data: Data
    target: Target

    def call_of(self, model: OnnxModel) -> Call:
        sample = self.data.in_batches_of(fixed_batch(graph_inputs(self.source.ir_model)) or 1).first().inputs
        return functools.partial(runner_to_time(model, self.target), sample)


def tune(
    source: OnnxModel,
    simple: OnnxModel,
    choices: Choices,
    data: Data,
    options: QuantizeOptions,
    stored_integers: Mapping[str, torch.Tensor],
) -> Tuning:
    """Try without each rewrite, then with either end of the model in float, and last with all of it in float.

    The forms are quick drafts, rounded to the nearest on a few samples: their kernels are those of the final model.
    """
    quick = QuantizeOptions(effort="fast", target=options.target, dynamic=options.dynamic, attention=options.attention)
    at_8_bits = {name: replace(precision, bits=8) for name, precision in choices.plan.layers.items() if precision.bits}
    choices, few = replace(choices, plan=choices.plan.changed(at_8_bits)), data.at_most(_SAMPLES)
    call_of = Stopwatch(source, few, options.deployment).call_of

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
    in_float, call = _with_float_ends(draft, draft.plan, choices.pinned, call, call_of)
    return (
        replace(best, in_float=in_float)
        if is_faster(call, call_of(source))
        else all_in_float(draft.plan, choices.pinned)
    )


def all_in_float(plan: Plan, pinned: Collection[str]) -> Tuning:
    """Integer weights in the float model's own graph, which the runtime runs at the float model's speed."""
    names = tuple(name for name in plan.layers if name not in pinned)
    return Tuning(str(this_cpu()), tuple(rewrite.name for rewrite in REWRITES), names)


def _with_float_ends(
    calibrated: Calibrated, plan: Plan, pinned: Collection[str], call: Call, call_of: Callable[[OnnxModel], Call]
) -> tuple[tuple[str, ...], Call]:
    """The layers at either end that are faster in float, and the call of that model. `call` runs the plan as it is."""
    free = [name for name, precision in plan.layers.items() if precision.on_integers and name not in pinned]
    best: tuple[str, ...] = ()
    for part in progress(list(_ends(free)), "Tuning"):
        names = tuple(dict.fromkeys([*best, *part]))
        if is_faster(rival := call_of(calibrated.build(plan.computing_in_float(names))), call):
            best, call = names, rival
    return best, call


def fall_back(
    built: OnnxModel, calibrated: Calibrated, plan: Plan, pinned: Collection[str], watch: Stopwatch
) -> tuple[Plan | None, Repair] | None:
    """If the model of `plan` is too slow beside its source: a plan that is faster, or None for weights only."""
    layers = calibrated.place(plan).layers
    float_time = sum(layer_time(layer.node, calibrated.shape, on_integers=False) for layer in layers)
    is_free = any(plan.layers[layer.name].on_integers and layer.name not in pinned for layer in layers)
    if float_time < _SHORTEST_TIMED or not is_free:
        return None
    call, in_float = watch.call_of(built), watch.call_of(watch.source)
    which, least = ("repaired", _LEAST_REPAIRED_SPEED) if plan.searched_for == REPAIR else ("first", 1)
    if (ratio := slowdown(call, in_float, least)) is None:
        return None
    fault = f"the {which} plan ran at {ratio:.2f} of the float model's speed on this CPU, so"
    names, call = _with_float_ends(calibrated, plan, pinned, call, watch.call_of)
    if not names or not is_faster(call, in_float, least):
        return None, Repair(f"{fault} every layer computes in float", "as small, and only as fast as the float model")
    faster = replace(plan.computing_in_float(names, NO_FASTER), searched_for=REPAIR)
    return faster, Repair(f"{fault} {some(names, 3)} compute in float", "as small, and faster than the float model")


def slowdown(call: Call, rival: Call, least: float = 1) -> float | None:
    """The call's speed over its rival's, if it is under `least` beyond the noise of the timing."""
    if speed_up(*interleaved([rival, call], _SECONDS / 5, 5).T).spread[0] > _SURELY_FASTER:
        return None
    times = interleaved([rival, call], 2 * _SECONDS, _ROUNDS)
    speed = speed_up(*times.T)
    doubt = 1.58 * (speed.spread[1] - speed.spread[0]) / len(times) ** 0.5  # the 95 % interval of a median
    if speed.ratio < _SLOWER * least and speed.ratio + doubt < least:
        return speed.ratio
    # Other work on the machine blurs the medians, but it only ever adds time, so the best rounds still tell.
    theirs, ours = np.sort(times, axis=0)[1]
    return float(theirs / ours) if len(times) >= 2 * _ROUNDS and theirs / ours < _SLOWER_AT_BEST * least else None


def _ends(layers: list[str]) -> Iterator[list[str]]:
    """The first and the last layers, where leaving integers adds no conversion."""
    for count in sorted({1, len(layers) // 8, len(layers) // 3} - {0, len(layers)}):
        yield from (layers[:count], layers[-count:])


def is_faster(call: Call, rival: Call, least: float = 1) -> bool:
    """Whether the call beats `least` times its rival's speed clearly, and in three rounds out of four."""
    speed = speed_up(*interleaved([rival, call], _SECONDS, _ROUNDS).T)
    return speed.ratio > _LEAST_GAIN * least and speed.spread[0] > least
