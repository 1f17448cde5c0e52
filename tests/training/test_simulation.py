"""What was trained is what ships: the simulation in torch and the runtime agree."""

from pathlib import Path

import numpy as np
import onnx
import onnx_ir
import pytest
import torch
from graphs import between, conv, initializers
from support import decibels, plain_export, run_onnx
from test_rewrites import EVERY_CASE, case, noise
from test_transformers import block
from torch import nn
from torch.nn import functional

from modeltool.load.data.roles import Samples
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.options.settings import Settings
from modeltool.quantization.engine import QuantizeRequest, calibrated_for
from modeltool.quantization.trainable.interpreter import Run
from modeltool.quantization.trainable.operators import OPERATORS
from modeltool.quantization.trainable.simulation import Simulation
from modeltool.stages.source.job import open_job


def moved_and_built(model, x, free_batch=True, **options):
    """Move every trained tensor at random, and build the file. Gives the simulation's outputs, and the runtime's."""
    job = open_job(plain_export(model, x[:2], free_batch=free_batch), Settings(), None, x[:32])
    request = QuantizeRequest(QuantizeOptions(**options), Filter(), {}, torch.device("cpu"))
    calibrated, _ = calibrated_for(job.model, Samples(job.calib, job.calib, job.calib), request)
    simulation, x = Simulation(calibrated, calibrated.plan, torch.device("cpu")), x[32:] if free_batch else x[32:34]
    with np.errstate(divide="ignore"):
        assert decibels(model(x[:2]).detach(), Run(simulation.interpreter, [x[:2]], {}).outputs()[0]) > 80
    student = simulation.student()
    simulation({"in0": x})[0].square().sum().backward()
    assert all(one.parameter.grad is not None for one in student.tensors)
    for one in student.tensors:
        one.parameter.data += torch.randn_like(one.parameter) * (3 if one.info.decays else 0.05)
    student.constrain()
    simulation.result().build(calibrated.plan).save(path := Path("q.onnx"))
    return model(x).detach(), simulation({"in0": x})[0].detach(), run_onnx(path, x)[0]


def assert_agree(floating, simulated, deployed):
    with np.errstate(divide="ignore"):
        assert decibels(simulated, deployed) > max(35, decibels(floating, deployed) + 15)


@pytest.mark.parametrize(("rewrite", "seed"), EVERY_CASE)
def test_after_every_rewrite(rewrite, seed):
    assert_agree(*moved_and_built(*case(rewrite, seed)))


WINDOWS = {
    "pools": lambda m, x: functional.avg_pool2d(
        functional.max_pool2d(x, 3, 2, 1, ceil_mode=True), 3, 1, 1, False, False
    ),
    "resize": lambda m, x: functional.interpolate(
        functional.interpolate(x, size=(17, 9), mode="bilinear"), scale_factor=2, mode="bilinear", align_corners=True
    ),
    "pads": lambda m, x: functional.pad(functional.pad(x, (1, 2, 0, 1), "reflect"), (0, 1), value=0.5).flip(3),
    "shuffle": lambda m, x: functional.pixel_shuffle(torch.cat([x, x.tanh(), x.exp(), -x], 1), 2)[:, :, 1::2],
}


@pytest.mark.parametrize("name", WINDOWS)
def test_operators_on_pixels(name):
    assert_agree(*moved_and_built(between(WINDOWS[name]), noise()))


@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"attention": True}, {"weights_only": True}])
def test_a_transformer(options):
    assert_agree(*moved_and_built(block(), noise(10, 32), **options))


@pytest.mark.parametrize("options", [{"bits": 2}, {"bits": 3, "free_batch": False}, {"target": "tensorrt"}])
def test_few_bits_and_other_targets(options):
    layers = nn.Sequential(conv(8, 32), nn.ReLU6(), conv(32, 32), nn.ReLU(), conv(32, 8))
    assert_agree(*moved_and_built(between(lambda m, x: m.body(x) + x, body=layers), noise(), **options))


def test_trained_weights_keep_the_pair_limit():
    moved_and_built(between(lambda m, x: m.b(m.a(x).relu()), 16, a=conv(8, 16), b=conv(16, 16)), noise())
    weights = [one.astype(int) for one in initializers("q.onnx").values() if one.shape == (16, 16, 3, 3)]
    assert weights and all(np.abs(one[:, ::2] + one[:, 1::2]).max() == 128 for one in weights)


@pytest.mark.parametrize(
    ("operator", "attributes", "shape"),
    [
        ("GatherND", {}, (3, 2)),
        ("GatherND", {"batch_dims": 1}, (4, 2, 1)),
        ("GatherND", {"batch_dims": 2}, (4, 4, 3, 1)),
        ("GatherElements", {"axis": 1}, (2, 7, 4, 5)),
    ],
)
def test_gathering_is_the_runtimes(operator, attributes, shape):
    x, indices = torch.randn(4, 4, 4, 5), torch.randint(-4, 4, shape)
    node = onnx.helper.make_node(operator, ["x", "at"], ["y"], **attributes)
    given, made = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in "xy")
    graph = onnx.helper.make_graph([node], "g", [given], [made], [onnx.numpy_helper.from_array(indices.numpy(), "at")])
    onnx.save(onnx.helper.make_model(graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]), "g.onnx")
    found = OPERATORS[operator](onnx_ir.serde.deserialize_node(node), x, indices)
    assert np.array_equal(found, run_onnx("g.onnx", x)[0])
