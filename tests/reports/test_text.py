"""What a command prints: the result in a sentence, a dozen lines, and the tables only on request."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from support import NET, cli, plain_export, run_onnx

from modeltool.reports.figures import score_change, size_change, speed_change
from modeltool.reports.verdicts import amount, failures_of, shortfall
from modeltool.verify.judging.decide import _ROWS
from modeltool.verify.paired import Paired
from modeltool.verify.timing import SpeedUp
from modeltool.verify.verdict import Verdict


def line(text, name):
    (found,) = re.findall(rf"^{name}  +(.*)", text, re.MULTILINE)
    return found


def test_a_pass_tells_what_the_file_does_and_its_next_step_runs(net, arrays):
    x, y = arrays
    y = np.where(np.arange(len(y)) % 10, y, (y + 1) % (y.max() + 1))
    np.savez("data.npz", x=x, y=y)
    command = "quantize", plain_export(net, torch.tensor(x[:2])), "--calib", "calib.npy", "--data", "data.npz"
    text = cli(*command, "--max-drop", 10, "--effort", "fast", "-o", "my model.onnx").stdout
    before, after = (run_onnx(path, x)[0].argmax(1) for path in ("plain.onnx", "my model.onnx"))
    scores = " → ".join(f"{100 * (said == y).mean():.2f} %" for said in (before, after))
    assert text.startswith("PASSED: my model.onnx ") and len(text.splitlines()) <= 16 and "----" not in text
    assert line(text, "accuracy") == f"top-1 {scores} on 101 labelled samples"
    assert line(text, "changed").startswith(f"{(before != after).sum()} of those 101 predictions")
    assert line(text, "size").endswith(f"→ {Path('my model.onnx').stat().st_size / 1000:.2f} kB")
    assert re.match(r"[\d.]+ ms → [\d.]+ ms on ", line(text, "speed"))
    _, *next_step, _ = shlex.split(line(text, "next").partition(", or ")[0])
    assert cli(*next_step, "calib.npy").stdout


def test_the_first_sentence_says_where_a_file_is_not_what_its_name_says(net, arrays):
    command = "quantize", plain_export(net, torch.tensor(arrays[0][:2])), "--calib", "calib.npy", "--no-floors"
    assert re.match(r"PASSED: plain.int2.onnx has \d of its \d layers in int2", cli(*command, "--bits", 2).stdout)
    assert cli(*command, "--weights-only").stdout.startswith("PASSED: plain.int8.onnx computes in float")


def test_a_failure_tells_the_loss_and_a_way_to_accept_it(arrays):
    command = "quantize", "net.pth", "--arch", NET, "--data", "data.npz", "--bits", 2, "--granularity", "tensor"
    text = cli(*command, status=1).stdout
    said = re.match(r"FAILED: top-1 fell from 100.00 % to (.*) %, by (.*) points, and the limit is 1 point", text)
    assert float(said[1]) + float(said[2]) == pytest.approx(100, abs=0.011)
    assert "rejected" in line(text, "left as") and "----" not in text
    verbose = cli(*command, "--verbose", status=1).stdout
    assert set(text.splitlines()) < set(verbose.splitlines()) and re.search(r"max_metric_loss +[\d.]+ % +30 %", verbose)
    cli(*command, *re.search(r"To accept this loss, pass (.*)\.\n", text)[1].split())


@pytest.mark.parametrize(
    ("paired", "effect", "figures"),
    [
        (Paired("top1", 80.2, -7.4), "loses 7.4 points of top-1", "top-1 80.20 % → 72.80 %"),
        (Paired("map", 30, 1), "gains 1 point of mAP", "mAP 30.00 % → 31.00 %"),
        (Paired("top1", 90, -1e-9), "keeps top-1 at 90.00 %", "top-1 90.00 % → 90.00 %"),
        (Paired("cer", 5, 0.5, goal="min"), "raises character error rate by 0.5 points", "5.00 % → 5.50 %"),
        (Paired("psnr", 31, -0.25), "loses 0.25 dB of PSNR", "PSNR 31.00 dB → 30.75 dB"),
        (Paired("perplexity", 20, -0.5, goal="min"), "lowers perplexity by 0.5", "perplexity 20 → 19.5"),
    ],
)
def test_a_change_has_a_unit_and_no_sign(paired, effect, figures):
    change = score_change(paired, "")
    assert change.effect == effect and change.figures.endswith(figures)


def test_a_slower_or_larger_model_is_called_so():
    assert speed_change(SpeedUp(1, 2, 0.5, (0.5, 0.5)), "a CPU").effect == "takes 2.0× as long"
    assert "busy" in str(speed_change(SpeedUp(4.7, 1.6, 1.1, (0.9, 3)), "a CPU"))
    assert str(speed_change(SpeedUp(4, 2, 2.1, (1.9, 2.2)), "a CPU")) == "4.00 ms → 2.00 ms on a CPU"
    assert size_change(1000, 1200).effect == "is no smaller"
    assert size_change(1_000_000, 250_000).figures == "1.00 MB → 0.25 MB"


@pytest.mark.parametrize("name", [row.name for row in _ROWS])
def test_every_limit_has_a_unit(name):
    verdict = Verdict(name, False, 3.0, 5.0)
    assert amount(verdict, 3.0) != "3" and f"is {amount(verdict, 3.0)}, and must be at least 5" in shortfall(verdict)


def test_an_estimate_is_not_told_as_a_measurement():
    drop = Verdict("max_drop", False, 3.0, 1.0, is_default=True, metric="top1", scores=(80, 79.5), is_estimate=True)
    floor, size = Verdict("min_agreement", False, 60, 70, is_default=True), Verdict("max_size", False, 9, 5)
    first, second = (failure.sentence for failure in failures_of([floor, size, drop]))
    assert "about 3 points of top-1" in first and "fell" not in first and "labels are too few" in first
    assert second == "the file's size is 9 MB, and must be at most 5 MB (max_size)."
