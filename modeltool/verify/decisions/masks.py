"""Masks: a class for each pixel or voxel, as scores or already chosen."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from modeltool.core.output_spec import OutputSpec
from modeltool.verify.decisions import multilabel
from modeltool.verify.decisions.base import Clues, Decoder, Fit, Guess, Section, Seen, channels_last, whole_output
from modeltool.verify.decisions.scores import (
    are_rivals,
    choices,
    competition,
    form_of,
    is_yes_or_no,
    sums_to_one,
    tie_margin,
)
from modeltool.verify.judging.agreement import SAME_MASKS, SAME_OVERLAPPING_MASKS, Detail, Kept, Tally, tally_of_choices
from modeltool.verify.judging.known import follows_input

SEGMENTERS = re.compile(r"deeplab|fcn_|lraspp|semanticsegmentation|segmentation_models")
_TILES, _FEWEST_PIXELS, _PATCHES = 32, 4, Detail("patches of up to {} pixels", 40)
MASK_NAMES = re.compile(r"mask|seg|logits", re.IGNORECASE)


def class_axis(clues: Clues, name: str) -> int:
    """Whether the maps' channels come first or last: the other axes have the proportions of the input's."""
    shape, size = clues.first(name).shape, clues.batches[0].image_size
    if len(shape) == 4 and size and shape[2:] != (1, 1):
        fits_first, fits_last = (_is_in_proportion(sides, size) for sides in (shape[2:], shape[1:3]))
        if fits_first and fits_last:
            return 1 if next(iter(clues.batches[0].inputs.values())).shape[2:] == size else -1
        if fits_first or fits_last:
            return 1 if fits_first else -1
    return -1 if shape[-1] < shape[1] and shape[-1] < shape[-2] <= 4 * shape[1] else 1


def _is_in_proportion(sides: tuple[int, ...], size: tuple[int, int]) -> bool:
    return sides[0] * size[1] == sides[1] * size[0]


def _has_queries(clues: Clues, name: str) -> bool:
    """Whether each map belongs to an instance, which has a row of scores in another output. They are no rivals."""
    count, outputs = clues.first(name).shape[1], clues.batches[0].outputs.values()
    return (
        MASK_NAMES.search(name) is not None
        and count > 4
        and any(array.ndim == 3 and array.shape[1] == count for array in outputs)
    )


def recognise(clues: Clues, name: str) -> Guess | None:
    array, seen = clues.first(name), clues.batches[0]
    if array.dtype.kind != "f":
        is_map = array.ndim >= 3 and seen.image_size is not None and min(array.shape[-2:]) >= 8
        is_few = is_map and len(np.unique(array)) <= 200 and not follows_input(seen.inputs, array[..., None])
        return Guess(Fit.CERTAIN if is_few else Fit.POSSIBLE, (name,), "a class for each pixel") if is_map else None
    if array.ndim not in (4, 5) or _has_queries(clues, name):
        return None
    axis = class_axis(clues, name)
    if min(channels_last(array, axis).shape[1:3]) < 2:
        return None
    rows = clues.columns(name, axis)
    if rows.shape[1] > 1:
        fit, evidence = competition(clues, name, rows)
        if fit == Fit.LIKELY and not are_rivals(rows):  # feature maps and heat maps have one scale too
            fit = Fit.POSSIBLE
    elif form_of(rows) == "probabilities":
        fit, evidence = is_yes_or_no(clues, name, rows), "a sigmoid on each pixel"
    else:
        is_split = rows.min() < -1 and not follows_input(seen.inputs, channels_last(array, axis))
        fit, evidence = Fit.LIKELY if is_split else Fit.POSSIBLE, "one map with values on both sides of 0"
    is_sigmoid = rows.shape[1] > 1 and form_of(rows) == "probabilities" and not sums_to_one(rows)
    if not is_sigmoid and SEGMENTERS.search(clues.architecture):
        fit, evidence = Fit.CERTAIN, "the architecture"
    elif not is_sigmoid and MASK_NAMES.search(name):
        fit, evidence = Fit.CERTAIN, "its name"
    details = {"scores": form_of(rows), "axis": axis, "classes": rows.shape[1]}
    return None if is_sigmoid else Guess(fit, (name,), evidence, details)


def recognise_overlapping(clues: Clues, name: str) -> Guess | None:
    array = clues.first(name)
    if array.dtype.kind != "f" or array.ndim not in (4, 5) or array.shape[axis := class_axis(clues, name)] < 2:
        return None
    rows = clues.columns(name, axis)
    details = {"scores": form_of(rows), "axis": axis, "classes": rows.shape[1]}
    if _has_queries(clues, name):
        return Guess(Fit.CERTAIN, (name,), "a map for each query", details | {"axis": 1})
    return Guess(is_yes_or_no(clues, name, rows), (name,), "a sigmoid on each map", details)


def decode(seen: Seen, spec: OutputSpec) -> np.ndarray:
    """Samples × pixels… × classes, or samples × pixels… where the model has chosen already."""
    array = seen.rows(spec.outputs[0])
    return channels_last(array, spec.axis) if spec.scores else array


def match(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    tie = tie_margin(reference, spec) if spec.scores else 0
    for ours, theirs in zip(reference, other, strict=True):
        wanted, said, *is_firm = choices(ours, theirs, spec, tie) if spec.scores else (ours.ravel(), theirs.ravel())
        tally, width = tally_of_choices(wanted, said, *is_firm), ours.shape[-2 if spec.scores else -1]
        wanted, said = (tally.classes.searchsorted(side).reshape(-1, width) for side in (wanted, said))
        yield replace(tally, details=(_small_objects(wanted, said, len(tally.classes), *is_firm),))


def _small_objects(wanted: np.ndarray, said: np.ndarray, classes: int, is_firm: np.ndarray | None = None) -> Kept:
    """Whether each patch of a class that lies apart from large regions of it is still there, grouped by its area.

    Pixels are counted in tiles. A patch is what the 3 × 3 tiles around one hold, and its area what 7 × 7 hold.
    """
    side = max(2, wanted.shape[1] // _TILES)
    rows, columns = (np.arange(length) // side for length in wanted.shape)
    shape, tiles = (classes, rows[-1] + 1, columns[-1] + 1), rows[:, None] * (columns[-1] + 1) + columns
    ours, theirs = (
        np.bincount((chosen * np.prod(shape[1:]) + tiles).ravel(), weights, np.prod(shape)).reshape(shape)
        for chosen, weights in ((wanted, is_firm), (said, None))
    )
    is_patch = (ours > 0) & ((near := _around(ours, 1)) >= _FEWEST_PIXELS)
    areas = 4 ** np.ceil(np.log2(_around(ours, 3)[is_patch]) / 2)
    return Kept(_PATCHES, areas, (_around(theirs, 1) >= near / 4)[is_patch])


def _around(counts: np.ndarray, reach: int) -> np.ndarray:
    """The sums over the squares that reach so far from each place."""
    sums, size = np.pad(counts, [(0, 0), *[(reach + 1, reach)] * 2]).cumsum(1).cumsum(2), 2 * reach + 1
    sums = sums[:, size:] - sums[:, :-size]
    return sums[..., size:] - sums[..., :-size]


def sections(spec: OutputSpec) -> list[Section]:
    return whole_output(spec) if spec.scores else []


DECODER = Decoder("masks", "masks", ("segmentation",), recognise, sections, decode, match, SAME_MASKS)
OVERLAPPING = Decoder(
    name="multilabel-masks",
    kind="masks",
    tasks=("segmentation", "multilabel"),
    recognise=recognise_overlapping,
    sections=whole_output,
    decode=decode,
    match=multilabel.match,
    rule=SAME_OVERLAPPING_MASKS,
)
