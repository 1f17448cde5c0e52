"""Pairing two lists of detections by overlap. Near-equal scores swap places at the slightest difference."""

from collections.abc import Mapping

import numpy as np

Outputs = Mapping[str, np.ndarray]
_LEAST_OVERLAP = 0.5
_BLOCK = 512  # each row of one list is held against at most this many of the other


def aligned(reference: Outputs, other: Outputs) -> tuple[Outputs, Outputs]:
    """Both, with the rows of each group of `boxes`, `scores` and their like in matching order."""
    ours, theirs = dict(reference), dict(other)
    for prefix in (name.removesuffix("boxes") for name in reference if name.endswith("boxes")):
        if all(_is_list(side, prefix) for side in (reference, other)):
            _align(ours, theirs, prefix)
    for name in reference.keys() & other.keys():
        if is_ranked(reference[name]) and is_ranked(other[name]) and reference[name].shape == other[name].shape:
            theirs[name] = np.stack(list(map(_in_order_of, reference[name], other[name])))
    return ours, theirs


def is_ranked(array: np.ndarray) -> bool:
    """Whether each sample has rows of a box, a score and a class number, from the best score down."""
    if np.ndim(array) != 3 or array.dtype.kind != "f" or array.shape[2] < 6 or not array.size:
        return False
    scores, labels = array[..., 4], array[..., 5]
    return bool((np.diff(scores, prepend=1, append=0) <= 0).all() and (labels == labels.round()).all())


def _in_order_of(reference: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The nearest row to each of the reference's. One that ties with the last may be absent: only its score counts."""
    gaps = np.abs(reference[:, None, :5] - rows[:, :5]).sum(-1, np.float64) + 1e6 * (reference[:, 5:6] != rows[:, 5])
    ordered, is_tied = rows[gaps.argmin(1)], reference[:, 4] < 1.01 * reference[-1, 4] + 1e-6
    ordered[is_tied] = np.column_stack([reference[:, :4], rows[:, 4], reference[:, 5:]])[is_tied]
    return ordered


def _is_list(outputs: Outputs, prefix: str) -> bool:
    boxes, scores = outputs.get(f"{prefix}boxes"), outputs.get(f"{prefix}scores")
    if boxes is None or scores is None or boxes.shape != (*scores.shape, 4) or scores.ndim not in (1, 2):
        return False
    return bool(np.isfinite(boxes).all() and np.isfinite(scores).all())


def _align(ours: dict[str, np.ndarray], theirs: dict[str, np.ndarray], prefix: str) -> None:
    sides, scores = (ours, theirs), f"{prefix}scores"
    shapes = [side[scores].shape for side in sides]
    if shapes[0][:-1] != shapes[1][:-1]:
        return
    names = [
        name
        for name in ours
        if name.startswith(prefix)
        and all(name in s and s[name].shape[: len(n)] == n for s, n in zip(sides, shapes, strict=True))
    ]
    results: list[dict[str, list[np.ndarray]]] = [{name: [] for name in names} for _ in sides]
    for image in np.ndindex(shapes[0][:-1]):
        first, second = ({name.removeprefix(prefix): side[name][image] for name in names} for side in sides)
        rows = matches(first, second)
        for result, own, matched in zip(results, (first, second), rows, strict=True):
            for name in names:
                result[name].append(own[name.removeprefix(prefix)][matched])
        # A detection with no partner is wrong by as much as its score exceeds the cut-off. That is taken to be the
        # lowest score of either list, so only the very last detection may go missing unnoticed.
        both = np.concatenate([first["scores"], second["scores"]])
        cut_off = both.min() if len(first["scores"]) and len(second["scores"]) else 0
        for at, own in enumerate((first, second)):
            lonely = np.delete(own["scores"], rows[at])
            results[at][scores].append(lonely)
            results[1 - at][scores].append(np.full_like(lonely, cut_off))
    for side, result in zip(sides, results, strict=True):
        side |= {name: np.concatenate(parts) for name, parts in result.items()}


def overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of each of the first boxes with each of the second, both as x1, y1, x2, y2."""
    return paired_overlaps(first[:, None], second[None])


def paired_overlaps(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The IoU of boxes in the same places. Equal boxes overlap wholly, even with no area."""
    ours, theirs = first.astype(np.float64), second.astype(np.float64)
    sides = np.minimum(ours[..., 2:], theirs[..., 2:]) - np.maximum(ours[..., :2], theirs[..., :2])
    shared = sides.clip(min=0).prod(-1)
    areas = sum((boxes[..., 2:] - boxes[..., :2]).clip(min=0).prod(-1) for boxes in (ours, theirs))
    if np.all(areas):
        return shared / (areas - shared)
    is_same = np.isclose(ours, theirs, rtol=1e-4, atol=1e-3).all(-1)
    return np.where(is_same, 1, shared / np.maximum(areas - shared, 1e-30))


def matches(first: Outputs, second: Outputs) -> np.ndarray:
    """Pair two lists of detections, as two rows of indices. Time and memory are linear in their length."""
    names = ["boxes", "scores", *["labels"] * ("labels" in first and first["labels"].ndim == 1)]
    left, found = [np.argsort(-side["scores"], kind="stable") for side in (first, second)], [np.zeros((2, 0), np.int64)]
    if len(left[0]) == len(left[1]) > _BLOCK:  # a row for each anchor stays in its place
        is_same = paired_overlaps(first["boxes"], second["boxes"]) > 0.9
        is_same &= first["labels"] == second["labels"] if "labels" in names else True
        left, found = [rows[~is_same[rows]] for rows in left], [np.tile(np.flatnonzero(is_same), (2, 1))]
    while len(left[0]) and len(left[1]):  # a partner has a like score, so blocks from the best down will hold both
        blocks = ({n: side[n][rows[:_BLOCK]] for n in names} for side, rows in zip((first, second), left, strict=True))
        pairs = _greedy_pairs(*blocks)
        found.append(np.stack([rows[paired] for rows, paired in zip(left, pairs, strict=True)]))
        if max(map(len, left)) <= _BLOCK:
            break
        left = [
            np.delete(rows, paired)[max(0, _BLOCK // 2 - len(paired)) :]
            for rows, paired in zip(left, pairs, strict=True)
        ]
    return np.concatenate(found, 1)


def _greedy_pairs(first: Outputs, second: Outputs) -> np.ndarray:
    """The most overlap and the nearest scores go first."""
    overlap = paired_overlaps(first["boxes"][:, None], second["boxes"][None])
    if "labels" in first:
        overlap *= first["labels"][:, None] == second["labels"]
    candidates = np.argwhere(overlap >= _LEAST_OVERLAP)
    rows, columns = candidates.T
    likeness = overlap[rows, columns] - np.abs(first["scores"][rows] - second["scores"][columns])
    pairs: dict[int, int] = {}
    taken = set()
    for row, column in candidates[np.argsort(-likeness, kind="stable")].tolist():
        if row not in pairs and column not in taken:
            pairs[row] = column
            taken.add(column)
    return np.array([list(pairs), list(pairs.values())], np.int64)
