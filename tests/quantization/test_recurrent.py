"""LSTM, GRU and RNN layers."""

import numpy as np
import onnx
import pytest
import torch
from graphs import initializers, kernels
from support import Wired, decibels, plain_export, run_onnx
from torch import nn

import modeltool

pytestmark = pytest.mark.filterwarnings("ignore:Exporting a model to ONNX with a batch_size")


def tagger(kind, hidden=64, bidirectional=True):
    cell = kind(33, hidden, batch_first=True, bidirectional=bidirectional)
    model = Wired(lambda m, x: m.head(m.cell(x)[0]), cell=cell, head=nn.Linear(hidden * (1 + bidirectional), 6))
    return model, torch.randn(40, 9, 33)


@pytest.mark.parametrize(
    ("kind", "hidden", "kernel"),
    [(nn.LSTM, 64, "DynamicQuantizeLSTM"), (nn.LSTM, 32, "LSTM"), (nn.GRU, 64, "GRU"), (nn.RNN, 64, "RNN")],
)
def test_the_weights_become_integers_and_can_be_undone(kind, hidden, kernel):
    model, x = tagger(kind, hidden)
    report = modeltool.quantize(plain_export(model, x[:2], do_constant_folding=True), x[:32], target="arm")
    assert kernels(report.output)[kernel] == 1
    assert (report.integer_share > 99) == (kernel == "DynamicQuantizeLSTM")
    assert {one.dtype.name for one in initializers(report.output).values() if one.size > 1024} == {"int8"}
    for path in (report.output, floats := modeltool.dequantize(report.output).output):
        assert decibels(model(x[32:]).detach(), run_onnx(path, x[32:], optimise=False)[0]) > 30
    assert np.int8 not in {one.dtype.type for one in initializers(floats).values()}


def test_a_portable_file_has_only_standard_operators():
    model, x = tagger(nn.LSTM, bidirectional=False)
    alone = Wired(lambda m, x: m.cell(x)[0], cell=model.cell)
    report = modeltool.quantize(plain_export(alone, x[:2], do_constant_folding=True), x[:32])
    assert {node.domain for node in onnx.load(report.output).graph.node} == {""}
    assert {array.dtype.name for array in initializers(report.output).values() if array.size > 1024} == {"int8"}
    assert decibels(alone(x[32:]).detach(), run_onnx(report.output, x[32:])[0]) > 30


def test_no_pair_of_an_integer_lstm_can_saturate():
    model, x = tagger(nn.LSTM, bidirectional=False)
    report = modeltool.quantize(plain_export(model, x[:2], do_constant_folding=True), x, target="arm")
    weights = [one[0].astype(int) for one in initializers(report.output).values() if one.shape[2:] == (256,)]
    assert len(weights) == 2
    for one in weights:
        assert np.abs(one[0:-1:2] + one[1::2]).max() <= 128 and np.abs(one).max() > 64
