"""What every command that writes a model leaves behind, however it ends."""

import json
import os
import shutil
import signal
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
import torch
from nets import Net
from support import NET, ROOT, cli, cli_json, plain_export, randomised, refused

import modeltool
from modeltool.cli.main import main
from modeltool.driver import drive, publish
from modeltool.load.checkpoint.assemble import Weights
from modeltool.load.checkpoint.packed import Packed
from modeltool.load.onnxfile.graph import copy_of

ARCH, DATA, CALIB = ["--arch", NET], ["--data", "data.npz"], ["--calib", "calib.npy"]
TRAINING = ["--calib", "train.npz", "--steps", 2, "--lr", 1e-6]
WRITERS = {
    "absorb-bn": ("net.absorbed.pth", ["absorb-bn", "net.pth", *ARCH, *DATA]),
    "absorb-bn of a graph": ("plain.absorbed.onnx", ["absorb-bn", "plain.onnx", *DATA]),
    "recalibrate-bn": ("net.recalibrated.pth", ["recalibrate-bn", "net.pth", *ARCH, *CALIB, *DATA, "--blend", 1]),
    "export": ("net.onnx", ["export", "net.pth", *ARCH, *DATA]),
    "quantize": ("plain.int8.onnx", ["quantize", "plain.onnx", *CALIB, "--effort", "fast"]),
    "quantize to float16": ("plain.fp16.onnx", ["quantize", "plain.onnx", "--target", "fp16"]),
    "quantize on noise": ("net.int8.pth", ["quantize", "net.pth", *ARCH, "--input-shape", "1x3x8x8"]),
    "quantize weights alone": ("net.int8.pth", ["quantize", "net.pth"]),
    "finetune": ("net.finetuned.pth", ["finetune", "net.pth", *ARCH, *TRAINING]),
    "finetune a graph": ("plain.int8.onnx", ["finetune", "plain.onnx", "--bits", 8, "--effort", "fast", *TRAINING]),
    "prune": ("wide.pruned.onnx", ["prune", "wide.onnx", "--calib", "train.npz", "--steps", 2]),
    "dequantize": ("packed.dequantized.pth", ["dequantize", "packed.pth"]),
    "run": ("modeltool-out/plain.int8.onnx", ["run", "job.toml", "--no-cache"]),
}
JOB = '[model]\npath = "plain.onnx"\n[data]\ncalib = "calib.npy"\ndata = "data.npz"\n[quantize]\neffort = "fast"\n'


@pytest.fixture(autouse=True)
def project(net, arrays, shared_exports):
    x, y = arrays
    plain_export(net, torch.tensor(x[:2]))
    plain_export(randomised(Net(width=32)), torch.tensor(x[:2]), "wide.onnx")
    np.savez("train.npz", x=x + 0.01, y=y)
    Path("job.toml").write_text(JOB)


def files():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def marked(name, mark):
    return str(Path(name).with_suffix(f".{mark}{Path(name).suffix}"))


def wrecked(model):
    """The same model with its answers turned round."""
    if model.model_format == "onnx":
        graph = (copy := copy_of(model.ir_model)).graph
        (output,) = graph.outputs
        graph.append(node := ir.node("Neg", [output]))
        negated = graph.outputs[0] = node.outputs[0]
        negated.name, negated.type, negated.shape, output.name = output.name, output.type, output.shape, "right"
        return replace(model, ir_model=copy, path=None)
    tensors = dict(model.checkpoint.tensors)
    head = tensors["head.weight"]
    tensors["head.weight"] = replace(head, scale=-head.scale) if isinstance(head, Packed) else -head
    checkpoint = replace(model.checkpoint, tensors=tensors)
    return Weights(checkpoint) if isinstance(model, Weights) else model.with_checkpoint(checkpoint)


def after_the_last_stage(monkeypatch, action):
    real = drive._made

    def made(artifact, command):
        artifact, steps = real(artifact, command)
        last, model = list(steps)[-1], action(artifact.model)
        return replace(artifact, model=model), steps | {last: replace(steps[last], model=model)}

    monkeypatch.setattr(drive, "_made", made)


def fail(_):
    raise modeltool.InputError("The disk is on fire.")


def terminate(*_):
    os.kill(os.getpid(), signal.SIGTERM)


def test_every_command_that_writes_a_model_is_tried():
    writers = {name for name, command in main.commands.items() for flag in command.params if "--output" in flag.opts}
    assert writers - {command[0] for _, command in WRITERS.values()} <= {"init", "predict"}


@pytest.mark.parametrize("case", WRITERS)
def test_the_folder_after_a_pass_an_error_a_signal_and_a_failure(case, monkeypatch):
    name, command = WRITERS[case]
    if case == "dequantize":
        cli("quantize", "net.pth", "-o", "packed.pth")
    inputs = files()
    report = cli_json(*command)
    good = files()
    assert report["passed"] and report["output"] == name and inputs.items() <= good.items()
    assert not [path for path in good if "rejected" in path or "previous" in path or "scratch" in path]

    for action, status in ((fail, 2), (terminate, 143)):
        with monkeypatch.context() as patch:
            after_the_last_stage(patch, action)
            cli(*command, status=status)
        if case == "run":
            assert name not in files() and files()[marked(name, "previous")] == good[name]
            assert b"<error" in files()["modeltool-out/junit.xml"]
            assert not json.loads(files()["modeltool-out/report.json"])["passed"]
        else:
            assert files() == good

    with monkeypatch.context() as patch:
        after_the_last_stage(patch, wrecked)
        report = cli_json(*command, status=1)
    left = files()
    assert not report["passed"] and report["output"] == marked(name, "rejected") and report["output"] in left
    assert name not in left and left[marked(name, "previous")] == good[name] and inputs.items() <= left.items()
    assert all(verdict["advice"] for verdict in report.get("gates") or report["budgets"] if not verdict["passed"])

    cli(*command)
    assert files().keys() == good.keys()


@pytest.mark.parametrize("case", ["quantize", "quantize weights alone", "recalibrate-bn", "run"])
def test_no_floors_gives_a_wreck_its_name(case, monkeypatch):
    name, command = WRITERS[case]
    after_the_last_stage(monkeypatch, wrecked)
    advice = "floors = false" if case == "run" else "--no-floors"
    assert advice in " ".join(cli(*command, status=1).output.split())
    assert "floors are off" in cli(*command, "--no-floors").stderr and Path(name).exists()


def test_a_budget_holds_without_the_floors():
    assert cli_json(*WRITERS["quantize"][1], "--no-floors", "--max-size", 1e-6, status=1)["output"].endswith(
        "rejected.onnx"
    )


@pytest.mark.parametrize("case", sorted(WRITERS.keys() - {"dequantize"}))
def test_a_derived_name_never_replaces_somebody_elses_file(case):
    name, command = WRITERS[case]
    Path(name).parent.mkdir(exist_ok=True)
    shutil.copy("plain.onnx" if name.endswith("onnx") else "net.pth", name)
    before = files()
    assert "did not write" in refused(*command) and files() == before


def test_our_file_that_another_tool_has_edited_is_no_longer_ours():
    cli(*WRITERS["export"][1])
    model = onnx.load("net.onnx")
    model.producer_name = "onnx.quantize"
    onnx.save(model, "net.onnx")
    assert "did not write" in refused(*WRITERS["export"][1])
    cli(*WRITERS["export"][1], "-o", "net.onnx")  # a name that the user typed is theirs to give away


def test_a_rejection_goes_round_other_files_with_its_names(monkeypatch):
    name, command = WRITERS["quantize"]
    theirs = {marked(name, mark): mark.encode() for mark in ("rejected", "previous")}
    for path, content in theirs.items():
        Path(path).write_bytes(content)
    cli(*command)
    after_the_last_stage(monkeypatch, wrecked)
    assert cli_json(*command, status=1)["output"] == "plain.int8.2.rejected.onnx"
    assert theirs.items() <= files().items() and Path("plain.int8.2.previous.onnx").exists()


def test_an_export_that_proves_itself_wrong_is_rejected_too():
    cli(*WRITERS["export"][1])
    source = (ROOT / "tests/nets.py").read_text()
    is_traced = "torch.jit.is_tracing() or torch.compiler.is_exporting()"
    forward = f"def forward(self, x): return super().forward(x) + float({is_traced})"
    traced = f"\nclass Other(Net):\n    {forward}\n"
    Path("mine.py").write_text(f"import torch\n{source}{traced}")
    assert "does not match torch" in cli("export", "net.pth", "--arch", "mine.py:Other", *DATA, status=1).stderr
    assert {path.name for path in Path().glob("net*.onnx")} == {"net.rejected.onnx", "net.previous.onnx"}


def test_a_signal_waits_until_the_files_are_in_place(monkeypatch):
    real = publish.move_into_place
    monkeypatch.setattr(publish, "move_into_place", lambda *files: (terminate(), real(*files)))
    cli(*WRITERS["quantize"][1], "--save-plan", "plan.json", status=143)
    assert Path("plan.json").exists() and Path("plain.int8.onnx").exists()


@pytest.mark.parametrize("config", ["[model", JOB + "[gates]\nnonsense = 1", JOB.replace("plain", "gone")])
def test_a_run_that_cannot_start_withdraws_the_last_one(config):
    cli("run", "job.toml")
    Path("modeltool-out/notes.txt").write_text("mine")
    Path("job.toml").write_text(config)
    cause = cli_json("run", "job.toml", status=2)["error"]
    assert json.loads(Path("modeltool-out/report.json").read_text())["error"] == cause
    assert {path.name for path in Path("modeltool-out").glob("*.onnx")} == {
        "plain.previous.onnx",
        "plain.int8.previous.onnx",
    }
    assert "PASSED" not in Path("modeltool-out/report.html").read_text() + Path("modeltool-out/report.md").read_text()
    assert Path("modeltool-out/notes.txt").read_text() == "mine"


def test_a_run_sets_aside_its_own_models_and_leaves_the_rest():
    shutil.copy("plain.onnx", "other.onnx")
    Path("other.toml").write_text(JOB.replace("plain", "other"))
    cli("run", "other.toml")
    Path("job.toml").write_text(JOB + "bits = 4\n[gates]\nfloors = false\n")
    cli("run", "job.toml")
    shutil.copy("plain.onnx", "modeltool-out/plain.fp16.onnx")
    Path("job.toml").write_text(JOB)
    cli("run", "job.toml")
    left = {path.name.removesuffix(".onnx") for path in Path("modeltool-out").glob("*.onnx")}
    assert left == {"other", "other.int8", "plain", "plain.int8", "plain.int4.previous", "plain.fp16"}


@pytest.mark.parametrize("name", ["report.md", "manifest.json", "history.csv", "junit.xml", "plan.json"])
def test_a_run_refuses_to_replace_a_report_of_somebody_elses(name):
    Path("modeltool-out").mkdir()
    Path("modeltool-out", name).write_text("a,b\n1,2\n")
    assert name in refused("run", "job.toml") and Path("modeltool-out", name).read_text() == "a,b\n1,2\n"
