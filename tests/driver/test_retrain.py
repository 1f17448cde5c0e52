"""A run against the model that ships today."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import cli, cli_json, plain_export

from modeltool.verify.retrain import Hits, WentWrong, of_samples, worst_class

NAMES = ["ash", "beech", "cedar", "date", "elm", "fir", "gum", "hazel", "ivy", "<juniper>|*"]
EACH = 30


@pytest.fixture(autouse=True)
def data():
    """Feature n is high for class n. The last one marks a third of the samples, which the old model gets wrong."""
    random, labels = np.random.default_rng(0), np.tile(np.arange(10), EACH)
    for name in ("calib", "data"):
        x = np.column_stack([np.eye(10)[labels], np.arange(len(labels)) < len(labels) // 3])
        np.savez(f"{name}.npz", x=np.float32(x + random.normal(0, 0.02, x.shape)), y=labels)


def configure(weight, gates="", order=range(10)):
    layer = torch.nn.Linear(11, 10, bias=False)
    layer.weight.data = torch.tensor(weight[list(order)]).float()
    plain_export(layer, torch.zeros(1, 11), "m.onnx")
    Path("names.txt").write_text("\n".join(np.take(NAMES, order)))
    data = '[data]\ncalib = "calib.npz"\ndata = "data.npz"\nclasses = "names.txt"\n'
    Path("modeltool.toml").write_text(f'model.path = "m.onnx"\n{data}[gates]\nmax_fidelity_regression = 20\n{gates}')


def old_and_new():
    old, new = np.eye(10, 11), np.eye(10, 11)
    old[0, 10], new[9, 9] = 2, -1
    return old, new


@pytest.mark.parametrize("baseline", ["shipped/report.json", "shipped/m.int8.onnx"])
def test_a_lost_class_fails_although_accuracy_rises(baseline):
    old, new = old_and_new()
    configure(old)
    cli("run", "-o", "shipped")
    configure(new, f'baseline = "{baseline}"')
    report = cli_json("run", status=1)
    retrain, (failed,) = report["retrain"], [gate for gate in report["gates"] if not gate["passed"]]
    assert failed["name"] == "regression in a class" and NAMES[9] in failed["note"]
    figures = [retrain[key] for key in ("old_float", "old_shipped", "new_float", "new_shipped")]
    assert figures == pytest.approx([70, 70, 90, 90])
    worst = retrain["classes"][0]
    assert (worst["name"], worst["lost"], worst["gained"], worst["after"]) == (NAMES[9], 20, 0, 0)
    assert worst["interval"][0] < -200 / 3 < worst["interval"][1] < 0
    assert {int(case["sample"]) for case in retrain["went_wrong"]} == set(range(109, 300, 10))
    assert not Path("modeltool-out/m.int8.onnx").exists()
    assert "&lt;juniper&gt;" in Path("modeltool-out/report.html").read_text()
    assert "juniper" in (markdown := Path("modeltool-out/report.md").read_text()) and NAMES[9] not in markdown
    configure(new, f'baseline = "{baseline}"\nmax_class_regression = 70')
    assert NAMES[9] in cli("run", "--verbose").stdout


def test_classes_are_matched_by_name():
    order = np.random.default_rng(1).permutation(10)
    configure(np.eye(10, 11), order=order)
    cli(
        "quantize",
        "m.onnx",
        "--calib",
        "calib.npz",
        "--classes",
        "names.txt",
        "--data",
        "calib.npz",
        "--no-floors",
        "-o",
        "old.onnx",
    )
    configure(np.eye(10, 11), 'baseline = "old.onnx"')
    retrain = cli_json("run")["retrain"]
    assert retrain["old_shipped"] == retrain["new_shipped"] == 100 and retrain["old_float"] is None


def test_samples_are_matched_by_content():
    configure(old_and_new()[0])
    cli("run")
    shutil.copy("modeltool-out/report.json", "shipped.json")
    kept = np.random.default_rng(0).permutation(300)
    np.savez("data.npz", **{name: array[kept] for name, array in dict(np.load("data.npz")).items()})
    configure(old_and_new()[0], 'baseline = "shipped.json"')
    cli("run")
    retrain = json.loads(Path("modeltool-out/report.json").read_text())["retrain"]
    assert retrain["samples"] == 300 and not any(row["lost"] or row["gained"] for row in retrain["classes"])


def test_the_default_gate_seldom_fails_a_model_that_is_as_good():
    random, samples = np.random.default_rng(0), " ".join(map(str, range(1000)))
    cases = [WentWrong(str(at), str(at % 50), "") for at in range(1000)]

    def hits():
        return Hits(samples, None, "".join(np.where(random.random(1000) < 0.8, "1", "0")))

    retrains = [of_samples("old", hits(), hits(), cases) for _ in range(60)]
    assert sum(not worst_class(retrain, None).passed for retrain in retrains) <= 3
    assert not any(worst_class(retrain, 10).passed for retrain in retrains)


def test_the_runs_own_model_cannot_be_its_baseline():
    configure(np.eye(10, 11))
    cli("run")
    configure(np.eye(10, 11), 'baseline = "modeltool-out/m.int8.onnx"')
    assert "also an input" in cli("run", status=2).stderr and Path("modeltool-out/m.int8.onnx").exists()
