"""LiteRT files in the forms that old interpreters, TensorFlow Lite Micro and the GPU delegate read right."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from blocks import BLOCKS, block
from graphs import SHAPE, conv
from litert_cases import CASES
from support import Wired, decibels, plain_export
from test_litert import run_tflite
from test_litert_rules import ON_INTEGERS, Graph, seeds
from torch import nn

import modeltool
from modeltool.backends.litert.convert import to_litert
from modeltool.backends.litert.runner import LiteRtRunner
from modeltool.load.tflite import read_tflite

OLD_LITERT = os.environ.get("MODELTOOL_OLD_LITERT")


def classifier(*last):
    return nn.Sequential(conv(8, 16), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 12 * 12, 32), nn.ReLU(), *last)


def tokens():
    """A dense layer on 96 rows."""
    return nn.Sequential(nn.Linear(12, 64), nn.ReLU(), nn.Linear(64, 12), nn.Flatten())


def written(model, **options):
    """The quantized file, which must compute what the model does."""
    x = torch.randn(8, *SHAPE)
    source = plain_export(model, x[:1])
    report = modeltool.quantize(source, torch.randn(64, *SHAPE), target="litert", floors=False, **options)
    assert report.fidelity_db > 25 and (report.delegation.partitions, report.delegation.outside) == (1, {})
    return read_tflite(report.output)


def operators(file):
    """The name, the version, the inputs and the outputs of each."""
    tensors = file.root.subgraphs[0].tensors
    for name, op in file.operators:
        sides = ([tensors[at] for at in side if at >= 0] for side in (op.inputs, op.outputs))
        yield name, file.root.operatorCodes[op.opcodeIndex].version, *sides


def scales(tensor):
    return 0 if tensor.quantization is None else len(tensor.quantization.scale)


def oldest_runtime(file):
    (entry,) = (entry for entry in file.root.metadata if entry.name == b"min_runtime_version")
    return file.root.buffers[entry.buffer].data.tobytes().rstrip(b"\0").decode()


def test_a_classifier_has_only_forms_of_old_interpreters():
    file = written(classifier(nn.Linear(32, 10)))
    versions = {name: version for name, version, *_ in operators(file)}
    assert (versions["CONV_2D"], versions["FULLY_CONNECTED"], oldest_runtime(file)) == (3, 9, "2.14.0")


def test_a_dense_layer_on_many_rows_has_the_version_that_stops_old_interpreters():
    file = written(tokens())
    assert {version for name, version, *_ in operators(file) if name == "FULLY_CONNECTED"} == {12}
    assert oldest_runtime(file) == "2.17.0"


@pytest.mark.parametrize(
    "model",
    [classifier(), classifier(nn.Linear(32, 10)), classifier(nn.Linear(32, 10, bias=False), nn.Softmax(1)), tokens()],
    ids=["a rectifier last", "a layer last", "a softmax last", "tokens"],
)
def test_a_static_file_scales_no_layer_at_run_time(model):
    dense = [inputs for name, _, inputs, _ in operators(written(model, dynamic=False)) if name == "FULLY_CONNECTED"]
    assert dense and all(scales(x) and scales(weights) for x, weights, *_ in dense)


@pytest.mark.parametrize("options", [{}, {"dynamic": False}, {"weights_only": True}])
def test_no_dequantize_has_a_scale_for_each_channel(options):
    model = nn.Sequential(conv(8, 16), nn.ReLU6(), nn.ConvTranspose2d(16, 8, 2, 2), nn.ReLU(), conv(8, 4), nn.ReLU())
    model[0].weight.data *= torch.logspace(-2, 0, 16).view(-1, 1, 1, 1)
    model[4].weight.data[0] = 0
    file = written(model, **options)
    assert {scales(inputs[0]) for name, _, inputs, _ in operators(file) if name == "DEQUANTIZE"} == {1}
    x = torch.randn(4, *SHAPE)
    assert decibels(model(x).detach().permute(0, 2, 3, 1).numpy(), run_tflite(file.path, x)) > 30


@pytest.mark.parametrize(
    "larger",
    [nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=(1, 7)), nn.Sequential(conv(8, 32), nn.PixelShuffle(2))],
    ids=["twice", "sevenfold", "pixel shuffle"],
)
def test_upsampling_has_four_axes_at_most(larger):
    file = written(nn.Sequential(conv(), nn.ReLU(), larger, conv(), nn.ReLU(), conv()))
    assert max(len(tensor.shape) for tensor in file.root.subgraphs[0].tensors) == 4


@pytest.mark.parametrize("flat", [lambda x: x.view(1, -1), lambda x: torch.stack([row.flatten() for row in x])])
def test_a_model_whose_code_fixes_the_batch_is_written(flat, shared_exports):
    model = Wired(lambda m, x: m.head(flat(m.first(x).relu())), first=conv(), head=nn.Linear(8 * 12 * 12, 5)).eval()
    x, size = torch.randn(33, *SHAPE), (1, *SHAPE)
    floats = modeltool.export(model, input_shape=size, output="f.tflite")
    integers = modeltool.quantize(model, x[1:], input_shape=size, output="q.tflite", floors=False)
    for report, least in ((floats, 80), (integers, 25)):
        assert decibels(model(x[:1]).detach().numpy(), run_tflite(report.output, x[:1])) > least


IN_OLD_INTERPRETER = """
import glob, os, numpy, tflite_runtime
from tflite_runtime.interpreter import Interpreter
assert tflite_runtime.__version__ == "2.14.0"
for path in glob.glob("*.case"):
    if os.fork():  # a kernel may abort
        if os.wait()[1]:
            open(path + ".refused", "w").write("it aborts")
        continue
    try:
        model = Interpreter(path)
        model.allocate_tensors()
        for port, array in zip(model.get_input_details(), numpy.load(path + ".in.npz").values()):
            model.set_tensor(port["index"], array)
        model.invoke()
        numpy.savez(path + ".out.npz", *(model.get_tensor(port["index"]) for port in model.get_output_details()))
    except (ValueError, RuntimeError) as error:
        open(path + ".refused", "w").write(str(error))
    os._exit(0)
"""


def every_form():
    """Names, files and inputs: of each rule in float and on integers, and of whole networks."""
    for op_type, make in CASES.items():
        for step in (None, 0.0413) if op_type in ON_INTEGERS else (None,):
            for at, random in enumerate(seeds(op_type)):
                case = make(random)
                is_whole = np.asarray(getattr(case.operands[0], "array", case.operands[0])).dtype.kind == "i"
                graph = Graph(random, None if is_whole else step).add(op_type, case)
                yield f"{op_type} {step} {at}", to_litert(graph.model(), feeds=graph.feeds), graph.feeds
    models = {name: block(name) for name in BLOCKS} | {"classifier": classifier(nn.Linear(32, 10)), "tokens": tokens()}
    for name, model in models.items():
        x = torch.randn(48, *SHAPE)
        for at, options in enumerate([{}, {"dynamic": False}, {"weights_only": True}]):
            source = plain_export(model, x[:1], do_constant_folding=True)
            file = read_tflite(modeltool.quantize(source, x, target="litert", floors=False, **options).output)
            yield f"{name} {at}", file, {file.input_specs[0].name: x[:1].numpy()}


@pytest.mark.runtimes
@pytest.mark.skipif(not OLD_LITERT, reason="scripts/test runtimes installs tflite-runtime 2.14")
def test_tensorflow_lite_2_14_computes_the_same_or_refuses_a_file_that_names_a_later_release():
    from ai_edge_litert.interpreter import Interpreter

    wanted, needs_later = {}, set()
    for name, file, feeds in every_form():
        Path(f"{name}.case").write_bytes(file.content)
        arrays = list(LiteRtRunner(file).as_stored(feeds).values())
        np.savez(f"{name}.case.in.npz", *arrays)
        model = Interpreter(model_content=file.content)
        model.allocate_tensors()
        for port, array in zip(model.get_input_details(), arrays, strict=True):
            model.set_tensor(port["index"], array)
        model.invoke()
        wanted[name] = [model.get_tensor(port["index"]) for port in model.get_output_details()]
        if oldest_runtime(file) != "2.14.0":
            needs_later.add(name)
    subprocess.run([sys.executable, "-S", "-c", IN_OLD_INTERPRETER], env={"PYTHONPATH": OLD_LITERT}, check=True)
    refused = {path.name.removesuffix(".case.refused"): path.read_text() for path in Path().glob("*.refused")}
    wrong = {name: reason for name, reason in refused.items() if name not in needs_later}
    for name in wanted.keys() - refused.keys():
        for new, old in zip(wanted[name], np.load(f"{name}.case.out.npz").values(), strict=True):
            new, old = new.astype(float), old.astype(float)
            is_within_a_step = "None" not in name and np.abs(new - old).max(initial=0) < 0.1
            if not (np.allclose(new, old, 1e-3, 1e-3, equal_nan=True) or is_within_a_step or decibels(new, old) > 30):
                wrong[name] = decibels(new, old)
    assert not wrong and needs_later == refused.keys(), "\n".join(map(str, sorted(wrong.items())))
