"""Making Click's flags from the options' declarations. Each defaults to None, so that the config can fill it in."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import MISSING, Field, fields, is_dataclass
from typing import Any

import click

from modeltool.cli.help import OWN, Flag
from modeltool.options.declare import bare_type, flag_of

Decorator = Callable[[Any], Any]


def option(*names: str, section: str = OWN, **more: Any) -> Decorator:
    return click.option(*names, cls=Flag, section=section, **more)


def value(name: str, metavar: str | None, text: str, *target: str, **more: Any) -> Decorator:
    if (metavar or "").startswith(("PATH", "FILE", "FOLDER", "DATA", "MODEL", "OTHER")):
        more["type"] = click.Path(readable=False)  # so that the shell completes file names
    return option(*name.split(), *target, metavar=metavar, help=text, default=None, **more)


def switch(name: str, text: str, *target: str, section: str = OWN) -> Decorator:
    return option(name, *target, is_flag=True, default=None, help=text, section=section)


def choice(name: str, choices: str, text: str, *target: str) -> Decorator:
    return value(name, None, text, *target, type=click.Choice(choices.split()))


def declared_flag(declared: Field[Any], section: str) -> Decorator:
    facts, kind, name = declared.metadata, bare_type(declared.type), declared.name
    text, spelling = facts["help"], flag_of(name) if facts["flag"] is True else facts["flag"]
    if kind is bool:  # the config can set it too, so it has a --no- form
        return switch(spelling if "/" in spelling else f"{spelling}/--no-{spelling[2:]}", text, name, section=section)
    if facts.get("multiple"):
        return value(spelling, facts["metavar"], f"{text} Repeatable.", name, multiple=True, section=section)
    if declared.default not in (None, (), MISSING):
        text += f" Default: {declared.default}."
    if typing.get_origin(kind) is typing.Literal:
        choices = typing.get_args(kind)
        kind = click.Choice(choices) if isinstance(choices[0], str) else int
    elif kind not in (int, float):
        kind = str
    return value(spelling, facts["metavar"] or None, text, name, type=kind, section=section)


def title_of(group: type) -> str | None:
    """A group that several commands share has a title: the one word that its docstring starts with."""
    title = (group.__doc__ or "").partition("\n")[0]
    return title if title.isalpha() else None


def flags_of(group: Any) -> list[Decorator]:
    homes = {name: base for base in reversed(group.__mro__) for name in inspect.get_annotations(base)}
    shown = [declared for declared in fields(group) if declared.metadata["flag"]]
    return [declared_flag(declared, title_of(homes[declared.name]) or OWN) for declared in shown]


def _for_the_session(context: click.Context, option: click.Parameter, given: object) -> None:
    """Keep a flag that is about printing, which the command's function does not take."""
    context.meta[str(option.name)] = given


DATA = value("--data", "DATA", "To measure on: a folder, label list, array file, tar, Parquet, or FILE.py:factory.")
CALIB = value("--calib", "DATA", "To calibrate or train on, in any form that --data takes. Needs no labels.")
OUTPUT = value("-o --output", "PATH", "The result. Default: beside the model.")
DEVICE = value("--device", "DEVICE", "cpu, cuda or cuda:N. Default: cpu.")
VERBOSE = option(
    "-v", "--verbose", is_flag=True, expose_value=False, callback=_for_the_session, help="Add the report's tables."
)
COMMON = (
    option("--json", "as_json", is_flag=True, help="Print one JSON document, and nothing else, on stdout."),
    value("--log-file", "FILE", "Append every message, with its time.", expose_value=False, callback=_for_the_session),
)


def using(*given: Any) -> Decorator:
    """Give a command these flags, and those of these groups of options."""
    flags = [flag for item in given for flag in (flags_of(item) if is_dataclass(item) else [item])]

    def decorate(function: Any) -> Any:
        for flag in reversed((*flags, *COMMON)):
            function = flag(function)
        return function

    return decorate
