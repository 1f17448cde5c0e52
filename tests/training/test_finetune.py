"""`finetune` as a command, and in a run."""

import csv
import shutil
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import SHAPE, initializers, kernels
from interrupting import killed_at_step
from support import NET, ROOT, Wired, cli_json, decibels, plain_export, refused, run_onnx
from test_precision import deep
from test_ranks import on_two_ranks
from torch import nn

import modeltool
from modeltool.training import loop

pytestmark = pytest.mark.usefixtures("shared_exports")
CHECKPOINT = ("net.pth", "--arch", NET, "--calib", "calib.npy", "--no-floors")  # these toys lose much


@pytest.fixture
def graph():
    np.save("x.npy", x := torch.randn(120, *SHAPE) + torch.randn(120, 8, 1, 1))
    return plain_export(deep(), x[:2])


def unseen_fidelity(source, path):
    x = torch.randn(64, *SHAPE, generator=(random := torch.Generator().manual_seed(1)))
    x += torch.randn(64, 8, 1, 1, generator=random)
    return decibels(run_onnx(source, x)[0], run_onnx(path, x)[0])


def test_two_bits_gain_on_unseen_data_and_keep_their_kernels(graph):
    one_pass = modeltool.quantize(graph, "x.npy", bits=2, floors=False, output="once.onnx").output
    report = cli_json(
        "finetune", graph, "--calib", "x.npy", "--bits", 2, "--steps", 200, "--batch-size", 16, "--no-floors"
    )
    assert report["output"] == "plain.int2.onnx" and {"agreement", "part_fidelity_db"} <= report.keys()
    assert unseen_fidelity(graph, report["output"]) > unseen_fidelity(graph, one_pass) + 0.8
    assert kernels(report["output"]) == kernels(one_pass)
    assert all(
        np.abs(one.astype(int)).max() <= 2 for one in initializers(report["output"]).values() if one.size == 9216
    )
    rows = list(csv.DictReader(Path("plain.int2.training.csv").read_text().splitlines()))
    assert [int(row["step"]) for row in rows] == list(range(0, 201, 2))
    assert float(rows[-1]["lr"]) < float(rows[20]["lr"])
    assert (
        not list(Path().glob("*.state")) and modeltool.inspect(report["output"]).manifest.steps[-1].name == "finetune"
    )


def test_a_ruinous_rate_gives_the_one_pass_model(graph):
    report = modeltool.finetune(graph, "x.npy", bits=8, steps=4, lr=50)
    assert report.training.best_step == 0 and any("did not improve" in one for one in report.warnings)
    assert unseen_fidelity(graph, report.output) > 35


def test_zeros_survive_training_and_rounding(graph):
    report = modeltool.finetune(graph, "x.npy", bits=4, steps=5, sparsity_pattern="2:4", lr=0.1)
    weights = [one.astype(int) for one in initializers(report.output).values() if one.size == 9216]
    assert len(weights) == 3 and all(np.count_nonzero(one.reshape(32, 8, 4, 9), axis=2).max() == 2 for one in weights)
    assert any("no time on a CPU" in one for one in report.warnings)


def test_a_pruned_checkpoint_wins_back_and_loads_into_its_class(arrays, net):
    report = cli_json("finetune", *CHECKPOINT, "--sparsity", 0.6, "--steps", 60, "--lr", 0.01, "--data", "data.npz")
    x, before = torch.tensor(arrays[0]), {name: one.clone() for name, one in net.state_dict().items()}
    expected = net(x).detach()
    net.load_state_dict(state := torch.load(report["output"], weights_only=True))
    assert (
        report["training"]["best_loss"] < report["training"]["first_loss"] / 2
        and decibels(expected, net(x).detach()) > 5
    )
    assert all(abs((one == 0).float().mean() - 0.6) < 0.02 for one in state.values() if one.ndim > 1)
    assert all(torch.equal(one, before[name]) for name, one in state.items() if "running" in name)


def test_labels_teach_what_the_model_did_not_know(arrays):
    x, y = arrays
    np.savez("new.npz", x=x, y=(y + 1) % 4)
    flags = ("--lr", 0.03, "--steps", 80, "--augmentation", "none", "--mixed-precision", "--label-smoothing", 0.1)
    report = cli_json("finetune", "net.pth", "--arch", NET, "--calib", "new.npz", *flags)
    assert report["training"]["losses"] == {"cross_entropy": 1}
    assert modeltool.evaluate(report["output"], "new.npz", arch=NET).top1 > 60
    assert {one.dtype for one in torch.load(report["output"]).values()} == {torch.float32, torch.int64}


REGIME = {
    "sparsity": 0.5,
    "batch_size": 7,
    "augmentation": ["crop", "cutmix"],
    "phases": [
        {"epochs": 1, "optimizer": "sgd", "groups": [{"name": "stem", "lr": 0}]},
        {"steps": 20, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1, "schedule": "plateau", "patience": 0},
    ],
    "regularizers": [{"kind": "smooth", "strength": 0.9}, {"kind": "dropconnect", "strength": 0.1}],
}


@pytest.mark.parametrize("killed_after", [3, 17])
def test_a_resumed_run_matches_an_unbroken_one(arrays, monkeypatch, killed_after):
    whole = modeltool.finetune("net.pth", "calib.npy", arch=NET, output="whole.pth", **REGIME)
    with killed_at_step(monkeypatch, killed_after):
        modeltool.finetune("net.pth", "calib.npy", arch=NET, **REGIME)
    assert not Path("net.finetuned.pth").exists()
    resumed = modeltool.finetune("net.pth", "calib.npy", arch=NET, **REGIME)
    assert resumed.training.resumed_at == killed_after
    assert [row.loss for row in resumed.training.log] == [row.loss for row in whole.training.log]
    torch.testing.assert_close(torch.load(resumed.output), torch.load(whole.output), atol=0, rtol=0)


def test_two_ranks_match_one_process(arrays):
    command = ("finetune", *CHECKPOINT, "--sparsity", "0.5", "--steps", "12", "--optimizer", "sgd")
    command += ("--batch-size", "5", "--accumulate", "2")
    shared, alone = on_two_ranks(*command, "-o", "shared.pth"), cli_json(*command, "-o", "alone.pth")
    assert shared["training"]["best_step"] == alone["training"]["best_step"] > 0
    torch.testing.assert_close(torch.load("shared.pth"), torch.load("alone.pth"))


def test_accumulating_is_a_larger_batch(arrays):
    common = {"arch": NET, "sparsity": 0.5, "steps": 2, "optimizer": "sgd", "augmentation": "none", "floors": False}
    for size, count in ((8, 1), (4, 2)):
        modeltool.finetune("net.pth", "calib.npy", output=f"{count}.pth", batch_size=size, accumulate=count, **common)
    torch.testing.assert_close(torch.load("1.pth"), torch.load("2.pth"))


@pytest.mark.parametrize(("size", "lr", "peak"), [(8, None, 3e-4 / 4), (64, None, 3e-4), (8, 0.01, 0.01)])
def test_small_steps_lower_only_the_usual_rate(arrays, size, lr, peak):
    report = modeltool.finetune("net.pth", "calib.npy", arch=NET, sparsity=0.5, steps=1, batch_size=size, lr=lr)
    assert report.training.log[-1].lr == pytest.approx(peak)


def test_short_time_shortens_the_whole_schedule(arrays, monkeypatch):
    now, step = [0.0], loop._Run._step
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    monkeypatch.setattr(loop._Run, "_step", lambda *given: now.append(now.pop() + 1) or step(*given))
    training = modeltool.finetune("net.pth", "calib.npy", arch=NET, sparsity=0.5, minutes=0.5).training
    assert 25 <= training.steps == now[0] <= 30 and training.planned_steps == 2500
    assert training.log[-1].lr < 0.02 * max(row.lr or 0 for row in training.log)


@pytest.mark.parametrize("quantizes", [True, False])
def test_a_run_trains_draws_and_caches(arrays, quantizes):
    shutil.copy(ROOT / "tests/nets.py", "mine.py")
    Path("modeltool.toml").write_text(
        '[model]\npath = "net.pth"\narch = "mine.py:Net"\n[data]\ncalib = "calib.npy"\n'
        f"[quantize]\nenabled = {str(quantizes).lower()}\n[gates]\nmin_agreement = 0\nmin_part_fidelity = 0\n"
        "[finetune]\nsparsity = 0.1\n[[finetune.phases]]\nsteps = 6\n"
    )
    first, second = modeltool.run(), modeltool.run()
    assert first.passed and first.finetune.steps == 6 and second.finetune == first.finetune
    assert Path("modeltool-out/report.html").read_text().count("<polyline") == 3
    assert len(Path("modeltool-out/training.csv").read_text().splitlines()) == 8
    assert cli_json("finetune", "--steps", 2)["training"]["steps"] == 2


@pytest.mark.cuda
@pytest.mark.parametrize("flags", [("--bits", 4), ("--sparsity", 0.5, "--bn-mode", "recalibrate")])
def test_on_a_gpu(arrays, flags):
    losses = [
        cli_json("finetune", *CHECKPOINT, *flags, "--steps", 3, "--device", device)["training"]["log"][1]["loss"]
        for device in ("cpu", "cuda")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ([], "nothing to learn"),
        (["--sparsity", 0.5, "--effort", "best"], "--effort applies to an integer"),
        (["--sparsity", 0.5, "--opset", 17], "--opset applies to an integer"),
        (["--sparsity", 0.5, "--label-smoothing", 0.1], "distilling uses none"),
        (["--sparsity", 0.5, "--augmentation", "none,flip"], "does not go with"),
        (["--bits", 16], "float16"),
        (["--bits", 4, "--bn-mode", "recalibrate"], "folded in"),
        (["--sparsity", 0.5, "--loss", "cross_entropy"], "no labels"),
        (["--sparsity", 0.3, "--sparsity-pattern", "2:4"], "0.5"),
        (["--sparsity", 0.5, "--steps", 1, "--epochs", 1], "Leave one out"),
    ],
)
def test_refusals(arrays, flags, cause):
    assert cause in refused("finetune", *CHECKPOINT, *flags)


@pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")
def test_a_graph_that_cannot_be_trained_says_why():
    model = Wired(lambda m, x: m.b(m.cell(m.a(x))[0]), a=nn.Linear(4, 4), cell=nn.GRU(4, 4), b=nn.Linear(4, 4))
    np.save("x.npy", x := torch.randn(40, 5, 4))
    source = plain_export(model, x[:2], do_constant_folding=True)
    assert "no gradient for its GRU" in refused("finetune", source, "--calib", "x.npy", "--bits", 4)
    assert "Pass --bits" in refused("finetune", source, "--calib", "x.npy")
