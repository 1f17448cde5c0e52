"""What surrounds every command."""

import itertools
import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from support import NET, cli, refused


def test_help_imports_nothing_heavy():
    heavy = "torch numpy onnx pydantic"
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({heavy.split()})); from modeltool.cli.main import main; main()"
    )
    for arguments in (["--help"], ["quantize", "--help"], ["--version"]):
        assert subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).startswith(
            ("Usage", "modeltool")
        )


def test_completion():
    assert "_MODELTOOL_COMPLETE" in cli("completion", "bash").stdout
    typed = {"_MODELTOOL_COMPLETE": "bash_complete", "COMP_WORDS": "modeltool quantize --target x", "COMP_CWORD": "3"}
    code = "from modeltool.cli.main import main; main(prog_name='modeltool')"
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | typed, text=True) == "plain,x86-vnni\n"
    )


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_on_a_terminal_obeys_no_color(no_color):
    reader, writer = pty.openpty()
    code = "from modeltool.cli.session import _coloured; import click; click.echo(_coloured('PASSED'))"
    subprocess.run(
        [sys.executable, "-c", code],
        stdout=writer,
        env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"},
        check=True,
    )
    assert (b"\x1b[" in os.read(reader, 100)) == (not no_color)


def test_off_a_terminal_only_the_log_file_gets_the_chatter(net):
    result = cli("export", "net.pth", "--arch", NET, "--input-shape", "1x3x8x8", "--log-file", "a.log")
    assert result.stderr == "" and "\x1b" not in result.stdout
    cli("inspect", "gone.pth", "--log-file", "a.log", status=2)
    log = Path("a.log").read_text()
    assert "Exporting with" in log and "net.onnx" in log and "ERROR The model 'gone.pth'" in log
    assert "no log" in refused("inspect", "net.pth", "--log-file", "net.pth")


def test_off_a_terminal_a_long_job_shows_a_line_now_and_then(net, monkeypatch):
    for module in ("cli.session", "core.messages"):  # each look at the clock finds it 12 seconds later
        monkeypatch.setattr(f"modeltool.{module}.time", SimpleNamespace(monotonic=itertools.count(0, 12).__next__))
    result = cli("params", "net.pth", "--json", "--log-file", "a.log")
    total = len(json.loads(result.stdout)["tensors"])
    lines = [
        re.fullmatch(rf"\[\d+:\d\d\] Measuring: (\d+) of {total} done", line) for line in result.stderr.splitlines()
    ]
    assert [int(line[1]) for line in lines] == list(range(2, total, 3)) != []
    assert "Measuring" not in Path("a.log").read_text()


def test_a_fault_of_our_own_exits_4_without_a_traceback(net, monkeypatch):
    monkeypatch.setattr("modeltool.stages.examine.inspection.detect", lambda _: 1 / 0)
    assert "fault in modeltool" in refused("inspect", "net.pth", status=4)
