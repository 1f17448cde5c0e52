"""`--tune`: the one search whose cost is a clock. It times forms of a model on this machine, at batch 1."""

import functools
import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace

import torch

from modeltool.backends.deployed import runner_to_time
from modeltool.backends.graph_runner import fixed_batch
from modeltool.core.cpu import this_cpu
from modeltool.core.search import Demands, search
from modeltool.load.data.dataset import Data
from modeltool.load.onnxfile.graph import copy_of, graph_inputs
from modeltool.load.onnxfile.model import OnnxModel
from modeltool.options.groups import QuantizeOptions
from modeltool.quantization.calibrated import Calibrated, calibrate
from modeltool.quantization.plan import Plan, Tuning
from modeltool.quantization.policy import Choices, tuned
from modeltool.quantization.rewrites.prepare import REWRITES, SHORT_SOFTMAX
from modeltool.verify.timing import interleaved, speed_up

_SAMPLES = 6
_SECONDS, _ROUNDS = 1.0, 9
_LEAST_GAIN = 1.02  # less is within the noise of a timing


@dataclass(frozen=True)
class _Forms:
    """A plan is the changes that were made. Each leaves out a rewrite, or has one end of the model compute in float."""

    changes: list[Tuning]
    start: tuple[Tuning, ...] = ()

    def changed(self, plan: tuple[Tuning, ...], change: Tuning) -> tuple[Tuning, ...]:
        return (*plan, change)

    def noise(self, plan: tuple[Tuning, ...]) -> float:
        return 0

    def affected_by(self, change: Tuning) -> Iterable[Tuning]:
        return ()


def tune(
    source: OnnxModel,
    simple: OnnxModel,
    choices: Choices,
    data: Data,
    options: QuantizeOptions,
    stored_integers: Mapping[str, torch.Tensor],
) -> Tuning:
    """The fastest form. If that does not beat the `source`, every layer computes in float.

    The forms are quick drafts, rounded to the nearest on a few samples: their kernels are those of the final model.
    """
    quick = QuantizeOptions(effort="fast", target=options.target, dynamic=options.dynamic, attention=options.attention)
    at_8_bits = {name: replace(precision, bits=8) for name, precision in choices.plan.layers.items() if precision.bits}
    choices, few = replace(choices, plan=choices.plan.changed(at_8_bits)), data.at_most(_SAMPLES)
    sample = few.in_batches_of(fixed_batch(graph_inputs(source.ir_model)) or 1).first().inputs
    cpu, in_float = str(this_cpu()), functools.partial(runner_to_time(source, options.deployment), sample)

    @functools.lru_cache(maxsize=2)
    def drafted(without: tuple[str, ...]) -> Calibrated:
        copy, rewritten = replace(simple, ir_model=copy_of(simple.ir_model)), tuned(choices, Tuning(cpu, without))
        return calibrate(copy, rewritten, few, quick, stored_integers, torch.device("cpu"))

    @functools.cache
    def time_over_float(form: Tuning) -> float:
        """Each form is timed in turns with the float model, so a machine that drifts slows both alike."""
        draft = drafted(form.without)
        runner = runner_to_time(draft.build(draft.plan.computing_in_float(form.in_float)), options.deployment)
        return 1 / speed_up(*interleaved([in_float, functools.partial(runner, sample)], _SECONDS, _ROUNDS).T).ratio

    def cost(changes: tuple[Tuning, ...]) -> float:
        return time_over_float(_together(cpu, changes)) * _LEAST_GAIN ** len(changes)

    first, tunable = drafted(()), {rewrite.name for rewrite in REWRITES if rewrite.is_tunable}
    free = [name for name, precision in first.plan.layers.items() if precision.on_integers]
    changes = [Tuning(cpu, in_float=end) for end in _ends([name for name in free if name not in choices.pinned])]
    changes += [
        Tuning(cpu, (rewrite.name,)) for rewrite in first.rewrites if rewrite.applied and rewrite.name in tunable
    ]
    best = _together(cpu, search(_Forms(changes), Demands(least_worth=math.inf), cost).plan)
    return best if time_over_float(best) * _LEAST_GAIN < 1 else all_in_float(first.plan, choices.pinned, cpu)


def all_in_float(plan: Plan, pinned: Collection[str], cpu: str | None) -> Tuning:
    """Integer weights in the float model's own graph, which is as fast as that. Only a Softmax may be made faster."""
    names = tuple(name for name in plan.layers if name not in pinned)
    return Tuning(cpu, tuple(rewrite.name for rewrite in REWRITES if rewrite is not SHORT_SOFTMAX), names)


def _together(cpu: str, changes: tuple[Tuning, ...]) -> Tuning:
    without = tuple(name for change in changes for name in change.without)
    return Tuning(cpu, without, tuple(dict.fromkeys(name for change in changes for name in change.in_float)))


def _ends(layers: list[str]) -> list[tuple[str, ...]]:
    """The first and the last layers, where leaving integers adds no conversion."""
    counts = sorted({1, len(layers) // 8, len(layers) // 3} - {0})
    return [tuple(end) for count in counts if count < len(layers) for end in (layers[:count], layers[-count:])]
