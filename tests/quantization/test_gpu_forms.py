"""The operators of a float16 transformer, as ONNX Runtime has them once it has optimised the graph."""

from collections import Counter

import onnx
import onnxruntime
import pytest
import torch
from support import decibels, plain_export, run_onnx
from timm.models.vision_transformer import Block
from torch import nn

import modeltool

pytestmark = pytest.mark.usefixtures("shared_exports")


def transformer(is_fused):
    torch.manual_seed(0)
    model = nn.Sequential(Block(16, 2), Block(16, 2)).eval()
    for block in model:
        block.attn.fused_attn = is_fused
        block.attn.qkv.weight.data *= 4  # so that the attention is far from even
    return model


def optimised_operators(path):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath = "optimised.onnx"
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load("optimised.onnx").graph.node)


@pytest.mark.parametrize("is_fused", [True, False])
def test_attention_gelu_and_normalisation_are_one_operator_each(is_fused):
    model, x = transformer(is_fused), torch.randn(40, 8, 16)
    source = modeltool.export(model, output="ours.onnx", input_shape="1x8x16").output if is_fused else None
    report = modeltool.quantize(source or plain_export(model, x[:2]), x[:32], target="fp16")
    found = optimised_operators(report.output)
    assert (found["Attention"], found["LayerNormalization"], found["Softmax"]) == (2, 4, 0)
    stored = Counter(node.op_type for node in onnx.load(report.output).graph.node)  # the CPU has no float16 Gelu
    assert (stored["Gelu"], stored["Erf"]) == (2, 0) and not report.float_layers
    assert decibels(model(x[32:]).detach(), run_onnx(report.output, x[32:])[0]) > 50


class Masked(nn.Module):
    """Attention over the steps that are not all zeros."""

    def __init__(self, form):
        super().__init__()
        self.form, self.project = form, nn.Linear(16, 48)

    def forward(self, x):
        queries, keys, values = self.project(x).unflatten(2, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        is_seen = (x.abs().sum(2) > 0)[:, None, None]
        if self.form == "whole rows":  # torch gives zeros where a step sees nothing
            pairs = is_seen & is_seen.transpose(2, 3)
            return nn.functional.scaled_dot_product_attention(queries, keys, values, pairs)
        scores, lowest = queries @ keys.transpose(2, 3) / 2, torch.finfo(torch.float32).min
        scores = scores + ~is_seen * lowest if self.form == "added" else scores.masked_fill(~is_seen, -torch.inf)
        return scores.softmax(-1) @ values


@pytest.mark.parametrize("form", ["added", "filled", "whole rows"])
def test_masked_attention_is_one_operator_in_float16(form):
    torch.manual_seed(0)
    model, x = Masked(form), torch.randn(40, 8, 16)
    x[::2, 5:] = 0
    report = modeltool.quantize(plain_export(model, x[:2]), x[:32], target="fp16")
    found, graph = optimised_operators(report.output), onnx.shape_inference.infer_shapes(onnx.load(report.output)).graph
    assert (found["Attention"], found["Softmax"]) == (1, 0)
    types = {one.name: one.type.tensor_type.elem_type for one in graph.value_info}
    (attention,) = (node for node in graph.node if node.op_type == "Attention")
    assert [types[name] for name in attention.input] == [onnx.TensorProto.FLOAT16] * 4
    assert decibels(model(x[32:]).detach(), run_onnx(report.output, x[32:])[0]) > 50


def test_an_older_runtime_gets_the_pieces():
    x = torch.randn(40, 8, 16)
    report = modeltool.quantize(plain_export(transformer(True), x[:2]), x, target="fp16", min_runtime="1.16")
    found = Counter(node.op_type for node in onnx.load(report.output).graph.node)
    assert (found["Softmax"], found["Erf"]) == (2, 2)
