"""Every message in the source names only flags and keys that work in the command that gives it."""

import ast
import re
import tomllib
from pathlib import Path

import pytest
from support import NET, ROOT, cli, cli_json, refused

from modeltool.cli.advice import spellings, with_owners
from modeltool.cli.main import main
from modeltool.driver.advice import in_config_words
from modeltool.driver.config import SECTIONS, Config
from modeltool.options.declare import option_names, pick

FILLED_IN = "VALUE"  # stands for the fields of an f-string
OF_OTHER_PROGRAMS = {"--upgrade", "--gpus", "--dereference", "--extra_options", "--query-gpu"}
ALL_FLAGS = {flag for command in main.commands.values() for flag in spellings(command)}
EMPTY = Config(Path("modeltool.toml"), {})


def flags(text):
    return set(re.findall(r"(?<![^\s(])--[a-z][\w-]*", text))


def texts_of(node):
    if isinstance(node, ast.JoinedStr):
        yield "".join(part.value if isinstance(part, ast.Constant) else FILLED_IN for part in node.values)
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                yield from texts_of(part.value)
    elif isinstance(node, ast.Constant):
        yield str(node.value)
    elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):  # but for docstrings
        for child in ast.iter_child_nodes(node):
            yield from texts_of(child)


@pytest.fixture(scope="module")
def messages():
    """Each text with a flag and some words, outside of the help."""
    files = [path for path in (ROOT / "modeltool").rglob("*.py") if path.parent.name != "cli"]
    files = [path for path in files if path.name not in ("groups.py", "regime.py", "mentions.py")]
    found = [text for path in files for text in texts_of(ast.parse(path.read_text())) if flags(text) and " " in text]
    assert len(found) > 200
    return found


def without_whole_commands(text):
    """The text but for flags that follow the name of a command, which must have them."""

    def checked(match):
        assert match[2] in spellings(main.commands[match[1]]), text
        return ""

    return re.sub(rf"\b({'|'.join(main.commands)}) (--[\w-]+)", checked, text)


def test_every_flag_exists(messages):
    named = {flag for text in messages for flag in flags(without_whole_commands(text)) if FILLED_IN not in flag}
    assert named - OF_OTHER_PROGRAMS - ALL_FLAGS == set()


@pytest.mark.parametrize("name", main.commands)
def test_a_flag_that_the_command_lacks_is_given_with_one_that_has_it(messages, name):
    for text in messages:
        note = with_owners(text, name, main.commands).removeprefix(text)
        owners = re.findall(r"modeltool (\S+) takes ([^;]*)", note)
        assert all(flags(taken) <= spellings(main.commands[owner]) for owner, taken in owners)
        assert flags(note) == flags(without_whole_commands(text)) & ALL_FLAGS - spellings(main.commands[name]), text


def test_run_gets_a_key_for_every_flag_that_has_one(messages):
    keys = {key for groups in SECTIONS.values() for group in groups for key in option_names(group)}
    for text in messages:
        reworded = in_config_words(text, EMPTY)
        left = flags(without_whole_commands(reworded)) - spellings(main.commands["run"])
        assert not {flag[2:].replace("-", "_") for flag in left} & keys, reworded
        for section, key, value in re.findall(r'\[([a-z]+)\] (\w+)(?: = (\["[^"]*"\]|"[^"]*"|[\w.]*\w))?', reworded):
            (group,) = (group for group in SECTIONS[section] if key in option_names(group))
            is_placeholder = re.search("[A-Z]", value)
            if value and not is_placeholder and (key, value) != ("bits", "16"):  # which only a flag takes
                pick(group, tomllib.loads(f"{key} = {value}"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Pass --effort best, or try --static.", 'Set [quantize] effort = "best", or try [quantize] dynamic = false.'),
        ("Try a lower --speedup or more --minutes.", "Try a lower [prune] speedup or more [prune] minutes."),
        ("Use --loss distill or --bits 8.", 'Use [finetune] losses = ["distill"] or [quantize] bits = 8.'),
        ("'my --data set' is empty. Use --device cpu.", "'my --data set' is empty. Use --device cpu."),
        ("Run modeltool compare --data first.", "Run modeltool compare --data first."),
    ],
)
def test_flags_become_keys(text, expected):
    assert in_config_words(text, EMPTY) == expected


def test_the_errors_warnings_and_doubts_of_a_run_name_keys(arrays):
    model = f"[model]\npath = 'net.pth'\narch = '{NET}'\ninput_shape = '1x3x8x8'\n"
    Path("modeltool.toml").write_text(model)
    assert "Set [data] calib" in refused("run") and not flags(refused("run", "--dry-run"))
    Path("modeltool.toml").write_text(model + "[quantize]\ntarget = 'fp16'\n")
    result = cli("run")
    assert "Without [data] calib" in result.stderr and not flags(result.output)
    assert "Set [data] data to measure it" in cli_json("run")["doubt"]
    assert "Without --calib" in cli("quantize").stderr


def test_another_command_says_where_a_flag_belongs(net):
    error = refused("bench", "net.pth", "--arch", NET, "--input-shape", "1x5x8x8", "--backends", "torch:cpu")
    message, _, note = error.partition("(modeltool")
    assert flags(message) - spellings(main.commands["bench"]) == flags(note) and "bench does not" in note
