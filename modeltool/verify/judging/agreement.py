"""From matched decisions to the percentage that survive, with its interval."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from modeltool.verify.intervals import wilson_of

# The columns of a tally: decisions that both models made, the reference's, the other model's, those of the reference
# that were clear of a tie, and the first again, with each counted by how close it came.
HITS, WANTED, SAID, FIRM, CLOSE = range(5)
_ENOUGH, _FEWEST, _FEWEST_OF_OTHER_CLASSES = 16, 4, 3
_RESAMPLES = 200
_DECISIONS_A_MASK = 4  # the pixels of one region are not independent
_LUCK = 20  # points: a detail fails only if its interval, too, ends less than this above the floor


@dataclass(frozen=True)
class Detail:
    """Something that an average over all decisions would hide. It is scored in groups, and the worst one counts."""

    measure: str  # {} stands for the group's number
    floor: float


@dataclass(frozen=True)
class Kept:
    """How much of a detail one sample keeps. Each entry belongs to a group, and is kept by a share from 0 to 1."""

    detail: Detail
    groups: np.ndarray
    shares: np.ndarray


@dataclass(frozen=True)
class Tally:
    """One sample's decisions."""

    classes: np.ndarray
    counts: np.ndarray  # classes × 5
    details: tuple[Kept, ...] = ()


def tally_of(classes: np.ndarray, *columns: np.ndarray, details: tuple[Kept, ...] = ()) -> Tally:
    """Sum rows of counts by their class. Without the last column, every hit is exact."""
    found, numbers = np.unique(classes, return_inverse=True)
    sums = [np.bincount(numbers, column, len(found)) for column in columns]
    return Tally(found.astype(np.int64), np.stack([*sums, sums[HITS]][:5], 1), details)


def tally_of_choices(wanted: np.ndarray, said: np.ndarray, is_firm: np.ndarray | None = None) -> Tally:
    classes, numbers = np.unique(np.concatenate([wanted, said]), return_inverse=True)
    ours, theirs = numbers[: len(wanted)], numbers[len(wanted) :]
    groups = (ours[ours == theirs], ours, theirs, ours if is_firm is None else ours[is_firm])
    return tally_of(classes, *(np.bincount(group, minlength=len(classes)) for group in groups))


def tally_of_matches(hits: float, wanted: int, said: int, firm: int | None = None) -> Tally:
    return Tally(np.zeros(1, np.int64), np.array([[hits, wanted, said, wanted if firm is None else firm, hits]]))


Score = Callable[[np.ndarray], float]  # from classes × 5 counts to a share


class Basis(enum.Enum):
    """How a kind of decision comes about, which says where its close calls are."""

    ONE_CLASS = "the highest of a row of scores, where each row counts alone"
    CLASS_MAP = "the highest score at each place, where the places count together"
    THRESHOLD = "each score against a threshold"
    BOXES = "boxes with a score"
    NEARNESS = "the distances between vectors"
    RANKS = "an order whose scores are not seen, of which the first place counts most"
    UNKNOWN = "the scores are not seen"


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
    part_floor: float = 10  # in dB, for where the decisions are too few to judge by
    chooses: bool = False  # some class always wins, so that the commonest one stands for finding nothing
    has_regions: bool = False  # its decisions are pixels
    basis: Basis = Basis.UNKNOWN
    metric: str | None = None  # the labelled metric that `score` corresponds to


@dataclass(frozen=True)
class Share:
    measure: str
    value: float
    interval: tuple[float, float]  # 95 %
    floor: float

    @property
    def is_surely_lost(self) -> bool:
        return self.value < self.floor and self.interval[1] < self.floor + _LUCK


@dataclass(frozen=True)
class Agreement:
    """How many of the reference's decisions on these outputs survive. With next to none, the shares are None."""

    outputs: tuple[str, ...]
    decisions: int  # of the reference, clear of a tie
    is_enough: bool  # to judge the model by
    overall: Share | None
    rare: Share | None
    part_floor: float
    details: tuple[Share, ...] = ()  # of each, the worst group


def _ratio(part: float, whole: float) -> float:
    return float(part / whole) if whole else 1.0


def _kept(counts: np.ndarray) -> float:
    return _ratio(counts[:, CLOSE].sum(), counts[:, WANTED].sum())


def _kept_exactly(counts: np.ndarray) -> float:
    return _ratio(counts[:, HITS].sum(), counts[:, WANTED].sum())


def _kept_outside_commonest(counts: np.ndarray) -> float:
    return _kept(np.delete(counts, counts[:, WANTED].argmax(), 0))


def _f1(counts: np.ndarray) -> float:
    return _ratio(2 * counts[:, CLOSE].sum(), counts[:, WANTED:FIRM].sum())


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


_RARE_CLASSES = "the same class outside the commonest", _kept_outside_commonest, 60
_EITHER_SIDE = "recall or precision", _lower_of_recall_and_precision
_PIXELS = "F1 of the pixels", _f1, 75
_OBJECTS = "IoU of the objects", _mean_overlap_of_objects, 68
SAME_CLASS = Rule(
    "the same class", _kept, 70, *_RARE_CLASSES, part_floor=4, chooses=True, basis=Basis.ONE_CLASS, metric="top1"
)
SAME_TOKENS = Rule("the same tokens", _kept, 70, *_RARE_CLASSES, part_floor=4, chooses=True, basis=Basis.ONE_CLASS)
SAME_RANKING = Rule("overlap of the rankings", _kept, 62, "the same first place", _kept_exactly, 50, basis=Basis.RANKS)
SAME_MASKS = Rule(
    "mean IoU", _mean_overlap, 70, *_OBJECTS, chooses=True, has_regions=True, basis=Basis.CLASS_MAP, metric="miou"
)
SAME_OVERLAPPING_MASKS = Rule(
    "mean IoU", _mean_overlap_of_all, 68, *_PIXELS, has_regions=True, basis=Basis.THRESHOLD, metric="miou"
)
SAME_LABELS = Rule("F1 of the labels", _f1, 72, *_EITHER_SIDE, 68, part_floor=6, basis=Basis.THRESHOLD, metric="f1")
SAME_BOXES = Rule("F1 of the boxes over IoU 0.5 to 0.95", _f1, 60, *_EITHER_SIDE, 72, basis=Basis.BOXES, metric="map")
SAME_TEXT = Rule("F1 of the text", _f1, 90, *_EITHER_SIDE, 85, basis=Basis.CLASS_MAP, metric="cer")
SAME_ENTRIES = Rule("F1 of the entries", _f1, 70, *_EITHER_SIDE, 65)
SAME_NEIGHBOURS = Rule("the same nearest neighbours", _f1, 60, *_EITHER_SIDE, 60, part_floor=6, basis=Basis.NEARNESS)
_EACH_CLASS = Detail("the recall of class {}", 20)


def score_of(tallies: Sequence[Tally], rule: Rule) -> float:
    """The percentage of the decisions that survive, with no interval."""
    classes = np.concatenate([[0], *(tally.classes for tally in tallies)])
    counts = np.concatenate([np.zeros((1, 5)), *(tally.counts for tally in tallies)])
    return 100 * rule.score(tally_of(classes, *counts.T).counts)


def agreement_of(tallies: Sequence[Tally], rule: Rule, outputs: tuple[str, ...]) -> Agreement:
    # A row for each class that a sample has. A table of samples × classes would be huge for a vocabulary.
    rows = np.concatenate([np.zeros((1, 5)), *(tally.counts for tally in tallies)])
    classes, numbers = np.unique(np.concatenate([[0], *(tally.classes for tally in tallies)]), return_inverse=True)
    samples = np.repeat([0, *range(len(tallies))], [1, *(len(tally.classes) for tally in tallies)])

    def by_class(counts: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(numbers, column, len(classes)) for column in counts.T], 1)

    total = by_class(rows)
    independent = by_class(rows.clip(max=_DECISIONS_A_MASK)) if rule.has_regions else total
    if rule.has_regions and rule.chooses:
        independent = np.delete(independent, total[:, WANTED].argmax(), 0)
    firm = independent[:, FIRM]
    is_varied = rule.has_regions or not rule.chooses or firm.sum() - firm.max() >= _FEWEST_OF_OTHER_CLASSES
    # Ties are no evidence, but they are decisions, and so is what only the other model found.
    if (made := int(independent[:, WANTED:FIRM].sum(0).max())) < _FEWEST:
        return Agreement(outputs, int(firm.sum()), False, None, None, rule.part_floor)
    # Decisions on one sample go together, so the resampling draws whole samples.
    random, chances = np.random.default_rng(0), np.full(len(tallies), 1 / len(tallies))
    drawn = (by_class(rows * random.multinomial(len(tallies), chances)[samples, None]) for _ in range(_RESAMPLES))
    ranges = np.percentile([(rule.score(counts), rule.of_rare(counts)) for counts in drawn], [2.5, 97.5], axis=0)

    def share(measure: str, value: float, floor: float, count: int, resampled: np.ndarray) -> Share:
        # Resampling sees no doubt where nothing was lost, and Wilson's interval does.
        ends = (*wilson_of(value, max(1, count)), *100 * resampled)
        return Share(measure, 100 * value, (float(min(ends)), float(max(ends))), floor)

    wanted = total[:, WANTED]
    rare = min(made, int(wanted.sum() - wanted.max())) if rule.of_rare is _kept_outside_commonest else made
    of_rare = share(rule.rare_measure, rule.of_rare(total), rule.rare_floor, rare, ranges[:, 1])
    return Agreement(
        outputs,
        int(firm.sum()),
        bool(firm.sum() >= _ENOUGH and is_varied),
        share(rule.measure, rule.score(total), rule.floor, made, ranges[:, 0]),
        of_rare if rare >= _FEWEST else None,
        rule.part_floor,
        tuple(_worst_groups(tallies, has_classes=len(classes) > 1)),
    )


def _worst_groups(tallies: Sequence[Tally], has_classes: bool) -> Iterator[Share]:
    """For each detail, its worst group. A sample counts once in a group, since its entries go together."""
    found: dict[Detail, list[np.ndarray]] = {}
    for tally in tallies:
        counts, is_firm = tally.counts[tally.counts[:, FIRM] > 0], tally.counts[:, FIRM] > 0
        of_classes = Kept(_EACH_CLASS, tally.classes[is_firm], counts[:, HITS] / counts[:, WANTED])
        for kept in (kept for kept in (*tally.details, *[of_classes] * has_classes) if len(kept.groups)):
            groups, means, _ = _means(kept.groups, kept.shares)
            found.setdefault(kept.detail, []).append(np.stack([groups, means]))
    for detail, parts in found.items():
        scored = zip(*_means(*np.concatenate(parts, 1)), strict=True)
        shares = (
            Share(detail.measure.format(int(at)), 100 * mean, wilson_of(mean, n), detail.floor)
            for at, mean, n in scored
        )
        yield min(shares, key=lambda share: (not share.is_surely_lost, share.interval[1], share.value))


def _means(groups: np.ndarray, values: np.ndarray) -> tuple[list[float], list[float], list[int]]:
    found, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    return found.tolist(), (np.bincount(numbers, values) / sizes).clip(0, 1).tolist(), sizes.tolist()
