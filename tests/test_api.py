"""The Python API as an editor and a type checker see it."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT
from test_compatibility import keywords

import modeltool
from modeltool.cli.main import main

ONLY_FOR_PRINTING = {"as_json", "log_file", "verbose", "style", "wide", "top", "no_cache"}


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
