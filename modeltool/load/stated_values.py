"""Reading one value that a training run saved. Each reader gives None for a value of another kind."""

import re
from collections.abc import Callable, Sequence
from typing import Any

Size = tuple[int, int]
Numbers = tuple[float, ...]

_SIDES = range(8, 4097)
_MOST_CLASSES = 10**6
_TASKS = {
    "singlelabel": "classification",
    "multiclass": "classification",
    "multilabel": "multilabel",
    "regression": "regression",
}


def as_side(value: Any) -> int | None:
    is_whole = type(value) is int or (type(value) is float and value.is_integer())
    return int(value) if is_whole and int(value) in _SIDES else None


def as_sides(value: Any) -> tuple[int, ...] | None:
    """One side, or the height and width in a shape that may have a batch and channels too."""
    if isinstance(value, str):
        value = (
            [int(part) for part in re.findall(r"\d+", value)] if re.fullmatch(r"\d{1,5}([x×]\d{1,5})+", value) else []
        )
    if isinstance(value, dict):
        value = [value.get("height"), value.get("width")] if "height" in value else value.get("shortest_edge")
    sizes = list(value) if isinstance(value, list | tuple) else [value]
    if len(sizes) == 4:
        sizes = sizes[1:]
    if len(sizes) == 3 and sizes[0] in (1, 2, 3, 4):
        sizes = sizes[1:]
    elif len(sizes) == 3 and sizes[2] in (1, 2, 3, 4):
        sizes = sizes[:2]
    sides = [as_side(size) for size in sizes]
    return tuple(filter(None, sides)) if len(sides) in (1, 2) and None not in sides else None


def as_size(value: Any) -> Size | None:
    return (sides[0], sides[-1]) if (sides := as_sides(value)) else None


def several_sides(value: Any) -> Size | None:
    return as_size(value) if isinstance(value, list | tuple) and len(value) > 1 else None


def width_first(value: Any) -> Size | None:
    return (size[1], size[0]) if (size := as_size(value)) else None


def as_share(value: Any) -> float | None:
    return float(value) if type(value) in (int, float) and 0.5 <= value <= 1.25 else None


def task_named(value: Any) -> str | None:
    words = re.sub(r"[\W_]|classification", "", value.lower()) if isinstance(value, str) else ""
    return _TASKS.get(words)


def one_of(words: Sequence[str]) -> Callable[[Any], str | None]:
    def read(value: Any) -> str | None:
        word = value.rpartition(".")[2].lower() if isinstance(value, str) else None
        return word if word in words else None

    return read


def if_it_is(switch: bool, meaning: str) -> Callable[[Any], str | None]:
    return lambda value: meaning if value is switch else None


def color_named(value: Any) -> str | None:
    word = re.sub("8$", "", value.rpartition(".")[2].lower()) if isinstance(value, str) else ""
    if re.fullmatch("gr[ae]y(scale)?|l", word):
        return "grey"
    return word if word in ("rgb", "bgr") else None


def as_numbers(value: Any) -> Numbers | None:
    values = list(value) if isinstance(value, list | tuple) else [value]
    if not values or not all(type(item) in (int, float) and abs(item) <= 2**16 for item in values):
        return None
    numbers = tuple(float(f"{item:.6g}") for item in values)  # a float32 tensor's 0.485 is that of a list
    return numbers[:1] if len(set(numbers)) == 1 and len(numbers) <= 4 else numbers


def has_three_numbers(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3 and as_numbers(value) is not None


def per_channel(channels: int, is_sure: bool) -> Callable[[Any], Numbers | None]:
    """A lone number under a bare `mean` or `std` may be about a regressor's labels, unless it suits only pixels."""

    def read(value: Any) -> Numbers | None:
        numbers = as_numbers(value)
        count = len(value) if isinstance(value, list | tuple) else 1
        if numbers is None or count not in (1, channels):
            return None
        is_of_pixels = numbers[0] in (0.5, 127.5) or (channels == 1 and 0 <= numbers[0] <= 1)
        return numbers if is_sure or count > 1 or is_of_pixels else None

    return read


def named_normalisation(value: Any) -> tuple[Numbers, Numbers] | None:
    if isinstance(value, str) and value.lower() == "imagenet":
        return (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    if isinstance(value, str) and value.lower() == "inception":
        return (0.5,), (0.5,)
    if isinstance(value, list | tuple) and len(value) == 2 and all(isinstance(part, list | tuple) for part in value):
        mean, std = map(as_numbers, value)
        return (mean, std) if mean and std and min(std) > 0 else None
    return None


def as_class_names(value: Any) -> tuple[str, ...] | None:
    """The names in a list, or in a map between names and the numbers from 0, either way round."""
    if not isinstance(value, list | tuple | dict) or not 0 < len(value) <= _MOST_CLASSES:
        return None
    if not isinstance(value, dict):
        return tuple(value) if all(isinstance(name, str) for name in value) else None
    if all(type(number) is int for number in value.values()):
        by_number = {str(number): name for name, number in value.items()}
    else:
        by_number = {str(number): name for number, name in value.items()}
    names = [by_number.get(str(number)) for number in range(len(value))]
    return tuple(map(str, names)) if all(isinstance(name, str | int) for name in names) else None
