"""Telling the user what the default changed in its first plan, and why."""

from dataclasses import dataclass

from modeltool.core.errors import some
from modeltool.quantization.plan import Plan
from modeltool.quantization.search.space import Prices
from modeltool.quantization.search.trials import Trial, Trials
from modeltool.verify.verdict import Verdict


@dataclass(frozen=True)
class Repair:
    """A change to the first plan, for the report."""

    action: str  # what was wrong, and what was done
    cost: str


def of_upgrades(before: Plan, after: Plan, trials: Trials, prices: Prices) -> Repair:
    trial = trials.of(before)
    if trial.misses:
        fault = f"missed {_limit(trial.misses[0])}"
    elif trial.near_misses:
        fault = f"came near {_limit(trial.near_misses[0])}"
    else:
        fault = "was noisy"
    price = f"an estimated {100 * (prices.time(after) / max(1, prices.time(before)) - 1):+.0f} % in time"
    if more_bytes := prices.weight_bytes(after) - prices.weight_bytes(before):
        price += f" and {more_bytes / 1e6:+.2g} MB"
    return Repair(
        f"the first plan {fault} ({_quality(trial)}), so {_changes(before, after)}",
        f"{_quality(trials.of(after))}, for {price}",
    )


def of_leaving_integers(speed_up: float, is_upgraded: bool) -> Repair:
    subject = "a plan that keeps the limits" if is_upgraded else "the first plan"
    return Repair(
        f"{subject} would run at an estimated {speed_up:.2f} of the float model's speed, "
        "so every layer computes in float",
        "as small and more faithful, but only as fast as the float model",
    )


def _limit(verdict: Verdict) -> str:
    return "a floor" if verdict.limit is None else f"{verdict.name} = {verdict.limit:.3g}"


def _quality(trial: Trial) -> str:
    figures = []
    if trial.figures.losses:
        figures.append(f"about {max(loss.points for loss in trial.figures.losses):.2g} points lost")
    if trial.figures.part_fidelity_db is not None:
        figures.append(f"{trial.figures.part_fidelity_db:.1f} dB in the worst part")
    return ", ".join(figures) or "unusable outputs"


def _changes(before: Plan, after: Plan) -> str:
    changed: dict[str, list[str]] = {}
    for name, precision in after.layers.items():
        if precision != before.layers[name]:
            changed.setdefault(str(precision), []).append(name)
    return "; ".join(f"{some(names, 3)} became {precision}" for precision, names in changed.items())
