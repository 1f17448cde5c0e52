"""Who decides on a model that was changed on purpose, and on which samples."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support import NET, cli_json, decibels, plain_export, run_onnx

import modeltool
from modeltool.core.spec import InputSpec
from modeltool.load.data.open import open_data
from modeltool.load.data.roles import split_by_role
from modeltool.options.groups import DataOptions

JOB = f"""[model]
path = "net.pth"
arch = "{NET}"
[data]
calib = "calib.npy"
data = "data.npz"
[recalibrate]
exact = true
"""


@pytest.fixture
def healthy(net, arrays, shared_exports):
    """net.pth has the statistics of the data, and is right on all of it."""
    x = torch.tensor(arrays[0])
    with modeltool.recalibrating_bn(net), torch.no_grad():
        net(torch.tensor(np.load("calib.npy")))
    net.head.bias.data -= net(x).mean(0)
    np.savez("data.npz", x=x, y=net(x).argmax(1))
    np.save("unlabelled.npy", x)
    torch.save(net.state_dict(), "net.pth")
    return net


@pytest.fixture
def drifted(healthy):
    state = {name: value + 2 * name.endswith("running_mean") for name, value in healthy.state_dict().items()}
    torch.save(state, "net.pth")


def recalibrate(data):
    return modeltool.recalibrate_bn("net.pth", "calib.npy", data=data, arch=NET, exact=True)


def spoil_the_calibration():
    np.save("calib.npy", 0.05 * np.load("calib.npy") + 4)


def test_a_change_that_the_labels_favour_passes_however_large(drifted):
    report = recalibrate("data.npz")
    assert report.passed and report.after.top1 > report.before.top1 + 30


def test_a_change_that_is_worse_on_the_labels_fails(healthy):
    spoil_the_calibration()
    report = recalibrate("data.npz")
    assert not report.passed and report.output.name == "net.recalibrated.rejected.pth"
    assert "labels" in [verdict.name for verdict in report.budgets if not verdict.passed]


@pytest.mark.parametrize("data", [None, "unlabelled.npy"])
def test_without_labels_statistics_that_fit_better_pass_and_the_report_says_so(drifted, data):
    report = recalibrate(data)
    assert report.passed and any("without labels" in text for text in report.warnings)


def test_without_labels_statistics_that_fit_the_data_worse_fail(healthy):
    spoil_the_calibration()
    assert not recalibrate("unlabelled.npy").passed


def test_a_run_judges_a_changed_model_against_the_original(drifted):
    Path("modeltool.toml").write_text(JOB)
    report, x = modeltool.run(), np.load("unlabelled.npy")
    before = modeltool.load("net.pth", NET)(torch.tensor(x)).detach().numpy()
    assert report.passed and [stage.name for stage in report.stages][:2] == ["checkpoint", "recalibrated"]
    assert report.fidelity_db == pytest.approx(decibels(before, run_onnx(report.output, x)[0]), abs=0.1)
    Path("modeltool.toml").write_text(JOB + "[gates]\nmin_fidelity = 20\n")
    assert not modeltool.run().passed


def test_a_run_fails_on_a_change_for_the_worse(healthy):
    spoil_the_calibration()
    Path("modeltool.toml").write_text(JOB + "[quantize]\nenabled = false\n")
    assert "labels" in [gate["name"] for gate in cli_json("run", status=1)["gates"] if not gate["passed"]]


def test_a_good_change_does_not_excuse_a_quantizer_that_wrecks_it(drifted):
    Path("modeltool.toml").write_text(
        JOB + '[quantize]\nweights_only = true\neffort = "fast"\noverride = "*=int2-weights-only"\n'
    )
    gates = {gate.name: gate.passed for gate in modeltool.run().gates}
    assert gates["labels"] and not all(gates.values())


def test_a_missed_budget_keeps_the_training(healthy):
    report = modeltool.finetune("net.pth", "calib.npy", arch=NET, sparsity=0.5, steps=2, min_fidelity=90)
    weights = torch.load(report.output)["head.weight"]
    assert (
        not report.passed
        and report.output.name == "net.finetuned.rejected.pth"
        and (weights == 0).float().mean() >= 0.5
    )


def test_data_without_labels_serves_the_verdict_and_never_the_fit(healthy):
    plain_export(healthy, torch.zeros(2, 3, 8, 8))
    alone = modeltool.quantize("plain.onnx", "calib.npy", effort="fast", output="alone.onnx")
    report = modeltool.quantize("plain.onnx", "calib.npy", data="unlabelled.npy", effort="fast")
    assert (alone.samples, report.samples, report.evaluation) == (alone.held_back_samples, 101, None)
    assert "held back" in alone.judged_on and "unlabelled.npy" in report.judged_on
    assert alone.output.read_bytes() == report.output.read_bytes()


@pytest.mark.parametrize(("size", "held"), [(250, 20), (350, 103), (2000, 256)])
def test_the_verdict_gets_most_of_the_samples_that_calibration_can_spare(size, held):
    data = open_data(np.zeros((size, 3), "f"), InputSpec(), DataOptions())
    samples = split_by_role(data, None, can_spare=True)
    assert samples.held_back == held and samples.calibrate.size + samples.choose.size == size - held


@pytest.mark.parametrize("share", [None, 0.08, 0.18])
@pytest.mark.parametrize("size", [6, 17, 64, 150, 1000])
def test_roles_are_split_by_index(size, share):
    samples = split_by_role(open_data(np.zeros((size, 3), "f"), InputSpec(), DataOptions()), share)
    calibrate, choose, judge = (set(part.indices.tolist()) for part in vars(samples).values())
    assert calibrate and choose and judge and calibrate | choose | judge == set(range(size))
    assert judge.isdisjoint(calibrate | choose) and (choose.isdisjoint(calibrate) or (not share and size < 150))
