"""What we ask of the GPU providers, and what we tell of their answers. All of it runs on the pretended GPU."""

import os
from pathlib import Path
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from pretend_gpu import pretend_gpu
from support import plain_export
from torch import nn

import modeltool
from modeltool.backends import table as backends
from modeltool.backends.onnxruntime.session import open_session


@pytest.fixture(autouse=True)
def gpu():
    with pretend_gpu() as mode:
        yield mode


@pytest.fixture
def graph():
    return Path(plain_export(nn.Linear(64, 64), torch.zeros(1, 64)))


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: x @ x.to("cuda:1"),
        lambda x: x[:2].numpy(),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: nn.Linear(3, 3)(x),
        lambda x: nn.Linear(3, 3).cuda()(x.cpu()),
    ],
)
def test_the_pretended_gpu_refuses_what_cuda_does(mistake):
    x = torch.ones(3, device="cuda")
    assert (nn.Linear(3, 3).to(x.device)(x * torch.tensor(2)) + x[torch.arange(3)]).is_cuda
    with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
        mistake(x)


def test_doctor_gives_the_runtimes_own_reason(monkeypatch, capfd):
    def falling_back(_):
        os.write(2, b"\x1b[1;31m[E:onnxruntime:Default, bridge.cc:1 Get] FAIL : libcudnn.so.9 is missing\x1b[m\n")
        return ["CPUExecutionProvider"]

    start = onnxruntime.InferenceSession.__init__

    def starting(session, *args, **kwargs):
        start(session, *args, **kwargs)
        if len(session.requested) > 1:
            session.requested = falling_back(session)

    monkeypatch.setattr(onnxruntime.InferenceSession, "__init__", starting)
    (fault,) = (one for one in modeltool.doctor(device="cuda").checks if one.status == "fault")
    assert fault.remedy.endswith("It says: libcudnn.so.9 is missing") and not capfd.readouterr().err


def test_doctor_launches_a_kernel(monkeypatch):
    def no_kernel(*_):
        raise RuntimeError("CUDA error: no kernel image is available")

    monkeypatch.setattr(torch.Tensor, "__matmul__", no_kernel)
    (fault,) = (one for one in modeltool.doctor(device="cuda").checks if one.status == "fault")
    assert fault.name == "torch:cuda" and "no kernel image" in fault.detail


def test_the_report_says_what_share_ran_on_the_gpu(graph, monkeypatch):
    counts = {"CUDAExecutionProvider": 3, "CPUExecutionProvider": 1}
    parts = [SimpleNamespace(ep_name=name, get_nodes=([None] * count).copy) for name, count in counts.items()]
    monkeypatch.setattr(onnxruntime.InferenceSession, "get_provider_graph_assignment_info", lambda _: parts)
    warnings = modeltool.compare(graph, device="cuda").warnings
    assert any(one.startswith("75 % of the 4 nodes of 'plain.onnx'") for one in warnings)


def test_tensorrt_gets_int8_for_a_quantized_graph_and_leaves_the_environment_alone(graph, monkeypatch):
    monkeypatch.delenv("NVIDIA_TF32_OVERRIDE", raising=False)
    backends.require("onnxruntime:tensorrt")
    quantized = modeltool.quantize(graph, torch.randn(16, 64), target="tensorrt").output
    asked = [open_session(one, "", "tensorrt").requested["TensorrtExecutionProvider"] for one in (graph, quantized)]
    assert [one["trt_int8_enable"] for one in asked] == [False, True]
    assert "NVIDIA_TF32_OVERRIDE" not in os.environ


def without_tensorrt(*_, **__):
    raise RuntimeError("Please install TensorRT libraries as mentioned in the GPU requirements page")


@pytest.mark.parametrize(
    "failure", [("__init__", without_tensorrt), ("get_providers", lambda _: ["CUDAExecutionProvider"])]
)
def test_a_tensorrt_that_does_not_start_is_told_which_version_it_must_be(monkeypatch, failure):
    Path("tensorrt-11.0.1.dist-info").mkdir()
    Path("tensorrt-11.0.1.dist-info/METADATA").write_text("Name: tensorrt\nVersion: 11.0.1\n")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(onnxruntime.InferenceSession, *failure)
    assert "needs TensorRT 10, and version 11.0.1 is installed" in backends.why_absent("onnxruntime:tensorrt")
