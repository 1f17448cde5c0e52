"""Which way a metric of the user's is better: measured, or stated, and never read from its name."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from outputs import noise
from support import Wired, plain_export

import modeltool
from modeltool.core.errors import InputError

X = noise(300, 3)
GOOD, WORSE, INVERTED = (Wired(f) for f in (lambda m, x: x + 0, lambda m, x: x + x.new([1, 0, 0]), lambda m, x: -x))


def misses(outputs, targets):
    return (outputs.argmax(1) != targets).mean()


def paired(model, baseline, metric, **options):
    options = {"max_drop": 0.05} | options
    return modeltool.evaluate(model, (X, X.argmax(1)), baseline=baseline, metric=metric, input_shape=(1, 3), **options)


@pytest.mark.parametrize(
    ("metric", "goal"),
    [
        (misses, "min"),
        (lambda *both: {"accuracy": misses(*both)}, "min"),
        (lambda *both: {"loss": -misses(*both)}, "max"),
        (lambda *both: {"mae": 1 - misses(*both), "count": 300}, "max"),
    ],
)
@pytest.mark.parametrize("bad", [WORSE, INVERTED])
def test_the_goal_is_measured(metric, goal, bad):
    fallen, risen = paired(bad, GOOD, metric), paired(GOOD, bad, metric)
    assert fallen.baseline.goal == risen.baseline.goal == goal and risen.passed and not fallen.passed


def test_where_the_data_does_not_tell_the_goal_must_be_stated():
    def first(outputs, _):
        return outputs[:, 0].mean()

    with pytest.raises(InputError, match="--metric-goal"):
        paired(WORSE, GOOD, first)
    assert paired(WORSE, GOOD, first, max_drop=None).baseline.difference == pytest.approx(1)
    assert [paired(WORSE, GOOD, first, metric_goal=goal).passed for goal in ("max", "min")] == [True, False]


def test_an_error_that_starts_at_zero_can_collapse_and_a_few_misses_are_no_collapse():
    assert paired(INVERTED, GOOD, misses).baseline.collapse.percent > 100
    nearly = Wired(lambda m, x: x + x.new([0.05, 0, 0]))
    assert not paired(nearly, GOOD, misses).baseline.collapse.is_clear


def test_a_run_keeps_the_goal_through_its_cache_and_baseline_and_the_name_stays_text():
    name = "a|b <img src=x> *c* [d](e)"
    np.savez("test.npz", x=X, y=X.argmax(1))
    Path("mine.py").write_text(f"def score(y, truth):\n    return {{{name!r}: (y.argmax(1) != truth).mean()}}\n")
    Path("modeltool.toml").write_text(
        '[model]\npath = "m.onnx"\n[data]\ndata = "test.npz"\n[eval]\nmetric = "mine.py:score"\n'
        "[quantize]\nenabled = false\n"
    )

    def run(shift):
        plain_export(Wired(lambda m, x: x + torch.tensor([shift, 0.0, 0])), torch.zeros(2, 3), "m.onnx")
        return modeltool.run()

    run(0.5)
    shutil.copy("modeltool-out/report.json", "last.json")
    with Path("modeltool.toml").open("a") as config:
        config.write('[gates]\nbaseline = "last.json"\nmax_accuracy_regression = 0.01\n')
    assert [run(shift).passed for shift in (0, 0, 1, 1)] == [True, True, False, False]
    for file, live in (("report.md", ("<img", "a|b", "*c*", "[d](e)")), ("report.html", ("<img src=x",))):
        text = Path("modeltool-out", file).read_text()
        assert "img src" in text and not any(part in text for part in live)
    ElementTree.parse("modeltool-out/junit.xml")
