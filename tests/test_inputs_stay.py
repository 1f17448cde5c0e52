"""No command ever changes one of its inputs, whatever its outputs are named."""

import os
import random
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from click.testing import CliRunner
from PIL import Image
from support import ROOT, cli, plain_export, refused

import modeltool
from modeltool.cli.main import main

TORCH = "net.pth --arch mine.py:Net --input-shape 1x3x8x8"
CODE = ["net.pth", "mine.py", "helper.py", "table.npy"]
GRAPH = ["m.onnx", "weights.bin"]
PICTURES = ["list.csv", "a.png", "classes.txt"]
# Each command with the files that it reads, whether they are named or not.
COMMANDS = {
    f"absorb-bn {TORCH}": CODE,
    "absorb-bn m.onnx": GRAPH,
    f"recalibrate-bn {TORCH} --calib calib.npy --data data.npz": [*CODE, "calib.npy", "data.npz"],
    f"export {TORCH} --data list.csv --classes classes.txt": [*CODE, *PICTURES],
    "quantize m.onnx --calib list.csv --data calib.npy --labels y.npy": [*GRAPH, *PICTURES[:2], "calib.npy", "y.npy"],
    "quantize net.pth": ["net.pth"],
    f"finetune {TORCH} --calib calib.npy --sparsity 0.5": [*CODE, "calib.npy"],
    "finetune m.onnx --calib calib.npy --bits 4": [*GRAPH, "calib.npy"],
    "prune m.onnx --calib calib.npy --data data.npz": [*GRAPH, "calib.npy", "data.npz"],
    "dequantize int.pth": ["int.pth"],
    f"eval {TORCH} --data list.csv --classes classes.txt --baseline m.onnx": [*CODE, *GRAPH, *PICTURES],
    "eval m.onnx --data mine.py:samples --metric mine.py:metric": ["mine.py", "calib.npy"],
    "compare m.onnx --data calib.npy --labels y.npy": [*GRAPH, "calib.npy", "y.npy"],
    f"init {TORCH} --force --data list.csv --classes classes.txt": [*CODE, *PICTURES],
    "inspect m.onnx": GRAPH,
    "params m.onnx --diff net.pth": [*GRAPH, "net.pth"],
    "analyze m.onnx --calib calib.npy": [*GRAPH, "calib.npy"],
    "bench m.onnx": GRAPH,
    "data-stats list.csv": PICTURES[:2],
}
OUTPUT_FLAGS = {"--output", "--save", "--save-plan", "--predictions"}
MINE = """
import helper, numpy
TABLE = numpy.load("table.npy")
samples, metric = lambda: numpy.load("calib.npy"), lambda outputs, targets: 0
"""


@pytest.fixture
def project(arrays, net, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text((ROOT / "tests/nets.py").read_text() + MINE)
    Path("helper.py").write_text("WIDTH = 8\n")
    np.save("table.npy", np.ones(3)), np.save("y.npy", np.zeros(64, int))
    Image.new("RGB", (8, 8)).save("a.png")
    Path("list.csv").write_text("a.png,0\n")
    Path("classes.txt").write_text("a\nb\nc\nd\n")
    graph = onnx.load(plain_export(net, torch.zeros(1, 3, 8, 8)))
    onnx.save(graph, "m.onnx", save_as_external_data=True, location="weights.bin", size_threshold=100)
    modeltool.quantize("net.pth", output="int.pth")


def contents():
    return {path: path.read_bytes() for path in Path().iterdir() if path.is_file()}


def forget_user_code():
    """Each command is a process of its own, which imports it anew."""
    for name in [name for name in sys.modules if name == "helper" or name.startswith("modeltool_user_")]:
        del sys.modules[name]


def another_name(name, chance):
    """The same file as a user might name it by mistake."""
    link = chance.choice([None, os.symlink, os.link])
    if link is None:
        return chance.choice([name, f"./{name}", os.path.abspath(name), f"../{Path.cwd().name}/{name}"])
    Path(alias := f"{link.__name__}-{name}").unlink(missing_ok=True)
    link(name, alias)
    return alias


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: "-".join(command.split()[:2]))
def test_every_input_as_every_output(project, command):
    words, chance = command.split(), random.Random(command)
    flags = OUTPUT_FLAGS & {name for option in main.commands[words[0]].params for name in option.opts}
    flags -= (
        {"--save-plan"} if words[:2] in (["quantize", "net.pth"], ["finetune", "net.pth"]) else set()
    )  # a checkpoint has no plan
    for flag in [*sorted(flags), "--log-file"]:
        for name in COMMANDS[command]:
            forget_user_code()
            alias = another_name(name, chance)
            before = contents()
            result = CliRunner().invoke(main, [*words, flag, alias])
            assert (result.exit_code, contents()) == (2, before), (flag, alias, result.output)
            assert any(cause in result.stderr for cause in ("also an input", "no log of", "cannot be named"))


def test_every_command_that_writes_is_tried():
    writers = {name for name, one in main.commands.items() for option in one.params if OUTPUT_FLAGS & {*option.opts}}
    assert writers - {command.split()[0] for command in COMMANDS} == {"run", "predict"}  # these write folders


@pytest.mark.parametrize(
    ("more", "copy"),
    [
        *((f'[quantize]\nsave_plan = "{name}"', None) for name in (*GRAPH, "calib.npy", "modeltool.toml")),
        ('[gates]\nbaseline = "modeltool-out/report.json"', "report.json"),
        *((f'labels = "modeltool-out/{name}"', name) for name in ("history.csv", "m.int8.rejected.onnx")),
    ],
)
def test_a_run_keeps_its_inputs(project, more, copy):
    if copy:
        Path("modeltool-out").mkdir()
        shutil.copy("y.npy", f"modeltool-out/{copy}")
    Path("modeltool.toml").write_text(f'model.path = "m.onnx"\n[data]\ncalib = "calib.npy"\ndata = "data.npz"\n{more}')
    assert "also an input" in refused("run")


def test_files_that_go_with_an_output_and_the_config_count_too(project):
    shutil.copy("plain.onnx", "q.rejected.onnx")
    quantize = ["quantize", "--calib", "calib.npy", "--max-size", 1e-6, "-o", "q.onnx"]
    assert "also an input" in refused(*quantize, "q.rejected.onnx")
    assert "Two outputs" in refused(*quantize, "m.onnx", "--save-plan", "./q.onnx")
    Path("modeltool.toml").write_text('model.path = "m.onnx"')
    assert "also an input" in refused("absorb-bn", "-o", "modeltool.toml")
    with pytest.raises(modeltool.InputError, match="also an input"):
        modeltool.evaluate("m.onnx", "list.csv", predictions="a.png")


def test_a_pipe_is_written_to_and_stays_a_pipe(project):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    cli("eval", "m.onnx", "--data", "data.npz", "--predictions", "pipe")
    assert os.read(reader, 2**16).count(b"\n") == 102
    before = set(Path().iterdir())
    cli("quantize", "m.onnx", "--calib", "calib.npy", "-o", "pipe")
    onnx.checker.check_model(onnx.load_from_string(os.read(reader, 2**16)))
    os.close(reader)
    assert stat.S_ISFIFO(os.stat("pipe").st_mode) and set(Path().iterdir()) == before
