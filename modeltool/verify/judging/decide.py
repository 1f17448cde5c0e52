"""The one decision: whether measurements keep the limits. It is pure, and every command that judges calls it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from modeltool.backends.base import Footprint
from modeltool.core.errors import some
from modeltool.verify.difference import describe_worst, worst_error, worst_fidelity
from modeltool.verify.judging.floors import floors_of
from modeltool.verify.judging.limits import Limits
from modeltool.verify.judging.measurements import Intent, Measurements, Score
from modeltool.verify.judging.promise import doubt_without_verdict, promise
from modeltool.verify.metrics import loss
from modeltool.verify.verdict import Verdict, at_least, at_most

_FIDELITY_ON_INVENTED_INPUTS_DB = 12.0  # of a quantized model; on real ones, its decisions judge it
_FLOAT_AGREEMENT = 99.0  # of outputs whose length depends on the data, where a tolerance cannot reach
_METRIC_LOSS_FLOOR = 30.0
_UNMEASURED = "Give the command what this limit needs, or leave the limit out."
_TOO_LOW = "If the original scores too low itself, check its preprocessing and labels."
_NEEDS_VELA = "it needs the target litert-int8 and the vela extra"
_NEEDS_VELA_OR_MICRO = f"{_NEEDS_VELA}, or with npu none the micro extra"
_ADVICE = {
    "outputs": "Check the calibration data.",
    "max_parity_error": "Run modeltool compare --layers with this data to find the first layer that diverges.",
    "weights": "Try more bits or a smaller --group-size, or pass --data and --arch to judge by the outputs.",
    "max_size": "Allow fewer bits, or a larger file.",
    "max_size_mb": "Under [quantize], set max_size or bits = 4.",
    "min_speedup": "See which layers compute in float, and time the files with modeltool bench on a quiet machine.",
    "min_integer_share": "The report lists each layer that computes in float, with the reason.",
    "max_cpu_operators": "The report names them. Leave that part out with --outputs, or choose a larger --npu.",
    "max_arena_kb": "Use smaller inputs, or prune the model. Layers with 16-bit activations need twice the room.",
    "max_flash_kb": "Prune the model, or allow fewer bits, which Vela's compression gains from.",
    "max_npu_ms": "Use smaller inputs, prune the model, or choose a larger --npu.",
}


@dataclass(frozen=True)
class Decision:
    verdicts: tuple[Verdict, ...] = ()
    waived: tuple[Verdict, ...] = ()  # what would have failed if the floors were on
    doubt: str | None = None  # why a pass is not sure
    unchecked: tuple[str, ...] = ()  # the config's gates that this command has no means to measure

    @property
    def passed(self) -> bool:
        return all(verdict.passed for verdict in self.verdicts)

    def failure(self) -> str:
        """Which limits the model failed, and what to try. A report has the figures, with their units."""
        failed = [verdict for verdict in self.verdicts if not verdict.passed]
        return f"{', '.join(dict.fromkeys(verdict.name for verdict in failed))}. {failed[0].advice}"


@dataclass(frozen=True)
class _Row:
    """A limit on one figure. Its name is that of its field in `Limits`, and says which way it bounds."""

    name: str
    figure: Callable[[Measurements], float | None]
    obstacle: str = ""  # what it needs to be measured


def _fidelity(found: Measurements) -> float | None:
    return worst_fidelity(found.differences) if found.differences else None


def _lowest_top1(found: Measurements) -> float | None:
    """Of several heads, each has its own under OUTPUT.top1."""
    return min((value for name, value in found.metrics.items() if name.rpartition(".")[2] == "top1"), default=None)


def _footprint(found: Measurements) -> Footprint:
    return found.device.footprint if found.device else Footprint()


def _cpu_operators(found: Measurements) -> float | None:
    left = _footprint(found).cpu_operators
    return None if left is None else sum(left.values())


_ROWS = (
    _Row("min_fidelity", _fidelity, "it needs outputs to compare; a generative model takes max_kl"),
    _Row("min_agreement", lambda found: found.figures.agreement, "the outputs hold too few decisions; see --decode"),
    _Row("min_part_fidelity", lambda found: found.figures.part_fidelity_db, "no output holds floats"),
    _Row("max_kl", lambda found: found.kl_divergence, "it needs a generative model and its original"),
    _Row("min_top1", _lowest_top1, "it needs labelled classification data"),
    _Row("max_size", lambda found: found.size_mb),
    _Row("max_size_mb", lambda found: found.size_mb),
    _Row("min_speedup", lambda found: found.speedup, "it needs a quantized model whose target is this machine"),
    _Row("min_integer_share", lambda found: found.integer_share, "it needs calib, and integer kernels in the runtime"),
    _Row("max_cpu_operators", _cpu_operators, f"{_NEEDS_VELA}, or the target and the extra qnn"),
    _Row("max_arena_kb", lambda found: _footprint(found).arena_kb, _NEEDS_VELA_OR_MICRO),
    _Row("max_flash_kb", lambda found: _footprint(found).flash_kb, _NEEDS_VELA_OR_MICRO),
    _Row("max_npu_ms", lambda found: _footprint(found).npu_ms, _NEEDS_VELA),
)
_OFF_AT_ZERO = ("min_agreement", "min_part_fidelity")


def decide(found: Measurements, limits: Limits) -> Decision:
    """Hold a model to the limits that were given, to the promise and to the floors."""
    if found.is_broken:
        fault = Verdict("outputs", False, None, None, describe_worst(found.differences))
        return Decision((_advised(fault, found, limits),))
    unchecked = _out_of_reach(found, limits)
    limits = limits.without(unchecked)
    verdicts = [*_of_tolerance(found, limits), *_of_limits(found, limits), *promise(found, limits)]
    verdicts += [verdict for score in found.scores for verdict in _of_collapse(score, limits)]
    judged = [(verdict, found) for verdict in verdicts]
    judged += [(floor, step) for step in found.steps or (found,) for floor in _floors(step, limits)]
    judged += [(check, found) for check in (*_checks(found, limits), *found.faults)]
    is_wreck = limits.floors and any(_is_floor(verdict) and not verdict.passed for verdict, _ in judged)
    verdicts = [_advised(verdict, measured, limits, is_wreck) for verdict, measured in judged]

    waived = tuple(verdict for verdict in verdicts if verdict.is_default and not verdict.passed and not limits.floors)
    kept = tuple(verdict for verdict in verdicts if limits.floors or not verdict.is_default)
    decision = Decision(kept, waived, unchecked=unchecked)
    if not decision.passed:
        return decision
    doubts = (verdict.doubt for verdict in kept if verdict.doubt)
    return replace(decision, doubt=next(doubts, None) or doubt_without_verdict(found, limits))


def _out_of_reach(found: Measurements, limits: Limits) -> tuple[str, ...]:
    """The standing gates that cannot be measured, where a tolerance judges the model or no labels can be given."""
    if found.tolerance is None and not limits.never_scores:
        return ()
    is_measured = {row.name: row.figure(found) is not None for row in _ROWS}
    is_measured["min_metrics"] = is_measured["max_metrics"] = bool(found.metrics)
    is_measured["max_drop"] = bool(found.scores or found.figures.losses)
    in_force = [name for name in limits.standing if getattr(limits, name) not in (None, {})]
    return tuple(name for name in in_force if not is_measured.get(name, True))


def tolerance_of(found: Measurements, limits: Limits) -> float | None:
    """The largest error allowed, as a share of the largest output."""
    if limits.tolerance is not None:
        return limits.tolerance
    return None if found.tolerance is None else limits.max_parity_error or found.tolerance


def _of_tolerance(found: Measurements, limits: Limits) -> Iterator[Verdict]:
    if (tolerance := tolerance_of(found, limits)) is None or not found.differences:
        return
    error = worst_error(found.differences)
    for verdict in at_most("max_parity_error", error, tolerance):
        yield replace(verdict, passed=error <= tolerance, passes_with=f"--tolerance {error * 1.06:.1e}")  # rounded up
    varies = any(output.varies for output in found.differences)
    if varies and limits.min_agreement is None and found.figures.agreement is not None:
        yield from _of_limits(found, Limits(min_agreement=_FLOAT_AGREEMENT))


def _of_limits(found: Measurements, limits: Limits) -> Iterator[Verdict]:
    for row in _ROWS:
        limit, value = getattr(limits, row.name), row.figure(found)
        if limit is None or (row.name in _OFF_AT_ZERO and limit <= 0):
            continue
        bound = at_least if row.name.startswith("min_") else at_most
        (verdict,) = bound(row.name, value, limit, row.obstacle)
        if row.name == "min_part_fidelity" and value is not None:
            verdict = replace(verdict, note=found.figures.worst_part)
        yield replace(verdict, passes_with=_flag_for(row.name, value))
    unknown = f"the metrics are {some(found.metrics, 12)}" if found.metrics else "it needs labelled data"
    for name, limit in limits.min_metrics.items():
        yield from at_least(f"min {name}", found.metrics.get(name), limit, unknown)
    for name, limit in limits.max_metrics.items():
        yield from at_most(f"max {name}", found.metrics.get(name), limit, unknown)


def _flag_for(name: str, value: float | None) -> str | None:
    """The flag of a limit on the outputs, with a value that this figure keeps."""
    if name == "min_fidelity" and value is not None:
        return f"--min-fidelity {value - 0.051:.1f}"
    if name in _OFF_AT_ZERO:
        return f"--{name.replace('_', '-')} {max(0, math.floor(value or 0))}"
    return None


def _of_collapse(score: Score, limits: Limits) -> list[Verdict]:
    """Fail a model on which any labelled metric collapsed. A limit of 100 switches this off."""
    paired, limit = score.paired, limits.max_metric_loss
    if limit == 100:
        return []
    loss(paired.metric, paired.goal, 0, paired.difference)  # a change of unknown direction must not pass
    if (worst := paired.collapse) is None:
        return []
    note = f"{worst.metric} {worst.before:.4g} → {worst.after:.4g}"
    if limit is None:
        limit, note = _METRIC_LOSS_FLOOR, f"the floor; {note}"
    if worst.percent > limit and not worst.is_clear:
        note += "; too small a change to count"
    passed = worst.percent <= limit or not worst.is_clear
    return [Verdict("max_metric_loss", passed, worst.percent, limit, note, is_default=limits.max_metric_loss is None)]


def _floors(step: Measurements, limits: Limits) -> list[Verdict]:
    """The floors of one step. Labels speak only for their own head, so they excuse no other output."""
    verdicts, excused = [], set[str]()
    for score in step.scores:
        paired = score.paired
        if step.intent.is_change or paired.is_better:
            excused.update(score.outputs)
            if limits.max_metric_loss is None and limits.max_drop is None:
                verdicts.append(_not_worse(score))
    if step.fits_data_better:
        return verdicts
    floors = floors_of(step.figures.without(excused), limits.min_agreement, limits.min_part_fidelity)
    is_on_noise = step.intent is Intent.NEAR and step.differences and not step.figures.has_real_inputs
    if is_on_noise and not limits.has_own_quality:
        (floor,) = _of_limits(step, Limits(min_fidelity=_FIDELITY_ON_INVENTED_INPUTS_DB))
        floors.insert(0, replace(floor, note="the floor without data", is_default=True))
    if step.tolerance is not None:  # --no-floors does not excuse a model that must compute the same
        floors = [replace(floor, is_default=False) for floor in floors]
    return verdicts + floors


def _not_worse(score: Score) -> Verdict:
    """Where labels decide in place of the floors, the model must not be worse on them."""
    paired = score.paired
    note = f"the floor on the drop; {paired.metric} {paired.baseline:.4g} → {paired.baseline + paired.difference:.4g}"
    if paired.drop > 0 and not paired.is_worse:
        note += ", within chance"
    return Verdict("labels", not paired.is_worse, paired.drop, 0, note, is_default=True, metric=paired.metric)


def _checks(found: Measurements, limits: Limits) -> Iterator[Verdict]:
    if limits.min_agreement == limits.min_part_fidelity == 0:
        return
    for check in found.checks:
        if check.name != "kl_divergence" or limits.max_kl is None:
            yield replace(check, is_default=found.tolerance is None)


def _is_promise(verdict: Verdict) -> bool:
    return verdict.name.startswith("max_drop")


def _is_floor(verdict: Verdict) -> bool:
    """Whether it holds however large `max_drop` is. That limit replaces the floor on the labels."""
    return verdict.is_default and not _is_promise(verdict) and verdict.name != "labels"


def _advised(verdict: Verdict, found: Measurements, limits: Limits, is_wreck: bool = False) -> Verdict:
    """Say of a failure what to try, and how to accept the model as it is. A wreck falls through a floor too."""
    if verdict.passed:
        return replace(verdict, advice=None, passes_with=None)
    if verdict.value is None and verdict.limit is not None:
        return replace(verdict, advice=_UNMEASURED)
    advice = [verdict.advice or _ADVICE.get(verdict.name, found.remedy)]
    if verdict.name == "min_top1":
        advice.insert(0, _TOO_LOW)
    if _is_promise(verdict) and verdict.passes_with:
        flags = [verdict.passes_with, "--no-floors"] if is_wreck else [verdict.passes_with]
        advice.append(f"To accept this loss, {_how_to_set(flags, limits)}.")
    elif verdict.is_default:
        advice.append(f"If such a model is what you want, {_how_to_set(['--no-floors'], limits)}.")
    return replace(verdict, advice=" ".join(filter(None, advice)))


def _how_to_set(flags: list[str], limits: Limits) -> str:
    if not limits.in_config:
        return f"pass {' '.join(flags)}"
    return f"set {' and '.join(map(_as_key, flags))} under [gates]"


def _as_key(flag: str) -> str:
    name, _, value = flag.removeprefix("--").partition(" ")
    return f"{name.replace('-', '_')} = {value}" if value else f"{name.removeprefix('no-')} = false"
