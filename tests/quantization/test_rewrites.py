"""Every rewrite keeps the function of the float model."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from graphs import SHAPE, between, conv, quantized
from support import Wired, decibels, plain_export, randomised, run_onnx
from torch import nn
from torch.nn import functional

import modeltool
from modeltool.backends.onnxruntime.kernels import kernels_of
from modeltool.backends.onnxruntime.runner import OnnxRunner
from modeltool.load.data.roles import Samples
from modeltool.load.onnxfile.graph import Builder
from modeltool.options.groups import Filter, QuantizeOptions
from modeltool.options.settings import Settings
from modeltool.quantization import calibrated, engine
from modeltool.quantization.engine import QuantizeRequest, quantize_graph
from modeltool.quantization.policy import first_plan
from modeltool.quantization.qdq.dequantize import dequantize_graph
from modeltool.quantization.rewrites import equalization
from modeltool.quantization.rewrites.prepare import REWRITES, run_rewrite
from modeltool.quantization.rewrites.rewrite import Draft
from modeltool.quantization.simplification.simplify import simplified
from modeltool.stages.source.job import open_job

INTEGER_KERNELS = ("QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat", "DynamicQuantizeMatMul")


def noise(*shape):
    return torch.randn(40, *shape or SHAPE)


def pixels(size=3):
    mean, std = torch.tensor([[0.4, 0.5, 0.6], [0.2, 0.3, 0.25]])[:, :, None, None]
    images = (torch.randint(256, (40, 3, 13, 12)) / 255 - mean) / std
    return nn.Sequential(conv(3, size=size, stride=2), nn.ReLU(), conv()), images


def even_stem(images=None, kernel=(6, 8), padding=(2, 4)):
    images = pixels()[1][:, :, :12] if images is None else images
    return nn.Sequential(nn.Conv2d(images.shape[1], 8, kernel, 2, padding), nn.ReLU(), conv()), images


def uneven(activation=lambda m, x: x.relu()):
    """Two channels of `a` take its whole range, and `b` needs the others."""
    model = between(lambda m, x: m.b(activation(m, m.a(x))), a=conv(8, 16), b=conv(16), gate=conv(16, 16, 1))
    model.a.weight.data[:2] *= 60
    model.b.weight.data[:, :2] /= 60
    model.gate.weight.data[:, :2] /= 60
    return model, noise()


def joined():
    model, x = uneven(lambda m, x: torch.cat([m.gate(x.relu()), functional.max_pool2d(x.relu(), 3, 1, 1)], 1))
    model.b = conv(32)
    model.b.weight.data[:, 16:18] /= 60
    return model, x


def residual(wiring=lambda m, x: (x + m.c(m.gate(x).relu())).relu(), activation=functional.relu):
    """As `uneven`, and `c` writes to the same two large channels."""
    model, x = uneven(lambda m, x: wiring(m, activation(x)))
    model.c = conv(16, 16)
    model.c.weight.data[:2] *= 60
    model.c.weight.data[:, :2] /= 60
    return model, x


def excited(m, x):
    return x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()


def outliers():
    linears = {name: nn.Linear(32, 32) for name in "ab"}
    model = Wired(lambda m, x: m.b(m.a(m.norm(x)).exp()), norm=nn.LayerNorm(32), **linears)
    model.norm.weight.data[:2], model.norm.bias.data[2], model.a.bias.data[0] = 60, 200, 5
    model.a.weight.data[:, :3] /= 60
    return model, noise(10, 32)


def upsampling(*arguments, **options):
    return between(lambda m, x: m.up(x).relu(), up=nn.ConvTranspose2d(8, 8, *arguments, **options)), noise()


def around(wiring, width=8, **more):
    return randomised(between(wiring, width, **more)), noise()


def by_channel():
    return 0.5 + torch.rand(8, 1, 1)


def scaled_and_shifted(kind, after):
    """Mul and Add between an activation and a convolution, as in re-parameterised networks."""
    scale, shift = (by_channel(), by_channel()) if kind == "channels" else (0.7, 0.4)
    return around(lambda m, x: m.b(functional.hardswish(x * scale + shift) * scale - shift), b=after)


def dense_block():
    def wiring(m, x):
        parts = [x]
        for layer in m.layers:
            parts.append(layer(torch.cat(parts, 1)))
        return torch.cat(parts, 1)

    layers = [nn.Sequential(nn.BatchNorm2d(8 * n), nn.ReLU(), conv(8 * n)) for n in (1, 2, 3)]
    return around(wiring, 32, layers=nn.ModuleList(layers))


def sloped(count):
    activation = nn.PReLU(count)
    activation.weight.data.uniform_(-0.3, 0.9)
    return around(lambda m, x: m.activation(x), activation=activation)


def shuffled(depthwise):
    def shuffle(x):
        return x.view(-1, 2, 4, 12, 12).transpose(1, 2).reshape(-1, 8, 12, 12)

    def wiring(m, x):
        for layer in (m.a, m.b):
            kept, changed = x[:, :4], x[:, 4:]
            x = shuffle(torch.cat([kept, layer(changed).relu()], 1))
        return m.c(x) if depthwise else x

    return around(wiring, a=conv(4, 4), b=conv(4, 4), c=conv(groups=8))


def interleaved():
    """A shuffle that keeps the even channels, and changes the odd ones."""

    def wiring(m, x):
        for layer in (m.a, m.b):
            pairs = x.reshape(-1, 2, 144).transpose(0, 1).reshape(2, -1, 4, 12, 12)
            x = torch.cat([pairs[0], layer(pairs[1]).relu()], 1)
        return x

    return around(wiring, a=conv(4, 4), b=conv(4, 4))


def ghost():
    def wiring(m, x):
        x = m.a(x).relu()
        x = torch.cat([x, m.cheap(x).relu()], 1)
        return x * m.gate(x.mean((2, 3), keepdim=True)).sigmoid()

    return around(wiring, 20, a=conv(8, 10), cheap=conv(10, 10, groups=10), gate=conv(20, 20, 1))


def odd_residual():
    modules = {"a": conv(8, 10), "norm": nn.BatchNorm2d(10), "b": conv(10, 10, groups=10)}
    return around(lambda m, x: m.b(m.norm(y := m.a(x)).sigmoid() + 0.5) + y, 10, **modules)


def island():
    """A small depthwise convolution between two operators that have no integer kernel."""
    modules = {"a": conv(8, 16), "cheap": conv(16, 16, groups=16), "b": conv(16, 16)}
    model = between(lambda m, x: m.b(m.cheap(m.a(x).tanh()).tanh()), 16, **modules)
    return model, noise(8, 36, 36)


def classifier():
    return nn.Sequential(conv(), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 1000)), noise()


def head(wiring=lambda x: x):
    return Wired(lambda m, x: wiring(m.b(m.a(x).relu())), a=conv(), b=conv(8, 6, 1)), noise()


def patches():
    def wiring(m, x):
        x = x.reshape(-1, 8, 6, 2, 6, 2).transpose(3, 4).reshape(-1, 8, 36, 4).transpose(1, 3)
        return m.fc(x).permute(0, 3, 2, 1).reshape(-1, 8, 6, 6, 2, 2).transpose(3, 4).reshape(-1, 8, 12, 12)

    return around(wiring, fc=nn.Linear(8, 8))


def attention(mask=False, outliers=False, bias=True, axis=-1):
    """Four heads. With `outliers`, some channels of the values need a gain and one needs a shift."""

    def wiring(m, x):
        q, k, v = (layer(x).unflatten(-1, (4, 8)).transpose(1, 2) for layer in (m.q, m.k, m.v))
        scores = q @ k.transpose(2, 3) / 3 + (torch.full((10, 10), -1e4).triu(1) if mask else 0)
        return m.out((scores.softmax(axis) @ v).transpose(1, 2).flatten(2))

    model = Wired(wiring, **{name: nn.Linear(32, 32) for name in "qkv"}, out=nn.Linear(32, 32, bias=bias))
    model.k.bias.data.normal_()
    model.v.bias.data.normal_()
    if outliers:
        model.v.weight.data[:2] *= 60
        model.v.bias.data[2] = 300
        model.out.weight.data[:, :3] /= 60
    return model, noise(10, 32)


def old_softmax():
    """As ONNX converts it from opset 12, after an operator that hides the rank."""

    class Flattened(torch.autograd.Function):
        @staticmethod
        def forward(_, x):
            return x.softmax(-1)

        @staticmethod
        def symbolic(g, x):
            sizes = g.op("Shape", x)
            x = g.op("Reshape", x, g.op("Compress", sizes, g.op("Equal", sizes, sizes), axis_i=0))
            rows = g.op("Softmax", g.op("Flatten", x, axis_i=2), axis_i=-1)
            return g.op("Reshape", rows, g.op("Shape", x))

    return Wired(lambda m, x: m.b(Flattened.apply(m.a(x))), a=nn.Linear(32, 32), b=nn.Linear(32, 32)), noise(10, 32)


def guarded(mask):
    def wiring(m, x):
        weights = (m.a(x) @ x.transpose(1, 2) + mask(x[..., :1].transpose(1, 2))).softmax(-1)
        return m.b(torch.where(weights.isnan(), 0.0, weights) @ x)

    return Wired(wiring, a=nn.Linear(32, 32), b=nn.Linear(32, 32)), noise(10, 32)


def encoder(pick=lambda x: x, fused=False, blocks=1):
    """Blocks that share their weights' shapes and a mask of padding, with GELU as torch's exporter spells it."""

    def block(m, x, mask):
        q, k, v = m.qkv(x).chunk(3, -1) if fused else (m.q(x), m.k(x), m.v(x))
        q, k, v = (part.reshape(x.shape[0], -1, 4, 8).transpose(1, 2) for part in (q, k, v))
        k = k.reshape(-1, k.shape[2], 8).transpose(1, 2).reshape(-1, 4, 8, k.shape[2])
        x = m.norm(x + m.out(((q @ k / 3 + mask).softmax(-1) @ v).transpose(1, 2).reshape(x.shape[0], -1, 32)))
        return x + m.down((h := m.up(x)) * (0.5 * (1 + torch.erf(h / 2**0.5))))

    def wiring(m, x):
        mask = (x[:, None, None, :, 0] > 1) * -1e4
        for at in range(blocks):
            x = block(m.blocks[at], x, mask)
        return m.head(pick(x))

    def parts():
        linear = {name: nn.Linear(32, 32) for name in ("q", "k", "v", "out", "up", "down")}
        return nn.ModuleDict(linear | {"qkv": nn.Linear(32, 96), "norm": nn.LayerNorm(32)})

    return Wired(wiring, blocks=nn.ModuleList(parts() for _ in range(blocks)), head=nn.Linear(32, 8)), noise(10, 32)


def table(bias=True):
    model, units = nn.Sequential(nn.Linear(8, 16, bias), nn.ReLU(), nn.Linear(16, 4)), torch.logspace(-2, 2, 8)
    model[0].weight.data /= units
    return model, (torch.rand(40, 8) + 0.5) * units


CASES = {
    "small values": [lambda: around(lambda m, x: (m.a(x.relu()) ** 2 + 1e-4).log(), a=conv())],
    "transposed convolution": [lambda: upsampling(4, 2, 1), lambda: upsampling(3, 2, 1, output_padding=1)],
    "hard gates": [
        lambda: around(lambda m, x: functional.hardswish(x)),
        lambda: around(lambda m, x: x * functional.relu6(x + 3) / 6),
        lambda: around(lambda m, x: x * (functional.relu6(m.b(x) + 3) * (1 / 6)), b=conv()),
    ],
    "constant Mul and Add": [
        lambda: scaled_and_shifted("scalar", conv(size=1)),
        lambda: scaled_and_shifted("channels", conv(groups=2)),
        lambda: around(lambda m, x: (x.relu() * torch.linspace(-1, 1, 8).view(8, 1, 1) + 2).tanh()),
    ],
    "PReLU": [lambda: sloped(1), lambda: sloped(8)],
    "float islands": [island],
    "channel shuffles": [lambda: shuffled(False), lambda: shuffled(True)],
    "growing Concats": [dense_block],
    "padded channels": [ghost, odd_residual],
    "merged groups": [lambda: around(lambda m, x: m.b(m.a(x).relu()), 32, a=conv(8, 32), b=conv(32, 32, groups=8))],
    "pixels as the input": [lambda: (pixels()[0], torch.randint(256, (40, 3, 13, 12)) / 255)],
    "lines and rectifiers": [
        lambda: around(lambda m, x: functional.hardswish(x)),
        lambda: around(lambda m, x: x * functional.hardsigmoid(m.b(x)), b=conv()),
        lambda: around(lambda m, x: functional.prelu(x, torch.linspace(-1, 3, 8))),
    ],
    "boxes as shares": [lambda: head(lambda x: torch.cat([x[:, :2] * 900, x[:, 2:].sigmoid()], 1))],
    "exact pixels": [pixels, lambda: pixels(7)],
    "blocks of pixels": [
        even_stem,
        lambda: even_stem(torch.randn(40, 1, 12, 16)),
        lambda: even_stem(kernel=7, padding=3),
        lambda: even_stem(torch.randn(40, 3, 12, 16), (7, 6), (2, 1)),
        lambda: even_stem(torch.randn(40, 3, 12, 16), (9, 7), (3, 0)),
    ],
    "cross-layer equalization": [
        uneven,
        lambda: uneven(lambda m, x: functional.silu(x)),
        lambda: uneven(lambda m, x: functional.hardswish(x) + 0.3),
        lambda: uneven(lambda m, x: excited(m, x.relu())),
        joined,
        residual,
        lambda: residual(lambda m, x: x + x.relu() + m.c(x), functional.hardswish),
        lambda: residual(lambda m, x: (x + excited(m, m.c(x))).relu()),
    ],
    "hard gates without a slope": [
        lambda: around(lambda m, x: functional.hardswish(x) + 0.3),
        lambda: around(lambda m, x: x * functional.hardsigmoid(m.b(x)), b=conv()),
        lambda: around(lambda m, x: (y := functional.hardswish(x)) + m.b(y), b=conv()),
    ],
    "shift into padding": [lambda: scaled_and_shifted("scalar", conv(stride=2, dilation=2))],
    "integer classifier": [classifier],
    "pointwise head": [head],
    "short Softmax": [lambda: head(lambda x: x.softmax(1))],
    "merged moves": [patches],
    "upsampling by copies": [lambda: around(lambda m, x: functional.interpolate(x, scale_factor=(2, 3)))],
    "flattened Softmax": [old_softmax],
    "idle masks": [
        lambda: guarded(lambda x: torch.where(x > 0, 0.0, torch.finfo().min)),
        lambda: guarded(lambda x: torch.where(torch.tensor([True]).expand_as(x), 0.0, -torch.inf)),
    ],
    "turned keys": [encoder],
    "fused GELU": [encoder],
    "one token": [lambda: encoder(lambda x: x[:, 0]), lambda: encoder(lambda x: x[:, -1], fused=True)],
    "square masks": [lambda: encoder(blocks=2)],
    "units of a table": [table, lambda: table(bias=False)],
    "smoothing and scaling": [outliers],
    "attention biases": [
        attention,
        lambda: attention(mask=True, bias=False),
        lambda: attention(outliers=True),
    ],
}
EVERY_CASE = [
    pytest.param(rewrite, seed, id=f"{rewrite.name}-{seed}")
    for rewrite in REWRITES
    for seed in range(len(CASES[rewrite.name]))
]


def case(rewrite, seed):
    torch.manual_seed(seed)
    return CASES[rewrite.name][seed]()


def rewritten(model, x, last):
    """The record of the rewrite `last`, after those before it, and the outputs of the graph."""
    job, options = open_job(plain_export(model, x[:2]), Settings(), None, x[:32]), QuantizeOptions()
    simple = replace(job.model, ir_model=simplified(job.model), path=None)
    choices = first_plan(simple.graph, options, Filter(), {}, True)
    draft = Draft(simple, Builder(simple.graph), choices.plan, (), choices.open_modes, (), job.calib, options)
    *_, record = (run_rewrite(one, draft) for one in REWRITES[: REWRITES.index(last) + 1])
    return record, next(iter(OnnxRunner(simple, optimise=False)({"in0": x[32:].numpy()}).values()))


@pytest.mark.parametrize(("rewrite", "seed"), EVERY_CASE)
def test_every_rewrite_fires_and_keeps_the_float_function(rewrite, seed):
    model, x = case(rewrite, seed)
    record, found = rewritten(model, x, rewrite)
    assert record.applied, record
    with np.errstate(divide="ignore"):
        assert decibels(model(x[32:]).detach(), found) > 90


@pytest.mark.parametrize(("rewrite", "seed"), EVERY_CASE)
def test_every_rewritten_model_quantizes_and_can_be_undone(rewrite, seed):
    model, x = case(rewrite, seed)
    job = open_job(plain_export(model, x[:2]), Settings(), None, x[:32])
    request = QuantizeRequest(QuantizeOptions(), Filter(), {}, torch.device("cpu"))
    done = quantize_graph(job.model, Samples(job.calib, job.calib, job.calib), request)
    running = kernels_of(done.model, {"in0": x[:1].numpy()}).counts
    assert sum(running.get(name, 0) for name in INTEGER_KERNELS) >= len(done.integer_layers)
    for result in (done.model, dequantize_graph(done.model)):
        (found,) = OnnxRunner(result)({"in0": x[32:].numpy()}).values()
        assert decibels(model(x[32:]).detach(), found) > 25


def test_a_stored_plan_may_leave_a_rewrite_out_by_its_former_name():
    model, x = uneven()
    source = plain_export(model, x[:2])
    first = modeltool.quantize(source, x, output="q.onnx", save_plan="plan.json")
    tuning = {"tuning": {"cpu": "any", "without": ["even channels"]}}
    Path("plan.json").write_text(json.dumps(json.loads(Path("plan.json").read_text()) | tuning))
    again = modeltool.quantize(source, x, output="again.onnx", plan="plan.json")
    ran = ["cross-layer equalization" in {record.name for record in report.rewrites} for report in (first, again)]
    assert ran == [True, False]


def test_a_rewrite_says_why_it_skips():
    rewrite = next(one for one in REWRITES if one.name == "transposed convolution")
    record, _ = rewritten(*upsampling(2, 2, groups=2), rewrite)
    (skipped,) = record.skipped
    assert not record.applied and "up" in skipped.layer and "one group" in skipped.reason


def test_attention_needs_no_pass_for_a_bias_and_its_layers_still_compare():
    model, x = attention()
    report = modeltool.quantize(model, x[:32], output="q.onnx", input_shape=(1, 10, 32))
    assert "Add" not in report.kernels  # the kernels take the biases of the queries and of the output
    (found,) = modeltool.compare(model, report.output, data=x[32:], layers=True, device="cpu").comparisons
    assert len(found.layers) >= 4 and min(layer.fidelity_db for layer in found.layers) > 30


def test_a_block_whose_other_tokens_are_read_too_stays_whole():
    rewrite = next(one for one in REWRITES if one.name == "one token")
    for pick in (lambda x: x[:, 0] + x.mean(1), lambda x: x[:, 0] + x[:, -1], lambda x: x.softmax(1)[:, 0]):
        model, x = encoder(pick)
        record, found = rewritten(model, x, rewrite)
        assert not record.applied and decibels(model(x[32:]).detach(), found) > 90


def test_a_plan_from_before_the_rewrite_of_one_token_replays_without_it():
    model, x = encoder(lambda x: x[:, 0])
    source = plain_export(model, x[:2])
    first = modeltool.quantize(source, x, output="q.onnx", save_plan="plan.json")
    Path("plan.json").write_text(json.dumps(json.loads(Path("plan.json").read_text()) | {"asked": None}))
    again = modeltool.quantize(source, x, output="again.onnx", plan="plan.json")
    assert ["one token" in {record.name for record in report.rewrites} for report in (first, again)] == [True, False]
    assert again.passed and again.precisions == first.precisions


def test_a_softmax_over_the_queries_keeps_its_biases():
    rewrite = next(one for one in REWRITES if one.name == "attention biases")
    model, x = attention(axis=-2)
    record, found = rewritten(model, x, rewrite)
    assert not record.applied and decibels(model(x[32:]).detach(), found) > 90


def test_the_guard_of_a_softmax_stays_where_a_row_can_be_all_minus_infinity():
    rewrite = next(one for one in REWRITES if one.name == "idle masks")
    model, x = guarded(lambda x: torch.where(x > 1.5, 0.0, -torch.inf))
    record, found = rewritten(model, x, rewrite)
    assert not record.applied and decibels(model(x[32:]).detach(), found) > 90


def test_shuffles_that_must_run_anyway_get_no_slices_on_top():
    rewrite = next(one for one in REWRITES if one.name == "channel shuffles")
    model, x = shuffled(False)
    model.tail.insert(0, nn.AvgPool2d(2))
    record, _ = rewritten(model, x, rewrite)
    assert record.skipped and not record.applied


def test_a_shuffle_of_scattered_channels_stays_and_moves_bytes():
    report, fidelity = quantized(interleaved()[0])
    assert fidelity > 30 and report.kernels["QuantizeLinear"] == 1 and "Slice" not in report.kernels


def test_padding_with_minus_infinity_before_a_pool():
    model, _ = around(lambda m, x: functional.max_pool2d(functional.pad(x, (0, 1, 0, 1), value=-torch.inf), 2, 1))
    assert quantized(model)[1] > 30


@pytest.mark.parametrize(
    "wiring",
    [
        lambda m, x: x + m.c(x).tanh(),
        lambda m, x: x + m.c(x).mean(1, keepdim=True),
        lambda m, x: (x + m.c(x)) * x,
        lambda m, x: (y := m.c(x)) + x + y.tanh(),
    ],
)
def test_a_sum_gets_no_gains_unless_every_term_can_take_them(wiring):
    rewrite = next(one for one in REWRITES if one.name == "cross-layer equalization")
    model, x = residual(wiring)
    assert decibels(model(x[32:]).detach(), rewritten(model, x, rewrite)[1]) > 90


@pytest.mark.parametrize("seed", range(12))
def test_gains_keep_the_function_of_any_wiring(seed):
    torch.manual_seed(seed)
    random = np.random.default_rng(seed)
    steps = [
        lambda layer, x, y: x + y,
        lambda layer, x, y: (x + layer(y)).relu(),
        lambda layer, x, y: functional.hardswish(layer(x)) + y,
        lambda layer, x, y: x * layer(y.mean((2, 3), keepdim=True)).sigmoid(),
        lambda layer, x, y: functional.max_pool2d(x, 3, 1, 1) + 0.3,
        lambda layer, x, y: layer(x).relu(),
    ]
    chosen = [(steps[random.integers(len(steps))], random.integers(count + 1)) for count in range(6)]

    def wiring(m, x):
        values = [x]
        for layer, (step, earlier) in zip(m.layers, chosen, strict=True):
            values.append(step(layer, values[-1], values[earlier]))
        return values[-1]

    model, x = around(wiring, layers=nn.ModuleList(conv() for _ in chosen))
    for layer in (model.first, *model.layers):
        layer.weight.data[:2] *= 60
    for layer in (*model.layers, model.tail[0]):
        layer.weight.data[:, :2] /= 60
    record, found = rewritten(model, x, next(one for one in REWRITES if one.name == "cross-layer equalization"))
    assert record.applied and decibels(model(x[32:]).detach(), found) > 90


def shut_gates():
    """The channels are even before the gate. Behind it two take the whole range, and `b` needs the others."""
    model = between(lambda m, x: m.b(excited(m, m.a(x).relu())), a=conv(8, 16), b=conv(16), gate=conv(16, 16, 1))
    model.gate.weight.data[:], model.gate.bias.data[:], model.gate.bias.data[:2] = 0, -3.05, 8
    model.b.weight.data[:, 2:] *= 20
    return model, noise()


@pytest.mark.parametrize(
    ("build", "least_db"),
    [
        (lambda: uneven(lambda m, x: functional.silu(x)), 6),
        (lambda: uneven(lambda m, x: functional.hardswish(x)), 6),
        (residual, 6),
        (shut_gates, 3),  # the tensor before the gate loses part of what the one behind it gains
    ],
)
def test_gains_through_a_gate_or_a_sum_pay_and_stay_on_integers(build, least_db, monkeypatch):
    model, x = build()

    def fidelity():
        report = modeltool.quantize(plain_export(model, x[:2]), x[:32], floors=False)
        assert report.kernels["QuantizeLinear"] == 1
        expected = model(x[32:]).detach().numpy()
        return decibels(expected - expected.mean(0), run_onnx(report.output, x[32:])[0] - expected.mean(0))

    with_gains = fidelity()
    monkeypatch.setattr(equalization, "links", lambda *_: ())
    assert with_gains > fidelity() + least_db


def test_the_mean_error_of_a_resize_on_bytes_is_taken_out(monkeypatch):
    def wiring(m, x):
        return torch.cat([x, functional.interpolate(m.a(x), scale_factor=2, mode="bilinear")], 1)

    model = between(wiring, 16, a=conv(stride=2))
    model.tail[0].weight.data.abs_()
    monkeypatch.setattr(engine, "recentre", lambda *_: None)
    corrected = quantized(model, floors=False)[1]
    monkeypatch.setattr(calibrated, "bias_shifts", lambda *_: {})
    assert corrected > quantized(model, floors=False)[1] + 4


@pytest.mark.parametrize("after", [lambda m, x: x, excited])
def test_the_mean_error_of_a_coarse_gate_is_taken_out(after, monkeypatch):
    """Most values lie in SiLU's negative lobe, between two levels. Pooling removes all error but its mean."""
    model = between(lambda m, x: m.b(after(m, functional.silu(m.a(x)))), a=conv(), b=conv(size=1), gate=conv(size=1))
    model.gate.weight.data[:, 0] = 0
    model.a.bias.data[:], model.a.bias.data[0], model.b.weight.data[:, 0] = -1.5, 60, 0
    model.a.weight.data[1:] *= 0.3
    monkeypatch.setattr(equalization, "links", lambda *_: ())
    monkeypatch.setattr(engine, "recentre", lambda *_: None)
    corrected = quantized(model, floors=False)[1]
    monkeypatch.setattr(calibrated, "bias_shifts", lambda *_: {})
    assert corrected > quantized(model, floors=False)[1] + 6


def test_layers_that_share_gains_can_still_be_compared():
    model, x = residual()
    report = modeltool.quantize(model, x[:32], output="q.onnx", input_shape=(1, *SHAPE))
    (found,) = modeltool.compare(model, report.output, data=x[32:], layers=True, device="cpu").comparisons
    assert report.smoothed_tensors and len(found.layers) >= 6 and min(layer.fidelity_db for layer in found.layers) > 25


def test_a_tensor_that_is_clamped_twice_is_simplified():
    def wiring(m, x):
        shared = m.a(x)
        return sum(shared.maximum(torch.tensor(-bound)).minimum(torch.tensor(bound)) for bound in (0.2, 0.7))

    model, x = between(wiring, a=conv()), noise()
    job = open_job(plain_export(model, x[:2]), Settings(), None, x[:32])
    simple = replace(job.model, ir_model=simplified(job.model), path=None)
    assert {"Max", "Min"}.isdisjoint(node.op_type for node in simple.graph)
    found = next(iter(OnnxRunner(simple)({"in0": x[32:].numpy()}).values()))
    np.testing.assert_allclose(found, model(x[32:]).detach(), atol=1e-5)
