"""From matched decisions to the percentage that survive, with its interval."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.verify.intervals import wilson_of

HITS, WANTED, SAID, FIRM = range(4)
_ENOUGH, _FEWEST, _FEWEST_OF_OTHER_CLASSES = 16, 4, 3
_RESAMPLES = 200
_DECISIONS_A_MASK = 4  # the pixels of one region are not independent


@dataclass(frozen=True)
class Tally:
    """One sample's decisions. For each class: those that both models made, the reference's, the other model's,
    and those of the reference that were clear of a tie.
    """

    classes: np.ndarray
    counts: np.ndarray  # classes × 4


def tally_of_choices(wanted: np.ndarray, said: np.ndarray, is_firm: np.ndarray | None = None) -> Tally:
    classes, numbers = np.unique(np.concatenate([wanted, said]), return_inverse=True)
    ours, theirs = numbers[: len(wanted)], numbers[len(wanted) :]
    groups = (ours[ours == theirs], ours, theirs, ours if is_firm is None else ours[is_firm])
    return Tally(
        classes.astype(np.int64), np.stack([np.bincount(group, minlength=len(classes)) for group in groups], 1)
    )


def tally_of_matches(hits: int, wanted: int, said: int, firm: int | None = None) -> Tally:
    return Tally(np.zeros(1, np.int64), np.array([[hits, wanted, said, wanted if firm is None else firm]]))


Score = Callable[[np.ndarray], float]  # from classes × 4 counts to a share


@dataclass(frozen=True)
class Rule:
    """How one kind of decision is scored, and below which percentages a model is a wreck.

    `score` can stay high while the rare decisions, which are often the ones that matter, are all lost. So
    `of_rare` scores those, and has a floor of its own.
    """

    measure: str
    score: Score
    floor: float
    rare_measure: str
    of_rare: Score
    rare_floor: float
    count: Callable[[np.ndarray], tuple[int, bool]]  # from samples × classes × 4: decisions, and whether they vary
    part_floor: float = 10  # in dB, for where the decisions are too few to judge by

    @property
    def chooses(self) -> bool:
        """Whether some class always wins, so that the commonest one stands for finding nothing."""
        return self.count in (_of_several_classes, _regions_of_objects)


@dataclass(frozen=True)
class Share:
    measure: str
    value: float
    interval: tuple[float, float]  # 95 %
    floor: float


@dataclass(frozen=True)
class Agreement:
    """How many of the reference's decisions on these outputs survive. With next to none, the shares are None."""

    outputs: tuple[str, ...]
    decisions: int  # of the reference, clear of a tie
    is_enough: bool  # to judge the model by
    overall: Share | None
    rare: Share | None
    part_floor: float


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 1.0


def _kept(counts: np.ndarray) -> float:
    return _ratio(counts[:, HITS].sum(), counts[:, WANTED].sum())


def _kept_outside_commonest(counts: np.ndarray) -> float:
    return _kept(np.delete(counts, counts[:, WANTED].argmax(), 0))


def _f1(counts: np.ndarray) -> float:
    return _ratio(2 * counts[:, HITS].sum(), counts[:, WANTED:FIRM].sum())


def _lower_of_recall_and_precision(counts: np.ndarray) -> float:
    return _ratio(counts[:, HITS].sum(), counts[:, WANTED:FIRM].sum(0).max())


def _mean_overlap(counts: np.ndarray, has_background: bool = True) -> float:
    """A class with under a fiftieth of the pixels of the largest object class is stray, and counts in proportion."""
    unions = counts[:, WANTED] + counts[:, SAID] - counts[:, HITS]
    largest = np.sort(np.append(unions, 0))[-1 - has_background]
    weights = np.minimum(1, 50 * unions / max(1, largest))
    return _ratio((weights * counts[:, HITS] / unions.clip(min=1)).sum(), weights.sum())


def _mean_overlap_of_all(counts: np.ndarray) -> float:
    return _mean_overlap(counts, has_background=False)


def _mean_overlap_of_objects(counts: np.ndarray) -> float:
    return _mean_overlap_of_all(np.delete(counts, counts[:, WANTED].argmax(), 0))


def _all(counts: np.ndarray) -> tuple[int, bool]:
    return int(counts[..., FIRM].sum()), True


def _of_several_classes(counts: np.ndarray) -> tuple[int, bool]:
    by_class = counts[..., FIRM].sum(0)
    return int(by_class.sum()), by_class.sum() - by_class.max() >= _FEWEST_OF_OTHER_CLASSES


def _regions(counts: np.ndarray) -> tuple[int, bool]:
    return int(counts[..., FIRM].clip(max=_DECISIONS_A_MASK).sum()), True


def _regions_of_objects(counts: np.ndarray) -> tuple[int, bool]:
    return _regions(np.delete(counts, counts[..., WANTED].sum(0).argmax(), 1))


def _of_matches(measure: str, floor: float, rare_floor: float, part_floor: float = 10) -> Rule:
    return Rule(
        measure, _f1, floor, "recall or precision", _lower_of_recall_and_precision, rare_floor, _all, part_floor
    )


_RARE_CLASSES = ("the same class outside the commonest", _kept_outside_commonest, 60, _of_several_classes)
SAME_CLASS = Rule("the same class", _kept, 70, *_RARE_CLASSES, part_floor=4)
SAME_TOKENS = Rule("the same tokens", _kept, 70, *_RARE_CLASSES, part_floor=4)
SAME_MASKS = Rule(
    "mean IoU", _mean_overlap, 70, "IoU of the objects", _mean_overlap_of_objects, 68, _regions_of_objects
)
SAME_OVERLAPPING_MASKS = Rule("mean IoU", _mean_overlap_of_all, 68, "F1 of the pixels", _f1, 75, _regions)
SAME_LABELS = _of_matches("F1 of the labels", 72, 68, part_floor=6)
SAME_BOXES = _of_matches("F1 of the boxes", 78, 72)
SAME_TEXT = _of_matches("F1 of the text", 90, 85)
SAME_ENTRIES = _of_matches("F1 of the entries", 70, 65)
SAME_NEIGHBOURS = _of_matches("the same nearest neighbours", 60, 60, part_floor=6)


def agreement_of(tallies: Sequence[Tally], rule: Rule, outputs: tuple[str, ...]) -> Agreement:
    classes = np.unique(np.concatenate([[0], *(tally.classes for tally in tallies)]))
    counts = np.zeros((len(tallies), len(classes), 4))
    for row, tally in zip(counts, tallies, strict=True):
        row[classes.searchsorted(tally.classes)] = tally.counts
    decisions, is_varied = rule.count(counts)
    # Ties are no evidence, but they are decisions, and so is what only the other model found.
    made = max(rule.count(counts[..., [HITS, WANTED, SAID, column]])[0] for column in (WANTED, SAID))
    if made < _FEWEST:
        return Agreement(outputs, decisions, False, None, None, rule.part_floor)
    # Decisions on one sample go together, so the resampling draws whole samples.
    draws = np.random.default_rng(0).multinomial(len(counts), np.full(len(counts), 1 / len(counts)), _RESAMPLES)
    resampled = (draws @ counts.reshape(len(counts), -1)).reshape(_RESAMPLES, -1, 4)

    def share(measure: str, score: Score, floor: float, count: int) -> Share:
        value = score(counts.sum(0))
        # Resampling sees no doubt where nothing was lost, and Wilson's interval does.
        ends = (
            *wilson_of(value, max(1, count)),
            *np.percentile([100 * score(sample) for sample in resampled], [2.5, 97.5]),
        )
        return Share(measure, 100 * value, (float(min(ends)), float(max(ends))), floor)

    wanted = counts[..., WANTED].sum(0)
    rare = min(made, int(wanted.sum() - wanted.max())) if rule.of_rare is _kept_outside_commonest else made
    return Agreement(
        outputs,
        decisions,
        bool(decisions >= _ENOUGH and is_varied),
        share(rule.measure, rule.score, rule.floor, made),
        share(rule.rare_measure, rule.of_rare, rule.rare_floor, rare) if rare >= _FEWEST else None,
        rule.part_floor,
    )
