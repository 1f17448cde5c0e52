"""Small networks with every way in which channels are coupled, and a way to open one for pruning."""

from pathlib import Path

import torch
from graphs import conv
from support import Wired, plain_export, randomised
from torch import nn
from torch.nn import functional

from modeltool.load.onnxfile.read import read_onnx
from modeltool.pruning.graphs import plain_graph

IMAGE, TOKENS = (3, 12, 12), (7, 24)


def cnn(wiring, width=32, **modules):
    """The block under test, between a stem and a classifier."""
    stem = nn.Sequential(conv(3, 32), nn.BatchNorm2d(32), nn.ReLU())
    tail = nn.Sequential(conv(width, 24, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 5))
    return randomised(Wired(lambda m, x: m.tail(wiring(m, m.stem(x))), stem=stem, tail=tail, **modules)), IMAGE


def attention(wiring, **modules):
    return Wired(lambda m, x: m.head(m.norm(x + m.out(wiring(m, x)))[:, 0]), **ends(), **modules).eval(), TOKENS


def ends():
    return {"out": nn.Linear(64, 24), "norm": nn.LayerNorm(24), "head": nn.Linear(24, 3)}


def gated(m, x):
    return x * m.b(m.a(x.mean((2, 3), keepdim=True)).relu()).sigmoid()


def halves(m, x):
    first, second = m.a(x).chunk(2, 1)
    return torch.cat([first, second, second + m.b(second)], 1)


def shuffled(m, x):
    joined = torch.cat([m.a(x), m.b(x)], 1)
    return joined.view(x.shape[0], 2, 16, 12, 12).transpose(1, 2).reshape(x.shape[0], 32, 12, 12)


def fused_heads(m, x):
    query, key, value = m.qkv(x).reshape(x.shape[0], x.shape[1], 3, 4, 16).permute(2, 0, 3, 1, 4).unbind(0)
    weights = (query @ key.transpose(-2, -1) / 4 + m.bias.weight.view(4, 7, 7)).softmax(-1)
    return (weights @ value).transpose(1, 2).reshape(x.shape[0], x.shape[1], 64)


def separate_heads(m, x):
    query, key, value = (layer(x).unflatten(2, (4, 16)).transpose(1, 2) for layer in (m.q, m.k, m.v))
    turned = torch.cat([-query[..., 8:], query[..., :8]], -1)
    return functional.scaled_dot_product_attention(query + turned, key, value).transpose(1, 2).flatten(2)


def linears(*names, width=64):
    return {name: nn.Linear(24, width) for name in names}


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 48, batch_first=True)
    return nn.Sequential(nn.Linear(24, 32), layer, nn.Linear(32, 3)).eval(), TOKENS


# Each network, and how many of its layers can lose channels.
BLOCKS = {
    "residual": (lambda: cnn(lambda m, x: (x + m.b(m.a(x).relu())).relu(), a=conv(32, 48), b=conv(48, 32)), 4),
    "concat": (lambda: cnn(lambda m, x: m.n(torch.cat([x, m.a(x)], 1)), 56, a=conv(32, 24), n=nn.BatchNorm2d(56)), 3),
    "split": (lambda: cnn(halves, 72, a=conv(32, 48), b=conv(24, 24)), 4),
    "slices": (lambda: cnn(lambda m, x: m.a(x[:, :20]) + m.b(x[:, -12:]), a=conv(20, 32), b=conv(12, 32)), 4),
    "depthwise": (lambda: cnn(lambda m, x: functional.hardswish(m.a(x)), 64, a=conv(32, 64, groups=32)), 3),
    "grouped": (lambda: cnn(lambda m, x: m.p(m.a(x)), a=conv(32, 32, groups=4), p=nn.PReLU(32)), 3),
    "squeeze and excite": (lambda: cnn(gated, a=conv(32, 16, 1), b=conv(16, 32, 1)), 4),
    "spatial gate": (lambda: cnn(lambda m, x: x * m.a(x).sigmoid(), a=conv(32, 1)), 2),
    "pool and resize": (lambda: cnn(lambda m, x: x + functional.interpolate(functional.max_pool2d(x, 2), (12, 12))), 2),
    "transposed": (lambda: cnn(lambda m, x: m.a(x).relu(), 20, a=nn.ConvTranspose2d(32, 20, 2, 2)), 3),
    "shuffle": (lambda: cnn(shuffled, a=conv(32, 16), b=conv(32, 16)), 4),
    "softmax over channels": (lambda: cnn(lambda m, x: x.softmax(1)), 1),
    "flatten": (lambda: (nn.Sequential(conv(3, 20), nn.ReLU(), nn.Flatten(), nn.Linear(20 * 144, 5)), IMAGE), 1),
    "fused heads": (lambda: attention(fused_heads, qkv=nn.Linear(24, 192), bias=nn.Linear(49, 4)), 1),
    "rotary heads": (lambda: attention(separate_heads, **linears("q", "k", "v")), 3),
    "gated neurons": (lambda: attention(lambda m, x: functional.silu(m.a(x)) * m.b(x), **linears("a", "b")), 2),
    "torch's encoder": (encoder, 2),
}


def opened(path, shape):
    model = read_onnx(Path(path))
    return plain_graph(model, {model.input_specs[0].name: torch.randn(1, *shape).numpy()}, torch.device("cpu"))


def graph_of(name, **export):
    model, shape = BLOCKS[name][0]()
    return opened(plain_export(model, torch.randn(2, *shape), **export), shape), model, shape
