"""The sample model on a GPU, against the CPU. Run with: scripts/test cuda"""

import pytest
import torch
from support import SAMPLE, cli, cli_json

import modeltool

pytestmark = pytest.mark.cuda

MODEL, CALIB, TEST = (SAMPLE / name for name in ("fashion.pth", "calib.npz", "test.npz"))


def test_all_four_backends_agree():
    report = cli_json("compare", MODEL, "--data", TEST, "--device", "cuda", "--layers")
    assert [one["backend"] for one in report["comparisons"]] == ["torch:cuda", "onnxruntime:cpu", "onnxruntime:cuda"]
    assert report["passed"] and not report["tf32"]


def test_tf32_is_off_unless_asked_for():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    model = torch.nn.Linear(1024, 1024)
    for backend in ("torch:cuda", "onnxruntime:cuda"):
        exact, rounded = (
            modeltool.compare(model, input_shape="1x64x1024", backends=backend, tf32=tf32).comparisons[0].outputs[0]
            for tf32 in (False, True)
        )
        assert rounded.max_relative_error > 10 * exact.max_relative_error


@pytest.mark.parametrize(("dtype", "margin"), [("fp32", 0.06), ("fp16", 0.5), ("bf16", 1)])
def test_eval(dtype, margin):
    expected = modeltool.evaluate(MODEL, TEST).top1
    assert modeltool.evaluate(MODEL, TEST, device="cuda", dtype=dtype).top1 == pytest.approx(expected, abs=margin)


def test_recalibration():
    cpu, gpu = (
        modeltool.recalibrate_bn(MODEL, CALIB, device=one, output=f"{one}.pth").model for one in ("cpu", "cuda")
    )
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_on_the_gpu_is_as_faithful(bits):
    cpu, gpu = (
        modeltool.quantize(MODEL, CALIB, bits=bits, device=one, output=f"{one}.onnx") for one in ("cpu", "cuda")
    )
    assert gpu.fidelity_db == pytest.approx(cpu.fidelity_db, abs=2)


def test_fp16_runs_on_the_gpu():
    report = modeltool.quantize(MODEL, CALIB, target="fp16", device="cuda", output="half.onnx")
    assert report.backend == "onnxruntime:cuda" and report.fidelity_db > 40 and report.speed


def test_bench_reports_gpu_memory():
    cli("export", MODEL, "-o", "f.onnx")
    rows = cli_json("bench", MODEL, "f.onnx", "--device", "cuda", "--seconds", 0.1)["results"]
    assert [one["backend"] for one in rows] == ["torch:cuda", "onnxruntime:cuda"] and rows[0]["peak_gpu_bytes"] > 0


def test_doctor_and_the_pipeline():
    assert modeltool.doctor(device="cuda").passed
    report = modeltool.run(SAMPLE, output="out", device="cuda", cache=False)
    assert report.passed and "parity onnxruntime:cuda" in [gate.name for gate in report.gates]
