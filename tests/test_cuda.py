"""Every command on a GPU, against the CPU. Without one it is pretended; `scripts/test cuda` needs a real one."""

from pathlib import Path

import pytest
import torch
from support import NET, cli, cli_json, plain_export

import modeltool

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("arrays")]

MODEL, CALIB, TEST = "net.pth", "calib.npy", "data.npz"


@pytest.fixture(autouse=True)
def config():
    Path("modeltool.toml").write_text(
        f'[model]\npath = "{MODEL}"\narch = "{Path(NET).as_posix()}"\ninput_shape = "1x3x8x8"\n'
    )


@pytest.fixture
def graph(net):
    return plain_export(net, torch.zeros(1, 3, 8, 8))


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


@pytest.mark.parametrize(("dtype", "margin"), [("fp32", 1), ("fp16", 3), ("bf16", 10)])
def test_eval(net, dtype, margin):
    assert modeltool.evaluate(net, TEST, device="cuda", dtype=dtype).top1 >= 100 - margin


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"momentum": 0.1, "augment": True}])
def test_recalibration(net, options):
    cpu, gpu = (modeltool.recalibrate_bn(net, CALIB, device=one, **options).model for one in ("cpu", "cuda"))
    torch.testing.assert_close(gpu.state_dict(), cpu.state_dict(), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("options", [{}, {"bits": 4, "effort": "best"}, {"min_fidelity": 30}, {"target": "fp16"}])
def test_quantizing_on_the_gpu_is_as_faithful(graph, options):
    cpu, gpu = (modeltool.quantize(graph, CALIB, data=TEST, device=one, **options) for one in ("cpu", "cuda"))
    assert gpu.fidelity_db > min(cpu.fidelity_db - 3, 40)
    assert (gpu.backend == "onnxruntime:cuda") == ("target" in options)


def test_a_checkpoint_and_an_analysis(graph):
    report = cli_json("quantize", "--data", TEST, "--device", "cuda", "--max-drop", 5)
    assert report["evaluation"]["backend"] == "torch:cuda"
    assert cli_json("analyze", graph, "--calib", CALIB, "--device", "cuda")["warnings"] == []


def test_bench_reports_gpu_memory(graph):
    rows = cli_json("bench", MODEL, graph, "--device", "cuda", "--seconds", 0.1)["results"]
    assert [one["backend"] for one in rows] == ["torch:cuda", "onnxruntime:cuda"] and rows[0]["peak_gpu_bytes"] > 0


def test_bench_names_the_gpu_and_uses_tf32_as_applications_do(graph):
    timed = ("bench", graph, "--seconds", 0.01)
    report = cli_json(*timed, "--device", "cuda")
    assert report["tf32"] and report["gpu"] == torch.cuda.get_device_name()
    assert torch.cuda.get_device_name() in cli(*timed, "--device", "cuda").stdout
    assert not cli_json(*timed, "--device", "cuda", "--no-tf32")["tf32"]
    assert (report := cli_json(*timed))["gpu"] is None and not report["tf32"]


def test_quantize_says_which_device_its_file_and_its_speed_are_for(graph):
    command = ("quantize", graph, "--calib", CALIB, "--device", "cuda", "--no-floors")
    half, integers = cli(*command, "--target", "fp16").stdout, cli(*command).stdout
    assert f"ms on {torch.cuda.get_device_name()}" in half and "--target fp16" not in half
    assert torch.cuda.get_device_name() not in integers and "a CPU" in integers and "--target fp16" in integers


def test_doctor_and_the_pipeline():
    assert modeltool.doctor(device="cuda").passed
    with open("modeltool.toml", "a") as file:
        file.write(f'[data]\ncalib = "{CALIB}"\ndata = "{TEST}"\n[recalibrate]\nblend = 0.99\n')
        file.write("[gates]\nfloors = false")  # the labels are the model's own, so any recalibration is worse on them
    report = modeltool.run(output="out", device="cuda", cache=False)
    assert report.passed and "parity onnxruntime:cuda" in [gate.name for gate in report.gates]
