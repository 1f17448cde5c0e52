"""Quantized files on the aarch64 build of ONNX Runtime, under QEMU. `scripts/test arm` sets that up and runs these.

The kernels are ARM's own, so their values count. Their times do not.
"""

import json
import os
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
from support import SAMPLE, decibels, plain_export, run_onnx
from test_rewrites import CASES, outliers

import modeltool
from modeltool.options.settings import Settings
from modeltool.quantization.rewrites.prepare import REWRITES
from modeltool.stages.source.job import open_job

PYTHON = os.environ.get("MODELTOOL_ARM_PYTHON")
pytestmark = [pytest.mark.arm, pytest.mark.skipif(not PYTHON, reason="run scripts/test arm")]

# The runtime has other integer kernels for each: plain NEON, dot products, and matrix products.
PROCESSORS = ("cortex-a72", "neoverse-n1", "max,sve=off,sme=off")
TARGETS = ("portable", "arm")
FORMS = {"8 bits": {}, "4 bits": {"bits": 4}, "2 bits": {"bits": 2}, "4-bit weights": {"bits": 4, "weights_only": True}}
ON_ARM = """
import glob, json, platform, numpy, onnxruntime
assert platform.machine() == "aarch64"
options = onnxruntime.SessionOptions()
options.intra_op_num_threads, options.enable_profiling = 1, True
for path in glob.glob("*/q.onnx"):
    options.profile_file_prefix = path
    session = onnxruntime.InferenceSession(path, options)
    numpy.save(path + ".npy", session.run(None, {session.get_inputs()[0].name: numpy.load(path[:-6] + "x.npy")})[0])
    events = json.load(open(session.end_profiling()))
    json.dump([event["args"].get("op_name", "") for event in events], open(path + ".json", "w"))
"""


def sample():
    path = modeltool.export(SAMPLE / "fashion.pth", output="plain.onnx").output
    (x,) = open_job(path, Settings(), SAMPLE / "test.npz").data.first(32).inputs.values()
    return path, SAMPLE / "calib.npz", x


def from_case(case):
    def build():
        torch.manual_seed(0)
        model, x = case()
        return plain_export(model, x[:2]), x[:32], x[32:].numpy()

    return build


SUBJECTS = {
    **{f"sample, {form}": (sample, options) for form, options in FORMS.items()},
    **{f"Linear, {form}": (from_case(outliers), options) for form, options in FORMS.items()},
    "Linear, dynamic": (from_case(outliers), {"dynamic": True}),
    **{f"{one.name} {at}": (from_case(case), {}) for one in REWRITES for at, case in enumerate(CASES[one.name])},
}
FILES = [(subject, target) for subject in SUBJECTS for target in TARGETS]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A folder for each file, with its report, its float model's output, and its own output when nothing is fused."""
    root, found = tmp_path_factory.mktemp("arm"), {}
    for at, (subject, target) in enumerate(FILES):
        (folder := root / str(at)).mkdir()
        with chdir(folder):
            build, options = SUBJECTS[subject]
            source, calib, x = build()
            report = modeltool.quantize(source, calib, target=target, output="made.onnx", **options)
            Path(report.output).rename("q.onnx")
            np.save("x.npy", x)
            found[subject, target] = folder, report, run_onnx(source, x)[0], run_onnx("q.onnx", x, optimise=False)[0]
    return root, found


@pytest.fixture(scope="module", params=PROCESSORS)
def results(request, made):
    """One process runs every file, since an emulated Python takes seconds to start."""
    subprocess.run([PYTHON, "-c", ON_ARM], cwd=made[0], env=os.environ | {"QEMU_CPU": request.param}, check=True)
    return made[1]


@pytest.mark.parametrize(("subject", "target"), FILES)
def test_arm_is_as_faithful_as_the_graph_says(results, subject, target):
    folder, report, floating, unfused = results[subject, target]
    assert decibels(floating, np.load(folder / "q.onnx.npy")) > min(decibels(floating, unfused) - 1.5, 50)
    kernels = json.loads((folder / "q.onnx.json").read_text())
    if report.integer_layers:
        assert any(
            mark in name
            for name in kernels
            for mark in ("QLinearConv", "QGemm", "MatMulInteger", "QuantizeMatMul", "QLinearMatMul")
        )


def test_every_rewrite_reached_a_file(made):
    applied = {record.name for _, report, _, _ in made[1].values() for record in report.rewrites if record.applied}
    assert applied == {rewrite.name for rewrite in REWRITES}
