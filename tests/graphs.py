"""Small networks to quantize, and ways to look into the result."""

from collections import Counter

import onnx
import onnxruntime
import torch
from support import Wired, decibels, plain_export, run_onnx
from torch import nn
from torch.nn import Conv2d, Linear, Sequential

import modeltool

SHAPE = (8, 12, 12)


def conv(before=8, after=8, size=3, **options):
    return Conv2d(before, after, size, **{"padding": size // 2} | options)


def kernels(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = "optimised.onnx", 3
    onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)


def initializers(path):
    return {one.name: onnx.numpy_helper.to_array(one) for one in onnx.load(path).graph.initializer}


def quantized(model, shape=SHAPE, export=None, **options):
    """The report, and the fidelity on new inputs."""
    x = torch.randn(16, *shape)
    source = plain_export(model, x[:2], **export or {})
    report = modeltool.quantize(source, torch.randn(96, *shape), **options)
    return report, decibels(model(x).detach(), run_onnx(report.output, x)[0])


def between(wiring, width=8, **more):
    """The operators under test, between integer convolutions."""
    tail = Sequential(conv(width), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), Linear(8, 5, bias=False))
    return Wired(lambda m, x: m.tail(wiring(m, m.first(x))), first=conv(), tail=tail, **more)
