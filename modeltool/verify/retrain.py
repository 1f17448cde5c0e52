"""What a retrain changed: each class of the new model against that of the old one, matched by name."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.verify.intervals import paired_shares
from modeltool.verify.paired import MOST_FLIPS_LISTED
from modeltool.verify.verdict import Verdict

CLASS_FLOOR = 10.0  # points
_CHANCE = 0.05  # of failing a retrain that is as good as the old model, over all of its classes
_FEWEST_FOR_A_LOST_CLASS = 5


@dataclass(frozen=True)
class Hits:
    """Which samples a run's models got right. A later run on the same samples pairs with it, in any order."""

    samples: str  # a short digest of each one's content, with spaces between
    of_float: str | None  # a 0 or a 1 for each
    of_shipped: str


@dataclass(frozen=True)
class ClassChange:
    name: str
    before: float | None  # None for a class that only one of the two has
    after: float | None
    samples: int | None = None  # where each sample is right or wrong, as are the next three
    interval: tuple[float, float] | None = None
    lost: int | None = None
    gained: int | None = None

    @property
    def drop(self) -> float:
        return 0.0 if self.before is None else self.before - (self.after or 0)

    def is_beyond_chance(self, classes: int) -> bool:
        """By the sign test on the samples that changed. Among many classes some change by chance, so it is stricter."""
        if self.lost is None or self.gained is None:
            return True
        changed = self.lost + self.gained
        chance = sum(math.comb(changed, count) for count in range(self.gained + 1)) / 2**changed
        return chance < _CHANCE / classes or (not self.after and self.lost >= _FEWEST_FOR_A_LOST_CLASS)


@dataclass(frozen=True)
class WentWrong:
    sample: str
    label: str
    prediction: str


@dataclass(frozen=True)
class Retrain:
    baseline: str
    metric: str
    samples: int  # that both were scored on
    old_float: float | None
    old_shipped: float
    new_float: float | None
    new_shipped: float
    classes: tuple[ClassChange, ...]  # of the shipped models, the largest drop first
    went_wrong: tuple[WentWrong, ...] = ()

    @property
    def by_training(self) -> float | None:
        return None if self.old_float is None or self.new_float is None else self.new_float - self.old_float

    @property
    def by_quantization(self) -> float | None:
        """How much more, or less, quantizing changes the new model than it changed the old one."""
        return None if self.by_training is None else self.new_shipped - self.old_shipped - self.by_training


def of_samples(baseline: str, old: Hits, new: Hits, cases: Sequence[WentWrong]) -> Retrain | None:
    """Pair two runs on the samples that they share. `cases` has the new model's view of each of its samples."""
    places = {digest: at for at, digest in enumerate(old.samples.split())}
    shared = [(places[digest], at) for at, digest in enumerate(new.samples.split()) if digest in places]
    if not shared:
        return None
    of_old, of_new = np.transpose(shared)
    before, after, now = _bits(old.of_shipped)[of_old], _bits(new.of_shipped)[of_new], _bits(new.of_shipped)
    paired, every = defaultdict[str, list[int]](list), defaultdict[str, list[int]](list)
    for row, at in enumerate(of_new):
        paired[cases[at].label].append(row)
    for at, case in enumerate(cases):
        every[case.label].append(at)
    classes = [_change(name, before[rows], after[rows]) for name, rows in paired.items()]
    classes += [ClassChange(name, None, _share(now[at]), len(at)) for name, at in every.items() if name not in paired]
    floats = [
        None if side.of_float is None else _share(_bits(side.of_float)[at])
        for side, at in ((old, of_old), (new, of_new))
    ]
    lost = tuple(cases[at] for at in of_new[before & ~after][:MOST_FLIPS_LISTED])
    return Retrain(
        baseline, "top1", len(shared), floats[0], _share(before), floats[1], _share(after), _ordered(classes), lost
    )


def of_class_metrics(old: Mapping[str, float], new: Mapping[str, float]) -> tuple[ClassChange, ...]:
    """For a task with a metric for each class, such as AP or IoU, and no hit for each sample."""
    return _ordered([ClassChange(name, old.get(name), new.get(name)) for name in {**old, **new}])


def worst_class(retrain: Retrain, limit: float | None) -> Verdict:
    """The gate on the class that lost the most. By default a drop counts only if chance does not explain it."""
    counted = [
        change for change in retrain.classes if limit is not None or change.is_beyond_chance(len(retrain.classes))
    ]
    worst, most = (counted or retrain.classes)[0], CLASS_FLOOR if limit is None else limit
    note = f"{worst.name}: {worst.before or 0:.1f} → {worst.after or 0:.1f}" + "; within chance" * (
        not counted and worst.drop > 0
    )
    return Verdict("regression in a class", not counted or worst.drop <= most + 1e-9, worst.drop, most, note)


def _bits(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8) == ord("1")


def _share(hits: np.ndarray) -> float:
    return 100 * float(hits.mean())


def _change(name: str, before: np.ndarray, after: np.ndarray) -> ClassChange:
    lost, gained = int((before & ~after).sum()), int((after & ~before).sum())
    return ClassChange(
        name, _share(before), _share(after), len(before), paired_shares(gained, lost, len(before)), lost, gained
    )


def _ordered(classes: list[ClassChange]) -> tuple[ClassChange, ...]:
    return tuple(sorted(classes, key=lambda change: (-change.drop, change.name)))
