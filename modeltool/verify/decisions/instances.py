"""What comes with a detection beside its box: a mask, key points, or numbers of some other kind.

Detections are rows of x1, y1, x2, y2, score, class, and those further columns.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from modeltool.verify.decisions.scores import in_unit_range
from modeltool.verify.judging.agreement import Detail, Kept

_SIDE = 16  # a mask is compared at this many points a side
_REACH = 0.08  # of a box's size; as in COCO's key point similarity, a point that moves so far is kept by e^−½
_TIE = 0.25  # a chance that moves less than this may cross one half
_MASKS = Detail("IoU of the instance masks", 70)
_POINTS, _HIDDEN = Detail("key point {}", 60), Detail("key point {} staying hidden", 60)
_OTHERS = Detail("the further columns of the boxes", 60)


def sampled(maps: np.ndarray, box: np.ndarray, size: tuple[int, int] | None) -> np.ndarray:
    """Maps over an image of this size, at a grid of points in the box. Without a size, they cover just the box."""
    steps, places = (np.arange(_SIDE) + 0.5) / _SIDE, []
    for axis, length in enumerate(maps.shape[-2:]):
        shares = (box[1 - axis] + steps * (box[3 - axis] - box[1 - axis])) / size[axis] if size else steps
        places.append((shares * length).astype(int).clip(0, length - 1))
    return maps[..., places[0][:, None], places[1]].reshape(*maps.shape[:-2], _SIDE**2)


def with_masks(rows: np.ndarray, masks: list[np.ndarray]) -> np.ndarray:
    """The detections, with the chances of their `sampled` masks as their further columns."""
    return np.hstack([rows[:, :6], np.reshape(masks, (len(rows), _SIDE**2))])


def comparison_for(rows: np.ndarray) -> Callable[[np.ndarray, np.ndarray], tuple[Kept, ...]]:
    """Tell from the reference's detections what their further columns are. The result compares paired rows."""
    count = rows.shape[1] - 6
    if not count or not len(rows):
        return lambda *_: ()
    if count == _SIDE**2 and in_unit_range(rows[:, 6:]):
        return _of_masks
    for width in (width for width in (3, 2) if count % width == 0):
        points = rows[:, 6:].reshape(len(rows), -1, width)
        centres, sizes = (rows[:, None, :2] + rows[:, None, 2:4]) / 2, rows[:, None, 2:4] - rows[:, None, :2]
        are_near = (np.abs(points[..., :2] - centres) <= sizes).all(-1).mean() > 0.5
        if (width == 3 and in_unit_range(points[..., 2])) or (are_near and (width == 2 or count % 2)):
            return partial(_of_points, width=width)
    return _of_numbers


def _of_masks(ours: np.ndarray, theirs: np.ndarray) -> tuple[Kept, ...]:
    wanted = ours[:, 6:] > 0.5
    said = np.where(np.abs(ours[:, 6:] - theirs[:, 6:]) < _TIE / 5, wanted, theirs[:, 6:] > 0.5)
    return (Kept(_MASKS, np.zeros(len(ours)), ((wanted & said).sum(1) + 1) / ((wanted | said).sum(1) + 1)),)


def _of_points(ours: np.ndarray, theirs: np.ndarray, width: int) -> tuple[Kept, ...]:
    wanted, said = (rows[:, 6:].reshape(len(rows), (rows.shape[1] - 6) // width, width) for rows in (ours, theirs))
    areas = (ours[:, 2:4] - ours[:, :2]).prod(1, keepdims=True).clip(min=1e-12)
    kept = np.exp(-np.square(wanted - said)[..., :2].sum(-1) / (2 * _REACH**2 * areas))
    is_shown = is_same = np.ones(kept.shape, bool)
    if width == 3 and in_unit_range(wanted[..., 2]):
        is_shown = wanted[..., 2] > 0.5
        is_same = (is_shown == (said[..., 2] > 0.5)) | (np.abs(wanted - said)[..., 2] < _TIE)
    shown, hidden = is_shown.nonzero()[1], (~is_shown).nonzero()[1]
    return Kept(_POINTS, shown, (kept * is_same)[is_shown]), Kept(_HIDDEN, hidden, is_same[~is_shown])


def _of_numbers(ours: np.ndarray, theirs: np.ndarray) -> tuple[Kept, ...]:
    change, size = (np.linalg.norm(rows, axis=1) for rows in (ours[:, 6:] - theirs[:, 6:], ours[:, 6:]))
    return (Kept(_OTHERS, np.zeros(len(ours)), change <= size / 2),)
