"""Nothing that was released may go. released.json lists it, and may only grow."""

import dataclasses
import inspect
import json
import typing

import click
import pytest
from support import ROOT

import modeltool
from modeltool.cli.main import main

RELEASED = json.loads((ROOT / "tests/released.json").read_text())


def json_keys(kind, prefix=""):
    """The dotted keys of every document that a report of this type can give."""
    if not dataclasses.is_dataclass(kind):
        return {key for part in typing.get_args(kind) for key in json_keys(part, prefix)}
    shown = [one for one in dataclasses.fields(kind) if one.metadata.get("json", True)]
    keys = {key for one in shown for key in (prefix + one.name, *json_keys(one.type, f"{prefix}{one.name}."))}
    return keys | {prefix + name for name in getattr(kind, "PROPERTIES_IN_JSON", ())}


def keywords(function):
    *named, last = inspect.signature(function).parameters.values()
    if last.kind != last.VAR_KEYWORD:
        return {one.name for one in (*named, last)}
    return {one.name for one in named} | typing.get_args(last.annotation)[0].__annotations__.keys()


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_commands_keep_their_flags_and_choices(command):
    present = set()
    for one in main.commands[command].params:
        choices = one.type.choices if isinstance(one.type, click.Choice) else ()
        present |= {*one.opts, *one.secondary_opts, *(f"{one.opts[-1]}={choice}" for choice in choices)}
    assert set(RELEASED["flags"][command].split()) <= present


def test_public_names_stay():
    assert set(RELEASED["names"].split()) <= set(modeltool.__all__)


@pytest.mark.parametrize("name", RELEASED["keywords"])
def test_functions_keep_their_arguments(name):
    function, positional = getattr(modeltool, name), RELEASED["positional"][name].split()
    assert list(inspect.signature(function).parameters)[: len(positional)] == positional
    assert set(RELEASED["keywords"][name].split()) <= keywords(function)


@pytest.mark.parametrize("name", RELEASED["json"])
def test_reports_keep_their_keys(name):
    assert set(RELEASED["json"][name].split()) <= json_keys(
        inspect.signature(getattr(modeltool, name)).return_annotation
    )
