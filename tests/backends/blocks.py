"""Blocks that real networks are made of, each between integer convolutions, for the tests of other runtimes."""

import torch
from graphs import between, conv
from support import Wired, randomised
from torch import nn
from torch.nn import Sequential, functional


def uneven(layer):
    """Channels of very different ranges, which cross-layer equalization evens out."""
    gains = torch.logspace(-1.5, 0.5, len(layer.weight))
    layer.weight.data *= gains.view(-1, 1, 1, 1)
    layer.bias.data *= gains
    return layer


def gated(activation):
    layers = Sequential(uneven(conv(8, 16, 1)), activation, conv(16, 16, groups=16), activation, conv(16, 8, 1))
    layers[2].weight.data /= torch.logspace(-1.5, 0.5, 16).view(-1, 1, 1, 1)
    return between(lambda m, x: x + m.layers(x), layers=layers)


def excited(gate):
    squeeze = Sequential(nn.AdaptiveAvgPool2d(1), conv(8, 4, 1), nn.ReLU(), conv(4, 8, 1), gate)
    return between(lambda m, x: x * m.squeeze(x), squeeze=squeeze)


def chain(*layers, width=8):
    return between(lambda m, x: m.layers(x), width, layers=Sequential(*layers))


def pyramid(m, x):
    left, right = functional.silu(x).chunk(2, 1)
    coarse = functional.interpolate(functional.silu(m.down(right)), scale_factor=2)
    return torch.cat([left, right, coarse, functional.max_pool2d(coarse, 5, 1, 2)], 1)


def attention(m, x):
    tokens = m.block(x.flatten(2).transpose(1, 2))
    return tokens.transpose(1, 2).reshape(x.shape)


BLOCKS = {
    "residual": lambda: between(lambda m, x: (x + m.inner(x.relu())).relu(), inner=conv()),
    "relu6": lambda: gated(nn.ReLU6()),
    "silu": lambda: gated(nn.SiLU()),
    "hard-swish": lambda: gated(nn.Hardswish()),
    "gelu": lambda: gated(nn.GELU()),
    "leaky": lambda: gated(nn.LeakyReLU(0.2)),
    "prelu": lambda: chain(nn.PReLU(8)),
    "sigmoid gate": lambda: excited(nn.Sigmoid()),
    "hard gate": lambda: excited(nn.Hardsigmoid()),
    "norm first": lambda: chain(nn.ReLU(), nn.BatchNorm2d(8), nn.ReLU()),
    "pools": lambda: chain(nn.ReLU(), nn.MaxPool2d(3, 2, 1), conv(), nn.AvgPool2d(2)),
    "pyramid": lambda: between(pyramid, 16, down=conv(4, 4, stride=2)),
    "bilinear": lambda: chain(nn.Upsample(scale_factor=2, mode="bilinear")),
    "transposed": lambda: chain(nn.ConvTranspose2d(8, 8, 4, 2, 1), nn.ReLU()),
    "groups": lambda: chain(conv(groups=2, dilation=2), nn.ReLU(), nn.ZeroPad2d((0, 1, 0, 1)), conv(stride=2)),
    "attention": lambda: between(attention, block=nn.TransformerEncoderLayer(8, 2, 32, 0, "gelu", batch_first=True)),
    "maps": lambda: Wired(lambda m, x: m.all(x), all=Sequential(conv(), nn.ReLU(), conv(8, 64, 1), nn.PixelShuffle(2))),
}


def block(name):
    return randomised(BLOCKS[name]())
