"""Images and plain numbers. They hold no decisions, so only their worst part judges them."""

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Section, Seen, channels_last
from modeltool.verify.decisions.masks import SEGMENTERS
from modeltool.verify.decisions.scores import are_rivals, competition, is_yes_or_no, sums_to_one
from modeltool.verify.judging.known import follows_input

_MOST_COORDINATES = 2048
_FEWEST_ROWS = 8


def recognise_images(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    axis = 1 if array.ndim == 4 and array.shape[1] <= 4 else -1
    if array.ndim != 4 or array.shape[axis] > 4:
        return None
    follows, rows = follows_input(clues.batches[0].inputs, channels_last(array, axis)), clues.columns(name, axis)
    width, given = array.shape[axis], next(iter(clues.batches[0].inputs.values()))
    is_alike = width in (*given.shape[1:2], *given.shape[-1:]) and rows.std() < 2 * given.std()
    # The scores of a mask can follow the picture too, where the objects are the bright parts.
    is_decisive = clues.makers.get(name) == "Sigmoid" and is_yes_or_no(clues, name, rows) == Fit.CERTAIN
    competes = are_rivals(rows) or competition(clues, name, rows)[0] == Fit.CERTAIN
    if sums_to_one(rows) or is_decisive or (competes and not is_alike) or SEGMENTERS.search(clues.architecture):
        return Guess(Fit.POSSIBLE, (name,), "its shape", {"axis": axis})
    is_picture = is_alike or width in (1, 3)
    fit = Fit.CERTAIN if follows and is_picture else Fit.LIKELY if follows or width == 3 else Fit.POSSIBLE
    return Guess(fit, (name,), "it follows the input image" if follows else "its shape", {"axis": axis})


def recognise(clues: Clues, name: str) -> Guess:
    details = {"axis": _axis_of_meaning(clues, name)}
    if clues.first(name).ndim <= 2 and clues.has_real_inputs:
        rows = clues.columns(name) if clues.first(name).ndim == 2 else np.ones((1, 1))
        spreads = rows.std(0)
        if len(rows) >= _FEWEST_ROWS and 1 < len(spreads) <= 32 and spreads.max() > 10 * spreads.min():
            return Guess(Fit.CERTAIN, (name,), "columns of different scales", details)
    return Guess(Fit.LIKELY, (name,), "no other kind fits", details)


def _axis_of_meaning(clues: Clues, name: str) -> int:
    """The axis of fixed size along which the values' spread changes most from one index to the next."""
    shapes = [seen.rows(name).shape for seen in clues.batches]
    fixed = [axis for axis in range(1, len(shapes[0])) if len({shape[axis] for shape in shapes}) == 1]
    if len(shapes[0]) <= 2 or not (fixed := [axis for axis in fixed if shapes[0][axis] > 1]):
        return -1
    if len(shapes[0]) >= 4 and shapes[0][1] == 1:
        return 1

    def unevenness(axis: int) -> float:
        spreads = np.nan_to_num(clues.columns(name, axis), posinf=0, neginf=0).std(0)
        steps = np.abs(np.diff(np.log(spreads + 1e-6 * spreads.max() + 1e-30)))
        return float(steps.mean()) + 1 / shapes[0][axis]  # among equals, the shortest

    return max(fixed, key=unevenness)


def sections(spec: OutputSpec) -> list[Section]:
    def points(seen: Seen) -> np.ndarray:
        """Rows of two to four numbers are usually points, of which each may go wrong alone."""
        rows = seen.rows(name)
        return rows.reshape(len(rows), -1)[:, : _MOST_COORDINATES * (rows.ndim == 3 and 2 <= rows.shape[2] <= 4)]

    name = spec.outputs[0]
    whole = Section(name, lambda seen: channels_last(seen.rows(name), spec.axis), is_decided=False, splits=True)
    return [whole, Section(f"{name}, flattened", points, is_decided=False, is_only_channels=True)]


IMAGES = Decoder("images", "images", ("restoration", "regression"), recognise_images, sections)
DECODER = Decoder("numbers", "plain numbers", ("regression", "similarity", "retrieval"), recognise, sections)
