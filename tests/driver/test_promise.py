"""What a pass promises, through the commands: little is lost on any output, and each command decides alike."""

import itertools
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from outputs import noise
from support import Wired, cli, cli_json, plain_export, run_onnx
from torch import nn

import modeltool


@pytest.fixture
def lost():
    """m.onnx is right on all of test.npz, and few bits cost it many points. This gives the points that a file loses."""
    widths = (48, 96, 96, 96)
    layers = [layer for pair in itertools.pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())]
    model, x = nn.Sequential(*layers, nn.Linear(96, 4)), noise(1000, 48)
    for layer in model[::2]:
        nn.init.kaiming_normal_(layer.weight)
    model[-1].bias.data -= model(torch.from_numpy(x)).mean(0)
    y = run_onnx(plain_export(model, torch.from_numpy(x[:2]), "m.onnx", output_names=["logits"]), x)[0].argmax(1)
    np.save("calib.npy", noise(300, 48))
    np.save("unlabelled.npy", x)
    np.savez("test.npz", x=x, y=y)
    return lambda path: 100 * np.mean(run_onnx(path, x)[0].argmax(1) != y)


@pytest.mark.parametrize("data", ["test.npz", "unlabelled.npy"])
def test_compare_rejects_what_loses_many_points_and_names_a_limit_that_passes(lost, data):
    plain = modeltool.quantize("m.onnx", "calib.npy", bits=4, effort="fast", floors=False)
    assert plain.passed and 5 < lost(plain.output) < 30
    (found,) = cli_json("compare", "m.onnx", plain.output, "--data", data, status=1)["comparisons"]
    assert found["would_pass_with"].startswith("--max-drop ")
    cli("compare", "m.onnx", plain.output, "--data", data, *found["would_pass_with"].split())


@pytest.mark.parametrize("data", [["--data", "test.npz"], ["--data", "unlabelled.npy"], []])
def test_quantize_publishes_no_model_that_loses_many_points(lost, data):
    arguments = ["quantize", "m.onnx", "--calib", "calib.npy", *data, "--bits", 3, "--effort", "fast", "-o", "q.onnx"]
    overrides = ["--override", "*=int3"]  # which leaves the search nothing to upgrade
    message = cli(*arguments, *overrides, status=1).stderr
    assert lost("q.rejected.onnx") > 5 and not Path("q.onnx").exists()
    assert re.search(r"To accept this loss, pass --max-drop \d", message)


def test_a_checkpoint_of_few_bits_is_held_to_the_promise_too(lost):
    model = nn.Sequential(nn.Linear(48, 64), nn.ReLU(), nn.Linear(64, 4, bias=False))
    x = noise(1000, 48)
    data = x, model(torch.from_numpy(x)).argmax(1).numpy()
    eight, three = (modeltool.quantize(model, data=data, bits=bits) for bits in (8, 3))
    assert eight.passed and [verdict.name for verdict in three.budgets if not verdict.passed] == ["max_drop"]


def test_the_last_line_says_that_the_samples_are_too_few_and_as_many_as_it_names_do(lost):
    output = modeltool.quantize("m.onnx", "calib.npy", effort="fast").output
    last = cli("compare", "m.onnx", output, "--data", "unlabelled.npy", "--limit", 40).stdout.splitlines()[-1]
    needed = re.fullmatch(r"40 samples are too few to tell .* About (\d+) samples in --data would do\.", last)[1]
    assert cli_json("compare", "m.onnx", output, "--data", "unlabelled.npy", "--limit", needed)["doubt"] is None


def test_without_data_the_last_line_says_that_nothing_was_measured(net):
    assert cli("quantize", "net.pth", "--bits", 8).stdout.splitlines()[-1].startswith("Nothing was measured on data")


def test_training_one_head_on_labels_does_not_excuse_the_other():
    def heads(model, x):
        features = model.body(x)
        return {"logits": model.kind(features), "price": model.price(features)}

    body, x = nn.Sequential(nn.Linear(8, 16), nn.ReLU()), noise(600, 8)
    model = Wired(heads, body=body, kind=nn.Linear(16, 3), price=nn.Linear(16, 1))
    report = modeltool.finetune(model, (x, x[:, :3].argmax(1)), steps=150, lr=0.02, input_shape="1x8")
    assert report.evaluation.baseline.difference > 20
    failed = [verdict for verdict in report.budgets if not verdict.passed]
    assert failed and all("price" in f"{verdict.name} {verdict.note}" for verdict in failed)


@pytest.mark.parametrize(
    ("gate", "name"),
    [
        ("min_fidelity = 200", "min_fidelity"),
        ("min_metrics = { top1 = 101 }", "min top1"),
        ("max_size_mb = 0.001", "max_size_mb"),
        ("min_speedup = 1000", "min_speedup"),
    ],
)
def test_quantize_applies_the_gates_of_the_config_that_it_reads(lost, gate, name):
    config = '[model]\npath = "m.onnx"\n[data]\ncalib = "calib.npy"\ndata = "test.npz"\n[quantize]\neffort = "fast"\n'
    Path("modeltool.toml").write_text(f"{config}[gates]\n{gate}\n")
    report = cli_json("quantize", status=1)
    assert [verdict["name"] for verdict in report["budgets"] if not verdict["passed"]] == [name]
    cli("compare", "m.onnx", report["output"], status=int(name in ("min_fidelity", "min top1")))


def test_a_flag_replaces_the_gate_of_its_name_and_a_gate_does_not_lift_the_tolerance_of_float_models(lost):
    Path("modeltool.toml").write_text('[model]\npath = "m.onnx"\n[gates]\nmin_fidelity = 200\ndevices = ["cuda"]\n')
    assert "Only modeltool run checks devices" in cli("quantize", "--calib", "calib.npy", "--min-fidelity", 5).stderr
    Path("modeltool.toml").write_text('[model]\npath = "m.onnx"\n[gates]\nmin_fidelity = 5\n')
    assert cli_json("compare", "--backends", "onnxruntime:cpu")["comparisons"][0]["tolerance"]
