"""Quantized files in OpenCV, whose own fusions must not change what they compute."""

import cv2
import numpy as np
import onnx
import pytest
import torch
from blocks import BLOCKS, block
from graphs import SHAPE
from support import Wired, cli_json, decibels, plain_export, refused, run_onnx

import modeltool

MISREAD_WITHOUT_CARE = ("silu", "sigmoid gate", "hard gate", "pyramid")


def in_opencv(path, x):
    net = cv2.dnn.readNetFromONNX(str(path))
    return np.concatenate([net.setInput(sample[None].numpy()) or net.forward().copy() for sample in x])


@pytest.mark.parametrize(
    ("target", "name"),
    [
        *((target, name) for target in ("portable", "generic") for name in MISREAD_WITHOUT_CARE),
        *(pytest.param("generic", name, marks=pytest.mark.slow) for name in BLOCKS if name not in MISREAD_WITHOUT_CARE),
    ],
)
def test_opencv_is_as_faithful_as_onnx_runtime(target, name):
    model, x = block(name), torch.randn(8, *SHAPE)
    source = plain_export(model, x[:1], do_constant_folding=True)
    path = modeltool.quantize(source, torch.randn(48, *SHAPE), target=target, floors=False).output
    expected = model(x).detach()
    assert decibels(expected, in_opencv(path, x)) > decibels(expected, run_onnx(path, x)[0]) - 3


def test_the_backend_runs_and_times_a_file():
    plain_export(block("silu"), torch.randn(1, *SHAPE))
    (found,) = cli_json("compare", "plain.onnx", "--backends", "opencv:cpu")["comparisons"]
    assert found["passed"] and found["backend"] == "opencv:cpu"
    assert cli_json("bench", "plain.onnx", "--backends", "opencv:cpu", "--seconds", 0.01)["results"][0]["p50_ms"] > 0


def test_a_file_that_opencv_cannot_load_is_named():
    plain_export(Wired(lambda m, x: torch.bernoulli(x.sigmoid())), torch.randn(1, 4))
    assert "cannot load 'plain.onnx'" in refused("bench", "plain.onnx", "--backends", "opencv:cpu")


def test_a_repeated_gate_leaves_no_stale_shape_for_a_strict_reader():
    source = plain_export(block("sigmoid gate"), torch.randn(1, 8, 20, 20), free_batch=False)
    written = onnx.load(modeltool.quantize(source, torch.randn(24, 8, 20, 20), effort="fast", floors=False).output)
    assert "Expand" in [node.op_type for node in written.graph.node]
    onnx.checker.check_model(written, full_check=True)
