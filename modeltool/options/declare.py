"""Declaring an option, and checking the values that are given for it.

An option is a field of a frozen dataclass. Its flag, its config key and its typed keyword all come from that field.
pydantic is imported only to check values, so that --help stays quick.
"""

import functools
import math
import os
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, TypeVar, cast

from annotated_types import Interval, Len

from modeltool.core.errors import InputError, nearest
from modeltool.core.usercode import parse_arguments

Group = TypeVar("Group")


def option(text: str, metavar: str = "", default: Any = None, *, flag: str | bool = True) -> Any:
    """An option with its help. `flag` spells the flag where the name does not, and False leaves it out."""
    return field(default=default, metadata={"help": text, "metavar": metavar, "flag": flag})


def repeatable(text: str, metavar: str, empty: Callable[[], Any] = tuple, *, flag: str | bool = True) -> Any:
    """An option whose flag may be given several times."""
    return field(default_factory=empty, metadata={"help": text, "metavar": metavar, "flag": flag, "multiple": True})


def bare_type(kind: Any) -> Any:
    """The type without its constraints, and without None."""
    while typing.get_origin(kind) in (typing.Annotated, typing.Union, types.UnionType):
        kind = typing.get_args(kind)[0]
    return kind


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class ReadBy:
    """An annotation: the function that turns what a user may write into the declared type."""

    function: Callable[[Any], Any]

    def __get_pydantic_core_schema__(self, source: Any, handler: Any) -> Any:
        from pydantic import BeforeValidator

        return BeforeValidator(self.function).__get_pydantic_core_schema__(source, handler)


def listed(value: Any) -> Any:
    return (value,) if isinstance(value, str | int | float) else value


def numbers(value: Any) -> Any:
    if isinstance(value, str):
        return value.lower().strip("[]() ").replace("x", " ").replace("×", " ").replace(",", " ").split()
    return listed(value.tolist() if hasattr(value, "tolist") else value)


def shapes(value: Any) -> Any:
    if isinstance(value, list | tuple) and value and all(isinstance(size, int) for size in value):
        value = [value]
    if not isinstance(value, str | list | tuple):
        return value
    return ["x".join(map(str, shape)) if isinstance(shape, list | tuple) else shape for shape in listed(value)]


def pairs(value: Any) -> Any:
    if not isinstance(value, str | list | tuple):
        return value
    if any("=" not in str(pair) for pair in listed(value)):
        raise ValueError("write it as OLD=NEW")
    return dict(pair.split("=", 1) for pair in listed(value))


def dotted(value: Any) -> Any:
    """Undo the nesting that TOML gives to a key with a dot and no quotes."""
    if not isinstance(value, Mapping):
        return value
    flat: dict[str, Any] = {}
    for name, item in value.items():
        inner = dotted(item) if isinstance(item, Mapping) else None
        flat |= {name: item} if inner is None else {f"{name}.{key}": limit for key, limit in inner.items()}
    return flat


def arguments(value: Any) -> Any:
    return parse_arguments(value) if isinstance(value, list | tuple) else value


def path_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Count = Annotated[int, Interval(gt=0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Percent = Annotated[float, Interval(ge=0, le=100)]
Finite = Annotated[float, Interval(gt=-math.inf, lt=math.inf)]
Amount = Annotated[float, Interval(ge=0, lt=math.inf)]
Positive = Annotated[float, Interval(gt=0, lt=math.inf)]
Names = Annotated[tuple[str, ...], ReadBy(listed)]
Counts = Annotated[tuple[Count, ...], ReadBy(numbers)]
Side = Annotated[int, Interval(gt=0, le=16384)]
Size = Annotated[tuple[Side, ...], Len(1, 2), ReadBy(numbers)]
PathText = Annotated[str, ReadBy(path_text)]
Code = str | Callable[..., Any]  # a name, such as file.py:function, or the callable itself


def option_names(group: Any) -> list[str]:
    return [declared.name for declared in fields(group)]


def check_names(options: Mapping[str, Any], *groups: Any, place: str = "") -> None:
    known = [name for group in groups for name in option_names(group)]
    for name in options:
        if name not in known:
            raise InputError(f"Unknown option '{name}'{place}.{nearest(name, known)}")


@functools.cache
def _reader(group: Any) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(group)


def pick(group: type[Group], options: Mapping[str, Any], place: str = "") -> Group:
    """Validate the options that belong to one group. None stands for the default."""
    from pydantic import ValidationError

    given = {name: options[name] for name in option_names(group) if options.get(name) is not None}
    try:
        return _reader(cast(Any, group)).validate_python(given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        cause = first["msg"].removeprefix("Value error, ")
        if len(first["loc"]) > 2 and isinstance(first["loc"][1], int):  # a key of one table in a list
            cause = f"'{first['loc'][-1]}' of number {first['loc'][1] + 1}: {cause}"
        raise InputError(f"Bad value {given.get(name)!r} for '{name}'{place}: {cause}.") from error
