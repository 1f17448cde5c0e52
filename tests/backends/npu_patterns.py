"""Small networks that each hold one usual pattern, with the shape of a sample."""

from itertools import pairwise

import torch
from npu_nets import unit
from torch import nn
from torch.nn import functional

PICTURE = (3, 12, 12)


class Around(nn.Module):
    """A function between two convolutions."""

    def __init__(self, function, channels=8):
        super().__init__()
        self.first, self.function = unit(3, 8, activation=nn.Identity), function
        self.last = nn.Conv2d(channels, 4, 1)

    def forward(self, image):
        return self.last(self.function(self.first(image)))


class Ending(nn.Module):
    """A function of a classifier's scores."""

    def __init__(self, function):
        super().__init__()
        self.body = nn.Sequential(unit(3, 8), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 6))
        self.function = function

    def forward(self, image):
        return self.function(self.body(image))


class SpatialGate(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Conv2d(2, 1, 7, padding=3)

    def forward(self, x):
        return x * self.mix(torch.cat([x.mean(1, keepdim=True), x.amax(1, keepdim=True)], 1)).sigmoid()


class ClippedBeside(nn.Module):
    def __init__(self, low, activation):
        super().__init__()
        self.bounded, self.open = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 4, 1)
        self.low, self.activation = low, activation

    def forward(self, x):
        return torch.cat([self.bounded(x).clamp(self.low, 0.25), self.activation(self.open(x))], 1)


class Causal(nn.Module):
    """Dilated, gated convolutions along time."""

    def __init__(self):
        super().__init__()
        self.first, self.read = nn.Conv1d(4, 8, 1), nn.Linear(8, 5)
        self.layers = nn.ModuleList(nn.Conv1d(8, 16, 3, dilation=dilation) for dilation in (1, 4))

    def forward(self, samples):
        x = self.first(samples)
        for layer in self.layers:
            signal, gate = layer(functional.pad(x, (2 * layer.dilation[0], 0))).chunk(2, 1)
            x = x + signal.tanh() * gate.sigmoid()
        return self.read(x[:, :, -1])


def autoencoder():
    widths = (40, 32, 8, 32)
    hidden = [(nn.Linear(a, b), nn.BatchNorm1d(b), nn.ReLU()) for a, b in pairwise(widths)]
    return nn.Sequential(*(layer for layers in hidden for layer in layers), nn.Linear(32, 40))


def sensor():
    first = nn.Conv1d(4, 8, 9, 4), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4)
    second = nn.Conv1d(8, 8, 3, padding=1), nn.ReLU(), nn.AvgPool1d(2), nn.AdaptiveAvgPool1d(1)
    return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(8, 5))


def encoder():
    block = nn.TransformerEncoderLayer(16, 2, 32, 0, "gelu", batch_first=True, norm_first=True)
    return nn.Sequential(nn.Linear(6, 16), block, nn.LayerNorm(16), nn.Linear(16, 5))


class UnevenTokens(nn.Module):
    """A LayerNorm of tokens whose sizes differ as much as a transformer's do."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 16), nn.LayerNorm(16), nn.Linear(16, 5)
        self.register_buffer("sizes", torch.logspace(-1.5, 0, 10)[:, None])

    def forward(self, tokens):
        return self.last(self.norm(self.first(tokens) * self.sizes))


def between(function, channels=8):
    return lambda: Around(function, channels), PICTURE


def layer(kind, *args, **options):
    """Eight channels go in, and eight come out."""
    return lambda: Around(kind(*args, **options)), PICTURE


def resized(mode, **options):
    return between(lambda x: functional.interpolate(x, mode=mode, **options))


def ending(function):
    return lambda: Ending(function), PICTURE


PATTERNS = {
    "autoencoder": (autoencoder, (40,)),
    "sensor": (sensor, (4, 128)),
    "causal": (Causal, (4, 32)),
    "encoder": (encoder, (10, 6)),
    "uneven tokens": (UnevenTokens, (10, 6)),
    "product": between(lambda x: x @ x.transpose(2, 3)),
    "spatial gate": layer(SpatialGate),
    "nearest by 3": resized("nearest", scale_factor=3),
    "nearest to a size": resized("nearest", size=(17, 31)),
    "bilinear by 4": resized("bilinear", scale_factor=4),
    "bilinear to a size": resized("bilinear", size=(17, 31)),
    "bilinear by corners": resized("bilinear", scale_factor=2, align_corners=True),
    "bilinear by half": resized("bilinear", scale_factor=0.5),
    "pixel shuffle": between(nn.PixelShuffle(2), 2),
    "focus": between(lambda x: torch.cat([x[..., row::2, at::2] for row in (0, 1) for at in (0, 1)], 1), 32),
    "channel shuffle": between(lambda x: x.unflatten(1, (2, 4)).transpose(1, 2).flatten(1, 2)),
    "reflecting pad": between(nn.ReflectionPad2d(2)),
    "repeating pad": between(nn.ReplicationPad2d(2)),
    "pad with a number": between(nn.ConstantPad2d((1, 2, 0, 1), 0.5)),
    "padded average": between(nn.AvgPool2d(3, 1, 1, count_include_pad=False)),
    "wide average": between(nn.AvgPool2d(4)),
    "adaptive average": between(nn.AdaptiveAvgPool2d(3)),
    "overhanging maximum": between(nn.MaxPool2d(3, 2, ceil_mode=True)),
    "wide maximum": between(nn.MaxPool2d(4)),
    "global maximum": between(nn.AdaptiveMaxPool2d(1)),
    "strips": between(lambda x: x.mean(2, keepdim=True) + x.mean(3, keepdim=True)),
    "picks": between(lambda x: x.flatten(2)[:, :, torch.tensor([[0, 5, 7], [90, 2, 2]])]),
    "sum": between(lambda x: x.sum(2, keepdim=True)),
    "softmax of channels": between(nn.Softmax(1)),
    "maxout": between(lambda x: torch.maximum(*x.chunk(2, 1)), 4),
    "absolute": between(torch.abs),
    "hard tanh": between(nn.Hardtanh(-0.5, 0.7)),
    "clamp above zero": between(lambda x: x.clamp(0.3, 1.0)),
    "clip beside ReLU": layer(ClippedBeside, 0.0, nn.ReLU()),
    "clip beside a line": layer(ClippedBeside, -0.2, nn.Identity()),
    "complement": between(lambda x: x * (1 - x.sigmoid())),
    "gelu": between(nn.GELU()),
    "gelu by tanh": between(nn.GELU("tanh")),
    "elu": between(nn.ELU()),
    "mish": between(nn.Mish()),
    "instance norm": layer(nn.InstanceNorm2d, 8, affine=True),
    "grouped": layer(nn.Conv2d, 8, 8, 3, padding=1, groups=2),
    "dilated": layer(nn.Conv2d, 8, 8, 3, padding=6, dilation=6),
    "patches": layer(nn.Conv2d, 8, 8, 4, 4),
    "depthwise patches": layer(nn.Conv2d, 8, 8, 4, 4, groups=8),
    "depth multiplier": (lambda: Around(nn.Conv2d(8, 16, 3, groups=8), 16), PICTURE),
    "transposed": layer(nn.ConvTranspose2d, 8, 8, 3, 2, 1, 1),
    "transposed last": (lambda: nn.Sequential(unit(3, 8), nn.ConvTranspose2d(8, 2, 4, 2, 1)), PICTURE),
    "log softmax": ending(nn.LogSoftmax(1)),
    "unit length": ending(functional.normalize),
}
