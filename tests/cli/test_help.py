"""The help: the commands by their job, a screen for -h, and everything for --help."""

import inspect
import re
import shlex

import pytest
from support import cli

from modeltool.cli.main import main


@pytest.fixture(autouse=True)
def _narrow_terminal(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def test_the_overview_says_where_to_start_and_describes_each_command_in_full():
    text = cli("--help").stdout
    assert text.index("Start here") < text.index("  quantize  ") < text.index("  absorb-bn  ") and "--version" in text
    for name, command in main.commands.items():
        assert re.findall(rf"^  {name}  +(.*)", text, re.MULTILINE) == inspect.cleandoc(command.help).splitlines()[:1]


@pytest.mark.parametrize("name", main.commands)
def test_the_short_help_fits_a_screen_and_its_examples_parse(name):
    lines = cli(name, "-h").stdout.splitlines()
    assert len(lines) <= 28 and max(map(len, lines)) <= 80
    examples = [shlex.split(line)[2:] for line in lines if line.startswith(f"  modeltool {name}")]
    assert examples
    for arguments in examples:
        main.commands[name].make_context(name, arguments)


@pytest.mark.parametrize("name", main.commands)
def test_the_long_help_has_every_option_once_in_small_groups(name):
    groups = [re.findall(r"^  (-[\w-]+)", group, re.MULTILINE) for group in cli(name, "--help").stdout.split("\n\n")]
    declared = [option.opts[0] for option in main.commands[name].params if option.param_type_name == "option"]
    assert sorted(flag for group in groups for flag in group) == sorted(declared)
    assert max(map(len, groups)) <= 24
