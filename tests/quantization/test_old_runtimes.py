"""--min-runtime is a promise. `scripts/test runtimes` installs old releases of ONNX Runtime, and holds it to them."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from graphs import SHAPE, initializers
from support import decibels, plain_export, refused, run_onnx
from test_arm import SUBJECTS
from test_precision import deep

import modeltool

FOLDER = os.environ.get("MODELTOOL_RUNTIMES")
RELEASES = sorted(Path(FOLDER).iterdir()) if FOLDER else []
IN_OLD_RUNTIME = """
import glob, sys, numpy, onnxruntime
assert onnxruntime.__version__ == sys.argv[1]
for path in glob.glob("*/q.onnx"):
    print(path, file=sys.stderr)
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    numpy.save(path + ".npy", session.run(None, {session.get_inputs()[0].name: numpy.load(path[:-6] + "x.npy")})[0])
"""


@pytest.mark.runtimes
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_file_is_refused_or_gives_the_same_values_in_the_runtime_that_was_named(release):
    expected, refusals = {}, set()
    for at, (subject, (build, options)) in enumerate(SUBJECTS.items()):
        Path(str(at)).mkdir()
        with chdir(str(at)):
            source, calib, x = build()
            try:
                report = modeltool.quantize(source, calib, min_runtime=release.name, output="made.onnx", **options)
            except modeltool.InputError:
                refusals.add(subject)
                continue
            report.output.rename("q.onnx")  # a file that the floors reject must run too
            np.save("x.npy", x)
            expected[at, subject] = run_onnx(source, x)[0], run_onnx("q.onnx", x)[0]
    subprocess.run([sys.executable, "-S", "-c", IN_OLD_RUNTIME, release.name], env={"PYTHONPATH": release}, check=True)
    assert refusals == {name for name, (_, options) in SUBJECTS.items() if "bits" in options and release.name < "1.23"}
    for (at, subject), (floating, newest) in expected.items():
        assert decibels(floating, np.load(f"{at}/q.onnx.npy")) > min(decibels(floating, newest) - 1.5, 50), subject


@pytest.mark.parametrize("flags", [["--bits", 4], ["--override", "*body*=int3"]])
def test_four_bits_are_refused_for_a_runtime_without_them(flags):
    np.save("x.npy", x := torch.randn(20, *SHAPE))
    source = plain_export(deep(), x[:2])
    assert "1.23" in refused("quantize", source, "--calib", "x.npy", "--min-runtime", "1.22", *flags)


def test_a_budget_and_the_ir_version_keep_to_the_runtime():
    model = onnx.load(plain_export(deep(), (x := torch.randn(40, *SHAPE))[:2]))
    model.ir_version = 10
    onnx.save(model, "new.onnx")
    output = modeltool.quantize("new.onnx", x, min_fidelity=10, min_runtime="1.15").output
    assert onnx.load(output).ir_version == 9
    assert "int4" not in {one.dtype.name for one in initializers(output).values()}
