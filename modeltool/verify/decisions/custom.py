"""The user's own decoder: a function from a batch's outputs to each sample's decision."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from modeltool.core.errors import InputError
from modeltool.core.output_spec import OutputSpec
from modeltool.core.usercode import user_code
from modeltool.verify.decisions import detections, masks, tokens
from modeltool.verify.decisions.base import Decoder, Section, Seen, channels_last
from modeltool.verify.judging import agreement
from modeltool.verify.judging.agreement import Tally, tally_of_choices, tally_of_matches


def decisions_of(function: Callable[..., Any], seen: Seen) -> list[Any]:
    """Call the function as --metric is called: with the lone output, or with a dict of them."""
    with user_code("The --decode function"):
        given = {name: np.array(array) for name, array in seen.outputs.items()}  # copies, which it may change
        items = [_plain(item) for item in function(next(iter(given.values())) if len(given) == 1 else given)]
    if len(items) != seen.count:
        raise InputError(f"The --decode function gave {len(items)} decisions for {seen.count} samples. Give one each.")
    return items


def _plain(item: Any) -> Any:
    if isinstance(item, Mapping):
        boxes = np.asarray(item["boxes"], np.float64).reshape(-1, 4)
        return np.column_stack(
            [boxes, item.get("scores", np.ones(len(boxes))), item.get("labels", np.zeros(len(boxes)))]
        )
    return item if isinstance(item, str | set | frozenset) else np.asarray(item)


def as_boxes(item: np.ndarray) -> np.ndarray:
    if not item.size:
        return np.zeros((0, 6))
    if item.ndim != 2 or item.shape[1] not in (4, 5, 6):
        raise InputError(
            f"The --decode function gave floats of the shape {item.shape}. Give x1, y1, x2, y2, score, class."
        )
    return np.hstack([item, np.tile([1.0, 0.0][item.shape[1] - 4 :], (len(item), 1))])


def _match_classes(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], _: OutputSpec) -> Iterator[Tally]:
    numbers: dict[Hashable, int] = {}
    for pair in zip(reference, other, strict=True):
        yield tally_of_choices(*(np.array([numbers.setdefault(choice.item(), len(numbers))]) for choice in pair))


def _match_texts(reference: Sequence[Any], other: Sequence[Any], _: OutputSpec) -> Iterator[Tally]:
    return (tokens.tally_of_texts(list(ours), list(theirs)) for ours, theirs in zip(reference, other, strict=True))


def _match_sets(reference: Sequence[set], other: Sequence[set], _: OutputSpec) -> Iterator[Tally]:
    return (tally_of_matches(len(a & b), len(a), len(b)) for a, b in zip(reference, other, strict=True))


def _match_boxes(reference: Sequence[np.ndarray], other: Sequence[np.ndarray], spec: OutputSpec) -> Iterator[Tally]:
    return detections.match(list(map(as_boxes, reference)), list(map(as_boxes, other)), spec)


def decoder_for(function: Callable[..., Any], name: str, batches: Sequence[Seen]) -> Decoder:
    """The form of the first decision that is not empty says how decisions are matched."""

    def sections(spec: OutputSpec) -> list[Section]:
        def section(output: str) -> Section:
            return Section(output, lambda seen: channels_last(seen.rows(output), -1))

        return [section(output) for output in spec.outputs if batches[0].outputs[output].dtype.kind == "f"]

    items = (item for seen in batches for item in decisions_of(function, seen))
    item = next(
        (item for item in items if (item.size if isinstance(item, np.ndarray) else len(item))), np.zeros((0, 6))
    )
    base = Decoder(name, "", (), lambda *_: None, sections, lambda seen, _: decisions_of(function, seen))
    if isinstance(item, set | frozenset):
        return replace(base, kind="sets of labels", match=_match_sets, rule=agreement.SAME_LABELS)
    if isinstance(item, str) or item.ndim == 1:
        return replace(base, kind="token sequences", match=_match_texts, rule=agreement.SAME_TEXT)
    if item.ndim == 0:
        return replace(base, kind="chosen classes", match=_match_classes, rule=agreement.SAME_CLASS)
    if item.dtype.kind == "f":
        return replace(base, kind="detections", match=_match_boxes, rule=agreement.SAME_BOXES)
    return replace(base, kind="masks", match=masks.match, rule=agreement.SAME_MASKS)
