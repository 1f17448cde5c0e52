"""Plans from the cheapest to the most faithful, each the one before with its best next upgrade."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from math import inf

from modeltool.quantization.calibrated import Calibrated
from modeltool.quantization.plan import FLOAT, WEIGHTS_ONLY, Plan, Precision
from modeltool.quantization.qdq.cost import estimated_time
from modeltool.quantization.search.sensitivity import Sensitivity

_REASON = "the search found that it buys the most fidelity in float"
# A tensor stays float only if the layers on both sides do, so runs of neighbours go to float together.
_LONGEST_RUN = 4

Move = tuple[str, tuple[str, ...]]  # wider, unrounded or float; and the layers


@dataclass(frozen=True)
class Rung:
    plan: Plan
    noise: float
    bytes: float
    time: float


def climb(
    calibrated: Calibrated,
    sensitivity: Sensitivity,
    start: Plan,
    pinned: Collection[str],
    kinds: Collection[str],
    spare_time: float = inf,
    reason: str = _REASON,
) -> Iterator[Rung]:
    """Yield `start`, and then the plan after each best upgrade.

    The `kinds` of upgrade: `wider` gives weights 8 bits, `unrounded` leaves activations in float, and `float`
    leaves the weights of such a layer in float too. Best is the most noise removed for the share of size and
    time added. Upgrades that would add more than the share `spare_time` in all are passed over.
    """
    layers, nodes, sizes = calibrated.place(start).layers, list(calibrated.model.graph), Counter[str]()
    for layer in layers:
        sizes[layer.name] += layer.stored.size
    names, has_int4 = [name for name in sizes if name not in pinned], calibrated.options.deployment.is_onnxruntime

    def rung(plan: Plan) -> Rung:
        placement = calibrated.place(plan)
        size = sum(count * _stored_bytes(plan.layers[name], has_int4) for name, count in sizes.items())
        return Rung(
            plan, sensitivity.of_plan(plan, placement), size, estimated_time(nodes, placement, calibrated.shape)
        )

    def worth(move: Move) -> float:
        if not (changes := _changes(move, current.plan)):
            return 0
        after = rung(current.plan.changed(changes))
        price = (after.bytes - current.bytes) / sizes.total() + max(0, after.time - current.time) / first.time
        return (current.noise - after.noise) / (price + 1e-4)

    first = current = rung(start)
    moves: list[Move] = [(kind, (name,)) for kind in kinds for name in names]
    lengths = range(2, _LONGEST_RUN + 1) if "unrounded" in kinds else ()
    moves += [("unrounded", tuple(names[at : at + n])) for n in lengths for at in range(len(names) - n + 1)]
    worths = {move: worth(move) for move in moves}
    yield current
    while True:
        best = max(worths, key=worths.__getitem__, default=None)
        if best is None or worths[best] <= 0:
            return
        changes = _changes(best, current.plan)
        after = rung(current.plan.changed(changes, None if best[0] == "wider" else reason))
        if after.time - first.time > spare_time * first.time:
            worths[best] = 0
            continue
        current = after
        yield current
        reach = 2 if best[0] == "unrounded" else 0  # how far along the layers a change alters other moves' worth
        at = [names.index(name) for name in best[1]]
        near = set(names[max(0, at[0] - reach) : at[-1] + reach + 1])
        stale = [move for move in moves if not near.isdisjoint(move[1]) and (reach or move[0] != "unrounded")]
        worths |= {move: worth(move) for move in stale}


def _stored_bytes(precision: Precision, has_int4: bool) -> float:
    return 4 if precision.bits is None else 0.5 if precision.bits <= 4 and has_int4 else 1


def _changes(move: Move, plan: Plan) -> dict[str, Precision]:
    kind, changes = move[0], {}
    for name, old in ((name, plan.layers[name]) for name in move[1]):
        if kind == "wider" and old.bits is not None and old.bits < 8:
            changes[name] = replace(old, bits=8)
        elif kind == "unrounded" and old.on_integers:
            changes[name] = replace(old, mode=WEIGHTS_ONLY)
        elif kind == "float" and old == Precision(8):
            changes[name] = FLOAT
    return changes
