"""The Python API as an editor and a type checker see it."""

import ast
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from support import ROOT
from test_compatibility import keywords

import modeltool
from modeltool.cli.main import main
from modeltool.options import groups as options
from modeltool.options import keywords as typed
from modeltool.options import regime

GROUPS = {
    "ModelKeywords": options.ModelOptions,
    "DataKeywords": options.DataOptions,
    "FilterKeywords": options.Filter,
    "ScoreKeywords": options.ScoreOptions,
    "ExportKeywords": options.ExportOptions,
    "RecalibrateKeywords": options.RecalibrateOptions,
    "QuantizeKeywords": options.QuantizeOptions,
    "FinetuneKeywords": regime.FinetuneOptions,
    "CompareKeywords": options.CompareOptions,
    "BenchKeywords": options.BenchOptions,
}
ONLY_FOR_PRINTING = {"as_json", "log_file", "style", "wide", "top", "no_cache"}


def literals(kind):
    if typing.get_origin(kind) is typing.Literal:
        return set(typing.get_args(kind))
    return {value for part in typing.get_args(kind) for value in literals(part)}


@pytest.mark.parametrize("name", GROUPS)
def test_typed_keywords_mirror_the_options(name):
    kind, checked = getattr(typed, name), GROUPS[name].__annotations__
    others = [getattr(typed, other).__annotations__.keys() for other in GROUPS if other != name]
    inherited = {key for keys in others if keys < kind.__annotations__.keys() for key in keys}
    assert kind.__annotations__.keys() - inherited == checked.keys() - {"format"}  # which the overloads name
    assert all(literals(kind.__annotations__[key]) == literals(checked[key]) for key in checked.keys() - {"format"})


def test_every_keyword_is_documented():
    for kind in (one for one in ast.parse(Path(typed.__file__).read_text()).body if isinstance(one, ast.ClassDef)):
        for line, after in zip(kind.body, [*kind.body[1:], None], strict=True):
            assert not isinstance(line, ast.AnnAssign) or isinstance(after, ast.Expr), line.target.id


@pytest.mark.parametrize("command", sorted(main.commands.keys() - {"completion"}))
def test_every_flag_is_an_argument_of_the_public_function(command):
    function = getattr(modeltool, {"eval": "evaluate"}.get(command, command.replace("-", "_")))
    assert {one.name for one in main.commands[command].params} - ONLY_FOR_PRINTING <= keywords(function)


def test_every_public_name_loads():
    assert all(getattr(modeltool, name).__doc__ for name in modeltool.__all__)
    with pytest.raises(AttributeError):
        modeltool.quantise  # noqa: B018


def test_mypy_accepts_right_calls_and_flags_wrong_ones():
    pytest.importorskip("mypy")
    right = [
        'modeltool.quantize("m", calib="c").fidelity_db + 1',
        "modeltool.quantize(torch.nn.Linear(1, 1), torch.ones(1), bits=4, mean=[0.5]).kernels",
        'modeltool.quantize("m", format="pth").granularity',
        "modeltool.run().passed, modeltool.run(dry_run=True).steps",
        'report: modeltool.EvalReport = modeltool.evaluate("m", torch.utils.data.TensorDataset())',
    ]
    wrong = [
        'modeltool.quantize("m", bitz=8)',
        "modeltool.quantise",
        'modeltool.quantize("m", calib="c", effort="quick")',
        'modeltool.quantize("m", format="pth").fidelity_db',
        'modeltool.evaluate("m", "d", bits=8)',
        "modeltool.export(3)",
    ]
    Path("use.py").write_text("\n".join(["import modeltool, torch", *right, *wrong]))
    done = subprocess.run(
        [sys.executable, "-m", "mypy", Path("use.py").absolute()], cwd=ROOT, capture_output=True, text=True
    )
    flagged = {int(number) for number in re.findall(r"use.py:(\d+): error", done.stdout)}
    assert flagged == set(range(len(right) + 2, len(right) + len(wrong) + 2)), done.stdout
